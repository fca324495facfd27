"""The five methods in plain NumPy: what `backend="reference"` runs and the others are tested by.

The names are the papers': M is the box just kept, u its IoU with every box, N_t the IoU threshold
and N_m = max(N_t, M's density). docs/rules.md says where the rules depart from the papers.
"""

import numpy as np

from ._arrays import Array
from ._geometry import area, encode, intersection, to_xyxy
from ._inputs import Columns
from ._options import BOX_FORMATS, DECAYS, HARD, MA, NOH, Rule


class Suppression:
    """One image, part-way through the loop. A box that is kept or removed has score -inf."""

    def __init__(self, image: Columns, rule: Rule) -> None:
        self.rule = rule
        self.boxes = to_xyxy(image.boxes, BOX_FORMATS[rule.box_format])
        self.scores = image.scores.copy()
        self.density, self.nearby, self.classes = image.density, image.extra, image.classes
        self.count = image.extra.copy() if rule.kind == MA else None
        self.rescued = np.zeros(len(self.boxes), bool)

    def keep(self, m: int) -> Array:
        """Keep box m, lower the score of each open box that it hits, and return their mask."""
        rule, boxes = self.rule, self.boxes
        self.scores[m] = -np.inf
        n_t = rule.gate
        n_m = n_t if self.density is None else max(n_t, self.density[m])

        inter = intersection(boxes[m], boxes)
        u = inter / ((area(boxes[m]) + area(boxes)) - inter)
        hit = (self.scores > -np.inf) & (inter > 0) & (u >= (n_m if rule.adaptive_gate else n_t))
        if self.classes is not None:
            hit &= self.classes == self.classes[m]

        if rule.kind == HARD:
            self.scores[hit] = -np.inf
        elif rule.kind == MA:
            self.scores[hit] *= self.ma_weight(hit, u[hit], n_t, n_m)
        elif rule.kind == NOH:
            self.scores[hit] *= self.noh_weight(hit, u[hit], m)
        else:
            self.scores[hit] *= self.decay(u[hit])
        return hit

    def decay(self, u: Array) -> Array:
        """Soft-NMS (Bodla et al. 2017), which Adaptive-NMS (Liu et al. 2019) gates at N_m."""
        weights = {"hard": 0 * u, "linear": 1 - u, "gaussian": np.exp(-(u**2) / self.rule.sigma)}
        return weights[DECAYS[self.rule.decay]]

    def noh_weight(self, hit: Array, u: Array, m: int) -> Array:
        """NOH-NMS (Zhou et al. 2020): spare the place where M expects a neighbour."""
        if self.rescued[m]:
            return 0 * u
        if self.density[m] < self.rule.density_threshold:
            return self.decay(u)
        distance = ((encode(self.boxes[m], self.boxes[hit]) - self.nearby[m]) ** 2).sum(axis=1)
        weight = np.exp(-distance / self.rule.nearby_spread)
        self.rescued[hit] |= weight >= self.rule.rescue_weight
        return weight

    def ma_weight(self, hit: Array, u: Array, n_t: float, n_m: float) -> Array:
        """MA-NMS, Algorithm 1: weak below N_m, strong from there, harder once count is spent."""
        assert self.count is not None
        spent = self.count[hit] < 0
        self.count[hit] -= 1
        weak = 1 - (u - n_t)
        strong = (n_m / u) ** self.rule.c1 if n_m > 0 else 0 * u
        weak = np.where(spent, weak**self.rule.c2, weak)
        strong = np.where(spent, strong**self.rule.c3, strong)
        return np.where(u < n_m, weak, strong)


def suppress(image: Columns, rule: Rule, limit: int) -> tuple[list[int], list[float]]:
    """Return the rows kept, at most `limit` of them, and their scores."""
    rows: list[int] = []
    scores: list[float] = []
    with np.errstate(all="ignore"):  # padding may hold anything, and 0 / 0 is never a hit
        loop = Suppression(image, rule)
        while len(rows) < limit and (loop.scores > rule.score_floor).any():
            m = int(np.argmax(loop.scores))  # the lowest index on a tie
            rows.append(m)
            scores.append(loop.scores[m])
            loop.keep(m)
    return rows, scores
