"""The rules of crowdnms/reference.py, and how a call's options reach the kernels.

A box is a tuple (x1, y1, x2, y2) of scalars or blocks. `state` is the one number that a rule keeps
for a box: MA's count, or 1 if NOH rescued it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from crowdnms import _options
from crowdnms._options import Rule

from .basics import INF, Block, Box, Pointer, divide
from .rotated import shared_area

HARD, DECAY, NOH, MA = map(tl.constexpr, (_options.HARD, _options.DECAY, _options.NOH, _options.MA))
LINEAR, GAUSSIAN = (tl.constexpr(_options.DECAYS.index(name)) for name in ("linear", "gaussian"))
XYXY, CXCYWH = (tl.constexpr(_options.BOX_FORMATS.index(name)) for name in ("xyxy", "cxcywh"))
IOS = tl.constexpr(_options.METRICS.index("ios"))
RULE_NUMBERS = tl.constexpr(len(Rule._fields) - 1)  # all but the kind


class Candidate(NamedTuple):
    """Blocks of one shape."""

    box: Box
    score: Block  # as given; -inf for one that takes no part
    density: Block
    label: Block
    row: Block  # breaks ties: the row in the caller's arrays, or postprocess's anchor and class
    threshold: Block  # of its score
    rectangle: Box  # as in rotated.py, if the call has angles


@triton.jit
def round_rule(given: Rule, IS_DOUBLE: tl.constexpr) -> Rule:
    """From float64 arguments to the arithmetic dtype, which holds each of them exactly."""
    scalars = ()  # Triton has no lists
    for field in tl.static_range(RULE_NUMBERS):
        scalar = tl.full((), given[field + 1], tl.float64 if IS_DOUBLE else tl.float32)
        scalars = scalars + (scalar,)  # type: ignore[assignment]  # noqa: RUF005
    return Rule(0, *scalars)  # type: ignore[call-arg]


@triton.jit
def store_rule(numbers: Pointer, rule: Rule) -> None:
    """For the later kernels: every number in a launch costs the host time."""
    for field in tl.static_range(RULE_NUMBERS):
        tl.store(numbers + field, rule[field + 1])


@triton.jit
def load_rule(numbers: Pointer) -> Rule:
    scalars = ()
    for field in tl.static_range(RULE_NUMBERS):
        scalars = scalars + (tl.load(numbers + field),)  # type: ignore[assignment]  # noqa: RUF005
    return Rule(0, *scalars)  # type: ignore[call-arg]


@triton.jit
def anywhere(flags: Block) -> Block:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def precedes(score: Block, row: Block, other_score: Block, other_row: Block) -> Block:
    return (score > other_score) | ((score == other_score) & (row < other_row))


@triton.jit
def area(box: Box) -> Block:
    return (box[2] - box[0]) * (box[3] - box[1])


@triton.jit
def to_centre(rule: Rule) -> Block:
    """From a rectangle's (x, y), in half sides."""
    return tl.where(rule.box_format == CXCYWH, 0.0, 1.0)


@triton.jit
def overlap(
    own: Candidate, other: Candidate, rule: Rule, ROTATED: tl.constexpr
) -> tuple[Block, Block]:
    """u, and whether the boxes share any area. Launch with enable_fp_fusion=False."""
    if ROTATED:
        a, b = own.rectangle, other.rectangle
        inter = shared_area(a, b, to_centre(rule))
        area_a, area_b = 4 * (a[2] * a[3]), 4 * (b[2] * b[3])
    else:
        a, b = own.box, other.box
        width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
        height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
        inter, area_a, area_b = width * height, area(a), area(b)
    whole = tl.where(rule.metric == IOS, tl.minimum(area_a, area_b), (area_a + area_b) - inter)
    # A zero would send the division down its slow path, and many pairs share nothing.
    shares = inter > 0
    ratio = divide(tl.where(shares, inter, 1.0), tl.where(shares, whole, 1.0))
    return tl.where(shares, ratio, 0.0), shares


@triton.jit
def _hit(
    kept: Candidate, other: Candidate, rule: Rule, ROTATED: tl.constexpr
) -> tuple[Block, Block]:
    """u, and whether `kept` hits `other`."""
    u, shares = overlap(kept, other, rule, ROTATED)
    gate = tl.where(rule.adaptive_gate != 0, tl.maximum(rule.gate, kept.density), rule.gate)
    return u, shares & (u >= gate) & (kept.label == other.label)


@triton.jit
def may_hit(
    hitter: Candidate, own: Candidate, rule: Rule, KIND: tl.constexpr, ROTATED: tl.constexpr
) -> Block:
    """Whether `hitter` hits `own` if it is kept first. In a hard run that order is known."""
    hits = _hit(hitter, own, rule, ROTATED)[1] & (hitter.score > rule.score_floor)
    if KIND == HARD:
        return hits & precedes(hitter.score, hitter.row, own.score, own.row)
    else:
        return hits & (hitter.row != own.row)


@triton.jit
def _decay(u: Block, rule: Rule) -> Block:
    weight = tl.where(rule.decay == LINEAR, 1 - u, 0.0)
    if rule.decay == GAUSSIAN:
        weight = tl.minimum(tl.exp(-divide(u * u, rule.sigma)), 1.0)
    return weight


@triton.jit
def _power(base: Block, exponent: Block) -> Block:
    return tl.where(exponent == 1, base, tl.minimum(tl.exp(exponent * tl.log(base)), 1.0))


@triton.jit
def _nearby_weight(kept: Box, box: Box, nearby: Box, rule: Rule) -> Block:
    w, h = kept[2] - kept[0], kept[3] - kept[1]
    dx = divide(((box[0] - kept[0]) + (box[2] - kept[2])) * 0.5, w) - nearby[0]
    dy = divide(((box[1] - kept[1]) + (box[3] - kept[3])) * 0.5, h) - nearby[1]
    dw = tl.log(divide(box[2] - box[0], w)) - nearby[2]
    dh = tl.log(divide(box[3] - box[1], h)) - nearby[3]
    distance = dx * dx + dy * dy + dw * dw + dh * dh
    return tl.minimum(tl.exp(-divide(distance, rule.nearby_spread)), 1.0)


@triton.jit
def apply_hit(
    kept: Candidate,
    kept_state: Block,
    nearby: Box,
    own: Candidate,
    score: Block,
    state: Block,
    exposed: Block,
    rule: Rule,
    KIND: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tuple[Block, Block]:
    """The score and state of each `exposed` box once `kept` is kept; -inf if it is dropped.

    `kept`, with its `nearby`, is one box for all or one for each. The sweeps are exact only
    because no weight is above 1.
    """
    u, hit = _hit(kept, own, rule, ROTATED)
    hit &= exposed
    if KIND == HARD:
        return tl.where(hit, -INF, score), state
    else:
        if KIND == MA:
            n_m = tl.maximum(rule.gate, kept.density)
            is_weak = u < n_m
            ratio = tl.where(n_m > 0, divide(n_m, tl.where(is_weak, 1.0, u)), 0.0)
            weight = tl.where(is_weak, 1 - (u - rule.gate), _power(ratio, rule.c1))
            spent = _power(weight, tl.where(is_weak, rule.c2, rule.c3))
            weight = tl.where(state < 0, spent, weight)
            state = tl.where(hit, state - 1, state)
        elif KIND == NOH:
            crowded = (kept.density >= rule.density_threshold) & (kept_state == 0)
            likelihood = _nearby_weight(kept.box, own.box, nearby, rule)
            weight = tl.where(crowded, likelihood, tl.where(kept_state == 0, _decay(u, rule), 0.0))
            rescues = tl.where(crowded, likelihood, -1.0) >= rule.rescue_weight
            state = tl.where(hit & rescues, 1.0, state)
        else:
            weight = _decay(u, rule)
        lowered = score * weight
        lowered = tl.where(lowered > own.threshold, lowered, -INF)
        return tl.where(hit, lowered, score), state
