"""Runs a call on tensors. Only a call with a tensor imports this."""

import functools
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, from_numpy
from torch.compiler import is_compiling

from . import _core, _host
from ._arrays import NUMPY, Array, Library
from ._dispatch import NMSResult, new_tuple
from ._faults import raise_bad_value
from ._inputs import Columns, cast_columns, shape_columns
from ._options import Options, check_options


def _is_tracing() -> bool:
    return is_compiling() or torch._C._is_tracing()


def check_device(name: str, tensor: Tensor, device: torch.device | str) -> None:
    if not (tensor.is_cpu if device == "cpu" else tensor.device == device):
        raise ValueError(f"{name} is on {tensor.device}, but boxes is on {device}")


def _check_type(name: str, tensor: Tensor) -> None:
    if tensor.is_complex() or tensor.is_quantized or tensor.layout != torch.strided:
        found = f"{tensor.dtype} in {tensor.layout}"
        raise TypeError(f"{name} must be a dense tensor of real numbers, got {found}")


def to_numpy(name: str, tensor: Tensor) -> Array:
    _check_type(name, tensor)
    if tensor.is_floating_point() and tensor.itemsize < 4:  # NumPy has no bfloat16
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _to_device(array: Array, device: torch.device) -> Tensor:
    tensor = array if isinstance(array, Tensor) else from_numpy(array)
    if device.type == "mps" and tensor.dtype == torch.float64:  # MPS has no float64
        tensor = tensor.float()
    return tensor.to(device)


class TensorLibrary(Library):
    xp: Any = torch

    def __init__(self, device: torch.device) -> None:
        self.home = device
        # A device without kernels computes on the CPU, and may lack float64.
        self.device = device if device.type == "cuda" or self.is_tracing() else torch.device("cpu")

    def convert(self, name: str, value: Any) -> Array:
        if not isinstance(value, Tensor):
            array = NUMPY.convert(name, value)
            return _to_device(array.astype(array.dtype.newbyteorder("=")), self.device)
        check_device(name, value, self.home)
        _check_type(name, value)
        return value.detach().to(self.device)

    def deliver(self, array: Array) -> Array:
        return _to_device(array, self.home)

    def same_shape(self, shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
        if not self.is_tracing() or len(shape) != len(other):
            return tuple(shape) == tuple(other)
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

    def is_tracing(self) -> bool:
        return _is_tracing()


@functools.cache
def _import_kernels() -> ModuleType | None:
    try:
        import triton.knobs  # noqa: F401  a Triton without this is too old
    except ImportError:
        return None
    from crowdnms.kernels import launch

    return launch


@functools.cache
def _warn_of_missing_triton() -> None:
    warnings.warn(
        "Triton is not installed or too old, so crowdnms copies GPU tensors to the CPU and back. "
        "The results are the same.",
        stacklevel=2,
    )


def has_kernels() -> bool:
    return _import_kernels() is not None


def _kernels_for(boxes: Tensor, backend: str | None) -> Any:
    """The Triton backend, if this call should use it."""
    if backend == "triton":
        kernels = _import_kernels()
        if kernels is None:
            raise ImportError("backend='triton' needs Triton, which comes with torch's GPU builds")
        if not boxes.is_cuda and not kernels.INTERPRETED:
            raise ValueError(f"backend='triton' needs a GPU, but boxes is on {boxes.device}")
        return kernels
    if backend is not None or not boxes.is_cuda:
        return None
    if _import_kernels() is None:
        _warn_of_missing_triton()
    return _import_kernels()


def suppress(columns: tuple[Any, ...], given: tuple[Any, ...]) -> NMSResult:
    if _is_tracing():
        import crowdnms.ops as ops

        return NMSResult(*ops.record(columns, given))
    return new_tuple(NMSResult, suppress_now(columns, check_options(*given)))


def suppress_now(columns: tuple[Any, ...], options: Options) -> tuple[Tensor, Tensor]:
    boxes, scores, density, extra, classes = columns
    if options.direct and boxes.is_cpu:
        try:  # spelled out, since a loop would add a tenth to a small call
            result = _core.suppress(
                options.plan,
                boxes.numpy(),
                scores.numpy(),
                density.numpy() if type(density) is Tensor else density,
                extra.numpy() if type(extra) is Tensor else extra,
                None if classes is None else classes.numpy(),
            )
        except (RuntimeError, TypeError, AttributeError):  # a gradient, bfloat16, a list
            result = None
        if result:
            return from_numpy(result[0]), from_numpy(result[1])

    if kernels := _kernels_for(boxes, options.backend):
        library = TensorLibrary(boxes.device)
        shaped = shape_columns(library, Columns(*columns), options.columns)
        cast = cast_columns(library, shaped)
        rule = options.rules[cast.boxes.itemsize]
        return kernels.suppress(cast, rule, options.max_detections) or raise_bad_value(
            library, shaped, rule, options.columns
        )

    arrays = list(columns)
    for position, (name, column) in enumerate(zip(options.columns, columns, strict=True)):
        if name and isinstance(column, Tensor):
            check_device(name, column, boxes.device)
            arrays[position] = to_numpy(name, column)
    indices, scores = _host.suppress(Columns(*arrays), options)
    return _to_device(indices, boxes.device), _to_device(scores, boxes.device)


def describe(cast: Columns, options: Options) -> Any:
    """(density, count, partner) of checked tensors, or None if they hold a bad value."""
    if kernels := _kernels_for(cast.boxes, None):
        return kernels.describe(cast, options.rules[cast.boxes.itemsize])
    classes = None if cast.classes is None else cast.classes.numpy(force=True)
    result = _core.describe(options.plan, cast.boxes.numpy(force=True), classes)
    return result and tuple(_to_device(array, cast.boxes.device) for array in result)
