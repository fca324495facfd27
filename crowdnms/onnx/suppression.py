"""NMS of one image's candidates, whose values are all good.

A runtime spends most of a plain loop on starting its operators, so each round here keeps many
boxes. No weight exceeds 1, so an open box that touches no better open box has its final score.
Such *winners* are sought among the best few, which keeps memory linear.

n counts the candidates, k a round's winners, r its open boxes, and h the hits.
"""

import math
from typing import NamedTuple

import numpy as np

from .._options import DECAYS, HARD, MA, METRICS, NOH, Rule
from .builder import INT64_MAX, Value

_LEADERS = 96  # more make fewer rounds, but are compared all with all
_CLASSES_AT_ONCE = 100  # NonMaxSuppression takes a score for each class and candidate


class Candidates(NamedTuple):
    corners: Value  # [4, n] xyxy
    scores: Value  # [n]
    density: Value | None = None  # [n]
    count: Value | None = None  # type: ignore[assignment]  # [n]; hides tuple.count
    nearby: Value | None = None  # [4, n]
    classes: Value | None = None  # [n]
    thresholds: Value | None = None  # [n] each one's own score threshold


def suppress(
    boxes: Candidates, rule: Rule, cap: int | None, class_count: int | None
) -> tuple[Value, Value]:
    """The candidates kept and their scores, in the order kept. `class_count` may be unknown."""
    is_greedy = rule.kind == HARD and not rule.adaptive_gate and METRICS[rule.metric] == "iou"
    if rule.allow_inverted or (is_greedy and rule.gate > 0 and boxes.scores.dtype == np.float32):
        if boxes.classes is None or (class_count or math.inf) <= _CLASSES_AT_ONCE:
            rows = _by_operator(boxes, rule, cap)
            if boxes.classes is None and boxes.scores.dtype == np.float32:
                return rows, boxes.scores[rows]
            final = _closed(boxes.scores).put(rows, boxes.scores[rows])
        else:
            final = _by_operator_in_passes(boxes, boxes.classes, rule, cap)
    else:
        final = _Rounds(boxes, rule, cap).run()
    rows = (final > -math.inf).true_places()
    scores, order = final[rows].top(rows.shape() if cap is None else _at_most(rows.shape(), cap))
    return rows[order], scores


def _closed(scores: Value) -> Value:
    return scores.graph.full(scores.shape(), -math.inf, scores.dtype)


def _at_most(size: Value, limit: int) -> Value:
    return size.graph.where(size < limit, size, limit)  # opset 11 has no Min for integers


def _by_operator(boxes: Candidates, rule: Rule, cap: int | None) -> Value:
    """The rows that NonMaxSuppression keeps, class by class. It takes only float32."""
    graph, scores = boxes.scores.graph, boxes.scores
    if scores.dtype != np.float32:  # their ranks, which no rounding makes equal
        order = scores.top(scores.shape())[1]
        ranks = graph.op("Range", scores.size(), 0, -1).astype(np.float32)
        scores = ranks.put(order, ranks)
    scores = scores.unsqueeze(0)
    if boxes.classes is not None:
        # With a label to spare, as a runtime may refuse an empty list.
        labels = graph.op("Unique", graph.concat(boxes.classes, [0])).unsqueeze(1)
        scores = graph.where(labels.equals(boxes.classes), scores, -math.inf)
    below_gate = np.nextafter(boxes.scores.dtype.type(rule.gate), 0, dtype=boxes.scores.dtype)
    kept = graph.op(
        "NonMaxSuppression",
        boxes.corners.transpose(1, 0).unsqueeze(0).astype(np.float32),
        scores.unsqueeze(0),
        graph.integers([min(INT64_MAX if cap is None else cap, 2**31 - 1)]),
        [below_gate],  # it hits at u > threshold
        [-math.inf],
        dtype=np.int64,
    )
    return kept.take(2, axis=1)


def _by_operator_in_passes(boxes: Candidates, classes: Value, rule: Rule, cap: int | None) -> Value:
    """Each candidate's score if it is kept, or -inf. A pass takes a range of the labels."""
    graph = classes.graph
    labels = graph.op("Unique", graph.concat(classes, [0]))  # ascending, and never empty

    def one_pass(number: Value, final: Value) -> list[Value | None]:
        first = number.unsqueeze(0) * _CLASSES_AT_ONCE
        own = labels.cut(first, first + _CLASSES_AT_ONCE)
        members = (~((classes < own[0]) | (classes > own[-1]))).true_places()
        corners, scores = boxes.corners.take(members, axis=1), boxes.scores[members]
        rows = _by_operator(Candidates(corners, scores, classes=classes[members]), rule, cap)
        return [None, final.put(members[rows], scores[rows])]

    passes = (labels.size() + (_CLASSES_AT_ONCE - 1)) / _CLASSES_AT_ONCE
    return graph.loop(passes, [_closed(boxes.scores)], [(None,)], one_pass)[0]


class _Rounds:
    def __init__(self, boxes: Candidates, rule: Rule, cap: int | None) -> None:
        self.graph, self.boxes, self.rule, self.cap = boxes.scores.graph, boxes, rule, cap
        self.dtype = boxes.scores.dtype
        x1, y1, x2, y2 = (boxes.corners[side] for side in range(4))
        self.geometry = [x1, y1, x2, y2, (x2 - x1) * (y2 - y1)]
        self.n_m = None if boxes.density is None else boxes.density.maximum(rule.gate)
        self.rescues = rule.kind == NOH and rule.rescue_weight <= 1

    def run(self) -> Value:
        """Each candidate's score when it was kept, or -inf."""
        scores = self.boxes.scores
        state = [_closed(scores), scores]
        if self.boxes.count is not None:
            state.append(self.boxes.count)
        if self.rescues:
            state.append(self.graph.full(scores.shape(), 0, self.dtype))
        return self.graph.loop(scores.size(), state, [(None,)] * len(state), self.round)[0]

    def round(self, _: Value, final: Value, live: Value, *own: Value) -> list[Value]:
        """`live` is the open boxes' scores. `own` is MA's counts, or whom NOH has rescued."""
        graph, rule = self.graph, self.rule
        leaders, winners = self.winners(live)
        # With the winners among them no matrix is empty. Their hits on themselves are overwritten.
        opened = (live > rule.score_floor).true_places()
        gate = self.n_m[winners].unsqueeze(1) if self.n_m and rule.adaptive_gate else None
        u, hit = self.overlap(winners, opened, gate)  # [k, r]

        if rule.kind == HARD:
            is_hit = hit.astype(np.float32).reduce("Max") > 0
            lowered = live.put(opened[is_hit.true_places()], -math.inf)
        else:
            hits, before = _Hits(hit, u, winners, opened), live[opened]
            if rule.kind == MA:
                weights = self.ma_weights(hits, *own)
            elif rule.kind == NOH:
                weights, own = self.noh_weights(hits, *own)
            else:
                weights = self.decay_weights(hits.u)
            lowered = live.put(opened, before * hits.product(weights))
        if rule.kind == MA:
            # Counts are spent in the order kept, so a winner waits for any box that may still be
            # kept before it. The best never waits.
            is_ready = live[winners] > lowered.put(winners, -math.inf)[leaders].reduce("Max")
            last = is_ready.true_places().largest(0)
            winners, weights = winners.cut(0, last + 1), graph.where(hits.row > last, 1, weights)
            lowered = live.put(opened, before * hits.product(weights))
            spent = hits.taken[last].flatten().astype(self.dtype)
            own = (own[0].put(opened, own[0][opened] - spent),)

        final, live = final.put(winners, live[winners]), lowered.put(winners, -math.inf)
        if self.boxes.thresholds:
            live = graph.where(live > self.boxes.thresholds, live, -math.inf)
        best = live.reduce("Max")
        go_on = best > rule.score_floor
        if self.cap is not None:
            go_on &= (final > best).astype(np.int64).reduce("Sum") < self.cap
        return [go_on, final, live, *own]

    def winners(self, live: Value) -> tuple[Value, Value]:
        """The best few open boxes and the winners among them, best first. The best always wins."""
        scores, leaders = live.top(_at_most(live.shape(), _LEADERS))
        leaders = leaders[(scores > self.rule.score_floor).true_places()]
        touches = self.overlap(leaders, leaders)[1].astype(np.float32)
        place = self.graph.op("Range", 0, leaders.size(), 1).astype(np.float32)
        is_better = self.graph.op("Relu", place - place.unsqueeze(1))
        return leaders, leaders[((touches * is_better).reduce("Max") < 0.5).true_places()]

    def overlap(
        self, rows: Value, columns: Value, gate: Value | None = None
    ) -> tuple[Value, Value]:
        """The matrix of overlaps, and which are hits at `gate`, or else at N_t."""
        graph, rule, classes = self.graph, self.rule, self.boxes.classes
        rows = rows.unsqueeze(1)
        x1, y1, x2, y2, areas = ((each[rows], each[columns]) for each in self.geometry)
        width = graph.op("Min", *x2) - graph.op("Max", *x1)
        height = graph.op("Min", *y2) - graph.op("Max", *y1)
        inter = width.maximum(0) * height.maximum(0)
        is_ios = METRICS[rule.metric] == "ios"
        u = inter / (graph.op("Min", *areas) if is_ios else graph.op("Add", *areas) - inter)
        hit = u >= (gate or rule.gate)
        if rule.gate == 0:
            hit &= inter > 0
        return u, hit if classes is None else hit & classes[rows].equals(classes[columns])

    def decay_weights(self, u: Value) -> Value:
        if DECAYS[self.rule.decay] == "gaussian":
            return self.graph.op("Exp", u * u / -self.rule.sigma)
        return 1 - u if DECAYS[self.rule.decay] == "linear" else u - u

    def ma_weights(self, hits: "_Hits", counts: Value) -> Value:
        assert self.n_m is not None
        graph, rule, u, n_m = self.graph, self.rule, hits.u, self.n_m[hits.source]
        is_weak = u < n_m
        divisor = u if rule.gate > 0 else graph.where(u > 0, u, 1)  # u may underflow
        base = graph.where(is_weak, 1 - (u - rule.gate), n_m / divisor)
        is_spent = counts[hits.target] < hits.earlier.astype(self.dtype)
        exponents = graph.constant([rule.c1, rule.c1 * rule.c3, 1, rule.c2], self.dtype)
        case = is_weak.astype(np.int64) * 2 + is_spent.astype(np.int64)
        return graph.op("Pow", base, exponents[case])

    def noh_weights(self, hits: "_Hits", *rescued: Value) -> tuple[Value, tuple[Value, ...]]:
        graph, rule, (corners, _, density, _, nearby, *_) = self.graph, self.rule, self.boxes
        assert density is not None
        assert nearby is not None
        kept, other = corners.take(hits.source, 1), corners.take(hits.target, 1)  # [4, h]
        sides, other_sides = (each.cut(2, 4) - each.cut(0, 2) for each in (kept, other))
        step = other - kept
        shift = (step.cut(0, 2) + step.cut(2, 4)) * 0.5 / sides
        offsets = graph.concat(shift, graph.op("Log", other_sides / sides))
        miss = offsets - nearby.take(hits.source, 1)
        gaussian = graph.op("Exp", (miss * miss).reduce("Sum") / -rule.nearby_spread)
        expects = density[hits.source] >= rule.density_threshold
        weights = graph.where(expects, gaussian, self.decay_weights(hits.u))
        if not rescued:
            return weights, ()
        saves = expects & (gaussian >= rule.rescue_weight)
        saved = 1 - hits.product((~saves).astype(self.dtype))
        now_rescued = rescued[0].put(hits.opened, rescued[0][hits.opened].maximum(saved))
        return weights * (1 - rescued[0][hits.source]), (now_rescued,)


class _Hits:
    """A round's hits as lists [h], since few of the [k, r] pairs are one."""

    def __init__(self, hit: Value, u: Value, winners: Value, opened: Value) -> None:
        graph, places = hit.graph, hit.flatten().true_places()
        self.opened, width = opened, opened.shape()
        self.row = places / width
        column = places - self.row * width
        self.u, self.source, self.target = u.flatten()[places], winners[self.row], opened[column]
        # [k, r]: how many hits each box has taken from the winners down to this one
        self.taken = graph.op("CumSum", hit.astype(np.int32), graph.integers(0))
        self.earlier = self.taken.flatten()[places].astype(np.int64) - 1
        depth = self.earlier.largest(0) + 1
        self._table = graph.full(graph.concat(depth, width), 1, u.dtype)
        self._cells = graph.concat(self.earlier.unsqueeze(1), column.unsqueeze(1), axis=1)

    def product(self, weights: Value) -> Value:
        """[r]: each box's weights multiplied. Scatter can do that itself only from opset 16."""
        return weights.graph.op("ScatterND", self._table, self._cells, weights).reduce("Prod")
