"""Finishes what the rounds left open, such as a long chain, with one program an image.

It replays the plain loop on the open boxes, set back to their given scores, and on the kept boxes
that hit one of them. No other box can affect them, so the result is exact.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .rounds import Progress, any_other, pair_overlaps, precedes
from .rules import COLUMNS, INF, NO_ROW, Block, Pointer, apply_hit, best_of, gate_of, initial_state
from .tiles import Tiles, box_at, core_of, load_rule, next_near, reach_of, slots_of


class Replay(NamedTuple):
    scores: Pointer  # [slots] -inf for a box that is not, or is no longer, in the replay
    best: Pointer  # [tiles] the highest of `scores`
    best_row: Pointer  # [tiles] the lowest row that has it
    final: Pointer  # [B, N] by row: the score that a box is kept with, else -inf


@triton.jit
def _store_tile(replay: Replay, tile: Block, score: Block, row: Block, TILE: tl.constexpr) -> None:
    best, best_row = best_of(score, row)
    tl.store(replay.scores + slots_of(tile, TILE), score)
    tl.store(replay.best + tile, best)
    tl.store(replay.best_row + tile, best_row)


@triton.jit
def _sortable(score: Block) -> Block:
    """A radix sort may put 0.0 before -0.0, but they are a tie."""
    return tl.where(score == 0, 0.0, score)


@triton.jit(do_not_specialize=["size", "per_image"], do_not_specialize_on_alignment=COLUMNS)
def prepare_replay(
    tiles: Tiles,
    progress: Progress,
    replay: Replay,
    extra: Pointer,
    size: Block,
    per_image: Block,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """One program a tile: record what the rounds kept, and choose the boxes of the replay."""
    tile = tl.program_id(0)
    rule, reach, slot = load_rule(tiles.rule), reach_of(tiles, tile), slots_of(tile, TILE)
    box, row, label = box_at(tiles, slot), tl.load(tiles.rows + slot), tl.load(tiles.classes + slot)
    score, is_kept = tl.load(progress.scores + slot), tl.load(progress.kept_in + slot) > 0
    at = (tile // per_image).to(tl.int64) * size + row
    tl.store(replay.final + at, _sortable(score), is_kept)

    gate, matters = gate_of(tl.load(tiles.density + slot), rule), slot < 0
    start = tile // per_image * per_image
    end = tl.where(tl.load(progress.last_kept_in + tile) > 0, start + per_image, start)
    near = next_near(tiles, reach, progress.best_open, -INF, start, end, SCAN)
    while near < end:
        others = slots_of(near, TILE)
        is_open = (tl.load(progress.scores + others) > -INF) & (
            tl.load(progress.kept_in + others) == 0
        )
        u, shares = pair_overlaps(tiles, box, label, others)
        matters |= any_other(is_open[:, None] & shares & (u >= gate[None, :]))
        near = next_near(tiles, reach, progress.best_open, -INF, near + 1, end, SCAN)

    given = tl.load(tiles.scores + slot, (score > -INF) & ~is_kept, -INF)
    tl.store(progress.states + slot, initial_state(extra, at, given, KIND), ~is_kept)
    _store_tile(replay, tile, tl.where(is_kept & matters, score, given), row, TILE)


@triton.jit
def _best_tile(
    replay: Replay, start: Block, end: Block, SCAN: tl.constexpr
) -> tuple[Block, Block, Block]:
    """The (score, row, tile) of the best box in the replay."""
    tile = tl.minimum(start + tl.arange(0, SCAN), end - 1)
    score, row = tl.load(replay.best + tile), tl.load(replay.best_row + tile)
    start += SCAN
    while start < end:
        other = tl.minimum(start + tl.arange(0, SCAN), end - 1)
        other_score, other_row = tl.load(replay.best + other), tl.load(replay.best_row + other)
        sooner = precedes(other_score, other_row, score, row)
        score, row = tl.where(sooner, other_score, score), tl.where(sooner, other_row, row)
        tile = tl.where(sooner, other, tile)
        start += SCAN
    best, best_row = best_of(score, row)
    return best, best_row, tl.min(tl.where((score == best) & (row == best_row), tile, NO_ROW), 0)


@triton.jit(
    do_not_specialize=["size", "per_image", "limit"], do_not_specialize_on_alignment=COLUMNS
)
def run_replay(
    tiles: Tiles,
    progress: Progress,
    replay: Replay,
    extra: Pointer,
    size: Block,
    per_image: Block,
    limit: Block,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Picks come in final order, so whatever is open after `limit` of them would be cut anyway."""
    rule, first = load_rule(tiles.rule), tl.program_id(0).to(tl.int64) * size
    start = tl.program_id(0) * per_image
    end = start + per_image
    best, pick, tile = _best_tile(replay, start, end, SCAN)
    while (best > -INF) & (limit > 0):
        limit -= 1
        tl.store(replay.final + first + pick, _sortable(best))
        slots = slots_of(tile, TILE)
        by = tl.max(tl.where(tl.load(tiles.rows + slots) == pick, slots, 0), 0)
        kept, label = box_at(tiles, by), tl.load(tiles.classes + by)
        by_density, by_state = tl.load(tiles.density + by), tl.load(progress.states + by)
        reach = core_of(kept, rule), label, label
        near = next_near(tiles, reach, replay.best, -INF, start, end, SCAN)
        while near < end:
            slot = slots_of(near, TILE)
            row, state = tl.load(tiles.rows + slot), tl.load(progress.states + slot)
            score = tl.where(row == pick, -INF, tl.load(replay.scores + slot))
            exposed = (tl.load(progress.kept_in + slot) == 0) & (
                tl.load(tiles.classes + slot) == label
            )
            score, state = apply_hit(
                kept,
                by_density,
                by_state,
                first + pick,
                extra,
                box_at(tiles, slot),
                score,
                state,
                exposed,
                rule,
                KIND,
            )
            tl.debug_barrier()  # several threads may hold one slot: all read it before one writes
            tl.store(progress.states + slot, state)
            _store_tile(replay, near, score, row, TILE)
            near = next_near(tiles, reach, replay.best, -INF, near + 1, end, SCAN)
        tl.debug_barrier()
        best, pick, tile = _best_tile(replay, start, end, SCAN)


@triton.jit(do_not_specialize=["size", "width", "per_image"])
def write_result(
    sorted_scores: Pointer,
    sorted_rows: Pointer,
    kept_rows: Pointer,
    kept_scores: Pointer,
    status: Pointer,
    size: Block,
    width: Block,
    per_image: Block,
    BLOCK: tl.constexpr,
) -> None:
    """Cut or pad the sorted boxes to [B, width], and count the real ones."""
    program = tl.program_id(0).to(tl.int64)
    image, place = program // per_image, program % per_image * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(sorted_scores + image * size + place, (place < size) & (place < width), -INF)
    is_kept = score > -INF
    row = tl.load(sorted_rows + image * size + place, is_kept, -1)
    tl.store(kept_rows + image * width + place, row, place < width)
    tl.store(kept_scores + image * width + place, tl.where(is_kept, score, 0.0), place < width)
    tl.atomic_add(status + 2 * image, tl.sum(is_kept.to(tl.int64), 0))
