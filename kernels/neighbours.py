"""The neighbour search behind crowd_attributes, one program a tile."""

import triton
import triton.language as tl

from .rounds import pair_overlaps, precedes
from .rules import INF, NO_ROW, Block, Pointer
from .tiles import Tiles, box_at, load_rule, next_near, reach_of, slots_of


@triton.jit(do_not_specialize=["size", "per_image"])
def describe_tiles(
    tiles: Tiles,
    densities: Pointer,
    counts: Pointer,
    partners: Pointer,
    size: Block,
    per_image: Block,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Each box's highest IoU, its number of hits, and the row it overlaps most, or its own."""
    tile = tl.program_id(0)
    rule, reach, slot = load_rule(tiles.rule), reach_of(tiles, tile), slots_of(tile, TILE)
    box, row, label = box_at(tiles, slot), tl.load(tiles.rows + slot), tl.load(tiles.classes + slot)
    density, count, partner = tl.zeros_like(box[0]), tl.zeros_like(row), row
    start = tile // per_image * per_image
    end = start + per_image
    near = next_near(tiles, reach, tiles.best, -INF, start, end, SCAN)
    while near < end:
        others = slots_of(near, TILE)
        other_row = tl.load(tiles.rows + others)[:, None]
        u, touches = pair_overlaps(tiles, box, label, others)  # empty slots have no area
        touches &= other_row != row[None, :]
        count += tl.sum((touches & (u >= rule.gate)).to(tl.int32), 0)
        u = tl.where(touches, u, 0.0)
        most = tl.max(u, 0)
        most_row = tl.min(tl.where(u == most[None, :], other_row, NO_ROW), 0)
        closer = (most > 0) & precedes(most, most_row, density, partner)
        density, partner = tl.where(closer, most, density), tl.where(closer, most_row, partner)
        near = next_near(tiles, reach, tiles.best, -INF, near + 1, end, SCAN)
    at = (tile // per_image).to(tl.int64) * size + row
    tl.store(densities + at, density, row != NO_ROW)
    tl.store(counts + at, count.to(density.dtype), row != NO_ROW)
    tl.store(partners + at, partner.to(tl.int64), row != NO_ROW)
