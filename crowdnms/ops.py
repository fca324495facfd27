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
from ._torch import TensorLibrary, suppress_now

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
        return boxes.new_full((), value, dtype=torch.float64)
    return torch.as_tensor(np.asarray(value), device=boxes.device)


def record(columns: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """Put one call into the graph that is being traced."""
    boxes, check_values = columns[0], given[6]
    tensors = [_as_tensor(column, boxes) for column in columns]
    parameters = [
        value * 1.0 for value in given[8:] if value is not None
    ]  # only the last can be None
    waits = check_values or boxes.ndim != 3
    operator = torch.ops.crowdnms.suppress if waits else torch.ops.crowdnms.suppress_without_waiting
    return operator(*tensors, *given[:8], parameters)
