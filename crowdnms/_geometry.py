"""Box arithmetic on [..., 4] arrays or tensors. `xp` is the numpy or the torch module."""

from typing import Any

import numpy as np

from ._arrays import Array


def to_xyxy(boxes: Array, box_format: str, xp: Any = np) -> Array:
    """For float boxes."""
    if box_format == "xyxy":
        return boxes
    corners = xp.empty_like(boxes)  # filled in place, which is quicker than stacking
    for axis in (0, 1):
        point, size = boxes[..., axis], boxes[..., axis + 2]
        if box_format == "cxcywh":
            size = size * 0.5
        corners[..., axis] = point - size if box_format == "cxcywh" else point
        corners[..., axis + 2] = point + size
    return corners


def to_xywh(boxes: Array) -> Array:
    return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)


def sides(boxes: Array) -> tuple[Array, Array]:
    return boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]


def area(boxes: Array) -> Array:
    width, height = sides(boxes)
    return width * height


def intersection(a: Array, b: Array, xp: Any = np) -> Array:
    width = xp.minimum(a[..., 2], b[..., 2]) - xp.maximum(a[..., 0], b[..., 0])
    height = xp.minimum(a[..., 3], b[..., 3]) - xp.maximum(a[..., 1], b[..., 1])
    return width.clip(0) * height.clip(0)


def iou(a: Array, b: Array, xp: Any = np) -> Array:
    inter = intersection(a, b, xp)
    return inter / ((area(a) + area(b)) - inter)


def encode(boxes: Array, others: Array, xp: Any = np) -> Array:
    """NOH-NMS's offsets from `boxes` to `others`; zeros where either has no area."""
    (w, h), (other_w, other_h) = sides(boxes), sides(others)
    has_area = (w * h > 0) & (other_w * other_h > 0)
    step = others - boxes  # corner by corner, which keeps its precision far from the origin
    dx, dy = (step[..., 0] + step[..., 2]) / 2, (step[..., 1] + step[..., 3]) / 2
    offsets = [dx / w, dy / h, xp.log(other_w / w), xp.log(other_h / h)]
    return xp.where(has_area[..., None], xp.stack(offsets, axis=-1), 0)
