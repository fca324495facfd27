"""Large images: boxes are ordered by class, size and place, and cut into tiles.

A tile's neighbours are found from the tiles' hulls whenever they are needed, so nothing is stored
for a pair. Tiles are numbered across the whole batch, `per_image` for each image, and a slot is a
place in a tile. No kernel reads what another program of the same launch writes, unless it says why
that is safe.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from crowdnms._options import Rule

from .rules import (
    COLUMNS,
    INF,
    NO_ROW,
    Block,
    Box,
    Pointer,
    corners,
    load4,
    read_rows,
    rounded_rule,
)

RULE_NUMBERS = tl.constexpr(len(Rule._fields) - 1)  # all but the kind


class Tiles(NamedTuple):
    """Device buffers that stay fixed once `group_tiles` has run."""

    rule: Pointer  # [RULE_NUMBERS]
    boxes: Pointer  # [slots, 4] xyxy
    rows: Pointer  # [slots] the row within its image, or NO_ROW
    classes: Pointer  # [slots]
    density: Pointer  # [slots]
    scores: Pointer  # [slots] as given; -inf for a row that takes no part
    hulls: Pointer  # [tiles, 4] of the boxes' cores
    class_ranges: Pointer  # [tiles, 2]
    best: Pointer  # [tiles] the highest of `scores`
    group_hulls: Pointer  # [groups, 4] of each SCAN tiles in a row
    group_class_ranges: Pointer  # [groups, 2]


@triton.jit
def load_rule(numbers: Pointer) -> Rule:
    scalars = ()  # Triton has no lists, and no unpacking into a tuple
    for field in tl.static_range(RULE_NUMBERS):
        scalars = scalars + (tl.load(numbers + field),)  # type: ignore[assignment]  # noqa: RUF005
    return Rule(0, *scalars)  # type: ignore[call-arg]


@triton.jit
def slots_of(tile: Block, TILE: tl.constexpr) -> Block:
    return tile.to(tl.int64) * TILE + tl.arange(0, TILE)


@triton.jit
def box_at(tiles: Tiles, slot: Block) -> Box:
    return load4(tiles.boxes, slot, slot >= 0)


@triton.jit
def down(box: Box) -> Box:
    """As a column, to be paired with every box of a row."""
    return box[0][:, None], box[1][:, None], box[2][:, None], box[3][:, None]


@triton.jit
def across(box: Box) -> Box:
    return box[0][None, :], box[1][None, :], box[2][None, :], box[3][None, :]


@triton.jit
def core_of(box: Box, rule: Rule) -> Box:
    """Two boxes can reach the gate only if their cores meet, as in cpp/boxes.hpp."""
    w, h = box[2] - box[0], box[3] - box[1]
    margin = tl.where(tl.minimum(tl.minimum(w, h), w * h) > 1e-24, rule.shrink, 0.0)
    return box[0] + margin * w, box[1] + margin * h, box[2] - margin * w, box[3] - margin * h


@triton.jit
def _load_reach(hulls: Pointer, class_ranges: Pointer, number: Block) -> tuple[Box, Block, Block]:
    at = number.to(tl.int64)
    return (
        load4(hulls, at, at >= 0),
        tl.load(class_ranges + 2 * at),
        tl.load(class_ranges + 2 * at + 1),
    )


@triton.jit
def _store_reach(
    hulls: Pointer,
    class_ranges: Pointer,
    at: Block,
    boxes: Box,
    lowest: Block,
    highest: Block,
    used: Block,
) -> None:
    for side in tl.static_range(2):
        tl.store(hulls + 4 * at + side, tl.min(tl.where(used, boxes[side], INF), 0))
        tl.store(hulls + 4 * at + side + 2, tl.max(tl.where(used, boxes[side + 2], -INF), 0))
    tl.store(class_ranges + 2 * at, tl.min(tl.where(used, lowest, 2**63 - 1), 0))
    tl.store(class_ranges + 2 * at + 1, tl.max(tl.where(used, highest, -(2**63)), 0))


@triton.jit
def reach_of(tiles: Tiles, tile: Block) -> tuple[Box, Block, Block]:
    """A tile's hull, and its lowest and highest class."""
    return _load_reach(tiles.hulls, tiles.class_ranges, tile)


@triton.jit
def _meet(reach: tl.tuple, other_reach: tl.tuple) -> Block:
    a, b = reach[0], other_reach[0]
    in_space = (a[0] <= b[2]) & (b[0] <= a[2]) & (a[1] <= b[3]) & (b[1] <= a[3])
    return in_space & (reach[1] <= other_reach[2]) & (other_reach[1] <= reach[2])


@triton.jit
def next_near(
    tiles: Tiles,
    reach: tl.tuple,
    flags: Pointer,
    above: Block,
    start: Block,
    end: Block,
    SCAN: tl.constexpr,
) -> Block:
    """The first tile in start..end-1 that meets `reach` and has a flag > `above`, else `end`."""
    found = end
    while (found == end) & (start < end):
        tile = tl.minimum(start + tl.arange(0, SCAN), end - 1)
        near = _meet(reach, reach_of(tiles, tile)) & (tl.load(flags + tile) > above)
        found = tl.min(tl.where(near, tile, end), 0)
        start += SCAN
        if (found == end) & (start < end):  # skip the groups that hold nothing near
            first, last = start // SCAN, (end - 1) // SCAN
            group = tl.minimum(first + tl.arange(0, SCAN), last)
            meets = _meet(reach, _load_reach(tiles.group_hulls, tiles.group_class_ranges, group))
            start = tl.maximum(start, tl.min(tl.where(meets, group, first + SCAN), 0) * SCAN)
    return found


@triton.jit
def _spread_bits(position: Block) -> Block:
    """The low 24 bits of a grid position, moved to the even bits."""
    bits = tl.minimum(tl.maximum(position, -1e18), 1e18).to(tl.int64) + 0x555555 & 0xFFFFFF
    bits = (bits | bits << 16) & 0x0000FFFF0000FFFF
    bits = (bits | bits << 8) & 0x00FF00FF00FF00FF
    bits = (bits | bits << 4) & 0x0F0F0F0F0F0F0F0F
    bits = (bits | bits << 2) & 0x3333333333333333
    return (bits | bits << 1) & 0x5555555555555555


@triton.jit(do_not_specialize=["size", "per_image"], do_not_specialize_on_alignment=COLUMNS)
def place_rows(
    boxes: Pointer,
    scores: Pointer,
    density: Pointer,
    extra: Pointer,
    numbers: Pointer,
    open_scores: Pointer,
    keys: Pointer,
    status: Pointer,
    size: Block,
    per_image: Block,
    # Rule's fields, one by one: a float inside a tuple would arrive as float32.
    decay: tl.float64,
    box_format: tl.float64,
    adaptive_gate: tl.float64,
    allow_inverted: tl.float64,
    check_values: tl.float64,
    gate: tl.float64,
    shrink: tl.float64,
    score_floor: tl.float64,
    sigma: tl.float64,
    density_threshold: tl.float64,
    nearby_spread: tl.float64,
    rescue_weight: tl.float64,
    c1: tl.float64,
    c2: tl.float64,
    c3: tl.float64,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Check the rows and give each a sort key. It also stores the rule for the later kernels.

    The key is a size band, then a Z-curve whose cells scale with that band. It depends on no other
    box, so an outlier does no harm.
    """
    fields = (
        decay,
        box_format,
        adaptive_gate,
        allow_inverted,
        check_values,
        gate,
        shrink,
        score_floor,
        sigma,
        density_threshold,
        nearby_spread,
        rescue_weight,
        c1,
        c2,
        c3,
    )
    rule = rounded_rule(fields, boxes.dtype.element_ty)
    if tl.program_id(0) == 0:
        for field in tl.static_range(RULE_NUMBERS):
            tl.store(numbers + field, rule[field + 1])
    image = (tl.program_id(0) // per_image).to(tl.int64)
    row = tl.program_id(0) % per_image * TILE + tl.arange(0, TILE)
    at = image * size + row
    box, score, any_bad = read_rows(boxes, scores, density, extra, at, row < size, rule, KIND)
    if any_bad != 0:
        tl.store(status + 2 * image + 1, 1)

    is_open = score > -INF
    longest = tl.where(is_open, tl.maximum(box[2] - box[0], box[3] - box[1]), 1.0)
    band = tl.floor(tl.log2(tl.minimum(tl.maximum(longest, 1e-30), 1e30).to(tl.float32)) / 3)
    cells = tl.exp2(1 - 3 * band)  # per unit of length
    x = tl.where(is_open, box[0] * 0.5 + box[2] * 0.5, 0.0) * cells
    y = tl.where(is_open, box[1] * 0.5 + box[3] * 0.5, 0.0) * cells
    key = tl.where(is_open, band, 99.0).to(tl.int64) << 48 | _spread_bits(y) << 1 | _spread_bits(x)
    tl.store(keys + at, key, row < size)
    tl.store(open_scores + at, score, row < size)


@triton.jit(do_not_specialize=["size", "per_image"], do_not_specialize_on_alignment=COLUMNS)
def gather_tiles(
    boxes: Pointer,
    open_scores: Pointer,
    density: Pointer,
    classes: Pointer,
    order: Pointer,
    tiles: Tiles,
    size: Block,
    per_image: Block,
    TILE: tl.constexpr,
) -> None:
    """Copy the rows into slot order, and summarise each tile."""
    rule, tile = load_rule(tiles.rule), tl.program_id(0).to(tl.int64)
    first, slot = tile // per_image * size, slots_of(tile, TILE)
    place = tile % per_image * TILE + tl.arange(0, TILE)
    row = tl.load(order + first + place, place < size, 0)
    score = tl.load(open_scores + first + row, place < size, -INF)
    is_open = score > -INF
    box = corners(load4(boxes, first + row, is_open), rule)
    own_density, label = tl.zeros_like(score), tl.zeros_like(row)
    if density is not None:
        own_density = tl.load(density + first + row, is_open, 0.0)
    if classes is not None:
        label = tl.load(classes + first + row)
    tl.store(tiles.rows + slot, tl.where(is_open, row, NO_ROW).to(tl.int32))
    tl.store(tiles.classes + slot, label)
    tl.store(tiles.density + slot, own_density)
    tl.store(tiles.scores + slot, score)
    tl.store(tiles.best + tile, tl.max(score, 0))
    for side in tl.static_range(4):
        tl.store(tiles.boxes + 4 * slot + side, box[side])
    _store_reach(tiles.hulls, tiles.class_ranges, tile, core_of(box, rule), label, label, is_open)


@triton.jit(do_not_specialize=["count"])
def group_tiles(tiles: Tiles, count: Block, SCAN: tl.constexpr) -> None:
    """Summarise each run of SCAN tiles, out of `count` in all."""
    group = tl.program_id(0).to(tl.int64)
    tile = group * SCAN + tl.arange(0, SCAN)
    hulls, lowest, highest = reach_of(tiles, tl.minimum(tile, count - 1))
    _store_reach(
        tiles.group_hulls, tiles.group_class_ranges, group, hulls, lowest, highest, tile < count
    )
