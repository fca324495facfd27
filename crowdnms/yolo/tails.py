"""`postprocess` on a head: as a graph, and as the library computes it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._geometry import to_xywh
from .._methods import DEFAULTS
from .._options import METHODS, Labelling, check_options
from .._postprocess import MethodName, postprocess
from .._results import Detected
from ..onnx.builder import Shape, Value
from ..onnx.graph import add_nms
from ..scenes import generate
from .heads import Head
from .models import Arrays


@dataclasses.dataclass(frozen=True)
class Tail:
    head: Head
    method: MethodName
    attributes: Mapping[str, str | float]  # an output's name, or one number for every box
    labelling: Labelling
    options: Mapping[str, Any]  # the other keywords of postprocess, but for `box_format`

    @property
    def outputs(self) -> list[str]:
        """The model's outputs that it reads."""
        others = (each for each in self.attributes.values() if isinstance(each, str))
        return list(dict.fromkeys([self.head.name, *others]))

    def add_to(self, outputs: Mapping[str, Value], shapes: Mapping[str, Shape]) -> list[Value]:
        """The fields of `Detected`."""
        head, raw, (batch, *_) = self.head, outputs[self.head.name], shapes[self.head.name]
        graph, axis = raw.graph, 1 if head.layout.channels_first else 2

        def by_anchor(value: Value) -> Value:
            return value.transpose(0, 2, 1) if head.layout.channels_first else value

        raw = raw.astype(np.promote_types(raw.dtype, np.float32))
        boxes = by_anchor(raw.cut(0, 4, axis))
        if head.grid is not None:
            centres, sides = (
                boxes.cut(0, 2, 2) + head.grid[:, :2],
                graph.op("Exp", boxes.cut(2, 4, 2)),
            )
            boxes = graph.concat(centres, sides, axis=2) * head.grid[:, 2:]
        scores = raw.cut(head.class_channels.start, head.class_channels.stop, axis)
        if head.layout.has_objectness:
            scores *= raw.cut(4, 5, axis)
        columns = {"boxes": boxes, "scores": by_anchor(scores)}
        known: dict[str, Shape] = {"boxes": (batch, None, 4), "scores": (batch, None, head.classes)}
        for name, source in self.attributes.items():
            if isinstance(source, str):
                rank = len(shapes[source])
                columns[name] = outputs[source] if rank == 2 else by_anchor(outputs[source])
            else:
                columns[name], rank = graph.constant(source, raw.dtype), 0
            known[name] = (None,) * rank
        options = {**DEFAULTS[self.method], **self.options, "box_format": head.box_format}
        if np.ndim(thresholds := options["score_threshold"]):
            columns["thresholds"] = graph.constant(thresholds, raw.dtype)
            known["thresholds"], options["score_threshold"] = np.shape(thresholds), None
        return add_nms(columns, known, check_options(self.method, **options), self.labelling)

    def by_library(self, outputs: Arrays) -> Detected[Any]:
        keywords: dict[str, Any] = {
            name: self.head.by_anchor(outputs[source]) if isinstance(source, str) else source
            for name, source in self.attributes.items()
        }
        keywords |= {**self.labelling._asdict(), **self.options, "box_format": self.head.box_format}
        return postprocess(
            *self.head.decode(outputs[self.head.name]), method=self.method, **keywords
        )

    def simulate(self, like: Arrays) -> Arrays:
        """Outputs of these shapes and dtypes, filled with a crowd that passes the threshold."""
        head, made = self.head, {name: np.zeros_like(like[name]) for name in self.outputs}
        floor = np.clip(np.min(self.options["score_threshold"] or 0), 0, 1)
        for image, values in enumerate(head.by_anchor(made[head.name])):
            crowd = generate(image, 12).candidates
            random = np.random.default_rng(image)
            anchors = random.permutation(len(values))[: len(crowd["scores"])]
            crowd = {name: column[: len(anchors)] for name, column in crowd.items()}
            boxes = crowd["boxes"] if head.box_format == "xyxy" else to_xywh(crowd["boxes"])
            if head.box_format == "cxcywh":
                boxes[:, :2] += boxes[:, 2:] / 2
            objectness = random.uniform(0.9, 1, len(anchors))
            values[anchors, :5] = np.c_[head.encode(boxes, anchors), objectness]
            values[:, head.class_channels] = 0
            labels = random.integers(0, 2, len(anchors)) * (head.classes - 1)
            scores = floor + (1 - floor) * random.random(len(anchors))
            values[anchors, head.class_channels.start + head.classes // 2] = scores * 0.8
            values[anchors, head.class_channels.start + labels] = scores
            for name in METHODS[self.method].attributes:
                if isinstance(source := self.attributes[name], str):
                    column = crowd[name].reshape(len(anchors), -1)
                    head.by_anchor(made[source])[image, anchors] = column
        return made
