"""The CrowdHuman and CityPersons protocols, as the official kits compute them."""

import functools
import math

import numpy as np

from .._arrays import Array
from .._geometry import sides
from .._options import one_of
from .data import Detections, Labels, starts_of
from .matching import Matching, Overlaps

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
METRICS = {"crowdhuman": ("ap", "recall", "mr", "ji"), "citypersons": tuple(_SUBSETS)}
HIGHER_IS_BETTER = ("ap", "recall", "ji")


def evaluate(
    labels: Labels, detections: Detections, protocol: str | None = None, *, clip: bool = True
) -> dict[str, float]:
    """Score detections, in percent.

    The "crowdhuman" protocol gives `ap recall mr ji`, and "citypersons" gives MR⁻² for
    `reasonable bare partial heavy small all`, NaN for a subset with nobody in it. By default the
    protocol is the labels' own. CrowdHuman clips boxes to the image, so it needs image sizes from
    either argument unless `clip` is False.
    """
    return Evaluation(labels, detections, protocol, clip).metrics()


def _heights(boxes: Array) -> Array:
    return sides(boxes)[1].round(8)  # (y + h) - y can fall just short of h


def _log_average(miss_rates: Array) -> float:
    return float(np.prod(miss_rates) ** (1 / len(miss_rates)))


class Evaluation:
    """One set of detections against its labels. Each metric is computed when asked for."""

    def __init__(
        self, labels: Labels, detections: Detections, protocol: str | None, clip: bool
    ) -> None:
        self.protocol = one_of("protocol", protocol or labels.protocol, METRICS)
        found = detections.aligned(labels)
        self.detections = found.take(np.lexsort((-found.scores, found.image)))
        self.labels = labels.take(slice(None))
        for table in (self.labels, self.detections):
            table.boxes = table.boxes.astype(np.float64)  # also a copy to clip
        self.detections.scores = self.detections.scores.astype(np.float64)
        if self.protocol == "crowdhuman" and clip:
            self._clip()
        self._overlaps = Overlaps(self.detections, self.labels, self.protocol == "crowdhuman")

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
        for table in (self.labels, self.detections):
            size = sizes[table.image]
            limits = np.concatenate([size - 1, size], axis=1)
            np.clip(table.boxes, 0, limits, out=table.boxes, where=~np.isnan(limits))

    @functools.cached_property
    def matching(self) -> Matching:
        """The protocol's main matching: everyone, or CityPersons' reasonable subset."""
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
        rank = np.arange(len(found)) - starts_of(found.image, len(labels.ids))[found.image]
        height = _heights(found.boxes)
        entered = (rank < 1000) & (shortest / 1.25 <= height) & (height < tallest * 1.25)
        return Matching(labels, found, self._overlaps, labels.ignore | ~counts, entered)

    def metrics(self) -> dict[str, float]:
        return {name: self.metric(name) for name in METRICS[self.protocol]}

    def metric(self, name: str) -> float:
        """One of the protocol's metrics, in percent."""
        one_of("metric", name, METRICS[self.protocol])
        matching = self._match_subset(name) if name in _SUBSETS else self.matching
        if not matching.is_person.any():
            return math.nan
        recall, precision, fppi = matching.curve
        if name == "ap":
            return 100 * float(np.sum(np.diff(recall) * (precision[1:] + precision[:-1]) / 2))
        if name == "ji":
            return 100 * self._jaccard_index()
        recall = np.r_[0, recall]  # entry k now follows k detections
        if name == "recall":
            return 100 * float(recall[-1])
        if name == "mr":
            points = np.minimum(np.searchsorted(fppi, _FPPI_STEPS) + 1, len(fppi))
        else:
            points = np.searchsorted(fppi, _FPPI_STEPS, side="right")
        return 100 * _log_average(1 - recall[points])

    def _jaccard_index(self) -> float:
        labels, found, matching = self.labels, self.detections, self.matching
        exposed_rows = ~self._overlaps.inside(labels.ignore)
        exposed_people = ~labels.ignore & ~Overlaps(labels, labels, True).inside(labels.ignore)
        thresholds = np.arange(10) / 10
        best = 0.0
        for threshold, (rows, people) in zip(
            thresholds, matching.assignments(thresholds), strict=True
        ):
            counted_rows, counted_people = (
                exposed_rows & (found.scores > threshold),
                exposed_people.copy(),
            )
            counted_rows[rows] = counted_people[people] = True
            pairs = matching.per_image(found.image[rows])
            both = matching.per_image(found.image[counted_rows])
            both += matching.per_image(labels.image[counted_people])
            if both.any():
                best = max(best, float((pairs / (both - pairs + 1e-6))[both > 0].mean()))
        return best

    def counting_error(self, confidence: float | None = None) -> tuple[float, float]:
        """The mean absolute error in people counted per image, and its `score_threshold`: the one
        given, else the best. Detections that the protocol drops are not counted.
        """
        matching = self.matching
        people = matching.per_image(self.labels.image[matching.is_person])
        image, scores = (
            self.detections.image[matching.ranked],
            self.detections.scores[matching.ranked],
        )
        by_image = np.argsort(image, kind="stable")
        rank = np.empty_like(by_image)
        rank[by_image] = (
            np.arange(len(image)) - starts_of(image[by_image], len(people))[image[by_image]]
        )
        # Each detection brings its image's count one nearer the truth, or one further.
        errors = people.sum() + np.r_[0, np.cumsum(np.where(rank < people[image], -1, 1))]
        if confidence is None:
            cuts = np.flatnonzero(np.r_[True, scores[1:] != scores[:-1], True][: len(errors)])
            best = cuts[errors[cuts].argmin()]
            lowest = scores.min(initial=1)
            bounds = np.r_[scores.max(initial=1), scores, 0 if lowest > 0 else lowest - 1]
            confidence = float(bounds[best : best + 2].mean())
        return float(errors[(scores > confidence).sum()] / max(len(people), 1)), confidence
