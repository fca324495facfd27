"""What every kernel shares: reading rows, the IoU, and the rules of crowdnms/reference.py.

A box is a tuple (x1, y1, x2, y2) of scalars or blocks. A closed box, kept or dropped, has score
-inf. `state` is the one number that a rule keeps for a box: MA's count, or 1 if NOH rescued it.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from crowdnms import _options
from crowdnms._options import Rule

# A kernel's annotations may name only Triton's own types and named tuples.
Block: TypeAlias = tl.tensor  # a scalar, or a block of values
Pointer: TypeAlias = tl.tensor  # None for a column that the call does not have
Box: TypeAlias = tl.tuple

HARD, NOH, MA = tl.constexpr(_options.HARD), tl.constexpr(_options.NOH), tl.constexpr(_options.MA)
LINEAR, GAUSSIAN = (tl.constexpr(_options.DECAYS.index(name)) for name in ("linear", "gaussian"))
XYWH, CXCYWH = (tl.constexpr(_options.BOX_FORMATS.index(name)) for name in ("xywh", "cxcywh"))
INF = tl.constexpr(float("inf"))
# The caller's arrays may be slices, whose alignment must not cause a compile.
COLUMNS = ["boxes", "scores", "density", "extra", "classes"]
NO_ROW = tl.constexpr(2**31 - 1)


@triton.jit
def divide(a: Block, b: Block) -> Block:
    """Correctly rounded, which `/` is not for float32."""
    a, b = tl.broadcast(a, b)
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def area(box: Box) -> Block:
    return (box[2] - box[0]) * (box[3] - box[1])


@triton.jit
def overlap(a: Box, b: Box) -> tuple[Block, Block]:
    """The IoU, and whether the boxes share any area. Launch with enable_fp_fusion=False."""
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0.0)
    inter = width * height
    union = (area(a) + area(b)) - inter
    # A zero would send the division down its slow path, and most pairs share nothing.
    shares = inter > 0
    return tl.where(
        shares, divide(tl.where(shares, inter, 1.0), tl.where(shares, union, 1.0)), 0.0
    ), shares


@triton.jit
def best_of(score: Block, row: Block) -> tuple[Block, Block]:
    """The highest score of a one-dimensional block, and the lowest row that has it."""
    best = tl.max(score, 0)
    return best, tl.min(tl.where(score == best, row, NO_ROW), 0)


@triton.jit
def load4(table: Pointer, at: Block, mask: Block) -> Box:
    first = table + 4 * at
    return (
        tl.load(first, mask, 0.0),
        tl.load(first + 1, mask, 0.0),
        tl.load(first + 2, mask, 0.0),
        tl.load(first + 3, mask, 0.0),
    )


@triton.jit
def finite4(values: Box) -> Block:
    x, y = tl.abs(values[0]) < INF, tl.abs(values[1]) < INF
    return x & y & (tl.abs(values[2]) < INF) & (tl.abs(values[3]) < INF)


@triton.jit
def corners(raw: Box, rule: Rule) -> Box:
    x1, y1, x2, y2 = raw
    if rule.box_format == XYWH:
        x2, y2 = x1 + x2, y1 + y2
    if rule.box_format == CXCYWH:
        x1, y1, x2, y2 = x1 - x2 * 0.5, y1 - y2 * 0.5, x1 + x2 * 0.5, y1 + y2 * 0.5
    if rule.allow_inverted != 0:  # without area it hits nothing
        x2, y2 = tl.maximum(x1, x2), tl.maximum(y1, y2)
    return x1, y1, x2, y2


@triton.jit
def read_rows(
    boxes: Pointer,
    scores: Pointer,
    density: Pointer,
    extra: Pointer,
    at: Block,
    present: Block,
    rule: Rule,
    KIND: tl.constexpr,
) -> tuple[Box, Block, Block]:
    """Rows of the caller's arrays as (box, score, whether any is bad). A bad row comes closed."""
    raw = load4(boxes, at, present)
    box = corners(raw, rule)
    score = tl.load(scores + at, present, -INF)
    good = finite4(raw) & (box[2] >= box[0]) & (box[3] >= box[1]) & (2 * area(box) < INF)
    good &= tl.abs(score) < INF
    if KIND != HARD:
        good &= score >= 0
    if density is not None:
        own_density = tl.load(density + at, present, 0.0)
        good &= (own_density > -INF) & (own_density <= 1)
    if KIND == MA:
        good &= tl.abs(tl.load(extra + at, present, 0.0)) < INF
    if KIND == NOH:
        good &= finite4(load4(extra, at, present))
    any_bad = tl.max((~good & (score != -INF)).to(tl.int32), 0)
    return box, tl.where(good & (score > rule.score_floor), score, -INF), any_bad


@triton.jit
def initial_state(extra: Pointer, at: Block, score: Block, KIND: tl.constexpr) -> Block:
    if KIND == MA:
        return tl.load(extra + at, score > -INF, 0.0)
    else:
        return tl.zeros_like(score)


@triton.jit
def gate_of(density: Block, rule: Rule) -> Block:
    return tl.where(rule.adaptive_gate != 0, tl.maximum(rule.gate, density), rule.gate)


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
    kept: Box,
    kept_density: Block,
    kept_state: Block,
    kept_at: Block,
    extra: Pointer,
    box: Box,
    score: Block,
    state: Block,
    exposed: Block,
    rule: Rule,
    KIND: tl.constexpr,
) -> tuple[Block, Block]:
    """The score and state of each `exposed` box once `kept` is kept.

    `kept` is one box for all, or one for each; `kept_at` is its place in the caller's arrays.
    The rounds are exact only because no weight is above 1 and none grows as a count is spent.
    """
    u, shares = overlap(kept, box)
    hit = exposed & (score > -INF) & shares & (u >= gate_of(kept_density, rule))
    if KIND == HARD:
        return tl.where(hit, -INF, score), state
    else:
        if KIND == MA:
            n_m = tl.maximum(rule.gate, kept_density)
            is_weak = u < n_m
            ratio = tl.where(n_m > 0, divide(n_m, tl.where(is_weak, 1.0, u)), 0.0)
            weight = tl.where(is_weak, 1 - (u - rule.gate), _power(ratio, rule.c1))
            spent = tl.minimum(_power(weight, tl.where(is_weak, rule.c2, rule.c3)), weight)
            weight = tl.where(state < 0, spent, weight)
            state = tl.where(hit, state - 1, state)
        elif KIND == NOH:
            crowded = (kept_density >= rule.density_threshold) & (kept_state == 0)
            likelihood = _nearby_weight(kept, box, load4(extra, kept_at, crowded), rule)
            weight = tl.where(crowded, likelihood, tl.where(kept_state == 0, _decay(u, rule), 0.0))
            rescues = tl.where(crowded, likelihood, -1.0) >= rule.rescue_weight
            state = tl.where(hit & rescues, 1.0, state)
        else:
            weight = _decay(u, rule)
        lowered = score * weight
        return tl.where(hit, tl.where(lowered > rule.score_floor, lowered, -INF), score), state


@triton.jit
def rounded_rule(fields: tl.tuple, DTYPE: tl.constexpr) -> Rule:
    """A Rule of DTYPE scalars. Only its kind is compiled in, so a new option compiles nothing."""
    scalars = [tl.full((), field, DTYPE) for field in fields]
    return Rule(0, *scalars)
