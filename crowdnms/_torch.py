"""Runs a call on tensors. Only a call with a tensor imports this."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _core, _host, _host_shapes
from ._arrays import NUMPY, Array, Library, check_tensor, is_traced, to_numpy
from ._faults import check_thresholds
from ._gpu import has_kernels, launch
from ._inputs import Columns, arithmetic_dtype, fill_constant, shape_columns, shape_head
from ._options import HARD, METRICS, Labelling, Options

_core.accept_tensors(Tensor)
_CPU = torch.device("cpu")
_FLOATS = {torch.float32, torch.float16, torch.bfloat16}
_USUAL = _FLOATS | {torch.int64, torch.int32}
# Below this threshold the overlapping boxes of a rescoring run all depend on each other.
_LEAST_PARALLEL_GATE = 0.25
_MOST_PIXELS_AT_ONCE = 2**26  # of masks, as floats on their device
_MOST_SCORES_TO_COPY = 2**21  # of a head, to the host


def _to_device(array: Array, device: torch.device) -> Tensor:
    tensor = array if isinstance(array, Tensor) else torch.from_numpy(array)
    if device.type == "mps" and tensor.dtype == torch.float64:  # MPS has no float64
        tensor = tensor.float()
    return tensor if tensor.device == device else tensor.to(device)


class TensorLibrary(Library):
    xp: Any = torch

    def __init__(self, boxes: Tensor) -> None:
        self.home, self.is_tracing = boxes.device, is_traced(boxes)
        # A device without kernels computes on the CPU, and may lack float64.
        self.is_at_home = boxes.is_cuda or boxes.is_cpu or self.is_tracing
        self.device = self.home if self.is_at_home else torch.device("cpu")

    def convert(self, name: str, value: Any) -> Array:
        if not isinstance(value, Tensor):
            array = NUMPY.convert(name, value)
            return _to_device(array.astype(array.dtype.newbyteorder("=")), self.device)
        check_tensor(name, value, self.home)
        value = value.detach() if value.requires_grad else value
        return value if self.is_at_home else value.to(self.device)

    def deliver(self, array: Array) -> Array:
        return _to_device(array, self.home)

    def same_shape(self, shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
        if not self.is_tracing or len(shape) != len(other):
            return shape == other
        for size, other_size in zip(shape, other, strict=True):
            torch._check(size == other_size)  # after a filter, sizes are known only at run time
        return True

    def kind(self, array: Array) -> str:
        return "f" if array.is_floating_point() else "b" if array.dtype == torch.bool else "i"

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.to(dtype).contiguous()

    def take_rows(self, array: Array, rows: Array) -> Array:
        if rows.ndim == 1:
            return array[rows]
        return array[torch.arange(array.shape[0], device=self.device)[:, None], rows]

    def full(self, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
        return torch.full(shape, value, dtype=dtype, device=self.device)


def _copy_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """In one copy, since each copy between a GPU and the host waits."""
    parts = [each.detach().resolve_neg().reshape(-1).contiguous() for each in tensors]
    # `contiguous` leaves any stride to a single element.
    parts = [part.as_strided(part.shape, (1,)).view(torch.uint8) for part in parts]
    moved = torch.cat(parts).to(device)
    # Copies again, since results that shared their memory could not be saved or compiled.
    pieces = torch.ops.aten.split_with_sizes_copy(moved, [len(part) for part in parts])
    return [new.view(old.dtype).view(old.shape) for new, old in zip(pieces, tensors, strict=True)]


def _on_host(function: Callable[..., Any], given: Columns, options: Options, *more: Any) -> Any:
    """Call a function of `_host` on tensors, by way of copies unless they are on the CPU."""
    device, is_cuda = given.boxes.device, given.boxes.is_cuda
    names = {"classes": options.classes_name, "thresholds": "score_threshold"}
    columns = {names.get(field, field): each for field, each in given._asdict().items()}
    tensors = {name: each for name, each in columns.items() if isinstance(each, Tensor)}
    for name, tensor in tensors.items():
        check_tensor(name, tensor, device)
    if is_cuda:
        tensors.update(zip(tensors, _copy_together([*tensors.values()], _CPU), strict=True))
    columns |= {name: to_numpy(name, each, each.device) for name, each in tensors.items()}
    if options.backend == "triton":  # the kernels have flagged a bad value
        options = options._replace(backend=None, direct=True)
    result = function(Columns._make(columns.values()), options, *more)
    if result and is_cuda:
        return tuple(_copy_together([torch.from_numpy(array) for array in result], device))
    return result and tuple([_to_device(array, device) for array in result])


def _is_usual(given: Columns, options: Options) -> bool:
    """Whether the kernels can take these as they are. The full checks would take three times as
    long, and they word the error."""
    boxes = given.boxes
    shape, device = boxes.shape, boxes.device
    is_one_image = len(shape) == 2 and shape[1] == 4 and shape[0] <= _core.MAX_BOXES
    if not is_one_image or boxes.dtype not in _FLOATS:
        return False
    rows = (shape[0],)
    wanted = [(boxes, shape), (given.scores, rows)]
    for name in options.attributes:
        wanted.append((getattr(given, name), shape if name == "nearby" else rows))
    if given.classes is not None:
        wanted.append((given.classes, rows))
    if given.angles is not None:
        wanted.append((given.angles, rows))
    for column, own_shape in wanted:
        if type(column) is not Tensor or column.shape != own_shape or column.device != device:
            return False
        if column.dtype not in _USUAL or column.layout is not torch.strided or column.is_neg():
            return False
    return True


def _for_kernels(
    shape: Callable[..., Columns], given: Columns, options: Options
) -> tuple[Columns, torch.dtype]:
    """The kernels read any strides, and all but the rarest dtypes."""
    library = TensorLibrary(given.boxes)
    shaped = shape(library, given, options)
    dtype = arithmetic_dtype(library, shaped.boxes, shaped.scores)

    def readable(column: Any) -> Any:
        if isinstance(column, float):
            rows = shaped.scores.shape[: -1 if shape is shape_head else None]
            return fill_constant(library, column, rows, dtype)
        is_odd = column.is_neg() or (column.itemsize == 1 and column.is_floating_point())
        return column.to(dtype).resolve_neg() if is_odd else column

    return Columns._make([None if each is None else readable(each) for each in shaped]), dtype


def _is_sequential(options: Options) -> bool:
    """Whether the host is quicker for one image, and the caller has left the choice to us."""
    rule = options.rules[8]
    return rule.kind != HARD and rule.gate < _LEAST_PARALLEL_GATE and options.backend is None


def suppress(given: Columns, options: Options) -> tuple[Tensor, ...]:
    boxes = given.boxes
    if not has_kernels(boxes, options.backend):
        return _on_host(_host.suppress, given, options)
    if _is_sequential(options):
        may_wait = boxes.ndim == 2 or options.rules[8].check_values
        if may_wait and math.prod(boxes.shape[:-2]) == 1:
            return _on_host(_host.suppress, given, options)
    if _is_usual(given, options):
        columns, dtype = given, torch.float32
    else:
        columns, dtype = _for_kernels(shape_columns, given, options)
    rule = options.rules[dtype.itemsize]
    result = launch("suppress", options.backend, columns, rule, dtype, options.max_detections)
    return result or _on_host(_host.suppress, given, options)


def detect(given: Columns, options: Options, labelling: Labelling) -> tuple[Tensor, ...]:
    if not has_kernels(given.boxes, options.backend):
        return _on_host(_host.detect, given, options, labelling)
    columns, dtype = _for_kernels(shape_head, given, options)
    scores, rule, cap = columns.scores, options.rules[dtype.itemsize], options.max_detections
    if isinstance(given.thresholds, Tensor):  # the kernels check only those that they use
        check_thresholds(given.thresholds.tolist() if rule.check_values else [], rule)
    elif given.thresholds is not None:
        check_thresholds(given.thresholds, rule)
    if _is_sequential(options) and scores.numel() <= _MOST_SCORES_TO_COPY:
        may_wait = scores.ndim == 2 or rule.check_values or cap is None
        if may_wait and math.prod(scores.shape[:-2]) == 1:
            return _on_host(_host.detect, given, options, labelling)
    result = launch("detect", options.backend, columns, rule, dtype, cap, labelling)
    return result or _on_host(_host.detect, given, options, labelling)


def _refuse_tracing(name: str) -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError(f"{name} cannot be traced: the trace would hold this call's result")


def describe(cast: Columns, options: Options) -> Any:
    _refuse_tracing("crowd_attributes")
    rule = options.rules[cast.boxes.itemsize]
    result = has_kernels(cast.boxes, None) and launch("describe", None, cast, rule)
    return result or _on_host(_host.describe, cast, options)


def merge(given: Columns, options: Options, mode: str) -> tuple[Tensor, ...]:
    _refuse_tracing("merge_boxes")
    return _on_host(_host.merge, given, options, mode)


def _mask_overlaps(masks: Tensor, metric: str) -> Tensor:
    """[N, N] in float64, on the masks' device. Sums of up to 2²⁴ pixels are exact in float32."""
    pixels = masks.flatten(1)
    shared = pixels.new_zeros((len(masks), len(masks)), dtype=torch.int64)
    step = min(max(_MOST_PIXELS_AT_ONCE // max(len(masks), 1), 1), 2**24)
    with torch.autocast(masks.device.type, enabled=False):
        for part in pixels.split(step, dim=1):
            ones = (part != 0).float()
            shared += (ones @ ones.T).long()
    shared = shared.cpu().double()
    own, other = shared.diagonal()[:, None], shared.diagonal()
    return shared / (own.minimum(other) if metric == "ios" else own + other - shared).clamp(min=1)


def suppress_shapes(shapes: dict[str, Any], given: Columns, options: Options) -> tuple[Tensor, ...]:
    name, first = next(iter(shapes.items()))
    _refuse_tracing(f"NMS on {name}")

    def on_host(own_name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not value.is_cpu and value.device != first.device:
            raise ValueError(f"{own_name} is on {value.device}, but {name} is on {first.device}")
        return to_numpy(own_name, value, value.device)

    columns = Columns._make(map(on_host, Columns._fields, given))
    if name == "masks" and not first.is_cpu:  # their overlaps are far less to copy
        masks = _host_shapes.shape_shapes(TensorLibrary(first), name, first)
        overlaps = _mask_overlaps(masks, METRICS[options.rules[8].metric]).numpy()
        dtype = arithmetic_dtype(NUMPY, np.float32(0), NUMPY.convert("scores", columns.scores))
        shapes = {"overlaps": overlaps.astype(dtype)}
    shapes = {own_name: on_host(own_name, value) for own_name, value in shapes.items()}
    result = _host_shapes.suppress_shapes(shapes, columns, options)
    return tuple([_to_device(array, first.device) for array in result])
