"""Decides which boxes are kept, and with what score.

No weight is above 1, so an open box's score is an upper bound of its final one. A box takes its
hits in the order of the sequential loop: it looks at its best hitter whose hit is still to come.
If it beats that one, it is kept; if that one is kept, it takes the hit; otherwise it waits. A sweep
does this for every open box at once, and the best open box never waits.
"""

import triton
import triton.language as tl

from crowdnms._options import Rule

from .basics import INF, Block, Pointer
from .rules import HARD, anywhere, apply_hit, load_rule, precedes
from .work import Progress, Work, candidate_at, hitters_of, load4, progress_of, work_of


@triton.jit
def best_of(score: Block, row: Block, slot: Block) -> tuple[Block, Block, Block]:
    """Along the last axis: the highest score, the lowest row that has it, and that one's slot."""
    top = tl.max(score, -1)
    is_top = score == tl.expand_dims(top, -1)
    tag = tl.min(tl.where(is_top, row.to(tl.int64) << 32 | slot, 2**63 - 1), -1)
    return top, (tag >> 32).to(tl.int32), tag.to(tl.int32)


@triton.jit
def _next_hitter(
    work: Work,
    now: Progress,
    slot: Block,
    last: Block,
    wanted: Block,
    rule: Rule,
    KIND: tl.constexpr,
    ROTATED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[Block, Block, Block, Block]:
    """The (score, row, slot) of the best hitter after `last`, with score 0 if there is none, and
    the length of the longest list."""
    length = tl.load(work.lengths + slot, mask=wanted, other=0)
    last_score = tl.abs(tl.load(now.signed_scores + last, mask=wanted & (last >= 0), other=INF))
    last_row = tl.load(work.rows + last, mask=wanted & (last >= 0), other=0)
    longest = tl.max(length, 0)
    best = tl.zeros((slot.shape[0], CHUNK), last_score.dtype)
    best_row, best_slot = tl.zeros(best.shape, tl.int32), tl.zeros(best.shape, tl.int32)
    for first in range(0, longest, CHUNK):
        hitter, present = hitters_of(work, slot, length, longest, first, rule, KIND, ROTATED, CHUNK)
        score = tl.abs(tl.load(now.signed_scores + hitter, mask=present, other=0.0))
        row = tl.load(work.rows + hitter, mask=present, other=0)
        sooner = precedes(last_score[:, None], last_row[:, None], score, row)
        sooner &= precedes(score, row, best, best_row)
        best, best_row = tl.where(sooner, score, best), tl.where(sooner, row, best_row)
        best_slot = tl.where(sooner, hitter, best_slot)
    top, top_row, top_slot = best_of(best, best_row, best_slot)
    return top, top_row, top_slot, longest


@triton.jit
def _advance(
    work: Work,
    now: Progress,
    then: Progress,
    slot: Block,
    present: Block,
    rule: Rule,
    KIND: tl.constexpr,
    ROTATED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[Block, Block]:
    """Takes some slots as far as `now` allows, and writes them to `then`, which may be `now`.

    Returns their signed_scores, and the effort in chunks.
    """
    signed_score = tl.load(now.signed_scores + slot, mask=present, other=0.0)
    was_open, own = signed_score > 0, candidate_at(work, slot, present, ROTATED)
    if KIND == HARD:  # the order of hits does not matter
        length = tl.load(work.lengths + slot, mask=present, other=0)
        length = tl.where(was_open, length, 0)
        longest = tl.max(length, 0)
        verdict = tl.zeros((slot.shape[0], CHUNK), tl.int32)  # 2: a hitter is kept; 1: one is open
        for first in range(0, longest, CHUNK):
            hitter, is_hitter = hitters_of(
                work, slot, length, longest, first, rule, KIND, ROTATED, CHUNK
            )
            other = tl.load(now.signed_scores + hitter, mask=is_hitter, other=0.0)
            verdict = tl.maximum(verdict, tl.where(other < 0, 2, (other > 0).to(tl.int32)))
        worst = tl.max(verdict, 1)
        signed_score = tl.where(
            was_open & (worst != 1), tl.where(worst == 2, 0.0, -1.0), signed_score
        )
        final, effort = own.score, 1 + longest // CHUNK
        tl.debug_barrier()
    else:
        state = tl.load(now.states + slot, mask=present, other=0.0)
        last = tl.load(now.last_hitters + slot, mask=present, other=-1)
        moving, effort = was_open, 1
        while anywhere(moving):
            score, row, by, longest = _next_hitter(
                work, now, slot, last, moving, rule, KIND, ROTATED, CHUNK
            )
            wins = moving & precedes(signed_score, own.row, score, row)
            signed_score, moving = tl.where(wins, -signed_score, signed_score), moving & ~wins
            effort += 2 + 2 * longest // CHUNK
            if anywhere(moving):
                kept, nearby = (
                    candidate_at(work, by, moving, ROTATED),
                    load4(work.nearby, by, moving),
                )
                kept_state = tl.load(now.states + by, mask=moving, other=0.0)
                # A hitter that is about to be kept counts as kept, which halves the sweeps.
                unsure = tl.load(now.signed_scores + by, mask=moving, other=0.0) > 0
                its_last = tl.load(now.last_hitters + by, mask=moving, other=-1)
                rival = _next_hitter(work, now, by, its_last, unsure, rule, KIND, ROTATED, CHUNK)
                moving &= precedes(score, row, rival[0], rival[1])
                signed_score, state = apply_hit(
                    kept, kept_state, nearby, own, signed_score, state, moving, rule, KIND, ROTATED
                )
                signed_score = tl.where(signed_score == -INF, 0.0, signed_score)
                last, moving = tl.where(moving, by, last), moving & (signed_score > 0)
        final = -signed_score
        tl.debug_barrier()
        tl.store(then.states + slot, state, mask=present)
        tl.store(then.last_hitters + slot, last, mask=present)
    tl.store(then.signed_scores + slot, signed_score, mask=present)
    tl.store(work.finals + slot, final, mask=was_open & (signed_score < 0))
    return signed_score, effort


@triton.jit
def _sequential_loop(
    work: Work,
    now: Progress,
    limit: Block,
    rule: Rule,
    KIND: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Starts again, one pick at a time, without the boxes that are known to be dropped."""
    count, lane = tl.load(work.survived), tl.arange(0, BLOCK)
    scores = now.signed_scores
    for first in range(0, count, BLOCK):
        present = first + lane < count
        slot = tl.load(work.survivors + first + lane, mask=present, other=0)
        stays = tl.load(now.signed_scores + slot, mask=present, other=0.0) != 0
        given = tl.load(work.scores + slot, mask=stays, other=-INF)
        state = tl.load(work.first_states + slot, mask=stays & (KIND != HARD), other=0.0)
        tl.debug_barrier()
        tl.store(scores + slot, given, mask=present)
        tl.store(now.states + slot, state, mask=present)
        tl.store(work.finals + slot, -INF, mask=present)
    pick = tl.full((), -1, tl.int32)
    while limit > 0:
        tl.debug_barrier()
        kept, nearby = (
            candidate_at(work, pick, pick >= 0, ROTATED),
            load4(work.nearby, pick, pick >= 0),
        )
        kept_state = tl.load(now.states + pick, mask=pick >= 0, other=0.0)
        best, best_row, best_slot = tl.full((BLOCK,), -INF, kept.score.dtype), lane, lane
        for first in range(0, count, BLOCK):
            present = first + lane < count
            slot = tl.load(work.survivors + first + lane, mask=present, other=0)
            before = tl.load(scores + slot, mask=present, other=-INF)
            state = tl.load(now.states + slot, mask=present, other=0.0)
            own, is_open = candidate_at(work, slot, present, ROTATED), before > -INF
            score = tl.where(slot == pick, -INF, before)
            score, state = apply_hit(
                kept, kept_state, nearby, own, score, state, score > -INF, rule, KIND, ROTATED
            )
            tl.debug_barrier()
            tl.store(scores + slot, score, mask=is_open)
            tl.store(now.states + slot, state, mask=is_open)
            sooner = precedes(score, own.row, best, best_row)
            best, best_row = tl.where(sooner, score, best), tl.where(sooner, own.row, best_row)
            best_slot = tl.where(sooner, slot, best_slot)
        top, _, pick = best_of(best, best_row, best_slot)
        tl.store(work.finals + pick, top, mask=top > -INF)
        limit = tl.where(top > -INF, limit - 1, 0)


@triton.jit
def _is_last_to_leave(work: Work) -> Block:
    """Only the image's last program to call this gets True, and it sees what all have written."""
    tl.debug_barrier()
    is_last = tl.atomic_add(work.done, 1, sem="acq_rel") == tl.num_programs(0) - 1
    tl.debug_barrier()
    return is_last


@triton.jit
def _list_survivors(work: Work, now: Progress, BLOCK: tl.constexpr) -> Block:
    """Lists the survivors and the open slots, flags a bad row, and returns the number open."""
    used = tl.load(work.used)
    opened, survived, shortest = tl.zeros_like(used), tl.zeros_like(used), tl.zeros_like(used)
    for first in range(0, used, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        signed_score = tl.load(now.signed_scores + slot, mask=slot < used, other=0.0)
        length = tl.load(work.lengths + slot, mask=slot < used, other=0)
        is_open, survives = (signed_score > 0).to(tl.int32), (signed_score != 0).to(tl.int32)
        ones = is_open << 16 | survives  # two sums in one
        before, total = tl.cumsum(ones, 0) - ones, tl.sum(ones, 0)
        tl.store(work.open_slots + opened + (before >> 16), slot, mask=signed_score > 0)
        tl.store(work.survivors + survived + (before & 65535), slot, mask=signed_score != 0)
        opened, survived = opened + (total >> 16), survived + (total & 65535)
        shortest = tl.minimum(shortest, tl.min(length, 0))
    tl.store(work.survived, survived)
    tl.store(work.bad, -shortest)
    tl.debug_barrier()
    return opened


@triton.jit
def _finish(
    work: Work,
    now: Progress,
    left: Block,
    budget: Block,
    limit: Block,
    rule: Rule,
    KIND: tl.constexpr,
    ROTATED: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program sweeps the `left` open slots. Past `budget` the sequential loop is cheaper."""
    first, waiting = tl.zeros_like(left), tl.zeros_like(left)
    while (left > 0) & (budget > 0):
        place = first + tl.arange(0, TILE)
        slot = tl.load(work.open_slots + place, mask=place < left, other=0)
        signed_score, effort = _advance(
            work, now, now, slot, place < left, rule, KIND, ROTATED, CHUNK
        )
        ones = (signed_score > 0).to(tl.int32)
        tl.store(work.open_slots + waiting + tl.cumsum(ones, 0) - 1, slot, mask=signed_score > 0)
        first, waiting, budget = first + TILE, waiting + tl.sum(ones, 0), budget - effort
        if first >= left:
            left, first, waiting = waiting, tl.zeros_like(left), tl.zeros_like(left)
        tl.debug_barrier()
    if left > 0:
        _sequential_loop(work, now, limit, rule, KIND, ROTATED, TILE * CHUNK // 2)


@triton.jit(do_not_specialize=["size", "copy", "budget", "limit"])
def sweep(
    memory: Pointer,
    size: Block,
    max_neighbours: Block,
    copy: Block,
    budget: Block,
    limit: Block,
    KIND: tl.constexpr,
    ROTATED: tl.constexpr,
    IS_DOUBLE: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One sweep by the whole GPU. The last one, which has a `budget` of 0 or more, finishes."""
    work = work_of(memory, size, max_neighbours, IS_DOUBLE)
    rule, now, then = load_rule(work.rule), progress_of(work, copy), progress_of(work, 1 - copy)
    slot = tl.program_id(0) * TILE + tl.arange(0, TILE)
    _advance(work, now, then, slot, slot < tl.load(work.used), rule, KIND, ROTATED, CHUNK)
    if budget >= 0:  # noqa: SIM102  `and` would evaluate both
        if _is_last_to_leave(work):
            left = _list_survivors(work, then, 2 * TILE * CHUNK)
            _finish(work, then, left, budget, limit, rule, KIND, ROTATED, TILE, CHUNK)
