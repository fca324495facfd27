"""Runs a detector's ONNX model on images."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import onnxruntime
from PIL import Image

from .._arrays import Array
from .._geometry import to_xyxy
from .._io.notices import notify
from ..datasets.categories import Categories, means_people
from .heads import LAYOUTS, NORMALIZATIONS, Head
from .models import class_names, image_size, metadata_of
from .trial import Trial

_GREY = 114
_GPU_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider")


def choose_providers(device: str | None) -> list[tuple[str, dict[str, Any]]]:
    """By default the GPU's, if onnxruntime has one."""
    if device == "cpu":
        return []
    if not (named := re.fullmatch(r"cuda(?::(\d+))?", device or "cuda")):
        raise ValueError(f"for an ONNX model --device is cpu, cuda or cuda:N, got {device!r}")
    present = [name for name in _GPU_PROVIDERS if name in onnxruntime.get_available_providers()]
    if device and not present:
        raise ValueError(f"cannot use device {device!r}: that needs onnxruntime-gpu")
    return [(name, {"device_id": int(named[1] or 0)}) for name in present[:1]]


class _Prepared(NamedTuple):
    pixels: Array  # the model's input
    offset: Array  # [4], of the image within it
    scale: Array  # [4], from its pixels to the image's


class OnnxDetector:
    """It finds one class. With no `head`, the model is one that `crowdnms export` wrote."""

    def __init__(
        self,
        path: Path,
        trial: Trial,
        head: Head | None,
        layout: str,
        normalize: str | None,
        category: str | None,
    ) -> None:
        self._session, self._head, self._layout = trial.session, head, LAYOUTS[layout]
        self.normalize = normalize or self._layout.normalize
        shapes = [each.shape for each in trial.inputs.values()]
        if len(shapes) != 1 or len(shapes[0]) != 4 or 3 not in shapes[0][1::2]:
            found = ", ".join(f"{name} {list(each.shape)}" for name, each in trial.inputs.items())
            raise ValueError(f"{path} must take one image as [B, 3, H, W], but takes {found}")
        ((self._input, self._like),) = trial.inputs.items()
        if self._like.dtype.kind != "f" and self.normalize != "none":
            raise ValueError(f"{path} takes {self._like.dtype} pixels, so give --normalize none")
        self._size = image_size(self._like.shape)

        names = class_names(trial.model)
        count = head.classes if head else int(metadata_of(trial.model).get("crowdnms_classes", 0))
        self._label = _choose_class(path, names, count, category)
        self.class_name = names[self._label] if self._label < len(names) else None

    def _prepare(self, image: Image.Image) -> _Prepared:
        """Scales the image to fit, on grey."""
        factor = min(own / theirs for own, theirs in zip(self._size, image.size, strict=True))
        width, height = (max(round(side * factor), 1) for side in image.size)
        left = top = 0
        if self._layout.is_centred:
            left, top = (self._size[0] - width) // 2, (self._size[1] - height) // 2
        # FFmpeg scales three times as fast as Pillow, and gives a plane for each colour.
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(image), "rgb24")
        scaled = frame.reformat(width, height, "gbrp", interpolation="BILINEAR")
        planes = np.empty((3, *self._size[::-1]), np.float32)
        for plane, colour, mean, std in zip(planes, *NORMALIZATIONS[self.normalize], strict=True):
            own: Any = scaled.planes["GBR".index(colour)]
            values = np.frombuffer(own, np.uint8).reshape(height, -1)[:, :width]
            plane[:top] = plane[top + height :] = plane[:, :left] = plane[:, left + width :] = _GREY
            plane[top : top + height, left : left + width] = values
            plane -= mean
            plane *= 1 / std
        pixels = planes.transpose(1, 2, 0) if self._like.shape[3] == 3 else planes
        pixels = np.ascontiguousarray(np.broadcast_to(pixels, self._like.shape), self._like.dtype)
        scale = np.array([image.width / width, image.height / height] * 2, np.float32)
        return _Prepared(pixels, np.array([left, top] * 2, np.float32), scale)

    def candidates(self, image: Image.Image, floor: float) -> dict[str, Array]:
        """The xyxy `boxes` and the `scores`, above `floor`, of anchors whose best class is ours."""
        prepared = self._prepare(image)
        outputs, head = self._session.run({self._input: prepared.pixels}), self._head
        if head is None:
            boxes, scores, labels = (outputs[name][0] for name in ("boxes", "scores", "labels"))
            are_shares = abs(boxes).max(initial=0) <= 2
        else:
            raw, are_shares = outputs[head.name][:1], head.are_shares
            own = head.by_anchor(raw)[0, :, head.class_channels.start + self._label]
            if head.layout.has_objectness:
                own = own * head.by_anchor(raw)[0, :, 4].astype(np.float32)
            (boxes,), (by_class,) = head.decode(raw, np.flatnonzero(~(own <= floor)))
            boxes, labels = to_xyxy(boxes, head.box_format), by_class.argmax(axis=1)
            scores = by_class[:, self._label]
        boxes, scores = boxes[labels == self._label], scores[labels == self._label]
        if are_shares:
            boxes = boxes * np.array(self._size * 2, np.float32)
        boxes = (boxes - prepared.offset) * prepared.scale
        boxes[:, 2:] = np.maximum(boxes[:, :2], boxes[:, 2:])  # a head may give a negative side
        return {"boxes": boxes, "scores": scores}


def _choose_class(path: Path, names: list[str], count: int, category: str | None) -> int:
    """`count` is 0 if the number of classes is unknown."""
    if names:
        try:
            known = Categories(dict(enumerate(names)), None)
            return known.choose(category, ()).chosen or 0
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None
    if count == 1 and category and means_people(category):
        return 0
    if category is None:
        if count > 1:
            notify(f"{path} names none of its {count} classes; counting class 0 (see --category)")
        return 0
    if not category.isdecimal() or 0 < count <= int(category):
        limit = f" below {count}" if count else ""
        raise ValueError(f"{path} names no classes, so --category must be a number{limit}")
    return int(category)
