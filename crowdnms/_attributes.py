"""The attributes that crowd methods need, computed from labelled boxes."""

import numpy as np

from . import _dispatch
from ._arrays import Array, Library, Like, Lists, Numbers
from ._faults import bad_rows, raise_bad_value
from ._geometry import encode, to_xyxy
from ._inputs import Columns, arithmetic_dtype, cast_columns, shape_boxes, shape_columns
from ._methods import BoxFormat
from ._options import check_options


def crowd_attributes(
    boxes: Like | Lists,
    iou_threshold: float = 0.5,
    *,
    classes: Numbers | None = None,
    angles: Numbers | None = None,
    box_format: BoxFormat = "xyxy",
) -> tuple[Like, Like, Like]:
    """Return the training targets (density, count, nearby) of labelled boxes, [N, 4] or [B, N, 4].

    `density` is a box's highest IoU with another of its class, `count` the number that reach
    `iou_threshold`, and `nearby` the `encode_nearby` of the one it overlaps most (the lowest index
    on a tie). All are floats, and 0 for a box that touches no other. Pad a batch with zeros.
    `angles` are as in `greedy_nms`; `nearby` ignores them.

    Do not give it a detector's candidates: duplicates would count as neighbours, and be spared.
    """
    options = check_options("greedy", iou_threshold=iou_threshold, box_format=box_format)
    library = _dispatch.library_of(boxes)
    given = Columns(boxes, None, classes=classes, angles=angles)
    shaped = shape_columns(library, given, options, False)
    cast = cast_columns(library, shaped)
    result = _dispatch.describe(cast, options)
    if result is None:
        raise_bad_value(library, shaped, options.rules[cast.boxes.itemsize])
    density, count, partner = result
    corners = to_xyxy(cast.boxes, box_format, library.xp)
    nearby = _encode(library, corners, library.take_rows(corners, partner))
    return library.deliver(density), library.deliver(count), library.deliver(nearby)


def encode_nearby(boxes: Like | Lists, nearby_boxes: Numbers) -> Like:
    """Return `noh_nms`'s `nearby`, for xyxy boxes and their neighbours of the same shape.

    A row is (Δcx / w, Δcy / h, log(w' / w), log(h' / h)), or zeros where either box has no area.
    """
    library = _dispatch.library_of(boxes)
    own = shape_boxes(library, "boxes", boxes)
    others = shape_boxes(library, "nearby_boxes", nearby_boxes)
    if others.shape != own.shape:
        raise ValueError(
            f"nearby_boxes must have shape {list(own.shape)} to match boxes, "
            f"got {list(others.shape)}"
        )
    dtype = arithmetic_dtype(library, own, others)
    pair = [Columns(library.cast(each, dtype), None) for each in (own, others)]
    rule = check_options("greedy").rules[pair[0].boxes.itemsize]
    bad = [bad_rows(library, each, rule).any() for each in pair]
    if bad[0] | bad[1]:  # one wait for a GPU
        which = 0 if bad[0] else 1
        raise_bad_value(library, pair[which], rule, boxes=("boxes", "nearby_boxes")[which])
    return library.deliver(_encode(library, pair[0].boxes, pair[1].boxes))


def _encode(library: Library, boxes: Array, others: Array) -> Array:
    with np.errstate(all="ignore"):  # rows without area divide by zero before they are masked
        return encode(boxes, others, library.xp)
