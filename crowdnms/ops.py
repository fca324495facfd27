"""The custom operators that torch.compile, torch.export and torch.onnx.export record.

Calls use them by themselves. Import this module only to load a saved export in a fresh process.
Saved exports hold these schemas, so they never change.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils._pytree import _register_namedtuple

from . import _torch
from ._gpu import obstacle
from ._inputs import Columns, arithmetic_dtype
from ._options import (
    METRICS,
    WITH_DROP_IN,
    Labelling,
    Options,
    Setting,
    check_options,
    check_setting,
    check_sigma_is_read,
    one_of,
)
from ._results import Detected, NMSResult

# `extra` is MA's count or NOH's nearby. `parameters` holds the numbers of `Method.options`.
_COLUMNS = "Tensor boxes, Tensor scores, Tensor? density, Tensor? extra"
_OPTIONS = (
    "str method, float iou_threshold, float? score_threshold, int? max_detections, "
    "str box_format, str? backend, bool check_values, str decay, float[] parameters"
)
_NUMBERS = int, float, torch.SymInt, torch.SymFloat  # torch 2.9 cannot trace a union
_SUPPRESS = f"{_COLUMNS}, Tensor? classes, {_OPTIONS}"
_DETECT = f"{_COLUMNS}, bool multi_label, bool class_agnostic, {_OPTIONS}"


def _read_call(
    boxes: Tensor,
    scores: Tensor,
    density: Tensor | None,
    extra: Tensor | None,
    method: str,
    parameters: list[float],
    angles: Tensor | None = None,
    thresholds: Tensor | None = None,
    **given: Any,
) -> tuple[Columns, Options]:
    """All checks happen inside an operator, where they put no guard on a dynamic shape."""
    facts = WITH_DROP_IN[method]
    given.update(zip(facts.options, parameters, strict=False))
    if "metric" in given:
        given["metric"] = METRICS[int(given["metric"])]
    if given["decay"] != "gaussian":  # the first exports could hold a sigma that nothing reads
        given.pop("sigma", None)
    attributes = dict(zip(facts.attributes, (density, extra), strict=False))
    columns = Columns(boxes, scores, angles=angles, thresholds=thresholds, **attributes)
    return columns, check_options(method, **given)


def _suppress(classes: Tensor | None, **call: Any) -> tuple[Tensor, ...]:
    columns, options = _read_call(**call)
    return _torch.suppress(columns._replace(classes=classes), options)


def _detect(multi_label: bool, class_agnostic: bool, **call: Any) -> tuple[Tensor, ...]:
    columns, options = _read_call(**call)
    return _torch.detect(columns, options, Labelling(multi_label, class_agnostic))


def _fake_outputs(boxes: Tensor, scores: Tensor, batch: Any, width: Any) -> tuple[Tensor, Tensor]:
    shape = [*batch, torch.library.get_ctx().new_dynamic_size() if width is None else width]
    dtype = arithmetic_dtype(_torch.TensorLibrary(boxes), boxes, scores)
    return boxes.new_empty(shape, dtype=torch.int64), boxes.new_empty(shape, dtype=dtype)


def _fake_suppress(boxes: Tensor, scores: Tensor, max_detections: Any, **_: Any) -> Any:
    if boxes.ndim != 3:
        return _fake_outputs(boxes, scores, (), None)
    width = boxes.shape[1] if max_detections is None else max_detections
    return _fake_outputs(boxes, scores, boxes.shape[:1], width)


def _fake_detect(boxes: Tensor, scores: Tensor, max_detections: Any, **_: Any) -> Any:
    batch = scores.shape[:-2]
    indices, scores = _fake_outputs(boxes, scores, batch, max_detections if batch else None)
    return scores.new_empty([*scores.shape, 4]), scores, torch.empty_like(indices), indices


def _read_for_onnx(
    classes: Any = None, multi_label: Any = None, class_agnostic: Any = None, **call: Any
) -> tuple[dict[str, Any], Options, Labelling | None]:
    columns, options = _read_call(**call)
    given = {n: c for n, c in columns._replace(classes=classes)._asdict().items() if c is not None}
    return given, options, None if multi_label is None else Labelling(multi_label, class_agnostic)


def _offer_to_onnx(name: str) -> None:
    if torch.onnx.is_in_onnx_export():
        from .onnx.exporters import teach_the_running_exporter

        teach_the_running_exporter(getattr(torch.ops.crowdnms, name).default, _read_for_onnx)


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    names = [argument.name for argument in torch._C.parse_schema(name + schema).arguments]

    def by_name(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: function(**dict(zip(names, arguments, strict=True)))

    def traced(own: str, *arguments: Any) -> Any:
        _offer_to_onnx(own.partition("::")[2])  # here, since even a finished export is traced again
        return by_name(fake)(*arguments)

    # The second is for a batch of fixed width with check_values=False.
    for own, tags in ((name, [torch.Tag.cudagraph_unsafe]), (f"{name}_without_waiting", [])):
        torch.library.define(own, schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        torch.library.impl(own, "default", torch.compiler.disable(by_name(real)))
        torch.library.register_fake(own, functools.partial(traced, own))
        # The outputs carry no gradient, so autograd has nothing to record.
        torch.library.impl(own, "Autograd", torch.library.fallthrough_kernel)


# A call with angles or thresholds takes an operator of its own, since a schema cannot grow.
for _suffix, _more in (("", ""), ("_extended", ", Tensor? angles, Tensor? thresholds")):
    _schema = f"({_SUPPRESS}{_more}) -> (Tensor, Tensor)"
    _define(f"crowdnms::suppress{_suffix}", _schema, _suppress, _fake_suppress)
    _schema = f"({_DETECT}{_more}) -> (Tensor, Tensor, Tensor, Tensor)"
    _define(f"crowdnms::detect{_suffix}", _schema, _detect, _fake_detect)
_register_namedtuple(NMSResult, serialized_type_name="crowdnms.NMSResult")
_register_namedtuple(Detected, serialized_type_name="crowdnms.Detected")


def _as_tensor(value: Any, boxes: Tensor) -> Any:
    if value is None or isinstance(value, Tensor):
        return value if value is None else value.detach()
    if isinstance(value, (int, float)):
        return boxes.new_full((), value, dtype=torch.float32 if boxes.is_mps else torch.float64)
    return torch.as_tensor(np.asarray(value), device=boxes.device)


@torch.compiler.disable(reason="a crowdnms option is not a plain Python value")
def _outside_the_graph(method: str, columns: Columns, given: Any, labelling: Any) -> Any:
    options = check_options(method, **given)
    if labelling is None:
        return _torch.suppress(columns, options)
    return _torch.detect(columns, options, labelling)


@torch.compiler.disable(reason="NMS on masks, poses or overlaps has no operator")
def shapes_outside_the_graph(setting: Setting, shapes: dict[str, Any], columns: Columns) -> Any:
    return _torch.suppress_shapes(shapes, columns, check_setting(setting))


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # traced, it is always True in torch 2.8


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and obstacle(device) is None


def _is_scripting() -> bool:
    """Whether the trace is TorchScript's, as in the older ONNX exporter."""
    return not torch.compiler.is_compiling()


def record(
    method: str, columns: Columns, given: dict[str, Any], labelling: Labelling | None = None
) -> tuple[Tensor, ...]:
    """Put one call into the graph that is being traced; with a `labelling`, one to postprocess."""
    own = {name: given[name] for name in WITH_DROP_IN[method].options}
    if "metric" in own:
        own["metric"] = METRICS.index(one_of("metric", own["metric"], METRICS))
    if "rescue_weight" in own and own["rescue_weight"] is None:
        del own["rescue_weight"]
    optional = [given[n] for n in ("score_threshold", "max_detections") if given[n] is not None]
    numbers = given["iou_threshold"], *own.values(), *optional
    if not all(isinstance(value, _NUMBERS) for value in numbers):
        if _is_exporting() or _is_scripting():
            raise TypeError(f"an exported call's options must be Python numbers, got {numbers}")
        return _outside_the_graph(method, columns, given, labelling)
    if _is_exporting() and not all(map(has_static_value, numbers)):
        # The operator would hold the example's number, and the ONNX exporter drops the guard.
        raise TypeError("an exported call's options must be constants, not from a dynamic size")
    if "sigma" in own:
        check_sigma_is_read(given["decay"], own["sigma"])

    tensors = [_as_tensor(column, columns.boxes) for column in columns]
    boxes, scores, density, count, nearby, classes, angles, thresholds = tensors
    call = {
        name: value for name, value in given.items() if name not in WITH_DROP_IN[method].options
    }
    call.update(method=method, decay=given.get("decay", "hard"))
    call.update(parameters=[value * 1.0 for value in own.values()])
    call.update(density=density, extra=nearby if count is None else count)
    if labelling is None:
        name, is_fixed = "suppress", columns.boxes.ndim == 3
        call.update(classes=classes)
    else:
        name, is_fixed = "detect", scores.ndim == 3 and given["max_detections"] is not None
        call.update(multi_label=labelling.multi_label, class_agnostic=labelling.class_agnostic)
    if angles is not None or thresholds is not None:
        name += "_extended"
        call.update(angles=angles, thresholds=thresholds)
    never_waits = is_fixed and not given["check_values"] and given["backend"] in (None, "triton")
    if never_waits and _has_kernels(columns.boxes.device):
        name += "_without_waiting"
    if _is_scripting():  # which runs no fake kernel
        _offer_to_onnx(name)
    return getattr(torch.ops.crowdnms, name)(boxes, scores, **call)
