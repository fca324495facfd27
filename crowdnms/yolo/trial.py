"""Learns a model's head from its metadata, the user's choices and a trial run on noise."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from .._arrays import Array
from .boxes import check_boxes
from .heads import LAYOUTS, Head, yolox_grid
from .models import Session, class_names, has_nms, image_size, make_inputs, metadata_of


class Trial:
    def __init__(
        self,
        path: Path,
        model: ModelProto,
        input_shapes: Mapping[str, tuple[int, ...]],
        providers: Sequence[Any] = (),
    ) -> None:
        self.model, self.inputs = model, make_inputs(model, input_shapes)
        tried = ", ".join(f"{name} {list(array.shape)}" for name, array in self.inputs.items())
        failure = f"{path} does not run in onnxruntime on {tried} (see --input-shape)"
        self.session = Session(model, failure, providers)
        self.outputs = self.session.run(self.inputs)

    def described(self, name: str) -> str:
        return f"{name!r} {list(np.shape(self.outputs[name]))}"

    def output(self, flag: str, name: str) -> Array:
        if name not in self.outputs:
            found = ", ".join(map(self.described, self.outputs))
            raise ValueError(f"{flag} {name!r} is none of the model's outputs: {found}")
        if not isinstance(self.outputs[name], np.ndarray):
            raise ValueError(f"the model's output {name!r} is not a tensor")
        return self.outputs[name]

    def find_head(
        self,
        layout: str,
        box_format: str,
        name: str | None,
        classes: int | None,
        attributes: Collection[object] = (),
    ) -> Head:
        """By default it is the first output that is none of the `attributes`."""
        name = name or min(self.outputs, key=lambda each: each in attributes)
        raw, found = self.output("--head", name), self.described(name)
        wrong = f"--layout {layout} is {LAYOUTS[layout].shape}, but the model's output"
        if raw.ndim != 3 or raw.dtype.kind != "f":
            others = "; choose another with --head" if len(self.outputs) > 1 else ""
            raise ValueError(f"{wrong} is {found} of {raw.dtype}{others}")
        head = Head(name, LAYOUTS[layout], 0, box_format)
        _, anchors, channels = head.by_anchor(raw).shape
        given = (len(class_names(self.model)) or None) if classes is None else classes
        spare = channels - head.class_channels.start
        head = dataclasses.replace(head, classes=spare if given is None else given)
        if not 1 <= head.classes <= spare or 0 in raw.shape:
            raise ValueError(f"{wrong} is {found}, with no room for {max(head.classes, 1)} scores")
        if channels > anchors and classes is None and given != spare:
            raise ValueError(
                f"{wrong} is {found}, with more channels than anchors. Try another layout, or "
                "confirm this one with --num-classes"
            )
        scores = head.by_anchor(raw)[..., 4 : head.class_channels.stop]
        if (outside := scores[(scores < -0.01) | (scores > 1.01)]).size:
            raise ValueError(
                f"{wrong} {found} holds {outside[0]:.4g} where a score should be. If masks or "
                "keypoints follow the classes, give --num-classes; logits need a sigmoid"
            )
        if layout == "yolox":
            head = dataclasses.replace(head, grid=self._grid(anchors, box_format))
        are_shares = check_boxes(self.model, head, self.inputs, self.outputs)
        return dataclasses.replace(head, are_shares=are_shares)

    def _grid(self, anchors: int, box_format: str) -> Array:
        if box_format != "cxcywh":
            raise ValueError(f"--layout yolox has centres and sides, not {box_format}")
        sizes = [image_size(each.shape) for each in self.inputs.values() if each.ndim == 4]
        if not sizes:
            raise ValueError("--layout yolox needs an image among the model's inputs")
        grid = yolox_grid(*sizes[0])
        if len(grid) != anchors:
            raise ValueError(
                f"--layout yolox has {len(grid):,} anchors at strides 8, 16 and 32 of an input of "
                f"{sizes[0][0]} × {sizes[0][1]}, but the model has {anchors:,}"
            )
        return grid


def choose_layout(path: Path, model: ModelProto, layout: str | None, classes: int | None) -> str:
    """It refuses other heads, where a label, an angle or a keypoint can pass for a score."""
    metadata = metadata_of(model)  # the keys are Ultralytics'
    task, is_ultralytics = metadata.get("task"), metadata.get("author") == "Ultralytics"
    needs_no_nms = metadata.get("end2end") == "True" or metadata.get("head") == "RTDETRDecoder"
    if has_nms(model) or needs_no_nms:
        raise ValueError(
            f"{path} has NMS already, or a head that needs none. Export it with its raw head: "
            "for Ultralytics' YOLO, with neither nms=True nor nms=False"
        )
    if task == "obb":
        raise ValueError(f"{path} predicts rotated boxes, and this command takes upright ones")
    if is_ultralytics and layout not in (None, "yolov8"):
        raise ValueError(f"{path} is from the ultralytics package, so it needs --layout yolov8")
    if task in ("pose", "segment") and classes is None and not class_names(model):
        raise ValueError(f"{path} is a {task} model, so it needs --num-classes")
    if not (layout or is_ultralytics):
        choices = "; ".join(f"{name} for {each.shape}" for name, each in LAYOUTS.items())
        raise ValueError(
            f"{path} does not say what its output means. Give --layout: {choices}. "
            "ByteTrack's YOLOX also needs --normalize imagenet"
        )
    return layout or "yolov8"
