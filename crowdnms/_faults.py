"""Which values are bad, and the error for the first of them. Backends only flag one."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from . import _core
from ._arrays import NUMPY, Array, Library
from ._geometry import sides, to_xyxy
from ._inputs import Columns, cast_columns, not_whole
from ._options import BOX_FORMATS, HARD, Rule, real_number

NEEDS_PROBABILITIES = "{} needs scores of at least 0. Apply a sigmoid to logits"


def _faults(library: Library, shaped: Columns, rule: Rule) -> Iterator[tuple[str, Array, str]]:
    """Yield (a column's name, its bad rows, what is wrong with them)."""
    xp = library.xp
    cast = cast_columns(library, shaped._replace(classes=None, thresholds=None))
    dtype = str(cast.boxes.dtype).removeprefix("torch.")
    for name, column in cast._asdict().items():
        if column is not None:
            finite = xp.isfinite(column)
            finite = finite.all(-1) if column.ndim == cast.boxes.ndim else finite
            yield name, ~finite, f"values must be finite in {dtype}"

    box_format = BOX_FORMATS[rule.box_format]
    width, height = sides(to_xyxy(cast.boxes, box_format, xp))
    if rule.allow_inverted:
        width, height = width.clip(0), height.clip(0)
    inverted = "x2 < x1 or y2 < y1" if box_format == "xyxy" else "its width or height is negative"
    yield "boxes", (width < 0) | (height < 0), f"{inverted}. Is box_format={box_format!r} right?"
    too_large = ~(width * height <= xp.finfo(width.dtype).max / 2)
    yield "boxes", too_large, f"its area is too large for {dtype}"
    if rule.kind != HARD:
        yield "scores", cast.scores < 0, NEEDS_PROBABILITIES.format("rescoring")
    if cast.density is not None:
        yield "density", cast.density > 1, "a density is an IoU, so it is at most 1"
    if cast.angles is not None:
        cause = f"an angle is in radians, within ±{_core.MAX_ANGLE}. For degrees, use np.radians"
        yield "angles", abs(cast.angles) > _core.MAX_ANGLE, cause
    if shaped.classes is not None and library.kind(shaped.classes) == "f":
        yield (
            "classes",
            not_whole(library, shaped.classes),
            "labels must be whole numbers within int64",
        )


def check_thresholds(thresholds: Any, rule: Rule) -> None:
    """postprocess's, for each class, on the host. The rule has the lowest one allowed."""
    values = NUMPY.convert("score_threshold", thresholds)
    for label in np.flatnonzero(~(values >= rule.score_floor))[:1]:
        real_number(f"score_threshold[{label}]", values[label].item(), rule.score_floor)


def bad_rows(library: Library, shaped: Columns, rule: Rule) -> Array:
    with np.errstate(all="ignore"):
        bad = functools.reduce(operator.or_, (fault[1] for fault in _faults(library, shaped, rule)))
    return bad if shaped.scores is None else bad & (shaped.scores != -math.inf)


def raise_bad_value(
    library: Library, shaped: Columns, rule: Rule, anchors: Array = None, **names: str
) -> NoReturn:
    """`anchors` holds the caller's number for each row, and `names` its name for a column."""
    rows = library.xp.argwhere(bad_rows(library, shaped, rule))
    if len(rows) == 0:
        raise RuntimeError("the input changed while crowdnms was reading it")
    row = tuple(rows[0].tolist())
    with np.errstate(all="ignore"):
        field, _, cause = next(f for f in _faults(library, shaped, rule) if f[1][row])
    name, column = names.get(field, field), getattr(shaped, field)
    if isinstance(column, float):
        raise ValueError(f"{name} is {column}: {cause}")
    values = ", ".join(f"{value:.8g}" for value in column[row].reshape(-1).tolist())
    shown = f"[{values}]" if "," in values else values
    place = list(row) if anchors is None else [*row[:-1], int(anchors[row])]
    raise ValueError(f"{name}{place} is {shown}: {cause}")
