"""`postprocess` on the raw output of a YOLO-style head: as a graph, and as the library computes it.

A head is [B, channels, N] or [B, N, channels]. Its channels are the box, perhaps an objectness,
C class scores, and then whatever else the model predicts, such as masks or keypoints.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays import Array
from .._geometry import to_xywh
from .._methods import DEFAULTS
from .._options import METHODS, Labelling, check_options
from .._postprocess import MethodName, postprocess
from .._results import Detected
from ..onnx.builder import Shape, Value
from ..onnx.graph import add_nms
from ..scenes import generate

Arrays = Mapping[str, Array]  # a model's outputs, by name


@dataclasses.dataclass(frozen=True)
class Head:
    name: str  # of the model's output
    channels_first: bool
    has_objectness: bool
    classes: int
    method: MethodName
    attributes: Mapping[str, str | float]  # an output's name, or one number for every box
    labelling: Labelling
    options: Mapping[str, Any]  # the other keywords of postprocess

    @property
    def outputs(self) -> list[str]:
        """The model's outputs that it reads."""
        names = [self.name, *(each for each in self.attributes.values() if isinstance(each, str))]
        return list(dict.fromkeys(names))

    @property
    def class_channels(self) -> slice:
        return slice(4 + self.has_objectness, 4 + self.has_objectness + self.classes)

    def by_anchor(self, array: Array) -> Array:
        """A view that is [B, N, channels]."""
        if array.ndim == 2:
            return array[..., None]
        return array.swapaxes(1, 2) if self.channels_first else array

    def add_to(self, outputs: Mapping[str, Value], shapes: Mapping[str, Shape]) -> list[Value]:
        """The fields of `Detected`."""
        head, (batch, *_) = outputs[self.name], shapes[self.name]
        axis = 1 if self.channels_first else 2

        def by_anchor(value: Value) -> Value:
            return value.transpose(0, 2, 1) if self.channels_first else value

        head = head.astype(np.promote_types(head.dtype, np.float32))
        scores = head.cut(self.class_channels.start, self.class_channels.stop, axis)
        if self.has_objectness:
            scores *= head.cut(4, 5, axis)
        columns = {"boxes": by_anchor(head.cut(0, 4, axis)), "scores": by_anchor(scores)}
        known: dict[str, Shape] = {"boxes": (batch, None, 4), "scores": (batch, None, self.classes)}
        for name, source in self.attributes.items():
            if isinstance(source, str):
                rank = len(shapes[source])
                columns[name] = outputs[source] if rank == 2 else by_anchor(outputs[source])
            else:
                columns[name], rank = head.graph.constant(source, head.dtype), 0
            known[name] = (None,) * rank
        options = {**DEFAULTS[self.method], **self.options}
        if np.ndim(thresholds := options["score_threshold"]):
            columns["thresholds"] = head.graph.constant(thresholds, head.dtype)
            known["thresholds"], options["score_threshold"] = np.shape(thresholds), None
        return add_nms(columns, known, check_options(self.method, **options), self.labelling)

    def by_library(self, outputs: Arrays) -> Detected[Any]:
        head = self.by_anchor(outputs[self.name])
        head = head.astype(np.promote_types(head.dtype, np.float32))
        scores = head[..., self.class_channels] * (head[..., 4:5] if self.has_objectness else 1)
        attributes: dict[str, Any] = {
            name: self.by_anchor(outputs[source]) if isinstance(source, str) else source
            for name, source in self.attributes.items()
        }
        labelling = self.labelling._asdict()
        return postprocess(
            head[..., :4], scores, method=self.method, **attributes, **labelling, **self.options
        )

    def simulate(self, like: Arrays) -> Arrays:
        """Outputs of these shapes and dtypes, filled with a crowd that passes the threshold."""
        made = {name: np.zeros_like(like[name]) for name in self.outputs}
        floor = np.clip(np.min(self.options["score_threshold"]), 0, 1)
        for image, head in enumerate(self.by_anchor(made[self.name])):
            crowd = generate(image, 12).candidates
            random = np.random.default_rng(image)
            anchors = random.permutation(len(head))[: len(crowd["scores"])]
            crowd = {name: column[: len(anchors)] for name, column in crowd.items()}
            boxes, box_format = crowd["boxes"], self.options["box_format"]
            boxes = boxes if box_format == "xyxy" else to_xywh(boxes)
            if box_format == "cxcywh":
                boxes[:, :2] += boxes[:, 2:] / 2
            head[anchors, :5] = np.c_[boxes, random.uniform(0.9, 1, len(anchors))]
            head[:, self.class_channels] = 0
            labels = random.integers(0, 2, len(anchors)) * (self.classes - 1)
            scores = floor + (1 - floor) * random.random(len(anchors))
            head[anchors, self.class_channels.start + self.classes // 2] = scores * 0.8
            head[anchors, self.class_channels.start + labels] = scores
            for name in METHODS[self.method].attributes:
                if isinstance(source := self.attributes[name], str):
                    column = crowd[name].reshape(len(anchors), -1)
                    self.by_anchor(made[source])[image, anchors] = column
        return made
