"""What the readers share."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._arrays import Array
from ..._geometry import to_xyxy
from ..._io.notices import listing, notify
from ..categories import NO_CLASS, PEOPLE_ONLY, Categories
from ..labels import Labels

_COMMENT = re.compile(r"(^|\s)#.*")  # not a spreadsheet's #N/A


@dataclasses.dataclass(frozen=True)
class Request:
    """What is wanted of a label file."""

    category: str | int | None
    all_classes: bool
    split: str
    images: Path | None


def number_rows(text: str) -> Iterator[tuple[int, list[float]]]:
    """Each line's number and its values, which semicolons, commas or else spaces set apart."""
    for number, line in enumerate(text.split("\n"), 1):
        line = _COMMENT.sub("", line).replace('"', "").rstrip(",; \t\x1a")
        separator = ";" if ";" in line else "\t" if "\t" in line and "," in line else ","
        cells = line.split(separator) if separator in line else line.split()
        try:
            values = [float(cell) for cell in cells]
        except ValueError:
            raise ValueError(
                f"line {number}: expected only numbers, with a point for decimals, "
                f"got {line[:80]!r}"
            ) from None
        if values:
            yield number, values


def corners(boxes: Array, box_format: str = "xywh") -> Array:
    with np.errstate(all="ignore"):  # the tables refuse what overflows
        return to_xyxy(np.reshape(boxes, (-1, 4)).astype(float, copy=False), box_format)


def choose_classes(
    names: Mapping[int, str],
    classes: Array,
    request: Request,
    are_numbered: bool = True,
    usual: str = "person",
) -> tuple[Categories, Array]:
    """The classes to score, and which rows belong to them."""
    used = [n for n in np.unique(classes).tolist() if n != NO_CLASS]
    names = dict.fromkeys(used, "") | dict(names)
    if not names:
        return PEOPLE_ONLY, np.ones(len(classes), bool)
    categories = Categories(names, None, are_numbered)
    if request.all_classes and request.category is None and len(used) > 1:
        if NO_CLASS in classes:
            raise ValueError("some labels have a category and others none")
        return categories, np.ones(len(classes), bool)
    if request.all_classes and request.category is None and used:
        return dataclasses.replace(categories, chosen=used[0]), np.ones(len(classes), bool)
    categories = categories.choose(request.category, used, usual)
    return categories, (classes == categories.chosen) | (classes == NO_CLASS)


def classed_labels(
    categories: Categories, classes: Array, rows: Array, *columns: Array, **options: Any
) -> Labels:
    """`Labels` of the chosen `rows` of its positional arguments."""
    kept = classes[rows] if categories.chosen is None else None
    labels = Labels(*(np.asarray(column)[rows] for column in columns), classes=kept, **options)
    labels.categories = categories
    others = classes[~rows]
    labels.has_other_classes = bool(len(others))
    if len(others):
        titles = listing([categories.title(n) for n in np.unique(others).tolist()])
        notify(f"labels left out for being of other classes ({titles}): {len(others):,}")
    return labels
