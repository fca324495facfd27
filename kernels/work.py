"""A call's scratch memory: one allocation, which each kernel cuts up in the same way.

The grid's second axis is the image. A slot is a candidate's place in its image's arrays.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from crowdnms._options import Rule

from .basics import Block, Box, Pointer
from .rules import Candidate, may_hit

# The memory holds each image's counters, then the rule, then each image's columns and lists.
STATUS_WORDS, _RULE_WORDS, _COLUMNS = 8, 32, 28  # a column has the arithmetic dtype's size
STATUS, RULE, COLUMNS = map(tl.constexpr, (STATUS_WORDS, _RULE_WORDS, _COLUMNS))


class Progress(NamedTuple):
    """What a sweep changes. Whole-GPU sweeps read one copy and write the other."""

    signed_scores: Pointer  # [slots] 0 if dropped, else the score (or 1), negated once kept
    states: Pointer  # [slots] as in rules.py
    last_hitters: Pointer  # [slots] the slot whose hit came last, or -1


class Work(NamedTuple):
    """One image's share."""

    kept: Pointer  # the length of the result
    bad: Pointer  # 1 if a row holds a bad value
    survived: Pointer  # the length of `survivors`
    done: Pointer  # the programs that have finished
    used: Pointer  # the number of slots in use
    found: Pointer  # the number of candidates, which may be more than there are slots
    rule: Pointer
    rows: Pointer  # [slots], like the five below: a Candidate's fields
    boxes: Pointer
    scores: Pointer
    density: Pointer
    labels: Pointer
    thresholds: Pointer
    nearby: Pointer  # [slots, 4]
    rectangles: Pointer  # [slots, 4] the same memory, since NOH-NMS takes no angles
    turns: Pointer  # [slots, 2] their cos and sin
    first_states: Pointer  # [slots]
    finals: Pointer  # [slots] the score that a box is kept with, else -inf
    open_slots: Pointer  # [slots]
    survivors: Pointer  # [slots] those not known to be dropped
    lengths: Pointer  # [slots] of the list of hitters; -1 for a bad row
    starts: Pointer  # [slots] a list that is too long to be stored is the slots from here on
    lists: Pointer  # [slots, max_neighbours]
    max_neighbours: Block
    progress: Pointer
    slots: Block


def slots_for(size: int) -> int:
    return (size + 15) // 16 * 16  # keeps every column aligned


def words_for(images: int, size: int, max_neighbours: int, dtype: torch.dtype) -> int:
    own = slots_for(size) * (_COLUMNS * dtype.itemsize // 4 + max_neighbours)
    return images * (STATUS_WORDS + own) + _RULE_WORDS


def read_status(memory: Tensor, images: int) -> tuple[int, int, int]:
    """Waits for the highest `kept`, `bad` and `found` of any image."""
    words = memory[: images * STATUS_WORDS].tolist()
    if images == 1:
        return words[0], words[1], words[5]
    return max(words[::STATUS_WORDS]), max(words[1::STATUS_WORDS]), max(words[5::STATUS_WORDS])


def rows_and_finals(
    memory: Tensor, images: int, size: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Those two columns of Work, as [B, size]."""
    own, slots = memory[images * STATUS_WORDS + _RULE_WORDS :].view(images, -1), slots_for(size)
    return own[:, :size], own.view(dtype)[:, slots : slots + size]


@triton.jit
def _ints(at: Pointer) -> Pointer:
    return at.to(tl.pointer_type(tl.int32))


@triton.jit
def work_of(memory: Pointer, size: Block, max_neighbours: Block, IS_DOUBLE: tl.constexpr) -> Work:
    image, slots = tl.program_id(1).to(tl.int64), (size.to(tl.int64) + 15) // 16 * 16
    FLOATS: tl.constexpr = tl.pointer_type(tl.float64 if IS_DOUBLE else tl.float32)
    words_per_slot = (2 * COLUMNS if IS_DOUBLE else COLUMNS) + max_neighbours
    status, rule = memory + STATUS * image, memory + STATUS * tl.num_programs(1)
    first = (rule + RULE + image * words_per_slot * slots).to(FLOATS)
    return Work(
        kept=status,
        bad=status + 1,
        survived=status + 2,
        done=status + 3,
        used=status + 4,
        found=status + 5,
        rule=rule.to(FLOATS),
        rows=_ints(first),
        finals=first + slots,
        boxes=first + 2 * slots,
        scores=first + 6 * slots,
        density=first + 7 * slots,
        labels=(first + 8 * slots).to(tl.pointer_type(tl.int64)),
        nearby=first + 10 * slots,
        rectangles=first + 10 * slots,
        turns=first + 25 * slots,
        thresholds=first + 27 * slots,
        open_slots=_ints(first + 14 * slots),
        lengths=_ints(first + 15 * slots),
        starts=_ints(first + 16 * slots),
        survivors=_ints(first + 17 * slots),
        first_states=first + 18 * slots,
        progress=first + 19 * slots,
        lists=_ints(first + COLUMNS * slots),
        max_neighbours=max_neighbours,
        slots=slots,
    )


@triton.jit
def progress_of(work: Work, copy: Block) -> Progress:
    first = work.progress + 3 * copy * work.slots
    return Progress(first, first + work.slots, _ints(first + 2 * work.slots))


@triton.jit
def load4(table: Pointer, slot: Block, mask: Block) -> Box:
    first = table + 4 * slot
    return (
        tl.load(first, mask=mask, other=0.0),
        tl.load(first + 1, mask=mask, other=0.0),
        tl.load(first + 2, mask=mask, other=0.0),
        tl.load(first + 3, mask=mask, other=0.0),
    )


@triton.jit
def store4(table: Pointer, slot: Block, values: Box, mask: Block) -> None:
    for side in tl.static_range(4):
        tl.store(table + 4 * slot + side, values[side], mask=mask)


@triton.jit
def candidate_at(work: Work, slot: Block, mask: Block, ROTATED: tl.constexpr) -> Candidate:
    """Where `mask` is false, a box without area."""
    box = load4(work.boxes, slot, mask)
    rectangle = box
    if ROTATED:
        x, y, half_w, half_h = load4(work.rectangles, slot, mask)
        cos = tl.load(work.turns + 2 * slot, mask=mask, other=1.0)
        sin = tl.load(work.turns + 2 * slot + 1, mask=mask, other=0.0)
        rectangle = x, y, half_w, half_h, cos, sin
    return Candidate(
        box,
        tl.load(work.scores + slot, mask=mask, other=0.0),
        tl.load(work.density + slot, mask=mask, other=0.0),
        tl.load(work.labels + slot, mask=mask, other=0),
        tl.load(work.rows + slot, mask=mask, other=0),
        tl.load(work.thresholds + slot, mask=mask, other=0.0),
        rectangle,
    )


@triton.jit
def list_of(work: Work, slot: Block) -> Pointer:
    return work.lists + slot.to(tl.int64) * work.max_neighbours


@triton.jit
def hitters_of(
    work: Work,
    slot: Block,
    length: Block,
    longest: Block,
    first: Block,
    rule: Rule,
    KIND: tl.constexpr,
    ROTATED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[Block, Block]:
    """[TILE, CHUNK]: entries `first` and on of each slot's list, and which of them are hitters."""
    slot, length = slot[:, None], length[:, None]
    place = first + tl.arange(0, CHUNK)[None, :]
    is_stored = length <= work.max_neighbours
    hitter = tl.load(list_of(work, slot) + place, mask=is_stored & (first < length), other=0)
    present = place < length
    if longest > work.max_neighbours:
        hitter = tl.where(is_stored, hitter, tl.load(work.starts + slot, mask=~is_stored) + place)
        own, present = (
            candidate_at(work, slot, length > 0, ROTATED),
            present & (hitter < tl.load(work.used)),
        )
        present &= may_hit(candidate_at(work, hitter, present, ROTATED), own, rule, KIND, ROTATED)
    return hitter, present
