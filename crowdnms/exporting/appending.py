"""Appends a head's post-processing to a detector's ONNX model, and checks the result."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, helper
from onnx.external_data_helper import ExternalDataInfo

from .._arrays import Array
from .._io.files import as_input
from .._io.notices import notify
from .._results import Detected
from ..onnx.builder import Graph, Shape, declare
from .heads import Arrays, Head

_LARGEST_FILE = 2**31 - 2**20  # protobuf's limit, less room for the new nodes
_USUAL_INPUT = (1, 3, 640, 640)


def read_model(path: Path) -> ModelProto:
    """With its external data, which then becomes part of it."""
    try:
        model = onnx.load(as_input(path), format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise DecodeError("it has no outputs")
        external = [t for t in model.graph.initializer if t.data_location == t.EXTERNAL]
        lengths = (int(e.value) for t in external for e in t.external_data if e.key == "length")
        if sum(lengths) + path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"{path} and its external data exceed 2 GB, the most for one file")
        for tensor in external:
            as_input(path.parent / ExternalDataInfo(tensor).location)
        onnx.load_external_data_for_model(model, str(path.parent))
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{path} cannot be read as an ONNX model: {error}") from None
    return model


def shape_of(declared: onnx.ValueInfoProto) -> Shape:
    sizes = declared.type.tensor_type.shape.dim
    return tuple(size.dim_value if size.dim_value > 0 else size.dim_param or None for size in sizes)


def _inputs(model: ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [each for each in model.graph.input if each.name not in weights]


def make_inputs(model: ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    """Noise for a trial run. `shapes` overrides the guess at an input's dynamic sizes."""
    if unknown := shapes.keys() - {each.name for each in _inputs(model)}:
        raise ValueError(f"the model has no input {min(unknown)!r}")
    made = {}
    for each in _inputs(model):
        own = shape_of(each)
        guess = _USUAL_INPUT if len(own) == 4 else (1,) * len(own)
        guess = (1, 640, 640, 3) if own[3:] == (3,) else guess
        shape = [n if isinstance(n, int) else other for n, other in zip(own, guess, strict=True)]
        dtype = helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type or 1)
        made[each.name] = (
            np.random.default_rng(0).random(shapes.get(each.name, shape)).astype(dtype)
        )
    return made


def run(model: ModelProto, inputs: Arrays, failure: str) -> dict[str, Array]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error is raised, and need not be logged as well
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        results = session.run(None, dict(inputs))
    except Exception as error:  # onnxruntime's errors have no closer base in common
        raise ValueError(f"{failure}: {' '.join(str(error).split())}") from None
    return dict(zip((each.name for each in session.get_outputs()), results, strict=True))


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _graphs(inner)


def has_nms(model: ModelProto) -> bool:
    nodes = (node for graph in _graphs(model.graph) for node in graph.node)
    return any(node.op_type == "NonMaxSuppression" for node in nodes)


def _declarations(graph: GraphProto) -> Iterator[Any]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return itertools.chain(graph.input, graph.output, graph.value_info, graph.initializer, sparse)


def _free_prefix(model: ModelProto) -> str:
    names = set()
    for graph in _graphs(model.graph):
        names |= {each.name for each in _declarations(graph)}
        names |= {name for node in graph.node for name in (node.name, *node.output)}
    prefix = "crowdnms_"
    while any(name.startswith(prefix) for name in names):
        prefix += "_"
    return prefix


def _rename(model: ModelProto, names: Mapping[str, str]) -> None:
    for graph in _graphs(model.graph):
        for each in _declarations(graph):
            each.name = names.get(each.name, each.name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def append(model: ModelProto, head: Head, inputs: Arrays, outputs: Arrays) -> None:
    """Change `model` in place. `outputs` are what it gave for `inputs`."""
    if clashes := {each.name for each in _inputs(model)} & set(Detected._fields):
        raise ValueError(f"the model has an input {min(clashes)!r}, the name of a new output")
    prefix = _free_prefix(model)
    renamed = {name: f"{prefix}raw_{name}" for name in Detected._fields}
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    graph = Graph(opset, prefix)

    batch = next((*shape_of(e), None)[0] for e in model.graph.output if e.name == head.name)
    shapes = {name: (batch, *[None] * (outputs[name].ndim - 1)) for name in head.outputs}
    values = {n: graph.value(outputs[n].dtype, renamed.get(n, n)) for n in head.outputs}
    rows = batch, head.options["max_detections"] or f"{prefix}detections"
    declared = []
    for name, value in zip(Detected._fields, head.add_to(values, shapes), strict=True):
        graph.nodes.append(helper.make_node("Identity", [value.name], [name], prefix + name))
        shape = (*rows, 4) if name == "boxes" else rows
        declared.append(declare(graph.value(value.dtype, name), shape))

    tail = graph.model([declare(values[name], shapes[name]) for name in head.outputs], declared)
    like = {n: outputs[n] if isinstance(batch, int) else outputs[n][[0, 0]] for n in head.outputs}
    crowd = head.simulate(like)
    found = run(tail, {values[n].name: crowd[n] for n in crowd}, "the new graph does not run")
    _check_equal(Detected(**found), head.by_library(crowd))

    # A head with channels to spare stays, for `indices` to pick its masks or keypoints from.
    is_used_up = head.by_anchor(outputs[head.name]).shape[2] == head.class_channels.stop
    used_up = head.outputs if is_used_up else head.outputs[1:]
    staying = [each for each in model.graph.output if each.name not in used_up]
    for name in (each.name for each in staying if each.name in renamed):
        notify(f"the model's own output {name!r} is now {renamed[name]!r}")
    model.graph.ClearField("output")
    model.graph.output.extend(staying)
    _rename(model, renamed)
    model.graph.node.extend(graph.nodes)
    for each in reversed(declared):
        model.graph.output.insert(0, each)
    run(model, inputs, "the new model does not run")


def _check_equal(found: Detected[Any], wanted: Detected[Any]) -> None:
    """Scores that differ only by rounding may swap places, so compare by anchor and label."""

    def table(result: Detected[Any]) -> Array:
        rows = np.dstack([result.indices, result.labels, result.scores, result.boxes])
        return np.take_along_axis(rows, np.lexsort([result.labels, result.indices])[..., None], 1)

    ours, theirs = table(found), table(wanted)
    is_equal = ours.shape == theirs.shape and np.array_equal(ours[..., :2], theirs[..., :2])
    is_sorted = (np.diff(found.scores)[found.valid[:, 1:]] <= 0).all()
    if not (is_equal and is_sorted and np.allclose(ours, theirs, rtol=1e-4, atol=1e-30)):
        raise ValueError(
            f"in onnxruntime {onnxruntime.__version__}, the new graph and the library disagree "
            "on a simulated crowd, so nothing was written"
        )
