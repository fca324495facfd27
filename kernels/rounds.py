"""Whole-GPU rounds, one program a tile.

No weight is above 1, so an open box that beats all its open neighbours has its final score. A round
keeps all such winners at once, and then rescores the rest. Finished tiles return at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from crowdnms._options import Rule

from .rules import (
    COLUMNS,
    HARD,
    INF,
    NO_ROW,
    Block,
    Box,
    Pointer,
    apply_hit,
    gate_of,
    initial_state,
    overlap,
)
from .tiles import Tiles, across, box_at, down, load_rule, next_near, reach_of, slots_of


class Progress(NamedTuple):
    """Device buffers that the rounds change. Rounds are numbered from 1."""

    scores: Pointer  # [slots] final if kept, an upper bound if open, -inf if dropped
    states: Pointer  # [slots] as in rules.py
    kept_in: Pointer  # [slots] the round that kept the box, or 0
    best_open: Pointer  # [tiles] the highest score still open
    last_kept_in: Pointer  # [tiles] the latest of `kept_in`


@triton.jit
def precedes(score: Block, row: Block, other_score: Block, other_row: Block) -> Block:
    return (score > other_score) | ((score == other_score) & (row < other_row))


@triton.jit
def pair_overlaps(tiles: Tiles, box: Box, label: Block, others: Block) -> tuple[Block, Block]:
    """[others, own]: the IoU, and whether the two share a class and some area.

    This way round, a thread holds one own box throughout, and few registers are needed.
    """
    u, shares = overlap(across(box), down(box_at(tiles, others)))
    return u, shares & (label[None, :] == tl.load(tiles.classes + others)[:, None])


@triton.jit
def any_other(pairs: Block) -> Block:
    return tl.max(pairs.to(tl.int32), 0) != 0


@triton.jit(do_not_specialize=["per_image", "this_round"])
def keep_winners(
    tiles: Tiles,
    progress: Progress,
    per_image: Block,
    this_round: Block,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Keep each open box that no open neighbour precedes."""
    tile = tl.program_id(0)
    if tl.load(progress.best_open + tile) == -INF:
        return
    rule, reach, slot = load_rule(tiles.rule), reach_of(tiles, tile), slots_of(tile, TILE)
    box, row, label = box_at(tiles, slot), tl.load(tiles.rows + slot), tl.load(tiles.classes + slot)
    score, gate = tl.load(progress.scores + slot), gate_of(tl.load(tiles.density + slot), rule)
    wins = (score > -INF) & (tl.load(progress.kept_in + slot) == 0)

    start = tile // per_image * per_image
    end = start + per_image
    near = next_near(tiles, reach, progress.best_open, -INF, start, end, SCAN)
    while near < end:
        others = slots_of(near, TILE)
        # Another program may be changing this from 0 to `this_round`; both mean open here.
        kept_in = tl.load(progress.kept_in + others)
        is_open = (kept_in == 0) | (kept_in == this_round)
        rival = tl.where(is_open, tl.load(progress.scores + others), -INF)
        ahead = precedes(
            rival[:, None], tl.load(tiles.rows + others)[:, None], score[None, :], row[None, :]
        )
        u, shares = pair_overlaps(tiles, box, label, others)
        either_gate = tl.minimum(
            gate[None, :], gate_of(tl.load(tiles.density + others), rule)[:, None]
        )
        wins &= ~any_other(ahead & shares & (u >= either_gate))
        start = tl.where(tl.max(wins.to(tl.int32), 0) != 0, near + 1, end)  # a pile ends early
        near = next_near(tiles, reach, progress.best_open, -INF, start, end, SCAN)

    tl.debug_barrier()
    tl.store(progress.kept_in + slot, this_round, wins)
    if tl.max(wins.to(tl.int32), 0) != 0:
        tl.store(progress.last_kept_in + tile, this_round)


@triton.jit
def _next_hitters(
    tiles: Tiles,
    progress: Progress,
    rule: Rule,
    tile: Block,
    first_near: Block,
    end: Block,
    since: Block,
    last_score: Block,
    last_row: Block,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """For each box, the (score, row, slot) of the first box after `last` that hits it, among those
    kept after round `since`. The score is -inf where there is none."""
    reach, slot = reach_of(tiles, tile), slots_of(tile, TILE)
    box, label = box_at(tiles, slot), tl.load(tiles.classes + slot)
    best_score, best_row, best_slot = tl.zeros_like(last_score) - INF, last_row, slot
    near = first_near
    while near < end:
        others = slots_of(near, TILE)
        # Other programs are changing only the scores of open boxes.
        score = tl.load(progress.scores + others, tl.load(progress.kept_in + others) > since, -INF)
        row = tl.load(tiles.rows + others)
        u, hits = pair_overlaps(tiles, box, label, others)
        hits &= u >= gate_of(tl.load(tiles.density + others), rule)[:, None]
        hits &= precedes(last_score[None, :], last_row[None, :], score[:, None], row[:, None])
        hitting = tl.where(hits, score[:, None], -INF)
        top = tl.max(hitting, 0)
        # A row and its lane in one number, so that one reduction finds both.
        tagged = tl.where(score > -INF, row, 0) * TILE + tl.arange(0, TILE)
        tag = tl.min(tl.where(hitting == top[None, :], tagged[:, None], NO_ROW), 0)
        sooner = precedes(top, tag // TILE, best_score, best_row)
        best_score, best_row = (
            tl.where(sooner, top, best_score),
            tl.where(sooner, tag // TILE, best_row),
        )
        best_slot = tl.where(sooner, near.to(tl.int64) * TILE + tag % TILE, best_slot)
        near = next_near(tiles, reach, progress.last_kept_in, since, near + 1, end, SCAN)
    return best_score, best_row, best_slot


@triton.jit(
    do_not_specialize=["size", "per_image", "this_round"], do_not_specialize_on_alignment=COLUMNS
)
def rescore_open(
    tiles: Tiles,
    progress: Progress,
    extra: Pointer,
    size: Block,
    per_image: Block,
    this_round: Block,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Recompute open scores from the kept boxes, in the order that the plain loop keeps them.

    A later round may keep a box that comes earlier in that order, and MA's count depends on the
    order, so each round starts again from the given scores.
    """
    tile = tl.program_id(0)
    if tl.load(progress.best_open + tile) == -INF:
        return
    reach, start = reach_of(tiles, tile), tile // per_image * per_image
    end, since = start + per_image, this_round - 1
    near = next_near(tiles, reach, progress.last_kept_in, since, start, end, SCAN)
    if near == end:
        return
    if KIND != HARD:  # a box that is open in a hard run was hit by no earlier winner
        since = tl.zeros_like(since)
        near = next_near(tiles, reach, progress.last_kept_in, since, start, end, SCAN)

    rule, slot, first = (
        load_rule(tiles.rule),
        slots_of(tile, TILE),
        (tile // per_image).to(tl.int64) * size,
    )
    is_open = (tl.load(progress.scores + slot) > -INF) & (tl.load(progress.kept_in + slot) == 0)
    score = tl.load(tiles.scores + slot, is_open, -INF)
    state = initial_state(extra, first + tl.load(tiles.rows + slot), score, KIND)
    last_score, last_row = (
        tl.where(is_open, tl.zeros_like(score) + INF, -INF),
        tl.zeros((TILE,), tl.int32),
    )
    while tl.max(last_score, 0) > -INF:
        last_score, last_row, by = _next_hitters(
            tiles, progress, rule, tile, near, end, since, last_score, last_row, TILE, SCAN
        )
        is_hit = last_score > -INF
        by_density, by_state = (
            tl.load(tiles.density + by),
            tl.load(progress.states + by, is_hit, 0.0),
        )
        by_at = first + tl.where(is_hit, last_row, 0)
        score, state = apply_hit(
            box_at(tiles, by),
            by_density,
            by_state,
            by_at,
            extra,
            box_at(tiles, slot),
            score,
            state,
            is_hit,
            rule,
            KIND,
        )
        last_score = tl.where(score > -INF, last_score, -INF)

    tl.debug_barrier()
    tl.store(progress.scores + slot, score, is_open)
    tl.store(progress.states + slot, state, is_open)
    tl.store(progress.best_open + tile, tl.max(score, 0))
