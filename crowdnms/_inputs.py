"""Brings a call's arrays to the one shape and dtype that backends take."""

import math
from typing import Any, NamedTuple

import numpy as np

from . import _core
from ._arrays import Array, Library
from ._options import real_number

Names = tuple[str | None, ...]


class Columns(NamedTuple):
    """[N, ...] or [B, N, ...] arrays. `extra` is MA's count or NOH's nearby."""

    boxes: Array
    scores: Array
    density: Array = None
    extra: Array = None
    classes: Array = None


def arithmetic_dtype(library: Library, boxes: Array, scores: Array = None) -> Any:
    def is_double(array: Array) -> bool:
        return array is not None and array.dtype.itemsize >= 8 and library.kind(array) == "f"

    wide = library.kind(boxes) != "f" or is_double(boxes) or is_double(scores)
    return library.xp.float64 if wide else library.xp.float32


def shape_boxes(library: Library, name: str, boxes: Any, batch: bool = True) -> Array:
    """With `batch=False` the rows are a flat table, perhaps of many images."""
    boxes = library.convert(name, boxes)
    if library.kind(boxes) == "b":
        raise TypeError(f"{name} must hold real numbers, got booleans")
    if boxes.ndim == 1 and boxes.shape[0] == 0:
        return boxes.reshape(0, 4)
    if boxes.ndim not in (2, 2 + batch) or boxes.shape[-1] != 4:
        wanted = "[N, 4] or [B, N, 4]" if batch else "[N, 4]"
        raise ValueError(f"{name} must have shape {wanted}, got {list(boxes.shape)}")
    if batch and not library.is_tracing() and boxes.shape[-2] > _core.MAX_BOXES:
        raise ValueError(
            f"{name} has {boxes.shape[-2]:,} rows in one image; the limit is {_core.MAX_BOXES:,}"
        )
    return boxes


def shape_column(library: Library, name: str, column: Any, rows: tuple[int, ...]) -> Array:
    """Return `column` with shape `rows`, or `rows + (4,)` for nearby; a constant stays as it is."""
    may_be_constant = name in ("density", "count")
    if may_be_constant and isinstance(column, int | float | np.integer | np.floating):
        # A NaN is left to the check of values. The sum makes a bool a number.
        return math.nan if column != column else real_number(name, column + 0)
    column = library.convert(name, column)
    wanted = (*rows, 4) if name == "nearby" else rows
    if library.same_shape(column.shape, wanted):
        return column
    if column.ndim == 0 and may_be_constant:
        return library.xp.broadcast_to(column, wanted)
    is_upright = name != "nearby" and library.same_shape(column.shape, (*rows, 1))
    if is_upright or (column.shape == (0,) and 0 in rows):
        return column.reshape(wanted)
    raise ValueError(
        f"{name} must have shape {list(wanted)} to match boxes, got {list(column.shape)}"
    )


def shape_columns(library: Library, given: Columns, names: Names) -> Columns:
    """Check types and shapes. Values keep their own dtype, for error messages to show."""
    boxes = shape_boxes(library, "boxes", given.boxes)
    rows = tuple(boxes.shape[:-1])
    shaped = [
        None
        if name is None or (column is None and name in ("classes", "idxs"))
        else shape_column(library, name, column, rows)
        for name, column in zip(names[1:], given[1:], strict=True)
    ]
    return Columns(boxes, *shaped)


def not_whole(library: Library, classes: Array) -> Array:
    """Which of these float labels are not int64 values."""
    return library.cast(classes, library.xp.int64) != classes


def cast_columns(library: Library, shaped: Columns) -> Columns:
    xp = library.xp
    dtype = arithmetic_dtype(library, shaped.boxes, shaped.scores)
    scores: Array = None if shaped.scores is None else library.cast(shaped.scores, dtype)

    def cast_attribute(column: Any) -> Array:
        if isinstance(column, float):  # filled in place, so that a GPU needs no copy from the host
            fits = not abs(column) > float(xp.finfo(dtype).max)
            return library.full(scores.shape, column if fits else math.inf, dtype)
        return None if column is None else library.cast(column, dtype)

    boxes, classes = library.cast(shaped.boxes, dtype), shaped.classes
    if classes is not None:
        if library.kind(classes) == "f":
            # Backends see only integers, so a bad label is flagged by spoiling its box.
            spoiled = xp.where(not_whole(library, classes)[..., None], math.nan, boxes)
            boxes = library.cast(spoiled, dtype)
        classes = library.cast(classes, xp.int64)
    return Columns(
        boxes, scores, cast_attribute(shaped.density), cast_attribute(shaped.extra), classes
    )
