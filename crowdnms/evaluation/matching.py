"""Pairs detections with labels. All protocols use this, with different settings."""

import functools

import numpy as np

from .._arrays import Array
from ..datasets.detections import Detections
from ..datasets.labels import Labels
from ..datasets.overlaps import Overlaps

FALSE, FOUND, DROPPED = 0, 1, 2  # what becomes of a detection


def best_first(scores: Array) -> Array:
    """A stable order. Two unstable sorts, which use SIMD, are quicker than a stable one."""
    order = np.argsort(-scores)
    ranked = scores[order]
    ties = np.cumsum(np.diff(ranked, prepend=ranked[:1]) != 0) * len(scores)
    return np.sort(ties + order) - ties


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
        is_free, is_found = bytearray(self.is_person), bytearray(len(detections))
        # A memoryview yields plain integers one by one, where a list would hold millions.
        for row, person in zip(*(c[entered[rows]].data for c in (rows, people)), strict=True):
            if is_free[person] and not is_found[row]:
                is_free[person], is_found[row] = False, True
        self.status = np.full(len(detections), FALSE, np.int8)
        self.status[overlaps.inside(ignore) | ~entered] = DROPPED
        self.status[np.frombuffer(is_found, bool)] = FOUND
        self.missed = np.frombuffer(is_free, bool)

    @functools.cached_property
    def ranked(self) -> Array:
        """The detections that count, best first across all images."""
        rows = np.flatnonzero(self.status != DROPPED)
        return rows[best_first(self.detections.scores[rows])]

    @functools.cached_property
    def curve(self) -> tuple[Array, Array, Array]:
        """Recall, precision and false positives per image, at each ranked detection."""
        found = np.cumsum(self.status[self.ranked] == FOUND)
        seen = np.arange(1, len(found) + 1)
        people = max(int(self.is_person.sum()), 1)
        return found / people, found / seen, (seen - found) / len(self.labels.ids)

    def per_image(self, image: Array) -> Array:
        return np.bincount(image, minlength=len(self.labels.ids))

    def counts_above(self, confidence: float) -> tuple[int, int]:
        """The people found and the false boxes, among the detections above a score."""
        status = self.status[self.detections.scores > confidence]
        return int((status == FOUND).sum()), int((status == FALSE).sum())
