"""Runs NMS methods over a set of candidates, and scores each."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._io.notices import notify
from ..._methods import DEFAULTS, FUNCTIONS
from ..._options import METHODS, one_of, whole_number
from ...datasets.detections import Detections
from ...datasets.labels import Labels
from ..metrics import Evaluation

_FEWEST_TO_JUDGE = 20  # boxes; fewer may lack duplicates by chance
_ALWAYS_NAMED = "iou_threshold", "score_threshold", "max_detections"


@dataclasses.dataclass(frozen=True)
class Setting:
    """A method and its keyword options. `count_shift` is added to MA's count, and with
    `zero_attributes` MA runs on density 0 and count 0."""

    method: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    count_shift: float = 0
    zero_attributes: bool = False

    def columns(self, candidates: Detections) -> tuple[str, ...]:
        """The names of the attributes that it reads."""
        if self.zero_attributes:
            return ()
        names = METHODS[one_of("method", self.method, METHODS)].attributes
        has_overlap = self.method == "noh" and candidates.overlap is not None
        return ("overlap", "nearby") if has_overlap else names

    def lacks(self, candidates: Detections) -> str:
        """What the candidates would need for this to run; empty if they have it."""
        needs = [name for name in self.columns(candidates) if getattr(candidates, name) is None]
        removes = (
            self.method in ("greedy", "adaptive") and self.options.get("decay", "hard") == "hard"
        )
        if not removes and candidates.score_range[0] < 0:
            needs.append("scores of at least 0, not logits")
        return " and ".join(needs)

    def keywords(self) -> dict[str, Any]:
        """The same for `postprocess` and the swaps, which have defaults of their own. The caller
        adds the attributes that it reads."""
        if self.count_shift and not self.zero_attributes:
            raise ValueError("postprocess has no keyword that shifts a count")
        defaults = DEFAULTS[self.method]
        keywords = {"method": self.method} | {name: defaults[name] for name in _ALWAYS_NAMED}
        if self.zero_attributes:
            keywords |= {"density": 0, "count": self.count_shift}
        return keywords | dict(self.options)

    def call(self, candidates: Detections) -> str:
        """The same as Python, ready to paste."""
        attributes = ["0", "0"] if self.zero_attributes else list(self.columns(candidates))
        if self.count_shift:
            shift = f"{'-' if self.count_shift < 0 else '+'} {abs(self.count_shift)}"
            attributes[1] = str(self.count_shift) if self.zero_attributes else f"count {shift}"
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        if candidates.classes is not None:
            options.append("classes=classes")
        return (
            f"crowdnms.{self.method}_nms({', '.join(['boxes', 'scores', *attributes, *options])})"
        )


# The rows of the MA-NMS paper's Table 3 between its baseline (greedy) and the full method (ma).
ABLATION = {
    "ma_strong": Setting("ma", {"weak_suppression": False, "c2": 1, "c3": 1}),
    "ma_strong_weak": Setting("ma", {"c2": 1, "c3": 1}),
    "ma_strong_factors": Setting("ma", {"weak_suppression": False}),
}


def default_settings(candidates: Detections, ablation: bool = False) -> dict[str, Setting]:
    """Each method that the candidates allow. MA runs on zeros if it has no attributes. Its
    ablation does not: on zeros no overlap is weak."""
    settings = {method: Setting(method) for method in METHODS} | (ABLATION if ablation else {})
    if candidates.density is None or candidates.count is None:
        settings["ma"] = Setting("ma", zero_attributes=True)
    return {name: setting for name, setting in settings.items() if not setting.lacks(candidates)}


def suppress_all(
    candidates: Detections, setting: Setting, max_detections: int | None = None
) -> tuple[Detections, float]:
    """Run NMS on each image and class. Returns what is kept, and the mean seconds of an image."""
    if needs := setting.lacks(candidates):
        raise ValueError(f"{setting.method} needs {needs}")
    function = FUNCTIONS[setting.method]
    columns = [candidates.boxes, candidates.scores]
    columns += [getattr(candidates, name) for name in setting.columns(candidates)]
    if setting.zero_attributes:
        columns += [np.zeros_like(candidates.scores)] * 2
    if setting.method == "ma":
        columns[3] = columns[3] + setting.count_shift
    options, classes = dict(setting.options), candidates.classes
    cap = options.pop("max_detections", max_detections)
    if cap is not None:  # one box more shows whether the cap cut any
        options["max_detections"] = whole_number("max_detections", cap, 0, 2**62) + 1
    function(*(column[:0] for column in columns), **options)  # the first call prepares the options
    kept_rows, kept_scores = [np.zeros(0, np.int64)], [candidates.scores[:0]]
    seconds, capped_images = 0.0, 0
    for rows in candidates.rows_by_image():
        arguments = [column.take(rows, axis=0) for column in columns]
        own_classes = None if classes is None else classes[rows]
        start = time.perf_counter()
        indices, scores = function(*arguments, classes=own_classes, **options)
        seconds += time.perf_counter() - start
        kept_rows.append(rows[indices[:cap]])
        kept_scores.append(scores[:cap])
        capped_images += len(indices) > len(kept_rows[-1])
    kept = candidates.take(np.concatenate(kept_rows))
    kept.capped_images = capped_images
    kept.scores = np.concatenate(kept_scores)
    return kept, seconds / max(len(candidates.ids), 1)


def is_suppressed(candidates: Detections) -> bool:
    """Raw boxes lie in tight piles, and an NMS at a usual threshold leaves none."""
    kept, _ = suppress_all(candidates, Setting("greedy", {"iou_threshold": 0.8}))
    return len(candidates) >= _FEWEST_TO_JUDGE and len(kept) > 0.99 * len(candidates)


def notify_of_cap(results: Mapping[str, Detections]) -> None:
    """Say which of these results lost boxes to `max_detections`."""
    cuts = [
        f"{kept.capped_images:,} of {len(kept.ids):,} images" + (f" for {name}" if name else "")
        for name, kept in results.items()
        if kept.capped_images
    ]
    if cuts:
        notify(f"the cap on detections (--max-detections) cut boxes in {', '.join(cuts)}")


@dataclasses.dataclass(frozen=True)
class Outcome:
    setting: Setting
    metrics: dict[str, float]  # as `evaluate` returns them
    seconds: float  # of NMS, per image
    count_error: float  # mean absolute error in people per image, at `confidence`
    confidence: float
    evaluation: Evaluation = dataclasses.field(repr=False)

    def for_counting(self, max_detections: int | None = None) -> Setting:
        """Its setting, with its confidence as the `score_threshold`."""
        options = {**self.setting.options, "score_threshold": self.confidence}
        if max_detections is not None:
            options.setdefault("max_detections", max_detections)
        return dataclasses.replace(self.setting, options=options)


def compare(
    labels: Labels,
    candidates: Detections,
    settings: Mapping[str, Setting] | None = None,
    protocol: str | None = None,
    *,
    clip: bool = True,
    max_detections: int | None = None,
    confidences: Mapping[str, float] | None = None,
) -> dict[str, Outcome]:
    """Run and score each setting; by default, every method that the candidates allow.

    People are counted above a setting's entry in `confidences`, else its `score_threshold`, else
    the score that suits these images best.
    """
    candidates = candidates.aligned(labels)
    outcomes = {}
    for name, setting in (default_settings(candidates) if settings is None else settings).items():
        kept, seconds = suppress_all(candidates, setting, max_detections)
        evaluation = Evaluation(labels, kept, protocol, clip)
        confidence = (confidences or {}).get(name, setting.options.get("score_threshold"))
        counting = evaluation.counting_error(confidence)
        outcomes[name] = Outcome(setting, evaluation.metrics(), seconds, *counting, evaluation)
    notify_of_cap({name: each.evaluation.detections for name, each in outcomes.items()})
    return outcomes
