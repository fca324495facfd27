"""Which boxes lie on which labels."""

import numpy as np

from .._arrays import Array
from .._geometry import area, intersection
from .labels import Labels
from .neighbours import centres_inside, spans
from .tables import Table, starts_of

_ROWS_AT_ONCE = 1 << 14


class Overlaps:
    """The IoU and IoA of every pair that could match.

    The CrowdHuman kit is `strict`: it adds an epsilon, needs more than 0.5, and gives a tie to the
    first label. The CityPersons kit does none of that.
    """

    def __init__(self, rows: Table, labels: Labels, strict: bool, by_class: bool = True) -> None:
        """Both tables must be grouped by image."""
        self._rows, self._strict = len(rows), strict
        row_starts, label_starts = (starts_of(t.image, len(labels.ids)) for t in (rows, labels))
        none = np.zeros(0, np.int64)
        inside, edges = [(none, none)], [(none, none, np.zeros(0))]
        for images in spans(np.diff(row_starts) + np.diff(label_starts), _ROWS_AT_ONCE):
            own, near = (slice(s[images.start], s[images.stop]) for s in (row_starts, label_starts))
            # An IoU or an IoA of 0.5 puts the box's centre in the label.
            pairs = centres_inside(
                rows.boxes[own],
                rows.image[own] - images.start,
                labels.boxes[near],
                labels.image[near] - images.start,
            )
            found = [edges[0]]
            for row, label in pairs:
                row, label = row + own.start, label + near.start
                if by_class and rows.classes is not None and labels.classes is not None:
                    agree = rows.classes[row] == labels.classes[label]
                    row, label = row[agree], label[agree]
                iou, is_edge, is_inside = self._measure(
                    rows.boxes.take(row, axis=0), labels.boxes.take(label, axis=0)
                )
                inside.append((row[is_inside], label[is_inside]))
                found.append((row[is_edge], label[is_edge], iou[is_edge]))
            row, label, iou = map(np.concatenate, zip(*found, strict=True))
            order = np.lexsort((label if strict else -label, -iou, row))
            edges.append((row[order], label[order], iou[order]))
        self._inside = tuple(map(np.concatenate, zip(*inside, strict=True)))
        self._edges = tuple(map(np.concatenate, zip(*edges, strict=True)))

    def _measure(self, boxes: Array, regions: Array) -> tuple[Array, Array, Array]:
        """Each pair's IoU, and whether its IoU and its IoA are enough."""
        is_enough, epsilon = (np.greater, 1e-6) if self._strict else (np.greater_equal, 0)
        inter, own_area = intersection(boxes, regions), area(boxes)
        with np.errstate(invalid="ignore"):  # a box without area matches nothing
            iou = inter / (own_area + area(regions) - inter + epsilon)
            return iou, is_enough(iou, 0.5), is_enough(inter / (own_area + epsilon), 0.5)

    def edges(self, ignore: Array) -> tuple[Array, Array, Array]:
        """(row, person, IoU) of the possible matches: row by row, the best first."""
        row, label, iou = self._edges
        is_person = ~ignore[label]
        return row[is_person], label[is_person], iou[is_person]

    def inside(self, ignore: Array) -> Array:
        """Which rows lie inside an ignore region."""
        row, label = self._inside
        return np.bincount(row[ignore[label]], minlength=self._rows) > 0

    def links(self, ignore: Array) -> Array:
        """[rows, labels] of the possible matches, and of rows inside ignore regions."""
        inside = np.array(self._inside)
        return np.hstack([self._edges[:2], inside[:, ignore[inside[1]]]])
