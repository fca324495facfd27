"""Checks the options of a call, and reduces the five methods to the one rule that backends read."""

import functools
import math
import numbers
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._results import NMSResult

# cpp/engine.hpp numbers these the same way.
HARD, DECAY, NOH, MA = range(4)
DECAYS = ("hard", "linear", "gaussian")
BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
METRICS = ("iou", "ios")
DEFAULT_SIGMA = 0.5
_SHARED_OPTIONS = (
    "iou_threshold",
    "score_threshold",
    "max_detections",
    "box_format",
    "backend",
    "check_values",
)
# A method's name, then the values of its options, unchecked. A dictionary would take as long to
# build and look up as the NMS of a quiet frame.
Setting = tuple[Any, ...]


class Method(NamedTuple):
    title: str
    kind: int  # of its rule; Adaptive-NMS with a hard decay becomes HARD
    attributes: tuple[str, ...]  # the columns that it takes after boxes and scores
    # Its own options but `decay`. Saved exports hold them in this order, so add only at the end.
    options: tuple[str, ...]


def keywords_of(method: str) -> tuple[str, ...]:
    """All its options, in the order of a `Setting`. torch 2.8 could not trace it as a property."""
    own = WITH_DROP_IN[method].options
    return _SHARED_OPTIONS + ((*own, "decay") if "sigma" in own else own)


METHODS = {
    "greedy": Method("Greedy NMS", HARD, (), ("metric",)),
    "soft": Method("Soft-NMS", DECAY, (), ("sigma", "metric")),
    "adaptive": Method("Adaptive-NMS", DECAY, ("density",), ("sigma",)),
    "noh": Method(
        "NOH-NMS",
        NOH,
        ("density", "nearby"),
        ("sigma", "density_threshold", "nearby_sigma", "rescue_weight"),
    ),
    "ma": Method("MA-NMS", MA, ("density", "count"), ("c1", "c2", "c3", "weak_suppression")),
}
WITH_DROP_IN = METHODS | {"drop_in": Method("torchvision's NMS", HARD, (), ())}


class Rule(NamedTuple):
    """What a fast backend needs to know. Its numbers are rounded to the arithmetic dtype."""

    kind: int
    box_format: int  # a position in BOX_FORMATS
    metric: int  # a position in METRICS
    # These three are 0 or 1, since Triton 3.6's interpreter takes no bool.
    adaptive_gate: int  # the gate is N_m, not N_t
    allow_inverted: int
    check_values: int
    gate: float  # N_t
    shrink: float  # the share of its size that a box loses on each side to leave its core
    score_floor: float
    # A hard run reads none of the rest.
    decay: int  # a position in DECAYS
    sigma: float
    density_threshold: float
    nearby_spread: float  # 2 * nearby_sigma ** 2
    rescue_weight: float  # above 1 if there is no rescue
    c1: float
    c2: float
    c3: float


class Options(NamedTuple):
    """A call's options, checked."""

    method: str
    backend: str | None
    max_detections: int | None
    named: dict[str, Any]  # as given, for the reference
    rules: dict[int, Rule]  # by the dtype's size in bytes
    plan: _core.Plan  # the same, for C++
    direct: bool  # host arrays go to C++
    attributes: tuple[str, ...]  # the method's

    @property
    def classes_name(self) -> str:
        return "idxs" if self.method == "drop_in" else "classes"


class Labelling(NamedTuple):
    """How postprocess turns class scores into candidates."""

    multi_label: bool
    class_agnostic: bool


def real_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not low <= value <= high:  # type: ignore[operator]
        raise ValueError(f"{name} must be in [{low:g}, {high:g}], got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def whole_number(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        bound = f"at least {low}" if int(value) < low else f"at most {high}"
        raise ValueError(f"{name} must be {bound}, got {value!r}")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[str | None]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def _positive(name: str, value: Any) -> float:
    if real_number(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, got {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, float, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _round(rule: Rule, dtype: Any) -> Rule:
    limits = np.finfo(dtype)
    with np.errstate(over="ignore", under="ignore"):
        rounded = {
            name: dtype(getattr(rule, name))
            for name in ("gate", "score_floor", "density_threshold", "rescue_weight")
        }
        # These divide or are exponents, so they must round neither to 0 nor to infinity.
        for name in ("sigma", "nearby_spread", "c1", "c2", "c3"):
            rounded[name] = np.clip(dtype(getattr(rule, name)), limits.tiny, limits.max)
        if rule.allow_inverted:  # the drop-ins hit at u > threshold, that is u >= the next number
            rounded["gate"] = np.nextafter(rounded["gate"], dtype(2))
    gate = float(rounded["gate"])
    # The slack covers the IoU's rounding. Under IoS a small box may lie at a large one's edge.
    has_cores = gate > 1e-6 and METRICS[rule.metric] == "iou"
    rounded["shrink"] = dtype(gate / (1 + gate) * (1 - 1e-5) if has_cores else 0)
    return Rule._make(float(rounded[k]) if k in rounded else v for k, v in rule._asdict().items())


def check_sigma_is_read(decay: Any, sigma: Any) -> None:
    if decay != "gaussian" and sigma != DEFAULT_SIGMA:
        raise ValueError(f"sigma is read only by decay='gaussian', but decay is {decay!r}")


def name_options(setting: Setting) -> dict[str, Any]:
    return dict(zip(keywords_of(setting[0]), setting[1:], strict=True))


def check_setting(setting: Setting) -> Options:
    """`_core.options_of` calls this, and remembers the last few answers."""
    return check_options(setting[0], **name_options(setting))


def check_options(method: str, **given: Any) -> Options:
    """A scalar array or tensor counts as its number."""
    try:
        return _remembered_options(method, **given)
    except TypeError:  # an array or tensor, which is never remembered, or a wrong type
        plain = {k: v.item() if getattr(v, "ndim", None) == 0 else v for k, v in given.items()}
    try:
        return _remembered_options(method, **plain)
    except TypeError:  # let the checks name it, not the cache
        pass
    return _remembered_options.__wrapped__(method, **plain)


@functools.lru_cache(maxsize=256, typed=True)
def _remembered_options(
    method: str,
    iou_threshold: Any = 0.5,
    score_threshold: Any = None,
    max_detections: Any = None,
    box_format: Any = "xyxy",
    backend: Any = None,
    check_values: Any = True,
    **own: Any,
) -> Options:
    decay = one_of("decay", own.get("decay", "hard"), DECAYS)
    kind = HARD if method == "adaptive" and decay == "hard" else WITH_DROP_IN[method].kind
    least_score = -math.inf if kind == HARD else 0.0
    score_floor = least_score if score_threshold is None else score_threshold
    weak_suppression = flag("weak_suppression", own.get("weak_suppression", True))
    nearby_sigma = _positive("nearby_sigma", own.get("nearby_sigma", 1))
    rescue = own.get("rescue_weight")
    rule = Rule(
        kind=kind,
        box_format=BOX_FORMATS.index(one_of("box_format", box_format, BOX_FORMATS)),
        metric=METRICS.index(one_of("metric", own.get("metric", "iou"), METRICS)),
        adaptive_gate=int(method == "adaptive" or not weak_suppression),
        allow_inverted=int(method == "drop_in"),
        check_values=int(flag("check_values", check_values)),
        gate=real_number("iou_threshold", iou_threshold, 0, 1),
        shrink=0.0,
        score_floor=real_number("score_threshold", score_floor, least_score),
        decay=DECAYS.index(decay),
        sigma=_positive("sigma", own.get("sigma", DEFAULT_SIGMA)),
        density_threshold=real_number("density_threshold", own.get("density_threshold", 0), 0, 1),
        nearby_spread=2 * nearby_sigma * nearby_sigma,
        rescue_weight=2.0 if rescue is None else real_number("rescue_weight", rescue, 0, 1),
        c1=_positive("c1", own.get("c1", 1)),
        c2=real_number("c2", own.get("c2", 1), 1),
        c3=real_number("c3", own.get("c3", 1), 1),
    )
    check_sigma_is_read(decay, rule.sigma)
    if max_detections is not None:
        max_detections = whole_number("max_detections", max_detections, 0)
    one_of("backend", backend, (None, "cpp", "triton", "reference"))
    named = dict(own, iou_threshold=iou_threshold, score_threshold=score_threshold)
    named.update(max_detections=max_detections, box_format=box_format)
    rules = {4: _round(rule, np.float32), 8: _round(rule, np.float64)}
    plan = _core.Plan(rules[4], rules[8], -1 if max_detections is None else max_detections)
    direct, attributes = backend in (None, "cpp"), WITH_DROP_IN[method].attributes
    return Options(method, backend, max_detections, named, rules, plan, direct, attributes)


_core.connect(check_setting, NMSResult)
