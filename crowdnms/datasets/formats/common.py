"""What the readers share."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..._arrays import Array
from ..._geometry import to_xyxy
from ..._io.files import read_text
from ..._io.notices import listing, notify
from ..categories import NO_CLASS, PEOPLE_ONLY, Categories, plain
from ..labels import Labels

_COMMENT = re.compile(r"(^|\s)#.*")  # not a spreadsheet's #N/A
_SUBSET_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
Subset = TypeVar("Subset")


@dataclasses.dataclass(frozen=True)
class Request:
    """What is wanted of a label file."""

    category: str | int | None
    all_classes: bool
    split: str | None
    usual_split: str  # of the formats that always have subsets
    images: Path | None

    def subset(self, subsets: Mapping[str, Subset]) -> Subset:
        wanted = self.split or self.usual_split
        alike = [name for name in subsets if _spelling(name) == _spelling(wanted)]
        fits = [wanted] if wanted in subsets else alike
        if len(fits) != 1:
            hint = f"give --split one of {listing(list(subsets))}" if subsets else "it has none"
            raise ValueError(f"has no {wanted!r} subset; {hint}")
        return subsets[fits[0]]


def _spelling(subset: str) -> str:
    return _SUBSET_NAMES.get(plain(subset), plain(subset))


def read_lines(path: Path) -> list[str]:
    """Those that are not blank."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def whole_class(number: int, kind: float) -> int:
    if not (kind.is_integer() and 0 <= kind < 2**31):
        raise ValueError(f"line {number}: the class must be a whole number, got {kind:g}")
    return int(kind)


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


def check_sizes(labels: Labels, tolerated: float) -> None:
    """Clipping to too small a size would put a label and a far box on the same sliver, as a hit.

    `tolerated` is the share of the people who may lie wholly beyond their image.
    """
    sizes = np.reshape([labels.sizes.get(image, (np.inf, np.inf)) for image in labels.ids], (-1, 2))
    is_beyond = (labels.boxes[:, :2] >= sizes[labels.image]).any(axis=1) & ~labels.ignore
    if is_beyond.sum() > tolerated * np.count_nonzero(~labels.ignore):
        row = is_beyond.argmax()
        width, height = sizes[labels.image[row]]
        raise ValueError(
            f"image {labels.ids[labels.image[row]]!r} has the size {width:g} × {height:g}, but "
            f"a label at {labels.boxes[row].tolist()} lies wholly beyond it; correct the size"
        )
