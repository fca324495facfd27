"""Appends a head's post-processing to a detector's ONNX model, and checks the result."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime
from onnx import GraphProto, ModelProto, helper

from .._arrays import Array
from .._io.notices import notify
from .._results import Detected
from ..onnx.builder import Graph, declare
from .models import Arrays, Session, graphs_in, inputs_of, shape_of
from .tails import Tail


def _declarations(graph: GraphProto) -> Iterator[Any]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return itertools.chain(graph.input, graph.output, graph.value_info, graph.initializer, sparse)


def _free_prefix(model: ModelProto) -> str:
    names = set()
    for graph in graphs_in(model.graph):
        names |= {each.name for each in _declarations(graph)}
        names |= {name for node in graph.node for name in (node.name, *node.output)}
    prefix = "crowdnms_"
    while any(name.startswith(prefix) for name in names):
        prefix += "_"
    return prefix


def _rename(model: ModelProto, names: Mapping[str, str]) -> None:
    for graph in graphs_in(model.graph):
        for each in _declarations(graph):
            each.name = names.get(each.name, each.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def _fix_image_size(model: ModelProto, inputs: Arrays) -> None:
    """A grid of anchors holds for one size."""
    for each in inputs_of(model):
        shape = inputs[each.name].shape
        if len(shape) == 4 and shape_of(each)[1:] != shape[1:]:
            for axis in (1, 2, 3):
                each.type.tensor_type.shape.dim[axis].dim_value = shape[axis]
            notify(f"the input {each.name!r} is now fixed at {list(shape[1:])}; see --input-shape")


def append(model: ModelProto, tail: Tail, inputs: Arrays, outputs: Arrays) -> None:
    """Change `model` in place. `outputs` are what it gave for `inputs`."""
    if clashes := {each.name for each in inputs_of(model)} & set(Detected._fields):
        raise ValueError(f"the model has an input {min(clashes)!r}, the name of a new output")
    head, prefix = tail.head, _free_prefix(model)
    if head.grid is not None:
        _fix_image_size(model, inputs)
    renamed = {name: f"{prefix}raw_{name}" for name in Detected._fields}
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    graph = Graph(opset, prefix)

    batch = next((*shape_of(e), None)[0] for e in model.graph.output if e.name == head.name)
    shapes = {name: (batch, *[None] * (outputs[name].ndim - 1)) for name in tail.outputs}
    values = {n: graph.value(outputs[n].dtype, renamed.get(n, n)) for n in tail.outputs}
    rows = batch, tail.options["max_detections"] or f"{prefix}detections"
    declared = []
    for name, value in zip(Detected._fields, tail.add_to(values, shapes), strict=True):
        graph.nodes.append(helper.make_node("Identity", [value.name], [name], prefix + name))
        shape = (*rows, 4) if name == "boxes" else rows
        declared.append(declare(graph.value(value.dtype, name), shape))

    alone = graph.model([declare(values[name], shapes[name]) for name in tail.outputs], declared)
    like = {n: outputs[n] if isinstance(batch, int) else outputs[n][[0, 0]] for n in tail.outputs}
    crowd = tail.simulate(like)
    found = Session(alone, "the new graph does not run").run(
        {values[n].name: crowd[n] for n in crowd}
    )
    _check_equal(Detected(**found), tail.by_library(crowd))

    # A head with channels to spare stays, for `indices` to pick its masks or keypoints from.
    is_used_up = head.by_anchor(outputs[head.name]).shape[2] == head.class_channels.stop
    used_up = tail.outputs if is_used_up else tail.outputs[1:]
    staying = [each for each in model.graph.output if each.name not in used_up]
    for name in (each.name for each in staying if each.name in renamed):
        notify(f"the model's own output {name!r} is now {renamed[name]!r}")
    model.graph.ClearField("output")
    model.graph.output.extend(staying)
    _rename(model, renamed)
    model.graph.node.extend(graph.nodes)
    for each in reversed(declared):
        model.graph.output.insert(0, each)
    Session(model, "the new model does not run").run(inputs)


def _check_equal(found: Detected[Any], wanted: Detected[Any]) -> None:
    """Scores that differ only by rounding may swap places, so compare by anchor and label."""

    def table(result: Detected[Any]) -> Array:
        rows = np.dstack([result.indices, result.labels, result.scores, result.boxes])
        return np.take_along_axis(rows, np.lexsort([result.labels, result.indices])[..., None], 1)

    ours, theirs = table(found), table(wanted)
    is_equal = ours.shape == theirs.shape and np.array_equal(ours[..., :2], theirs[..., :2])
    is_sorted = (np.diff(found.scores)[found.valid[:, 1:]] <= 0).all()
    slack = [0, 0, 1e-30, *[1e-3] * 4]  # a corner near 0 shows the rounding of a side's exp
    if not (is_equal and is_sorted and np.allclose(ours, theirs, rtol=1e-4, atol=slack)):
        raise ValueError(
            f"in onnxruntime {onnxruntime.__version__}, the new graph and the library disagree "
            "on a simulated crowd, so nothing was written"
        )
