"""The five methods in plain NumPy: what `backend="reference"` runs and the others are tested by.

It takes the public options, and shares no code that reads them with the fast backends. The names
are the papers': M is the box just kept, u its overlap with every box, N_t the IoU threshold and
N_m = max(N_t, M's density). docs/rules.md says where the rules depart from the papers.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import Array
from ._geometry import area, encode, intersection, to_xyxy


def overlap(inter: Array, areas: Array, m: int, metric: str) -> Array:
    return inter / (np.minimum(areas[m], areas) if metric == "ios" else (areas[m] + areas) - inter)


def _clipped_area(corners: list[complex], half_w: float, half_h: float) -> float:
    """Of a convex polygon, within the upright box around 0. Each pass cuts at one side."""
    for side in (half_w, half_h, half_w, half_h):
        clipped = []
        for p, q in zip(corners, corners[1:] + corners[:1], strict=True):
            if p.real <= side:
                clipped.append(p)
            if (p.real <= side) != (q.real <= side):
                crossing = p + (q - p) * ((side - p.real) / (q.real - p.real))
                clipped.append(complex(side, crossing.imag))
        corners = [1j * p for p in clipped]
    spokes = [p - corners[0] for p in corners]
    return sum((p.conjugate() * q).imag for p, q in itertools.pairwise(spokes)) / 2


def rotated_overlaps(boxes: Array, angles: Array, box_format: str, metric: str, m: int) -> Array:
    """By clipping, in float64. A point is the complex number x + yj."""
    points, sizes = boxes.astype(float, order="C").view(complex).T
    sizes = sizes - points if box_format == "xyxy" else sizes
    centres = (points - points[m]) + (0 if box_format == "cxcywh" else (sizes - sizes[m]) / 2)
    areas, inter = sizes.real * sizes.imag, np.zeros(len(boxes))
    is_near = (abs(centres) < (abs(sizes) + abs(sizes[m])) / 2) & (areas > 0) & (areas[m] > 0)
    centres *= np.exp(-1j * float(angles[m]))  # into M's own frame
    turns = np.exp(1j * (angles.astype(float) - float(angles[m])))
    for i in np.flatnonzero(is_near):
        half = sizes[i] / 2
        corners = centres[i] + turns[i] * np.array(
            [half, -half.conjugate(), -half, half.conjugate()]
        )
        inter[i] = _clipped_area(corners.tolist(), sizes[m].real / 2, sizes[m].imag / 2)
    u = overlap(inter, areas, m, metric)
    return np.where(u > 1 - 1e-10, 1, u).astype(boxes.dtype)  # a box inside another has an IoS of 1


def mask_overlaps(masks: Array, metric: str, dtype: Any, m: int) -> Array:
    inter = np.count_nonzero(masks[:, masks[m] != 0], axis=1)
    return overlap(inter, np.count_nonzero(masks, axis=(1, 2)), m, metric).astype(dtype)


def pose_overlaps(keypoints: Array, areas: Array, sigmas: Array, m: int) -> Array:
    """The object keypoint similarity. As in mmpose, a tiny area is added to avoid 0 / 0."""
    squares = ((keypoints[..., :2] - keypoints[m, :, :2]) ** 2).sum(axis=2)
    exponents = -squares / (areas[m] + areas + 2**-51)[:, None] / (2 * sigmas) ** 2
    is_lost = exponents <= (-80 if exponents.dtype == np.float32 else -700)  # about to underflow
    return np.where(is_lost, 0, np.exp(exponents)).mean(axis=1)


@dataclasses.dataclass
class Suppression:
    """One image, part-way through the loop. A box that is kept or removed has score -inf.

    The arrays are of one float dtype, and hold no bad value but in rows of score -inf.
    """

    method: str  # "greedy", "soft", "adaptive", "noh", "ma" or "drop_in"
    boxes: Array
    scores: Array
    density: Array = None
    count: Array = None
    nearby: Array = None
    classes: Array = None
    angles: Array = None
    thresholds: Array = None  # for each box, in place of `score_threshold`
    _: dataclasses.KW_ONLY
    iou_threshold: float
    score_threshold: float | None
    box_format: str
    # The defaults stand for an option that a method does not have.
    metric: str = "iou"
    decay: str = "hard"
    sigma: float = np.nan
    density_threshold: float = np.nan
    nearby_sigma: float = np.nan
    rescue_weight: float | None = None
    c1: float = np.nan
    c2: float = np.nan
    c3: float = np.nan
    weak_suppression: bool = True
    overlaps_of: Callable[[int], Array] | None = None  # u from M's row, for shapes other than boxes

    def __post_init__(self) -> None:
        self.rounded = self.boxes.dtype.type
        if self.angles is not None:
            given = self.boxes, self.angles, self.box_format, self.metric
            self.overlaps_of = functools.partial(rotated_overlaps, *given)
        self.boxes = to_xyxy(self.boxes, self.box_format)
        self.scores = self.scores.copy()
        self.count = None if self.count is None else self.count.copy()
        self.rescued = np.zeros(len(self.boxes), bool)
        self.removes = self.method in ("greedy", "drop_in", "adaptive") and self.decay == "hard"
        lowest = -np.inf if self.removes else 0
        self.floor = self.rounded(lowest if self.score_threshold is None else self.score_threshold)
        self.floor = self.floor if self.thresholds is None else self.thresholds

    def keep(self, m: int) -> Array:
        """Keep box m, lower the score of each open box that it hits, and return their mask."""
        self.scores[m] = -np.inf
        n_t = self.rounded(self.iou_threshold)
        n_m = n_t if self.density is None else max(n_t, self.density[m])

        if self.overlaps_of:
            u = self.overlaps_of(m)
            touches = u > 0
        else:
            inter = intersection(self.boxes[m], self.boxes)
            u, touches = overlap(inter, area(self.boxes), m, self.metric), inter > 0
        gate = n_m if self.method == "adaptive" or not self.weak_suppression else n_t
        hit = u > gate if self.method == "drop_in" else u >= gate
        hit &= (self.scores > -np.inf) & touches
        if self.classes is not None:
            hit &= self.classes == self.classes[m]

        if self.removes:
            self.scores[hit] = -np.inf
        elif self.method == "ma":
            self.scores[hit] *= self.ma_weight(hit, u[hit], n_t, n_m)
        elif self.method == "noh":
            self.scores[hit] *= self.noh_weight(hit, u[hit], m)
        else:
            self.scores[hit] *= self.decay_weight(u[hit])
        return hit

    def decay_weight(self, u: Array) -> Array:
        """Soft-NMS (Bodla et al. 2017), which Adaptive-NMS (Liu et al. 2019) gates at N_m."""
        if self.decay == "gaussian":
            return np.exp(-(u.astype(float) ** 2) / float(self.sigma)).astype(u.dtype)
        return 1 - u if self.decay == "linear" else 0 * u

    def noh_weight(self, hit: Array, u: Array, m: int) -> Array:
        """NOH-NMS (Zhou et al. 2020): spare the place where M expects a neighbour."""
        if self.rescued[m]:
            return 0 * u
        if self.density[m] < self.rounded(self.density_threshold):
            return self.decay_weight(u)
        offsets = encode(self.boxes[m], self.boxes[hit]) - self.nearby[m]
        sigmas = offsets.astype(float) / float(self.nearby_sigma)
        weight = np.exp(-(sigmas**2).sum(axis=1) / 2).astype(u.dtype)
        if self.rescue_weight is not None:
            self.rescued[hit] |= weight >= self.rounded(self.rescue_weight)
        return weight

    def ma_weight(self, hit: Array, u: Array, n_t: float, n_m: float) -> Array:
        """MA-NMS, Algorithm 1: weak below N_m, strong from there, harder once count is spent."""
        spent = self.count[hit] < 0
        self.count[hit] -= 1
        weak = 1 - (u - n_t)
        strong = (n_m / u) ** float(self.c1) if n_m > 0 else 0 * u
        weak = np.where(spent, weak ** float(self.c2), weak)
        strong = np.where(spent, strong ** float(self.c3), strong)
        return np.where(u < n_m, weak, strong)


def suppress(method: str, *, max_detections: int | None, **given: Any) -> tuple[Array, Array]:
    """Return the rows kept and their scores. `given` holds the fields of `Suppression`."""
    rows: list[int] = []
    scores: list[float] = []
    with np.errstate(all="ignore"):  # padding may hold anything, and 0 / 0 is never a hit
        loop = Suppression(method, **given)
        while len(rows) != max_detections and (loop.scores > loop.floor).any():
            open_scores = np.where(loop.scores > loop.floor, loop.scores, -np.inf)
            m = int(np.argmax(open_scores))  # the lowest index on a tie
            rows.append(m)
            scores.append(loop.scores[m])
            loop.keep(m)
    return np.array(rows, np.int64), np.array(scores, loop.scores.dtype)
