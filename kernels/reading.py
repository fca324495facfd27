"""Reads and checks the caller's arrays in place, whatever their strides and dtypes."""

from typing import NamedTuple

import triton
import triton.language as tl

from crowdnms import _core
from crowdnms._options import Rule

from .basics import INF, Block, Box, Pointer
from .rotated import cos_and_sin
from .rules import CXCYWH, HARD, MA, NOH, XYXY, Candidate, anywhere, area

MAX_ANGLE = tl.constexpr(_core.MAX_ANGLE)


class Column(NamedTuple):
    pointer: Pointer
    image_offset: Block
    row_stride: Block
    class_stride: Block
    side_stride: Block  # within a row of four


class Source(NamedTuple):
    """One image's input. A row of postprocess is `anchor << class_bits | label`."""

    boxes: Column
    scores: Column
    density: Column
    extra: Column  # MA's count or NOH's nearby
    classes: Column
    angles: Column
    thresholds: Column  # postprocess's, by class
    picks: Pointer  # each slot's row. With None, a slot is a row
    class_bits: Block
    label_mask: Block  # the bits of a row that are its label
    used: Block  # slots


@triton.jit
def _load(column: Column, anchor: Block, label: Block, side: tl.constexpr, mask: Block) -> Block:
    offset = column.image_offset + anchor.to(tl.int64) * column.row_stride
    offset += tl.cast(label, tl.int64) * column.class_stride
    offset += tl.cast(side, tl.int64) * column.side_stride
    return tl.load(column.pointer + offset, mask=mask, other=0)


@triton.jit
def _load4(column: Column, anchor: Block, label: Block, mask: Block, like: Block) -> Box:
    return (
        _load(column, anchor, label, 0, mask).to(like.dtype),
        _load(column, anchor, label, 1, mask).to(like.dtype),
        _load(column, anchor, label, 2, mask).to(like.dtype),
        _load(column, anchor, label, 3, mask).to(like.dtype),
    )


@triton.jit
def _finite4(values: Box) -> Block:
    x, y = tl.abs(values[0]) < INF, tl.abs(values[1]) < INF
    return x & y & (tl.abs(values[2]) < INF) & (tl.abs(values[3]) < INF)


@triton.jit
def _corners(raw: Box, rule: Rule) -> Box:
    """For finite values. A branch on the format can crash Triton 3.8's layout pass."""
    back = tl.where(rule.box_format == CXCYWH, 0.5, 0.0)
    is_size = tl.where(rule.box_format == XYXY, 0.0, 1.0)
    x1, y1 = raw[0] - back * raw[2], raw[1] - back * raw[3]
    x2, y2 = is_size * raw[0] + (1 - back) * raw[2], is_size * raw[1] + (1 - back) * raw[3]
    least_side = tl.where(rule.allow_inverted != 0, 0.0, -INF)  # without area it hits nothing
    return x1, y1, tl.maximum(x2, x1 + least_side), tl.maximum(y2, y1 + least_side)


@triton.jit
def _rectangle(raw: Box, angle: Block, rule: Rule) -> Box:
    is_corner = tl.where(rule.box_format == XYXY, 1.0, 0.0)
    half_w = tl.maximum(raw[2] - is_corner * raw[0], 0.0) * 0.5
    half_h = tl.maximum(raw[3] - is_corner * raw[1], 0.0) * 0.5
    cos, sin = cos_and_sin(angle)
    return raw[0], raw[1], half_w, half_h, cos, sin


@triton.jit
def read_slot(
    source: Source, slot: Block, rule: Rule, KIND: tl.constexpr
) -> tuple[Candidate, Block, Box, Block]:
    """The candidate, its first state, its nearby, and whether it is bad."""
    present = slot < source.used
    row, anchor, column, label = slot, slot, 0, tl.zeros_like(slot).to(tl.int64)
    if source.picks is not None:
        row = tl.load(source.picks + slot, mask=present, other=0)
        anchor, column = row >> source.class_bits, row & (1 << source.class_bits) - 1
        label = (row & source.label_mask).to(tl.int64)
    raw = _load4(source.boxes, anchor, column, present, rule.gate)
    box = _corners(raw, rule)
    score = _load(source.scores, anchor, column, 0, present).to(box[0].dtype)
    score = tl.where(present, score, -INF)
    good = _finite4(raw) & (box[2] >= box[0]) & (box[3] >= box[1]) & (2 * area(box) < INF)
    good &= tl.abs(score) < INF
    if KIND != HARD:
        good &= score >= 0
    zero = tl.zeros_like(score)
    density, state, nearby = zero, zero, (zero, zero, zero, zero)
    if source.density.pointer is not None:
        density = _load(source.density, anchor, 0, 0, present).to(score.dtype)
    if KIND == MA:
        state = _load(source.extra, anchor, 0, 0, present).to(score.dtype)
    if KIND == NOH:
        nearby = _load4(source.extra, anchor, 0, present, rule.gate)
    good &= (density > -INF) & (density <= 1) & (tl.abs(state) < INF) & _finite4(nearby)
    if source.classes.pointer is not None:
        number = _load(source.classes, anchor, 0, 0, present)
        if number.dtype.is_floating():
            wide = number.to(tl.float64)
            good &= (tl.floor(wide) == wide) & (wide >= -(2.0**63)) & (wide < 2.0**63)
        label = number.to(tl.int64)
    threshold, rectangle = zero + rule.score_floor, box
    if source.thresholds.pointer is not None:
        threshold = _load(source.thresholds, anchor, column, 0, present).to(score.dtype)
        good &= threshold >= rule.score_floor
    if source.angles.pointer is not None:
        angle = _load(source.angles, anchor, 0, 0, present).to(score.dtype)
        good &= tl.abs(angle) <= tl.full((), MAX_ANGLE, score.dtype)
        rectangle = _rectangle(raw, tl.where(good, angle, 0.0), rule)
    candidate = Candidate(box, score, density, label, row, threshold, rectangle)
    return candidate, state, nearby, ~good & (score != -INF)


@triton.jit
def _append(picks: Pointer, room: Block, row: Block, passes: Block) -> None:
    """Rows past the room are only counted."""
    if anywhere(passes):
        ones = passes.to(tl.int32)
        place = tl.atomic_add(picks, tl.sum(ones), sem="relaxed") + tl.cumsum(ones)
        tl.store(picks + place, row, mask=passes & (place <= room))


@triton.jit
def _passes(score: Block, label: Block, floor: Block, thresholds: Pointer) -> Block:
    """A bad score or threshold passes, so that it gets reported."""
    if thresholds is None:
        return score > floor
    else:
        own = tl.load(thresholds + label, mask=score > -INF, other=0).to(score.dtype)
        return (score > -INF) & ((score > own) | (score == INF) | ~(own >= floor))


@triton.jit(
    do_not_specialize=[
        "image_stride", "anchor_stride", "class_stride", "anchors", "classes", "class_bits", "room"
    ],
    do_not_specialize_on_alignment=["scores", "thresholds"],
)  # fmt: skip
def pick_candidates(
    scores: Pointer,
    image_stride: Block,
    anchor_stride: Block,
    class_stride: Block,
    anchors: Block,
    classes: Block,
    class_bits: Block,
    threshold: tl.float64,
    thresholds: Pointer,
    picks: Pointer,
    room: Block,
    IS_DOUBLE: tl.constexpr,
    MULTI_LABEL: tl.constexpr,
    ADJACENT: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """For postprocess: fills `picks`, [B, 1 + room] zeros, with a count and the rows that pass.

    ADJACENT is the axis of `scores`, 1 or 2, whose stride is 1, if there is one.
    """
    image = tl.program_id(1).to(tl.int64)
    anchor = tl.program_id(0) * ANCHORS + tl.arange(0, ANCHORS)
    floor = tl.full((), threshold, tl.float64 if IS_DOUBLE else tl.float32)
    anchor_step = 1 if ADJACENT == 1 else anchor_stride.to(tl.int64)
    class_step = 1 if ADJACENT == 2 else class_stride.to(tl.int64)
    own_scores = scores + image * image_stride + anchor[:, None] * anchor_step
    own_picks, first_row = picks + image * (1 + room), anchor << class_bits
    best = tl.full((ANCHORS, CLASSES), -INF, floor.dtype)
    best_label = tl.zeros((ANCHORS, CLASSES), tl.int32)
    for first in range(0, classes, CLASSES):
        label = first + tl.arange(0, CLASSES)[None, :]
        present = (anchor[:, None] < anchors) & (label < classes)
        score = tl.load(own_scores + label * class_step, mask=present, other=0).to(best.dtype)
        # A NaN wins its anchor, so that it gets reported.
        score = tl.where(present, tl.where(score == score, score, INF), -INF)
        if MULTI_LABEL:
            passes = _passes(score, label + tl.zeros_like(best_label), floor, thresholds)
            _append(own_picks, room, tl.ravel(first_row[:, None] + label), tl.ravel(passes))
        else:
            best_label, best = tl.where(score > best, label, best_label), tl.maximum(best, score)
    if not MULTI_LABEL:
        top = tl.max(best, 1)
        top_label = tl.min(tl.where(best == top[:, None], best_label, classes), 1)
        _append(own_picks, room, first_row + top_label, _passes(top, top_label, floor, thresholds))
