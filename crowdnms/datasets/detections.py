"""A detector's boxes."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays import NUMPY, Array
from .._inputs import shape_boxes, shape_column
from .alignment import ClassMap, align
from .categories import NO_CLASS
from .labels import Labels
from .names import find_known, id_text
from .tables import ScoredTable, Size, ranks_in, starts_of

ATTRIBUTES = ("density", "count", "overlap", "nearby")


class Detections(ScoredTable):
    """A detector's boxes, before or after NMS. One with a negative side gets no area.

    Args:
        image_id, boxes, scores: [N], [N, 4] and [N], one row per box.
        density, count, nearby: Optional attributes, as the NMS methods take them.
        overlap: NOH's own density. Without it NOH uses `density`.
        sizes: (width, height) by image id, for labels that give none.
        classes: [N], numbers or names. `class_names` may name the numbers.
        file_names: By image id. They tell which labelled image is meant.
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
        classes: Any = None,
        class_names: Mapping[int, str] | None = None,
        file_names: Mapping[Any, str] | None = None,
    ) -> None:
        boxes = shape_boxes(NUMPY, "boxes", boxes, batch=False)
        inverted = self._read_boxes(image_id, boxes, sizes, file_names)
        self.class_names = self._read_classes(classes) or dict(class_names or {})
        self.scores = self._finite("scores", shape_column(NUMPY, "scores", scores, (len(self),)))
        self.density = self._finite("density", self._column("density", density))
        self.count = self._finite("count", self._column("count", count))
        self.overlap = self._finite("overlap", self._column("overlap", overlap))
        self.nearby = self._finite("nearby", self._column("nearby", nearby))
        for name, column in (("density", self.density), ("overlap", self.overlap)):
            if column is not None:
                self._refuse(name, column, column > 1, "an IoU is at most 1")
        self.ids += sorted(self.sizes.keys() - set(self.ids))
        if inverted.any():
            self._notify_of(inverted, "detections counted as false for a negative width or height")
            corners = self.boxes[:, :2]
            self.boxes = np.hstack([corners, np.maximum(corners, self.boxes[:, 2:])])
        # Of all the rows, so that no later choice among them passes for probabilities.
        self.score_range = float(self.scores.min(initial=1)), float(self.scores.max(initial=0))
        self.is_aligned = False
        self.capped_images = 0  # how many lost boxes to `max_detections`

    @property
    def has_probabilities(self) -> bool:
        return self.score_range[0] >= 0 and self.score_range[1] <= 1 + 1e-6

    @classmethod
    def from_images(
        cls, images: Mapping[Any, Mapping[str, Array]], sizes: Mapping[Any, Size] | None = None
    ) -> "Detections":
        """Join per-image columns, given as {image id: {"boxes": ..., "scores": ..., ...}}."""
        parts = list(images.values()) or [{"boxes": [], "scores": []}]
        columns: dict[str, Array] = {n: np.concatenate([p[n] for p in parts]) for n in parts[0]}
        rows = [len(part["boxes"]) for part in images.values()]
        ids = np.repeat(np.array([id_text(key) for key in images], object), rows)
        return cls(ids, sizes=sizes, **columns)

    def aligned(
        self, labels: Labels, match_by: str | None = None, class_map: ClassMap = None
    ) -> "Detections":
        """The boxes of the scored classes, under the labels' images and grouped in their order.

        Args:
            match_by: "id" or "name", where the ids fit the labels both ways.
            class_map: {class here: the labels' category}, or "same" to trust equal numbers.
        """
        return align(self, labels, match_by, class_map)

    def among(self, labels: Labels, match_by: str | None = None) -> "Detections":
        """Without the images that the labels do not have."""
        known = find_known(self.ids, labels.ids, labels.namings(), self.file_names, match_by)
        return self.only(known) if known else self  # with none, `aligned` says what is wrong

    def check_pixels(self) -> None:
        if self.are_shares:
            raise ValueError("YOLO results have no pixels yet; take `.aligned(labels)` first")

    def class_titles(self) -> list[int | str | None]:
        """Each row's class: its name if it has one, else its number."""
        numbers = [NO_CLASS] * len(self) if self.classes is None else self.classes.tolist()
        return [None if n == NO_CLASS else self.class_names.get(n) or n for n in numbers]

    def best(self, max_detections: int) -> "Detections":
        """Each image's highest-scoring boxes."""
        order = np.lexsort((-self.scores, self.image))
        ranks = ranks_in(self.image[order])
        kept = self.take(np.sort(order[ranks < max_detections]))
        kept.capped_images = int((ranks == max_detections).sum())
        return kept

    def rows_by_image(self) -> list[Array]:
        order = np.argsort(self.image, kind="stable")
        starts = starts_of(self.image[order], len(self.ids))
        return [order[begin:end] for begin, end in itertools.pairwise(starts)]
