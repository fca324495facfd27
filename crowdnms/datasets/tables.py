"""What labels and detections share: flat arrays with one row per box. Boxes are xyxy."""

import copy
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from .._arrays import NUMPY, Array
from .._inputs import shape_column
from .._io.notices import notify
from .categories import NO_CLASS, plain
from .names import id_text

Size = tuple[float, float]  # width, height
Own = TypeVar("Own", bound="Table")


def _group(image_id: Any, rows: int) -> tuple[list[str], Array]:
    """The distinct ids in order of appearance, and each row's position among them."""
    ids = np.asarray(image_id)
    if ids.ndim == 0:
        return [id_text(ids.item())], np.zeros(rows, np.int64)
    if ids.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"image_id must have shape [{rows}] to match boxes, got {list(ids.shape)}")
    ids = ids.reshape(rows)
    starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]][:rows])
    positions: dict[str, int] = {}
    runs = [positions.setdefault(id_text(each), len(positions)) for each in ids[starts].tolist()]
    return list(positions), np.repeat(np.array(runs, np.int64), np.diff(np.r_[starts, rows]))


def starts_of(image: Array, images: int) -> Array:
    """Where each image's rows begin in a sorted `image` column, and the end."""
    return np.searchsorted(image, np.arange(images + 1))


def ranks_in(image: Array) -> Array:
    """Each row's place within its image, for a sorted `image` column."""
    return np.arange(len(image)) - starts_of(image, image.max(initial=0))[image]


def number_classes(classes: Any) -> tuple[Array, dict[int, str]]:
    """Classes given as numbers or names, as integers, and the name of each if they had names."""
    given = np.asarray(classes)
    if given.dtype.kind in "biuf":
        bad = given[~(abs(given.astype(float)) < 2**53) | (np.floor(given) != given)]
        if (bad != NO_CLASS).any():
            raise ValueError(f"classes must be whole numbers or names, got {bad[0]}")
        return given.astype(np.int64), {}
    values = given.reshape(-1).tolist()
    texts = {each: plain(id_text(each)) for each in set(values) - {None}}
    if all(re.fullmatch(r"-?\d{1,15}", text) for text in texts.values()):
        names, numbers = {}, {each: int(text) for each, text in texts.items()}
    else:
        order = {text: n for n, text in enumerate(sorted(set(texts.values())))}
        names = {n: text for text, n in order.items()}
        numbers = {each: order[text] for each, text in texts.items()}
    column = np.array([numbers.get(each, NO_CLASS) for each in values], np.int64)
    return column.reshape(given.shape), names


class Table:
    ids: list[str]  # one for each image
    image: Array  # each row's position in `ids`
    boxes: Array
    _COLUMNS: tuple[str, ...]

    def _read_boxes(
        self,
        image_id: Any,
        boxes: Any,
        sizes: Mapping[Any, Size] | None,
        file_names: Mapping[Any, str] | None,
    ) -> Array:
        """Returns which boxes have a negative side. A few are slips; most is another layout."""
        self.ids, self.image = _group(image_id, len(boxes))
        self.boxes = self._finite("boxes", boxes)
        inverted = (self.boxes[:, 2] < self.boxes[:, 0]) | (self.boxes[:, 3] < self.boxes[:, 1])
        if inverted.sum() > max(len(inverted) / 2, 1):
            cause = (
                "as xyxy its width or height is negative, like most. Are they in another layout?"
            )
            self._refuse("boxes", self.boxes, inverted, cause)
        self.file_names = {id_text(key): name for key, name in (file_names or {}).items()}
        self.sizes = {id_text(key): size for key, size in (sizes or {}).items()}
        for key, size in self.sizes.items():
            if not all(0 < side < np.inf for side in size):
                raise ValueError(f"image {key!r} has size {size}; width and height must be above 0")
        return inverted

    def _read_classes(self, classes: Any) -> dict[int, str]:
        numbers, names = (None, {}) if classes is None else number_classes(classes)
        if numbers is not None and numbers.ndim == 0:
            numbers = np.full(len(self), numbers)
        self.classes = self._column("classes", numbers)
        return names

    def _notify_of(self, rows: Array, what: str) -> None:
        if rows.any():
            image = self.ids[self.image[rows.argmax()]]
            notify(f"{what}: {rows.sum():,}, the first in image {image!r}")

    def _column(self, name: str, values: Any) -> Array:
        if values is None:
            return None
        column = shape_column(NUMPY, name, values, (len(self.boxes),))
        return np.full(len(self.boxes), column) if isinstance(column, float) else column

    def _finite(self, name: str, column: Array) -> Array:
        if column is None:
            return None
        narrow = column.dtype.kind == "f" and column.itemsize <= 4
        column = NUMPY.cast(column, np.float32 if narrow else np.float64)
        bad = ~(abs(column) < 1e15)  # no image is so large, and areas stay finite in float32
        self._refuse(name, column, bad.any(axis=1) if bad.ndim == 2 else bad, "not a usable number")
        return column

    def _refuse(self, name: str, column: Array, bad: Array, cause: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            where = f"{name}[{row}], in image {self.ids[self.image[row]]!r}"
            raise ValueError(f"{where}, is {column[row].tolist()}: {cause}")

    def take(self: Own, rows: Array) -> Own:
        """The given rows, as indices or a mask. The list of images stays."""
        part = copy.copy(self)
        for name in ("image", "boxes", "classes", *self._COLUMNS):
            column = getattr(self, name)
            setattr(part, name, None if column is None else column[rows])
        return part

    def grouped(self: Own) -> Own:
        """The rows in the order of their images."""
        is_grouped = (self.image[1:] >= self.image[:-1]).all()
        return self.take(slice(None) if is_grouped else np.argsort(self.image, kind="stable"))

    def part(self: Own, begin: int, end: int) -> Own:
        """The images at positions begin..end-1."""
        return self.only(np.arange(len(self.ids))[begin:end])

    def only(self: Own, positions: Array) -> Own:
        """The images at these ascending positions."""
        places = np.full(len(self.ids), -1)
        places[positions] = np.arange(len(positions))
        part = self.take(places[self.image] >= 0)
        part.ids, part.image = [self.ids[at] for at in positions], places[part.image]
        part.sizes = {key: self.sizes[key] for key in part.ids if key in self.sizes}
        return part

    def __len__(self) -> int:
        return len(self.boxes)


class ScoredTable(Table):
    """What alignment needs of `Detections`."""

    scores: Array
    score_range: tuple[float, float]
    class_names: dict[int, str]
    is_aligned: bool
    are_shares = False  # of the image's size, as in YOLO's files, until they are aligned
