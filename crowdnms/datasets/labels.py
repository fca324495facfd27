"""Labelled people and ignore regions."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import NUMPY, Array
from .._inputs import shape_boxes
from .categories import PEOPLE_ONLY, Categories
from .names import find_positions, id_text
from .tables import Size, Table

PROTOCOLS = ("crowdhuman", "citypersons", "coco")


class Labels(Table):
    """Labelled people and ignore regions. One with a negative side or a NaN is dropped, with a
    `Notice`.

    Args:
        image_id, boxes: [M] and [M, 4], one row per label.
        ignore: [M], true for an ignore region.
        visibility: [M], the visible share of each person. The CityPersons protocol needs it.
        images: Every image's id in order, those without labels too. By default, as in `image_id`.
        sizes: (width, height) by image id.
        file_names: By image id, where the file's stem is not the id.
        protocol: What `evaluate` uses unless told otherwise.
        category: The COCO category id that these labels belong to.
        classes: [M], numbers or names, for the COCO protocol.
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
        classes: Any = None,
    ) -> None:
        boxes = shape_boxes(NUMPY, "boxes", boxes, batch=False)
        boxless = ~np.isfinite(boxes).all(axis=1)
        if boxless.any():
            if boxless.all():
                raise ValueError("no label has a box of four numbers")
            boxes = np.where(boxless[:, None], 0, boxes)
        inverted = self._read_boxes(image_id, boxes, sizes, file_names)
        names = self._read_classes(classes)
        self.categories = PEOPLE_ONLY if category is None else Categories({category: ""}, category)
        if classes is not None:
            numbered = dict.fromkeys(np.unique(self.classes).tolist(), "")
            self.categories = Categories(names or numbered, None, are_numbered=not names)
        ignore = self._column("ignore", ignore)
        self.ignore = np.zeros(len(self), bool) if ignore is None else ignore != 0
        self.visibility = self._column("visibility", visibility)
        self.protocol = protocol
        self.ids_are_names = not self.file_names
        self.has_other_classes = False  # in the file that these were read from
        if images is not None:
            listed = [id_text(each) for each in images]
            for image, times in collections.Counter(listed).items():
                if times > 1:
                    raise ValueError(f"image {image!r} is listed {times} times")
            positions = find_positions(self.ids, listed, match_by="id", what="a label")
            self.ids, self.image = listed, np.array(positions, np.int64)[self.image]
        self._notify_of(inverted, "labels dropped for a negative width or height")
        self._notify_of(boxless, "labels dropped for want of a box of four numbers")
        vars(self).update(vars(self.take(~inverted & ~boxless).grouped()))

    @property
    def category(self) -> int | None:
        """The number that the file gives the one class that is scored, if it gives one."""
        return self.categories.chosen if self.categories.are_numbered else None

    def in_image(self, position: int) -> tuple[Array, Array]:
        """One image's people and ignore regions."""
        rows = slice(*np.searchsorted(self.image, [position, position + 1]))
        return self.boxes[rows][~self.ignore[rows]], self.boxes[rows][self.ignore[rows]]

    def positions(self, ids: Sequence[str], **options: Any) -> Array:
        """Find images by id or by file name. The options are those of `find_positions`."""
        return np.array(find_positions(ids, self.ids, self.namings(), **options), np.int64)

    def namings(self) -> list[list[str]]:
        """The lists of names by which the images' files may go, the likeliest first."""
        namings = [self.ids] if self.ids_are_names else []
        if self.file_names:
            namings.append([self.file_names.get(image, image) for image in self.ids])
        return namings
