"""The custom operators that torch.compile and torch.export record.

Calls use them by themselves. Import this module only to load a saved export in a fresh process.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from ._dispatch import NMSResult
from ._inputs import arithmetic_dtype
from ._options import check_options
from ._postprocess import Detected
from ._torch import TensorLibrary, has_kernels, suppress_now

_HAS_KERNELS = torch.cuda.is_available() and has_kernels()
_SCHEMA = (
    "(Tensor boxes, Tensor scores, Tensor? density, Tensor? extra, Tensor? classes, str method, "
    "float iou_threshold, float? score_threshold, int? max_detections, str box_format, "
    "str? backend, bool check_values, str decay, float[] parameters) -> (Tensor, Tensor)"
)


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    # All checks happen in here, where they put no guard on a dynamic shape.
    indices, scores = suppress_now(arguments[:5], check_options(*arguments[5:-1], *arguments[-1]))
    return indices.detach(), scores.detach()


def _fake(boxes: Tensor, scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    max_detections = arguments[6]
    if boxes.ndim == 3:
        shape = [boxes.shape[0], boxes.shape[1] if max_detections is None else max_detections]
    else:
        shape = [torch.library.get_ctx().new_dynamic_size()]
    dtype = arithmetic_dtype(TensorLibrary(boxes.device), boxes, scores)
    return boxes.new_empty(shape, dtype=torch.int64), boxes.new_empty(shape, dtype=dtype)


def _define(name: str, *tags: torch.Tag) -> None:
    torch.library.define(name, _SCHEMA, tags=(torch.Tag.pt2_compliant_tag, *tags))
    torch.library.impl(name, "default", _run)
    torch.library.register_fake(name, _fake)
    # The outputs carry no gradient, so autograd has nothing to record.
    torch.library.impl(name, "Autograd", torch.library.fallthrough_kernel)


_define("crowdnms::suppress", torch.Tag.cudagraph_unsafe)
_define("crowdnms::suppress_without_waiting")  # a batch with check_values=False
_register_namedtuple(NMSResult, serialized_type_name="crowdnms.NMSResult")
_register_namedtuple(Detected, serialized_type_name="crowdnms.Detected")


def _as_tensor(value: Any, boxes: Tensor) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value if value is None else value.detach()
    if isinstance(value, int | float):
        return boxes.new_full((), value, dtype=torch.float32 if boxes.is_mps else torch.float64)
    return torch.as_tensor(np.asarray(value), device=boxes.device)


@torch.compiler.disable(reason="a crowdnms option is not a plain Python value")
def _outside_the_graph(columns: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    return suppress_now(columns, check_options(*given))


def record(columns: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """Put one call into the graph that is being traced."""
    boxes, (backend, check_values), parameters = columns[0], given[5:7], given[8:]
    if given[0] == "noh" and parameters[-1] is None:  # no rescue
        parameters = parameters[:-1]
    numbers = given[1], *parameters, *(value for value in given[2:4] if value is not None)
    if not all(isinstance(value, int | float | torch.SymInt | torch.SymFloat) for value in numbers):
        if torch.compiler.is_exporting():
            raise TypeError(f"an exported call's options must be Python numbers, got {numbers}")
        return _outside_the_graph(columns, given)
    stays_on_device = _HAS_KERNELS and backend in (None, "triton")
    waits = check_values or boxes.ndim != 3 or not stays_on_device
    operator = torch.ops.crowdnms.suppress if waits else torch.ops.crowdnms.suppress_without_waiting
    tensors = [_as_tensor(column, boxes) for column in columns]
    return operator(*tensors, *given[:8], [value * 1.0 for value in parameters])
