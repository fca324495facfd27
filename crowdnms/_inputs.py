"""Brings a call's arrays to the one shape and dtype that backends take."""

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np

from . import _core
from ._arrays import Array, Library
from ._options import Options, real_number


class Columns(NamedTuple):
    """[N, ...] or [B, N, ...] arrays, or None. `density` and `count` may be floats until cast."""

    boxes: Array
    scores: Array
    density: Array = None
    count: Array = None
    nearby: Array = None
    classes: Array = None
    angles: Array = None
    thresholds: Array = None  # postprocess's: [C] beside a head's scores, then one for each row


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
    if boxes.ndim not in ((2, 3) if batch else (2,)) or boxes.shape[-1] != 4:
        wanted = "[N, 4] or [B, N, 4]" if batch else "[N, 4]"
        raise ValueError(f"{name} must have shape {wanted}, got {list(boxes.shape)}")
    if batch and not library.is_tracing:
        check_count(boxes.shape[-2], name, "rows")
    return boxes


def check_count(count: int, name: str = "scores", what: str = "candidates") -> None:
    if count > _core.MAX_BOXES:
        raise ValueError(
            f"{name} has {count:,} {what} in one image; the limit is {_core.MAX_BOXES:,}"
        )


def refuse_batch(boxes: Array) -> NoReturn:
    shape = list(np.shape(boxes))
    raise ValueError(f"boxes must have shape [N, 4], got {shape}; greedy_nms takes a batch")


def _check_padding(rows: tuple[int, ...], cap: int | None) -> None:
    if len(rows) > 1 and cap is not None and rows[0] * (cap - rows[1]) > _core.MAX_PADDING:
        raise ValueError(
            f"max_detections is the width of a batch's result, and {cap:,} would pad it with over "
            f"{_core.MAX_PADDING:,} entries. Pass None for no limit"
        )


def shape_column(
    library: Library, name: str, column: Any, rows: tuple[int, ...], owner: str = "boxes"
) -> Array:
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
        f"{name} must have shape {list(wanted)} to match {owner}, got {list(column.shape)}"
    )


def _shape_attributes(
    library: Library, given: Columns, options: Options, rows: tuple[int, ...]
) -> dict[str, Array]:
    """And the angles."""
    names = options.attributes if given.angles is None else (*options.attributes, "angles")
    return {name: shape_column(library, name, getattr(given, name), rows) for name in names}


def shape_columns(
    library: Library, given: Columns, options: Options, has_scores: bool = True
) -> Columns:
    """Check types and shapes. Values keep their own dtype, for error messages to show."""
    boxes = shape_boxes(library, "boxes", given.boxes)
    if options.method == "drop_in" and boxes.ndim != 2:
        refuse_batch(boxes)
    rows, classes = tuple(boxes.shape[:-1]), given.classes
    scores = shape_column(library, "scores", given.scores, rows) if has_scores else None
    attributes = _shape_attributes(library, given, options, rows)
    if classes is not None:
        classes = shape_column(library, options.classes_name, classes, rows)
    _check_padding(rows, options.max_detections)
    return Columns(boxes, scores, classes=classes, thresholds=given.thresholds, **attributes)


def shape_head(library: Library, given: Columns, options: Options) -> Columns:
    """The same for postprocess. Scores come as [..., N, C]; boxes may have that axis C too."""
    boxes, scores = library.convert("boxes", given.boxes), library.convert("scores", given.scores)
    given_shape = scores.shape
    has_box_for_each_score = boxes.ndim > 2 and boxes.shape == (*scores.shape, 4)
    if has_box_for_each_score and boxes.ndim == 3:
        raise ValueError(
            f"scores of shape {list(scores.shape)} are ambiguous. For a batch with one class pass "
            "scores[..., None]; for one image with a box for each class, boxes[None] and "
            "scores[None]"
        )
    if boxes.ndim == 4 and not has_box_for_each_score:
        raise ValueError(
            f"boxes must have shape {[*scores.shape, 4]} to hold a box for each score, "
            f"got {list(boxes.shape)}"
        )
    if boxes.ndim == 4 and scores.shape[-1]:
        shared = shape_boxes(library, "boxes", boxes[..., 0, :])
    else:
        shared = shape_boxes(library, "boxes", boxes)
        boxes, scores = shared, scores[:, None] if scores.ndim == 1 else scores
    rows = tuple(shared.shape[:-1])
    if tuple(scores.shape[:-1]) != rows or scores.shape[-1] == 0:
        wanted = f"[{', '.join(map(str, rows))}, C]"
        raise ValueError(f"scores must have shape {wanted} to match boxes, got {list(given_shape)}")
    _check_padding(rows, options.max_detections)
    thresholds = given.thresholds
    if thresholds is not None:
        thresholds = library.convert("score_threshold", thresholds)
        if given_shape == (0,) and thresholds.ndim == 1 and len(thresholds):  # of any classes
            scores = scores.reshape(0, len(thresholds))
        if tuple(thresholds.shape) != (scores.shape[-1],) or library.kind(thresholds) == "b":
            raise ValueError(
                f"score_threshold must be a number, or {scores.shape[-1]} numbers, one for each "
                f"class; got {thresholds.dtype} of shape {list(thresholds.shape)}"
            )
    attributes = _shape_attributes(library, given, options, rows)
    return Columns(boxes, scores, thresholds=thresholds, **attributes)


def not_whole(library: Library, classes: Array) -> Array:
    """Which of these float labels are not int64 values."""
    return library.cast(classes, library.xp.int64) != classes


def fill_constant(library: Library, column: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """Filled in place, so that a GPU needs no copy from the host."""
    fits = not abs(column) > float(library.xp.finfo(dtype).max)
    return library.full(shape, column if fits else math.inf, dtype)


def cast_columns(library: Library, shaped: Columns) -> Columns:
    xp = library.xp
    dtype = arithmetic_dtype(library, shaped.boxes, shaped.scores)
    scores: Array = None if shaped.scores is None else library.cast(shaped.scores, dtype)

    def cast_attribute(column: Any) -> Array:
        if isinstance(column, float):
            return fill_constant(library, column, scores.shape, dtype)
        return None if column is None else library.cast(column, dtype)

    boxes, classes = library.cast(shaped.boxes, dtype), shaped.classes
    if classes is not None:
        if library.kind(classes) == "f":
            # C++ sees only integers, so a bad label is flagged by spoiling its box.
            spoiled = xp.where(not_whole(library, classes)[..., None], math.nan, boxes)
            boxes = library.cast(spoiled, dtype)
        classes = library.cast(classes, xp.int64)
    density, count, nearby = map(cast_attribute, (shaped.density, shaped.count, shaped.nearby))
    angles, thresholds = cast_attribute(shaped.angles), cast_attribute(shaped.thresholds)
    return Columns(boxes, scores, density, count, nearby, classes, angles, thresholds)
