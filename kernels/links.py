"""Lists, for each box, the boxes that may hit it.

Pairs are sifted by their cores, a run of SCAN slots at a time. A small image tries every run. A
large one is sorted by place first, and tries the runs whose hulls are near, found through groups of
FAN runs.
"""

import triton
import triton.language as tl

from crowdnms._options import Rule

from .basics import INF, Block, Box, Pointer
from .reading import Column, Source, read_slot
from .rotated import core_of
from .rules import (
    HARD,
    NOH,
    Candidate,
    anywhere,
    load_rule,
    may_hit,
    round_rule,
    store_rule,
    to_centre,
)
from .work import Work, candidate_at, list_of, load4, progress_of, store4, work_of


@triton.jit
def _extent_of(
    own: Candidate, takes_part: Block, rule: Rule, ROTATED: tl.constexpr
) -> tuple[Box, Box]:
    """The low and high ends of three intervals. Boxes reach the gate only if all three meet.

    Two are the core, as in cpp/boxes.hpp, moved aside by class. The third is of areas, and keeps
    small boxes off a giant's list. Rounding to float32 is monotonic, so it parts none that meet.
    """
    x1, y1, x2, y2 = own.box
    w, h = x2 - x1, y2 - y1
    if ROTATED:
        w, h = 2 * own.rectangle[2], 2 * own.rectangle[3]
    margin = tl.where(tl.minimum(tl.minimum(w, h), w * h) > 1e-24, rule.shrink, 0.0)
    core = x1 + margin * w, y1 + margin * h, x2 - margin * w, y2 - margin * h
    if ROTATED:
        core = core_of(own.rectangle, margin, to_centre(rule))
    dx, dy = ((own.label & 15) << 12).to(tl.float32), ((own.label & 240) << 8).to(tl.float32)
    left, top = core[0].to(tl.float32) + dx, core[1].to(tl.float32) + dy
    right, bottom = core[2].to(tl.float32) + dx, core[3].to(tl.float32) + dy
    matters = takes_part & (w * h > 0)
    least = tl.where(matters, w * h * (margin + margin * margin), 0.0).to(tl.float32)
    return (left, top, least), (right, bottom, tl.where(matters, w * h, -1.0).to(tl.float32))


@triton.jit
def _meet(low: Box, high: Box, other_low: Box, other_high: Box) -> Block:
    """Intervals are apart if just one starts after the other ends. Products are the cheap test."""
    worst = (other_high[0] - low[0]) * (high[0] - other_low[0])
    for axis in tl.static_range(1, len(other_low)):
        product = (other_high[axis] - low[axis]) * (high[axis] - other_low[axis])
        worst = tl.minimum(worst, product)
    return ~(worst < 0)


@triton.jit
def _lowest_bit(bits: Block) -> Block:
    return ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127


@triton.jit
def _count_bits(bits: Block) -> Block:
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return (bits + (bits >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit
def _near(
    hulls: Pointer, core: Box, matters: Block, first: Block, count: Block, FAN: tl.constexpr
) -> Block:
    """Bit k: whether hull first + k, of `count`, meets a core. With no hulls all do."""
    if hulls is None:
        return ((tl.full((), 1, tl.int64) << tl.minimum(count - first, FAN)) - 1).to(tl.int32)
    else:
        number = first + tl.arange(0, FAN)[None, :]
        hull = load4(hulls, number, number < count)
        meets = (hull[0] <= core[2]) & (hull[1] <= core[3]) & matters & (number < count)
        meets &= (core[0] <= -hull[2]) & (core[1] <= -hull[3])
        return tl.sum(tl.max(meets.to(tl.int32), 0) << tl.arange(0, FAN), 0)


@triton.jit
def _list_near(
    source: Source,
    size: Block,
    hulls: Pointer,
    work: Work,
    slot: Block,
    own: Candidate,
    is_open: Block,
    rule: Rule,
    KIND: tl.constexpr,
    ROTATED: tl.constexpr,
    SCAN: tl.constexpr,
    FAN: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """Lists the slots whose cores meet, as far as there is room. Returns their number for each of
    [ROWS, 1] slots, and the range that holds them all."""
    used, lane = source.used, tl.arange(0, SCAN)[None, :]
    runs, groups = tl.cdiv(used, SCAN), tl.cdiv(used, SCAN * FAN)
    low, high = _extent_of(own, is_open, rule, ROTATED)
    core, matters = (low[0], low[1], high[0], high[1]), high[2] >= 0
    run_hulls, group_hulls = hulls, hulls
    if hulls is not None:  # [B, groups × FAN + groups, 4]
        all_groups = tl.cdiv(size, SCAN * FAN).to(tl.int64)
        run_hulls = hulls + 4 * tl.program_id(1) * all_groups * (FAN + 1)
        group_hulls = run_hulls + 4 * all_groups * FAN
    length, start, end = tl.zeros_like(slot), used, tl.zeros_like(used)
    for first_group in range(0, groups, FAN):
        near_groups = _near(group_hulls, core, matters, first_group, groups, FAN)
        while near_groups != 0:
            first_run = (first_group + _lowest_bit(near_groups)) * FAN
            near_groups &= near_groups - 1
            near_runs = _near(run_hulls, core, matters, first_run, runs, FAN)
            bits = tl.zeros((slot.shape[0], SCAN), tl.int32)  # bit k: the slot in run k
            while near_runs != 0:
                first = (first_run + _lowest_bit(near_runs)) * SCAN
                start, end = tl.minimum(start, first), tl.minimum(first + SCAN, used)
                other = read_slot(source, first + lane, rule, KIND)[0]
                other_low, other_high = _extent_of(
                    other, other.score > rule.score_floor, rule, ROTATED
                )
                bits |= tl.where(_meet(low, high, other_low, other_high), near_runs & -near_runs, 0)
                near_runs &= near_runs - 1
            bits = tl.where(matters, bits, 0)
            counts = _count_bits(bits)
            place = length + tl.cumsum(counts, 1) - counts
            length += tl.sum(counts, 1)[:, None]
            for _ in range(tl.max(tl.where(length <= work.max_neighbours, counts, 0))):
                hitter = (first_run + _lowest_bit(bits)) * SCAN + lane
                tl.store(
                    list_of(work, slot) + place, hitter, (bits != 0) & (place < work.max_neighbours)
                )
                bits, place = bits & bits - 1, place + 1
    return length, start, end


_STRIDES = [
    *("box_image", "box_row", "box_side", "box_class", "score_image", "score_row", "score_class"),
    *("density_image", "density_row", "extra_image", "extra_row", "extra_side"),
    *("class_image", "class_row", "angle_image", "angle_row"),
]


# A new size, stride or slice must compile nothing.
@triton.jit(
    do_not_specialize=[*_STRIDES, "class_bits", "label_mask", "size"],
    do_not_specialize_on_alignment=[
        "boxes",
        "scores",
        "density",
        "extra",
        "classes",
        "angles",
        "thresholds",
        "picks",
    ],
)
def link(
    # Each of the caller's arrays, with its strides.
    boxes: Pointer, box_image: Block, box_row: Block, box_side: Block, box_class: Block,
    scores: Pointer, score_image: Block, score_row: Block, score_class: Block,
    density: Pointer, density_image: Block, density_row: Block,
    extra: Pointer, extra_image: Block, extra_row: Block, extra_side: Block,
    classes: Pointer, class_image: Block, class_row: Block,
    angles: Pointer, angle_image: Block, angle_row: Block, thresholds: Pointer,
    picks: Pointer, class_bits: Block, label_mask: Block,
    hulls: Pointer, memory: Pointer, size: Block, max_neighbours: Block,
    IS_DOUBLE: tl.constexpr, ROWS: tl.constexpr, SCAN: tl.constexpr, FAN: tl.constexpr,
    # The fields of Rule. Only its kind is compiled in, so a new option compiles nothing.
    KIND: tl.constexpr, box_format: tl.float64, metric: tl.float64, adaptive_gate: tl.float64,
    allow_inverted: tl.float64, check_values: tl.float64, gate: tl.float64, shrink: tl.float64,
    score_floor: tl.float64, decay: tl.float64, sigma: tl.float64, density_threshold: tl.float64,
    nearby_spread: tl.float64, rescue_weight: tl.float64,
    c1: tl.float64, c2: tl.float64, c3: tl.float64,
) -> None:  # fmt: skip
    """Fills Work for ROWS slots. With `max_neighbours` of 0 it only reads them, for `locate`."""
    ROTATED: tl.constexpr = angles is not None
    given = Rule(
        0, box_format, metric, adaptive_gate, allow_inverted, check_values, gate, shrink,
        score_floor, decay, sigma, density_threshold, nearby_spread, rescue_weight, c1, c2, c3,
    )  # fmt: skip
    work, rule = work_of(memory, size, max_neighbours, IS_DOUBLE), round_rule(given, IS_DOUBLE)
    image, found, rows = tl.program_id(1).to(tl.int64), size, picks
    if picks is not None:
        found, rows = tl.load(picks + image * (1 + size)), picks + image * (1 + size) + 1
    source = Source(
        Column(boxes, image * box_image, box_row, box_class, box_side),
        Column(scores, image * score_image, score_row, score_class, 0),
        Column(density, image * density_image, density_row, 0, 0),
        Column(extra, image * extra_image, extra_row, 0, extra_side),
        Column(classes, image * class_image, class_row, 0, 0),
        Column(angles, image * angle_image, angle_row, 0, 0),
        Column(thresholds, 0, 0, 1, 0),
        rows, class_bits, label_mask, tl.minimum(found, size),
    )  # fmt: skip
    if tl.program_id(0) == 0:
        tl.store(work.kept + tl.arange(0, 4), 0)  # and the three counters after it
        tl.store(work.used, source.used)
        tl.store(work.found, found)
        if image == 0:
            store_rule(work.rule, rule)
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    own, state, own_nearby, is_bad = read_slot(source, slot, rule, KIND)
    is_open = ~is_bad & (own.score > rule.score_floor)

    length, start = tl.zeros_like(slot), tl.zeros_like(size)
    if anywhere(is_open) & (max_neighbours > 0):
        near, start, end = _list_near(
            source, size, hulls, work, slot, own, is_open, rule, KIND, ROTATED, SCAN, FAN
        )
        tl.debug_barrier()
        stored = tl.where(near <= max_neighbours, near, 0)
        for first in range(0, tl.max(stored), SCAN // ROWS):  # keep only the true hitters
            place = first + tl.arange(0, SCAN // ROWS)[None, :]
            other = tl.load(list_of(work, slot) + place, mask=place < stored, other=size)
            hits = may_hit(read_slot(source, other, rule, KIND)[0], own, rule, KIND, ROTATED).to(
                tl.int32
            )
            tl.debug_barrier()
            tl.store(list_of(work, slot) + length + tl.cumsum(hits, 1) - 1, other, mask=hits != 0)
            length += tl.sum(hits, 1)[:, None]
        length = tl.where(
            near > max_neighbours, tl.maximum(end - start, max_neighbours + 1), length
        )

    now = progress_of(work, 0)
    present, wins = slot < size, is_open & (length == 0)
    signed_score = tl.where(is_open, 1.0 if KIND == HARD else own.score, 0.0)
    tl.store(work.starts + slot, start, mask=present)
    store4(work.boxes, slot, own.box, present)
    tl.store(work.scores + slot, tl.where(is_open, own.score, -INF), mask=present)
    tl.store(work.density + slot, own.density, mask=present)
    tl.store(work.labels + slot, own.label, mask=present)
    tl.store(work.rows + slot, own.row, mask=present)
    tl.store(work.lengths + slot, tl.where(is_bad, -1, length), mask=present)
    tl.store(work.finals + slot, tl.where(wins, own.score, -INF), mask=present)
    signed_score = tl.where(wins, -signed_score, signed_score)
    tl.store(now.signed_scores + slot, signed_score, mask=present)
    if KIND != HARD:
        tl.store(work.thresholds + slot, own.threshold, mask=present)
        tl.store(work.first_states + slot, state, mask=present)
        tl.store(now.states + slot, state, mask=present)
        tl.store(now.last_hitters + slot, -1, mask=present)
    if KIND == NOH:
        store4(work.nearby, slot, own_nearby, present)
    if ROTATED:
        store4(work.rectangles, slot, own.rectangle, present)
        tl.store(work.turns + 2 * slot, own.rectangle[4], mask=present)
        tl.store(work.turns + 2 * slot + 1, own.rectangle[5], mask=present)


@triton.jit
def _spread_bits(position: Block) -> Block:
    """The low 24 bits of a grid position, moved to the even bits."""
    bits = tl.minimum(tl.maximum(position, -1e18), 1e18).to(tl.int64) + 0x555555 & 0xFFFFFF
    bits = (bits | bits << 16) & 0x0000FFFF0000FFFF
    bits = (bits | bits << 8) & 0x00FF00FF00FF00FF
    bits = (bits | bits << 4) & 0x0F0F0F0F0F0F0F0F
    bits = (bits | bits << 2) & 0x3333333333333333
    return (bits | bits << 1) & 0x5555555555555555


@triton.jit(do_not_specialize=["size"])
def locate(
    memory: Pointer,
    size: Block,
    keys: Pointer,
    cores: Pointer,
    ROTATED: tl.constexpr,
    IS_DOUBLE: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Gives each slot a sort key, and its core as (x1, y1, -x2, -y2), so that a hull is a minimum.

    The key is a size band, then a Z-curve whose cells scale with that band. It depends on no other
    box, so an outlier does no harm. Slots that can hit nothing come last.
    """
    work = work_of(memory, size, 0, IS_DOUBLE)
    slot = tl.program_id(0) * SCAN + tl.arange(0, SCAN)
    own = candidate_at(work, slot, slot < size, ROTATED)
    low, high = _extent_of(own, own.score > -INF, load_rule(work.rule), ROTATED)
    x1, y1, x2, y2, matters = low[0], low[1], high[0], high[1], high[2] >= 0
    longest = tl.where(matters, tl.maximum(own.box[2] - own.box[0], own.box[3] - own.box[1]), 1.0)
    band = tl.floor(tl.log2(tl.minimum(tl.maximum(longest, 1e-30), 1e30).to(tl.float32)) / 3)
    cells = tl.exp2(2 - 3 * band)  # per unit of length
    x, y = tl.where(matters, x1, 0.0) * cells, tl.where(matters, y1, 0.0) * cells
    key = tl.where(matters, band, 99.0).to(tl.int64) << 48 | _spread_bits(y) << 1 | _spread_bits(x)
    at = tl.program_id(1).to(tl.int64) * size + slot
    tl.store(keys + at, key, mask=slot < size)
    core = [tl.where(matters, side, INF) for side in (x1, y1, -x2, -y2)]
    store4(cores, at, core, slot < size)
