"""Pairs detections with labels. Both protocols use this, with different settings."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from .._arrays import Array
from .._geometry import area, intersection
from .data import Detections, Labels, starts_of

FALSE, FOUND, DROPPED = 0, 1, 2  # what becomes of a detection
_PAIRS_AT_ONCE = 1 << 18


def _half_inside(rows: Detections | Labels, labels: Labels) -> tuple[Array, Array]:
    """Pairs (row, label) of one image where about half of the row's box or more lies in the label.

    An IoU or an IoA of 0.5 needs that. Both tables must be grouped by image.
    """
    row_starts, label_starts = (
        starts_of(t.image, len(labels.ids)).tolist() for t in (rows, labels)
    )
    # Column by column, so that the per-image slices are contiguous.
    boxes, regions = np.asfortranarray(rows.boxes), np.asfortranarray(labels.boxes)
    needed = 0.49 * area(boxes)
    pairs = [(np.zeros(0, np.int64),) * 2]
    spans = zip(itertools.pairwise(row_starts), itertools.pairwise(label_starts), strict=True)
    for (begin, end), (first, last) in spans:
        step = 1 + _PAIRS_AT_ONCE // max(last - first, 1)
        for at in range(begin, end if last > first else begin, step):
            chunk = slice(at, min(at + step, end))
            inter = intersection(boxes[chunk], regions[first:last, None])
            label, row = np.nonzero(inter > needed[chunk])
            pairs.append((row + at, label + first))
    found_rows, found_labels = zip(*pairs, strict=True)
    return np.concatenate(found_rows), np.concatenate(found_labels)


class Overlaps:
    """The IoU and IoA of every pair that could match.

    The CrowdHuman kit is `strict`: it adds an epsilon, needs more than 0.5, and gives a tie to the
    first label. The CityPersons kit does none of that.
    """

    def __init__(self, rows: Detections | Labels, labels: Labels, strict: bool) -> None:
        row, label = _half_inside(rows, labels)
        boxes, regions = rows.boxes[row], labels.boxes[label]
        inter, epsilon = intersection(boxes, regions), 1e-6 if strict else 0
        iou = inter / (area(boxes) + area(regions) - inter + epsilon)
        ioa = inter / (area(boxes) + epsilon)
        reaches = np.greater if strict else np.greater_equal
        self._rows = len(rows)
        self._inside = row[reaches(ioa, 0.5)], label[reaches(ioa, 0.5)]
        edges = np.flatnonzero(reaches(iou, 0.5))
        tie_break = label[edges] if strict else -label[edges]
        edges = edges[np.lexsort((tie_break, -iou[edges], row[edges]))]
        self._edges = row[edges], label[edges], iou[edges]

    def edges(self, ignore: Array) -> tuple[Array, ...]:
        """(row, person, IoU) of the possible matches: row by row, the best first."""
        return tuple(column[~ignore[self._edges[1]]] for column in self._edges)

    def inside(self, ignore: Array) -> Array:
        """Which rows lie inside an ignore region."""
        row, label = self._inside
        return np.bincount(row[ignore[label]], minlength=self._rows) > 0


class Matching:
    """Gives each detection, in row order, the best person who is still free.

    Only the `entered` detections take part; the others are dropped.
    """

    def __init__(
        self,
        labels: Labels,
        detections: Detections,
        overlaps: Overlaps,
        ignore: Array,
        entered: Array,
    ) -> None:
        self.labels, self.detections, self.overlaps = labels, detections, overlaps
        self.is_person = ~ignore
        rows, people, _ = overlaps.edges(ignore)
        finder: dict[int, int] = {}
        last_matched = -1
        for row, person in zip(*(c[entered[rows]].tolist() for c in (rows, people)), strict=True):
            if row != last_matched and person not in finder:
                finder[person] = last_matched = row
        self.status = np.where(overlaps.inside(ignore) | ~entered, DROPPED, FALSE)
        self.status[list(finder.values())] = FOUND
        self.missed = self.is_person.copy()
        self.missed[list(finder)] = False

    @functools.cached_property
    def ranked(self) -> Array:
        """The detections that count, best first across all images."""
        rows = np.flatnonzero(self.status != DROPPED)
        return rows[np.argsort(-self.detections.scores[rows], kind="stable")]

    @functools.cached_property
    def curve(self) -> tuple[Array, Array, Array]:
        """Recall, precision and false positives per image, at each ranked detection."""
        found = np.cumsum(self.status[self.ranked] == FOUND)
        seen = np.arange(1, len(found) + 1)
        people = max(int(self.is_person.sum()), 1)
        return found / people, found / seen, (seen - found) / len(self.labels.ids)

    def per_image(self, image: Array) -> Array:
        return np.bincount(image, minlength=len(self.labels.ids))

    def assignments(self, thresholds: Array) -> Iterator[tuple[Array, Array]]:
        """For each score threshold, the (rows, people) of a matching of greatest total IoU."""
        from scipy.optimize import linear_sum_assignment

        rows, people, iou = self.overlaps.edges(~self.is_person)
        starts = starts_of(self.detections.image[rows], len(self.labels.ids))
        chosen: list[list[Array]] = [[np.zeros((2, 0), np.int64)] for _ in thresholds]
        for edges in itertools.starmap(slice, itertools.pairwise(starts)):
            own_rows, i = np.unique(rows[edges], return_inverse=True)
            own_people, j = np.unique(people[edges], return_inverse=True)
            weights = np.zeros((len(own_rows), len(own_people)))
            weights[i, j] = iou[edges]
            # Rows are in score order, so a threshold keeps the first few.
            counts = np.searchsorted(-self.detections.scores[own_rows], -thresholds).tolist()
            solved = {}
            for count in set(counts):
                i, j = linear_sum_assignment(weights[:count], maximize=True)
                solved[count] = np.array([own_rows[i], own_people[j]])[:, weights[i, j] > 0]
            for pairs, count in zip(chosen, counts, strict=True):
                pairs.append(solved[count])
        for pairs in chosen:
            matched_rows, matched_people = np.concatenate(pairs, axis=1)
            yield matched_rows, matched_people
