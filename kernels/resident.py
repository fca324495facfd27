"""Small images: one program holds an image in registers and runs the plain loop. One launch."""

import triton
import triton.language as tl

from .rules import (
    COLUMNS,
    INF,
    NOH,
    Block,
    Pointer,
    apply_hit,
    corners,
    initial_state,
    load4,
    read_rows,
    rounded_rule,
)


@triton.jit(do_not_specialize=["size", "width"], do_not_specialize_on_alignment=COLUMNS)
def suppress_resident(
    boxes: Pointer,
    scores: Pointer,
    density: Pointer,
    extra: Pointer,
    classes: Pointer,
    kept_rows: Pointer,
    kept_scores: Pointer,
    status: Pointer,
    size: Block,
    width: Block,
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
    BLOCK: tl.constexpr,
) -> None:
    """Fills [B, width] outputs, and status [B, 2] with the number kept and a bad-value flag."""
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
    image = tl.program_id(0).to(tl.int64)
    first, lane = image * size, tl.arange(0, BLOCK)
    box, score, any_bad = read_rows(
        boxes, scores, density, extra, first + lane, lane < size, rule, KIND
    )
    state = initial_state(extra, first + lane, score, KIND)
    if classes is not None:
        label = tl.load(classes + first + lane, lane < size, 0)

    count = tl.zeros((), tl.int64)
    best, pick = tl.max(score, 0, return_indices=True)  # the lowest lane on a tie
    while (best > -INF) & (count < width):
        tl.store(kept_rows + image * width + count, pick.to(tl.int64))
        tl.store(kept_scores + image * width + count, best)
        count += 1
        at = first + pick
        kept = corners(load4(boxes, at, pick < size), rule)
        kept_density, kept_state = tl.zeros_like(best), tl.zeros_like(best)
        if density is not None:
            kept_density = tl.load(density + at)
        if KIND == NOH:
            kept_state = tl.max(tl.where(lane == pick, state, 0.0), 0)
        score = tl.where(lane == pick, -INF, score)
        exposed = lane < size
        if classes is not None:
            exposed = label == tl.load(classes + at)
        score, state = apply_hit(
            kept, kept_density, kept_state, at, extra, box, score, state, exposed, rule, KIND
        )
        best, pick = tl.max(score, 0, return_indices=True)

    tl.store(status + 2 * image, count)
    tl.store(status + 2 * image + 1, any_bad.to(tl.int64))
    while count < width:
        padding = count + lane
        tl.store(kept_rows + image * width + padding, -1, padding < width)
        tl.store(kept_scores + image * width + padding, 0.0, padding < width)
        count += BLOCK
