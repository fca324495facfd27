"""Labels and detections as flat arrays, one row per box. Boxes are xyxy."""

import collections
import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Self

import numpy as np

from .._arrays import NUMPY, Array
from .._inputs import shape_boxes, shape_column

ATTRIBUTES = ("density", "count", "overlap", "nearby")
Size = tuple[float, float]  # width, height


def id_text(image_id: Any) -> str:
    """Ids are compared as text, so 7, 7.0 and "7" are one image."""
    if isinstance(image_id, float) and image_id.is_integer():
        return str(int(image_id))
    return image_id.decode() if isinstance(image_id, bytes) else str(image_id)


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


class _Table:
    ids: list[str]  # one for each image
    image: Array  # each row's position in `ids`
    boxes: Array
    _COLUMNS: tuple[str, ...]

    def _read_boxes(self, image_id: Any, boxes: Any, sizes: Mapping[Any, Size] | None) -> None:
        boxes = shape_boxes(NUMPY, "boxes", boxes, batch=False)
        self.ids, self.image = _group(image_id, len(boxes))
        self.boxes = self._finite("boxes", boxes)
        inverted = (self.boxes[:, 2:] < self.boxes[:, :2]).any(axis=1)
        self._refuse("boxes", self.boxes, inverted, "as xyxy its width or height is negative")
        self.sizes = {id_text(key): size for key, size in (sizes or {}).items()}
        for key, size in self.sizes.items():
            if not all(0 < side < np.inf for side in size):
                raise ValueError(f"image {key!r} has size {size}; width and height must be above 0")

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

    def take(self, rows: Array) -> Self:
        """The given rows, as indices or a mask. The list of images stays."""
        part = copy.copy(self)
        for name in ("image", "boxes", *self._COLUMNS):
            column = getattr(self, name)
            setattr(part, name, None if column is None else column[rows])
        return part

    def part(self, begin: int, end: int) -> Self:
        """The images at positions begin..end-1."""
        part = self.take((self.image >= begin) & (self.image < end))
        part.ids, part.image = self.ids[begin:end], part.image - begin
        part.sizes = {key: self.sizes[key] for key in part.ids if key in self.sizes}
        return part

    def __len__(self) -> int:
        return len(self.boxes)


class Labels(_Table):
    """Labelled people and ignore regions.

    Args:
        image_id, boxes: [M] and [M, 4], one row per label.
        ignore: [M], true for an ignore region.
        visibility: [M], the visible share of each person. The CityPersons protocol needs it.
        images: Every image's id in order, those without labels too. By default, as in `image_id`.
        sizes: (width, height) by image id.
        file_names: By image id, where the file's stem is not the id.
        protocol: What `evaluate` uses unless told otherwise.
        category: The COCO category id that these labels belong to.
    """

    _COLUMNS = ("ignore", "visibility")

    def __init__(
        self,
        image_id: Any,
        boxes: Any,
        ignore: Any = None,
        visibility: Any = None,
        *,
        images: Iterable[Any] | None = None,
        sizes: Mapping[Any, Size] | None = None,
        file_names: Mapping[Any, str] | None = None,
        protocol: str = "crowdhuman",
        category: int | None = None,
    ) -> None:
        self._read_boxes(image_id, boxes, sizes)
        ignore = self._column("ignore", ignore)
        self.ignore = np.zeros(len(self), bool) if ignore is None else ignore != 0
        self.visibility = self._column("visibility", visibility)
        self.file_names = {id_text(key): name for key, name in (file_names or {}).items()}
        self.protocol, self.category = protocol, category
        if images is not None:
            listed = [id_text(each) for each in images]
            for image, times in collections.Counter(listed).items():
                if times > 1:
                    raise ValueError(f"image {image!r} is listed {times} times")
            self.image = _positions(self.ids, listed, {}, "a label")[self.image]
            self.ids = listed
        vars(self).update(vars(self.take(np.argsort(self.image, kind="stable"))))

    def in_image(self, position: int) -> tuple[Array, Array]:
        """One image's people and ignore regions."""
        rows = slice(*np.searchsorted(self.image, [position, position + 1]))
        return self.boxes[rows][~self.ignore[rows]], self.boxes[rows][self.ignore[rows]]

    def positions(self, ids: Sequence[str], what: str = "a detection") -> Array:
        """Find images by id, else by their file's stem, else by number (7 for "0007")."""
        return _positions(ids, self.ids, self.file_names, what)


def _positions(ids: Sequence[str], known: list[str], files: Mapping[str, str], what: str) -> Array:
    """One way of naming must fit all the ids: mixing two could join different images."""

    def unpadded(text: str) -> str:
        return text.lstrip("0") or "0" if text.isdecimal() else text

    stems = [PurePosixPath(files[image]).stem if image in files else image for image in known]
    fewest_strays = None
    for names, spell in ((known, str), (stems, str), (known, unpadded), (stems, unpadded)):
        times = collections.Counter(map(spell, names))
        times_asked = collections.Counter(map(spell, ids))
        strays = [
            image for image in ids if times[spell(image)] != 1 or times_asked[spell(image)] != 1
        ]
        if not strays:
            position = {spell(name): at for at, name in enumerate(names)}
            return np.array([position[spell(image)] for image in ids], np.int64)
        fewest_strays = min(fewest_strays or strays, strays, key=len)
    assert fewest_strays
    raise ValueError(
        f"{what} is for image {fewest_strays[0]!r}, which is not among the labelled images "
        f"({', '.join(map(repr, known[:3]))}, ...)"
    )


class Detections(_Table):
    """A detector's boxes, before or after NMS.

    Args:
        image_id, boxes, scores: [N], [N, 4] and [N], one row per box.
        density, count, nearby: Optional attributes, as the NMS methods take them.
        overlap: NOH's own density. Without it NOH uses `density`.
        sizes: (width, height) by image id, for labels that give none.
    """

    _COLUMNS = ("scores", *ATTRIBUTES)

    def __init__(
        self,
        image_id: Any,
        boxes: Any,
        scores: Any,
        *,
        density: Any = None,
        count: Any = None,
        overlap: Any = None,
        nearby: Any = None,
        sizes: Mapping[Any, Size] | None = None,
    ) -> None:
        self._read_boxes(image_id, boxes, sizes)
        self.scores = self._finite("scores", shape_column(NUMPY, "scores", scores, (len(self),)))
        self.density = self._finite("density", self._column("density", density))
        self.count = self._finite("count", self._column("count", count))
        self.overlap = self._finite("overlap", self._column("overlap", overlap))
        self.nearby = self._finite("nearby", self._column("nearby", nearby))
        for name, column in (("density", self.density), ("overlap", self.overlap)):
            if column is not None:
                self._refuse(name, column, column > 1, "an IoU is at most 1")
        self.ids += sorted(self.sizes.keys() - set(self.ids))

    @classmethod
    def from_images(
        cls, images: Mapping[Any, Mapping[str, Array]], sizes: Mapping[Any, Size] | None = None
    ) -> Self:
        """Join per-image columns, given as {image id: {"boxes": ..., "scores": ..., ...}}."""
        parts = list(images.values()) or [{"boxes": [], "scores": []}]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        rows = [len(part["boxes"]) for part in images.values()]
        ids = np.repeat(np.array([id_text(key) for key in images], object), rows)
        return cls(ids, sizes=sizes, **columns)

    def aligned(self, labels: Labels) -> Self:
        """The same boxes under the labels' list of images, grouped in that order."""
        positions = labels.positions(self.ids)
        image = positions[self.image]
        order = np.argsort(image, kind="stable")
        result = self.take(order)
        result.ids, result.image = labels.ids, image[order]
        pairs = zip(self.ids, positions, strict=True)
        result.sizes = {labels.ids[at]: self.sizes[key] for key, at in pairs if key in self.sizes}
        return result

    def rows_by_image(self) -> list[Array]:
        order = np.argsort(self.image, kind="stable")
        starts = starts_of(self.image[order], len(self.ids))
        return [order[begin:end] for begin, end in itertools.pairwise(starts)]
