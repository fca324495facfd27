"""The few steps that differ between NumPy and torch. Code that serves both takes a `Library`."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy array or a tensor; as an argument, also nested lists


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported torch
    return torch is not None and isinstance(value, torch.Tensor)


class Library:
    """NumPy on the host. `_torch.TensorLibrary` is its counterpart on a device."""

    xp: Any = np

    def convert(self, name: str, value: Any) -> Array:
        if is_tensor(value):
            import crowdnms._torch as _torch

            _torch.check_device(name, value, "cpu")
            return _torch.to_numpy(name, value)
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"{name} is not a regular array of numbers: {error}") from None
        if array.dtype.kind not in "biuf":
            found = f"dtype {array.dtype}" if array.ndim else repr(value)[:80]
            raise TypeError(f"{name} must hold real numbers, got {found}")
        return array

    def deliver(self, array: Array) -> Array:
        """Put a result where the caller's boxes are."""
        return array

    def same_shape(self, shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
        return shape == other

    def kind(self, array: Array) -> str:
        """'f' for floats, 'b' for booleans, and 'i' or 'u' for integers."""
        return array.dtype.kind

    def cast(self, array: Array, dtype: Any) -> Array:
        """Return `array` in `dtype`, contiguous and aligned, with a copy only where needed."""
        if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
            return array
        with np.errstate(all="ignore"):  # what overflows is reported as a bad value
            return array.astype(dtype, order="C")

    def take_rows(self, array: Array, rows: Array) -> Array:
        """Each image's `rows`, [K] or [B, K], of an array [N, ...] or [B, N, ...]."""
        if rows.ndim == 1:  # `take` is faster, but would first copy all of a view
            return array.take(rows, axis=0) if array.flags.c_contiguous else array[rows]
        if len(rows) == 1:
            return array.take(rows[0], axis=1) if array.flags.c_contiguous else array[:, rows[0]]
        return array[np.arange(len(array))[:, None], rows]

    def full(self, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
        array = np.empty(shape, dtype)  # np.full takes three times as long
        array.fill(value)
        return array

    def is_tracing(self) -> bool:
        """Whether calls are being recorded into a graph, and so cannot look at values."""
        return False


NUMPY = Library()


def library_of(boxes: Any) -> Library:
    if is_tensor(boxes):
        import crowdnms._torch as _torch

        return _torch.TensorLibrary(boxes.device)
    return NUMPY
