"""Writes the outputs."""

import triton
import triton.language as tl

from .basics import INF, Block, Pointer
from .rules import DECAY, anywhere, load_rule, overlap, precedes
from .sweeps import best_of
from .work import candidate_at, hitters_of, load4, store4, work_of


@triton.jit(
    do_not_specialize=["size", "width", "class_bits"],
    do_not_specialize_on_alignment=["indices", "scores", "labels", "boxes"],
)
def write_result(
    memory: Pointer,
    size: Block,
    max_neighbours: Block,
    ranking: Pointer,
    width: Block,
    class_bits: Block,
    indices: Pointer,
    scores: Pointer,
    labels: Pointer,
    boxes: Pointer,
    IS_DOUBLE: tl.constexpr,
    ROWS: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Writes ROWS places, padding too, of the [B, width] results. The last two are postprocess's.

    A survivor's place is the number of those that precede it, unless `ranking` lists the slots in
    order.
    """
    work = work_of(memory, size, max_neighbours, IS_DOUBLE)
    image, count = tl.program_id(1).to(tl.int64), tl.load(work.survived)
    first = tl.program_id(0) * ROWS
    place = first + tl.arange(0, ROWS)
    present, order = place < count, work.survivors if ranking is None else ranking + image * size
    slot = tl.load(order + place, mask=present, other=0)
    score = tl.load(work.finals + slot, mask=present, other=-INF)
    row = tl.load(work.rows + slot, mask=present, other=0)
    is_kept, box = score > -INF, load4(work.boxes, slot, present)
    if ranking is None:
        ahead = tl.zeros((ROWS, SCAN), tl.int32)
        for start in range(0, tl.where(first < count, count, 0), SCAN):
            number = start + tl.arange(0, SCAN)[None, :]
            other = tl.load(work.survivors + number, mask=number < count, other=0)
            other_score = tl.load(work.finals + other, mask=number < count, other=float("nan"))
            other_row = tl.load(work.rows + other, mask=number < count, other=0)
            ahead += precedes(other_score, other_row, score[:, None], row[:, None]).to(tl.int32)
        place = tl.where(present, tl.sum(ahead, 1), place)

    at, fits = image * width + place, place < width
    tl.store(indices + at, tl.where(is_kept, row >> class_bits, -1), mask=fits)
    tl.store(scores + at, tl.where(is_kept, score, 0.0), mask=fits)
    if labels is not None:
        tl.store(labels + at, tl.where(is_kept, row & (1 << class_bits) - 1, -1), mask=fits)
        store4(boxes, at, [tl.where(is_kept, side, 0.0) for side in box], fits)
    written = tl.sum((is_kept & fits).to(tl.int32), 0)
    tl.atomic_add(work.kept, written, mask=written > 0, sem="relaxed")


@triton.jit(
    do_not_specialize=["size"], do_not_specialize_on_alignment=["densities", "counts", "partners"]
)
def write_attributes(
    memory: Pointer,
    size: Block,
    max_neighbours: Block,
    gate: tl.float64,
    densities: Pointer,
    counts: Pointer,
    partners: Pointer,
    ROTATED: tl.constexpr,
    IS_DOUBLE: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """For crowd_attributes, from lists of all that touch: each box's highest IoU, the number that
    reach `gate`, and the row that it overlaps most, or its own."""
    work = work_of(memory, size, max_neighbours, IS_DOUBLE)
    rule, slot = load_rule(work.rule), tl.program_id(0) * TILE + tl.arange(0, TILE)
    row = tl.load(work.rows + slot, mask=slot < size, other=0)
    length = tl.load(work.lengths + slot, mask=slot < size, other=0)
    own, longest = (
        candidate_at(work, slot[:, None], slot[:, None] < size, ROTATED),
        tl.max(length, 0),
    )
    density, count, partner = tl.zeros((TILE,), rule.gate.dtype), tl.zeros_like(row), row
    for first in range(0, longest, CHUNK):
        at, touches = hitters_of(work, slot, length, longest, first, rule, DECAY, ROTATED, CHUNK)
        other = candidate_at(work, at, touches, ROTATED)
        u, _ = overlap(own, other, rule, ROTATED)
        count += tl.sum((touches & (u >= tl.full((), gate, u.dtype))).to(tl.int32), 1)
        most, most_row, _ = best_of(u, other.row, other.row)
        closer = (most > 0) & precedes(most, most_row, density, partner)
        density, partner = tl.where(closer, most, density), tl.where(closer, most_row, partner)
    to = tl.program_id(1).to(tl.int64) * size + row
    tl.store(densities + to, density, mask=slot < size)
    tl.store(counts + to, count, mask=slot < size)
    tl.store(partners + to, partner, mask=slot < size)
    tl.atomic_or(work.bad, 1, mask=anywhere(length < 0), sem="relaxed")
