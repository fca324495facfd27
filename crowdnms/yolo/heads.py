"""The raw output of a YOLO-style head.

A head is [B, channels, N] or [B, N, channels]. Its channels are the box, perhaps an objectness,
C class scores, and then whatever else the model predicts, such as masks or keypoints.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from .._arrays import Array


class Layout(NamedTuple):
    shape: str
    channels_first: bool
    has_objectness: bool
    normalize: str  # the usual name in NORMALIZATIONS
    is_centred: bool  # the image, in the model's input; else it is at the top left


class Normalization(NamedTuple):
    """A channel's value is (pixel - mean) / std, for pixels from 0 to 255."""

    order: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


LAYOUTS = {
    "yolov8": Layout("[B, 4 + C, N]", True, False, "unit", True),
    "yolov5": Layout("[B, N, 5 + C]", False, True, "unit", True),
    "yolox": Layout("[B, N, 5 + C], not decoded", False, True, "none", False),
}
NORMALIZATIONS = {
    "unit": Normalization("RGB", (0, 0, 0), (255, 255, 255)),
    "none": Normalization("BGR", (0, 0, 0), (1, 1, 1)),
    "imagenet": Normalization("RGB", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}


def yolox_grid(width: int, height: int) -> Array:
    """[N, 3]: each anchor's column, row and stride."""
    levels = []
    for stride in (8, 16, 32):
        rows, columns = np.indices((-(-height // stride), -(-width // stride))).reshape(2, -1)
        levels.append(np.c_[columns, rows, np.full(len(rows), stride)])
    return np.concatenate(levels).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Head:
    name: str  # of the model's output
    layout: Layout
    classes: int
    box_format: str = "cxcywh"
    grid: Array = None  # if its boxes are not decoded
    are_shares: bool = False  # its boxes, of the input's size

    @property
    def class_channels(self) -> slice:
        first = 4 + self.layout.has_objectness
        return slice(first, first + self.classes)

    def by_anchor(self, array: Array) -> Array:
        """A view that is [B, N, channels]."""
        if array.ndim == 2:
            return array[..., None]
        return array.swapaxes(1, 2) if self.layout.channels_first else array

    def decode(self, raw: Array, anchors: Array = slice(None)) -> tuple[Array, Array]:
        """The boxes [B, N, 4] and the scores [B, N, C] of the output, or of some of its anchors."""
        values = self.by_anchor(raw)[:, anchors]
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        boxes, scores = values[..., :4], values[..., self.class_channels]
        if self.layout.has_objectness:
            scores = scores * values[..., 4:5]
        if self.grid is not None:
            cells, strides = self.grid[anchors, :2], self.grid[anchors, 2:]
            with np.errstate(over="ignore"):  # an endless side is a bad value
                boxes = np.dstack([boxes[..., :2] + cells, np.exp(boxes[..., 2:])]) * strides
        return boxes, scores

    def encode(self, boxes: Array, anchors: Array) -> Array:
        """What these anchors would hold for these [N, 4] boxes."""
        if self.grid is None:
            return boxes
        in_cells = boxes / self.grid[anchors, 2:]
        return np.c_[in_cells[:, :2] - self.grid[anchors, :2], np.log(in_cells[:, 2:])]
