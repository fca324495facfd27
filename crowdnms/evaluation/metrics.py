"""The CrowdHuman, CityPersons and COCO protocols, as the official kits compute them."""

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from .._arrays import Array
from .._geometry import sides
from .._io.notices import notify
from .._options import one_of
from ..datasets.detections import Detections
from ..datasets.labels import Labels
from ..datasets.neighbours import spans
from ..datasets.overlaps import Overlaps
from ..datasets.tables import ranks_in, starts_of
from .matching import FOUND, Matching
from .resampling import Resamples

if TYPE_CHECKING:
    from .coco_protocol import CocoScores

# The kits' own rounding of nine steps from 0.01 to 1.
_FPPI_STEPS = np.array([0.0100, 0.0178, 0.0316, 0.0562, 0.1000, 0.1778, 0.3162, 0.5623, 1.0])
# Each subset's range of height and of visibility, both ends included.
_SUBSETS = {
    "reasonable": (50, math.inf, 0.65, math.inf),
    "bare": (50, math.inf, 0.9, math.inf),
    "partial": (50, math.inf, 0.65, 0.9),
    "heavy": (50, math.inf, 0.2, 0.65),
    "small": (50, 75, 0.65, math.inf),
    "all": (20, math.inf, 0.2, math.inf),
}
METRICS = {
    "crowdhuman": ("ap", "recall", "mr", "ji"),
    "citypersons": tuple(_SUBSETS),
    "coco": ("map", "map50", "map75"),
}
HIGHER_IS_BETTER = ("ap", "recall", "ji", *METRICS["coco"])
_JI_THRESHOLDS = np.arange(10) / 10
_CITYPERSONS_CAP = 1000


def evaluate(
    labels: Labels, detections: Detections, protocol: str | None = None, *, clip: bool = True
) -> dict[str, float]:
    """Score detections, in percent.

    The "crowdhuman" protocol gives `ap recall mr ji`, "coco" gives `map map50 map75`, and
    "citypersons" gives MR⁻² for `reasonable bare partial heavy small all`. A figure is NaN for a
    subset with nobody in it, and so is JI for scores that are not probabilities. By default the
    protocol is the labels' own. CrowdHuman clips boxes to the image, so it needs image sizes from
    either argument unless `clip` is False.
    """
    return Evaluation(labels, detections, protocol, clip).metrics()


def _heights(boxes: Array) -> Array:
    return sides(boxes)[1].round(8)  # (y + h) - y can fall just short of h


def _curve_metric(name: str, recall: Array, precision: Array, fppi: Array) -> float:
    if name == "ap":
        return 100 * float(np.sum(np.diff(recall) * (precision[1:] + precision[:-1]) / 2))
    recall = np.r_[0, recall]  # entry k now follows k detections
    if name == "recall":
        return 100 * float(recall[-1])
    if name == "mr":
        points = np.minimum(np.searchsorted(fppi, _FPPI_STEPS) + 1, len(fppi))
    else:
        points = np.searchsorted(fppi, _FPPI_STEPS, side="right")
    return 100 * float(np.prod(1 - recall[points]) ** (1 / len(points)))


def _best_mean(totals: Array, images: Array) -> Array:
    """JI at the best threshold, which is the last axis."""
    return 100 * (totals / np.maximum(images, 1)).max(axis=-1)


def _in_score_order(found: Detections) -> Detections:
    """Each image's rows best first, for rows that are grouped by image."""
    image, scores = found.image, found.scores
    if ((scores[1:] <= scores[:-1]) | (image[1:] != image[:-1])).all():
        return found
    starts, order = starts_of(image, len(found.ids)), np.empty(len(found), np.int64)
    for images in spans(np.diff(starts), 1 << 14):
        rows = slice(starts[images.start], starts[images.stop])
        order[rows] = rows.start + np.lexsort((-scores[rows], image[rows]))
    return found.take(order)


class Evaluation:
    """One set of detections against its labels. Each metric is computed when asked for."""

    def __init__(
        self, labels: Labels, detections: Detections, protocol: str | None, clip: bool
    ) -> None:
        self.protocol = one_of("protocol", protocol or labels.protocol, METRICS)
        if self.protocol == "coco" != labels.protocol and labels.has_other_classes:
            raise ValueError(
                'the labels hold one of several classes; read them with protocol="coco"'
            )
        if self.protocol != "coco" and labels.classes is not None:
            raise ValueError(
                f"the {self.protocol} protocol scores one class, and the labels have all"
            )
        self.detections = _in_score_order(detections.aligned(labels))
        self.labels = labels.take(slice(None))
        for table in (self.labels, self.detections):
            table.boxes = table.boxes.astype(np.float64)  # also a copy to clip
        self.detections.scores = self.detections.scores.astype(np.float64)
        if self.protocol == "crowdhuman" and clip:
            self._clip()

    @functools.cached_property
    def _overlaps(self) -> Overlaps:
        return Overlaps(self.detections, self.labels, self.protocol == "crowdhuman")

    @functools.cached_property
    def _coco(self) -> "CocoScores":
        from .coco_protocol import CocoScores

        return CocoScores(self.labels, self.detections)

    def _clip(self) -> None:
        known = self.detections.sizes | self.labels.sizes
        sizes = np.reshape([known.get(key, (np.nan,) * 2) for key in self.labels.ids], (-1, 2))
        # In an image with no detections everyone is missed, whatever its size.
        unknown = self.detections.image[np.isnan(sizes[self.detections.image, 0])]
        if len(unknown):
            raise ValueError(
                f"the size of image {self.labels.ids[unknown[0]]!r} is unknown, and the CrowdHuman "
                "protocol clips boxes to it. Give width and height, or --images FOLDER, or "
                "--no-clip (clip=False) for figures that differ from the official ones"
            )
        highest = np.nan_to_num(np.hstack([sizes - 1, sizes]), nan=np.inf)
        lowest = np.where(np.isinf(highest), -np.inf, 0)
        for table in (self.labels, self.detections):
            for begin in range(0, len(table), 1 << 14):  # in pieces that stay in the cache
                boxes, image = (c[begin : begin + (1 << 14)] for c in (table.boxes, table.image))
                boxes.clip(lowest.take(image, axis=0), highest.take(image, axis=0), out=boxes)

    @functools.cached_property
    def matching(self) -> Matching:
        """The protocol's main matching, at IoU 0.5: everyone, or CityPersons' reasonable subset."""
        if self.protocol == "citypersons":
            return self._match_subset("reasonable")
        everything = np.ones(len(self.detections), bool)
        return Matching(
            self.labels, self.detections, self._overlaps, self.labels.ignore, everything
        )

    def _match_subset(self, name: str) -> Matching:
        labels, found = self.labels, self.detections
        seen = labels.visibility
        if seen is None or np.isnan(seen[~labels.ignore]).any():
            raise ValueError(
                "the CityPersons protocol needs every person's visibility (vis_ratio or vbox)"
            )
        shortest, tallest, least_seen, most_seen = _SUBSETS[name]
        height = _heights(labels.boxes)
        counts = (
            (shortest <= height) & (height <= tallest) & (least_seen <= seen) & (seen <= most_seen)
        )
        height = _heights(found.boxes)
        entered = (shortest / 1.25 <= height) & (height < tallest * 1.25)
        entered &= ranks_in(found.image) < _CITYPERSONS_CAP
        return Matching(labels, found, self._overlaps, labels.ignore | ~counts, entered)

    def metrics(self) -> dict[str, float]:
        found = self.detections
        if self.protocol == "crowdhuman" and not found.has_probabilities:
            low, high = found.score_range
            end, remedy = high, "divide percentages by 100"
            if low < 0:
                end, remedy = low, "apply a sigmoid to logits"
            notify(f"JI needs probabilities, but the scores reach {end:.3g}; {remedy}")
        if self.protocol == "citypersons" and (ranks_in(found.image) >= _CITYPERSONS_CAP).any():
            notify(f"the CityPersons protocol cut some images to {_CITYPERSONS_CAP:,} detections")
        return {name: self.metric(name) for name in METRICS[self.protocol]}

    def _matching_for(self, name: str) -> Matching:
        return self._match_subset(name) if name in _SUBSETS else self.matching

    def metric(self, name: str) -> float:
        """One of the protocol's metrics, in percent."""
        one_of("metric", name, METRICS[self.protocol])
        if self.labels.ignore.all() or (name == "ji" and not self.detections.has_probabilities):
            return math.nan
        if self.protocol == "coco":
            return self._coco.metric(name)
        if name == "ji":
            return float(_best_mean(*(column.sum(axis=0) for column in self._jaccard_indices)))
        matching = self._matching_for(name)
        return _curve_metric(name, *matching.curve) if matching.is_person.any() else math.nan

    def resampled(self, name: str, resamples: Resamples) -> Array:
        """A metric on each resample of the images; NaN where that has nobody to find."""
        if self.protocol == "coco":
            return self._coco.resampled(name, resamples)
        if name == "ji":
            return _best_mean(*map(resamples.total, self._jaccard_indices))
        matching = self._matching_for(name)
        people = resamples.total(matching.per_image(self.labels.image[matching.is_person]))
        found, seen = resamples.curves(
            self.detections.image[matching.ranked], matching.status[matching.ranked] == FOUND
        )
        values = np.full(len(people), np.nan)
        for n in np.flatnonzero(people):
            hits, boxes = found[n, seen[n] > 0], seen[n, seen[n] > 0]
            fppi = (boxes - hits) / resamples.images[n]
            values[n] = _curve_metric(name, hits / people[n], hits / boxes, fppi)
        return values

    @functools.cached_property
    def _jaccard_indices(self) -> tuple[Array, Array]:
        """Each image's index and whether the image counts, as [images, thresholds]."""
        from .assignment import assignments

        labels, found, matching = self.labels, self.detections, self.matching
        exposed_rows = ~self._overlaps.inside(labels.ignore)
        regions = labels.take(labels.ignore)
        exposed_people = ~labels.ignore & ~Overlaps(labels, regions, True).inside(regions.ignore)
        exposed = matching.per_image(labels.image[exposed_people])
        indices, counts = [], []
        edges = self._overlaps.edges(labels.ignore)
        matchings = assignments(*edges, found.scores, _JI_THRESHOLDS)
        for threshold, (rows, people) in zip(_JI_THRESHOLDS, matchings, strict=True):
            counted_rows = exposed_rows & (found.scores > threshold)
            counted_rows[rows] = True
            pairs = matching.per_image(found.image[rows])
            both = exposed + matching.per_image(found.image[counted_rows])
            both += matching.per_image(labels.image[people[~exposed_people[people]]])
            indices.append(pairs / (both - pairs + 1e-6))
            counts.append(both > 0)
        return np.transpose(indices), np.transpose(counts)

    def counting_errors(self, confidence: float) -> Array:
        """Each image's absolute error in people counted above a score."""
        matching, found = self.matching, self.detections
        counted = matching.ranked[found.scores[matching.ranked] > confidence]
        people = matching.per_image(self.labels.image[matching.is_person])
        return abs(matching.per_image(found.image[counted]) - people)

    def counting_error(self, confidence: float | None = None) -> tuple[float, float]:
        """The mean absolute error in people counted per image, and its `score_threshold`: the one
        given, else the best. Detections that the protocol drops are not counted.
        """
        confidence = self._best_confidence() if confidence is None else confidence
        total = float(self.counting_errors(confidence).sum())
        return total / max(len(self.labels.ids), 1), confidence

    def _best_confidence(self) -> float:
        matching, found = self.matching, self.detections
        people = matching.per_image(self.labels.image[matching.is_person])
        rows, scores = np.sort(matching.ranked), found.scores[matching.ranked]
        # Each detection brings its image's count one nearer the truth, or one further.
        steps = np.zeros(len(found), np.int64)
        steps[rows] = np.where(ranks_in(found.image[rows]) < people[found.image[rows]], -1, 1)
        errors = np.r_[0, np.cumsum(steps[matching.ranked])]
        cuts = np.flatnonzero(np.r_[True, scores[1:] != scores[:-1], True][: len(errors)])
        best = cuts[errors[cuts].argmin()]
        lowest = scores.min(initial=1)
        bounds = np.r_[scores.max(initial=1), scores, 0 if lowest > 0 else lowest - 1]
        return float(bounds[best : best + 2].mean())
