"""The attributes that crowd methods need, computed from labelled boxes."""

from typing import Any

import numpy as np

from . import _core
from ._arrays import NUMPY, Array, Library, library_of
from ._faults import bad_rows, raise_bad_value
from ._geometry import encode, to_xyxy
from ._inputs import Columns, arithmetic_dtype, cast_columns, shape_boxes, shape_columns
from ._methods import BoxFormat
from ._options import Options, check_options

_NAMES = ("boxes", None, None, None, "classes")


def _options(iou_threshold: Any = 0.5, box_format: Any = "xyxy") -> Options:
    return check_options("greedy", iou_threshold, None, None, box_format, None, True, "hard")


def crowd_attributes(
    boxes: Array,
    iou_threshold: float = 0.5,
    *,
    classes: Array = None,
    box_format: BoxFormat = "xyxy",
) -> tuple[Array, Array, Array]:
    """Return the training targets (density, count, nearby) of labelled boxes, [N, 4] or [B, N, 4].

    `density` is a box's highest IoU with another of its class, `count` the number that reach
    `iou_threshold`, and `nearby` the `encode_nearby` of the one it overlaps most (the lowest index
    on a tie). All are floats, and 0 for a box that touches no other. Pad a batch with zeros.
    """
    options = _options(iou_threshold, box_format)
    library = library_of(boxes)
    shaped = shape_columns(library, Columns(boxes, None, classes=classes), _NAMES)
    cast = cast_columns(library, shaped)
    if library is NUMPY:
        result = _core.describe(options.plan, cast.boxes, cast.classes)
    else:
        from . import _torch

        result = _torch.describe(cast, options)
    if result is None:
        raise_bad_value(library, shaped, options.rules[cast.boxes.itemsize], _NAMES)
    density, count, partner = result
    corners = to_xyxy(cast.boxes, box_format, library.xp)
    nearby = _encode(library, corners, library.take_rows(corners, partner))
    return library.deliver(density), library.deliver(count), library.deliver(nearby)


def encode_nearby(boxes: Array, nearby_boxes: Array) -> Array:
    """Return `noh_nms`'s `nearby`, for xyxy boxes and their neighbours of the same shape.

    A row is (Δcx / w, Δcy / h, log(w' / w), log(h' / h)), or zeros where either box has no area.
    """
    library = library_of(boxes)
    boxes = shape_boxes(library, "boxes", boxes)
    others = shape_boxes(library, "nearby_boxes", nearby_boxes)
    if others.shape != boxes.shape:
        raise ValueError(
            f"nearby_boxes must have shape {list(boxes.shape)} to match boxes, "
            f"got {list(others.shape)}"
        )
    dtype = arithmetic_dtype(library, boxes, others)
    pair = [Columns(library.cast(each, dtype), None) for each in (boxes, others)]
    rule = _options().rules[pair[0].boxes.itemsize]
    bad = [bad_rows(library, each, rule).any() for each in pair]
    if bad[0] | bad[1]:  # one wait for a GPU
        which = 0 if bad[0] else 1
        raise_bad_value(library, pair[which], rule, (("boxes", "nearby_boxes")[which],))
    return library.deliver(_encode(library, pair[0].boxes, pair[1].boxes))


def _encode(library: Library, boxes: Array, others: Array) -> Array:
    with np.errstate(all="ignore"):  # rows without area divide by zero before they are masked
        return encode(boxes, others, library.xp)
