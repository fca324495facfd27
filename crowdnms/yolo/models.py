"""Reads an ONNX model and its metadata, and runs it."""

import ast
import contextlib
from collections.abc import Iterator, Mapping, Sequence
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
from .._results import Detected
from .._threads import get_num_threads
from ..onnx.builder import Shape

Arrays = Mapping[str, Array]  # a model's inputs or outputs, by name
_LARGEST_FILE = 2**31 - 2**20  # protobuf's limit, less room for the new nodes
_USUAL_SIDE = 640
RUNS_AT_ONCE = 2  # one keeps the processor or GPU busy while the other prepares its image


def read_model(path: Path, failure: str = "cannot be read") -> ModelProto:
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
        raise ValueError(f"{path} {failure}: {error}") from None
    return model


def metadata_of(model: ModelProto) -> dict[str, str]:
    return {each.key: each.value for each in model.metadata_props}


def _literal(model: ModelProto, key: str, absent: Any) -> Any:
    """Ultralytics writes its lists and dictionaries as Python does."""
    try:
        return ast.literal_eval(metadata_of(model)[key])
    except (KeyError, ValueError, SyntaxError):
        return absent


def class_names(model: ModelProto) -> list[str]:
    """Empty if the metadata has none."""
    names = _literal(model, "names", [])
    if isinstance(names, dict) and list(names) == list(range(len(names))):
        names = list(names.values())
    return list(map(str, names)) if isinstance(names, list) else []


def is_exported(model: ModelProto) -> bool:
    """Whether `crowdnms export` wrote it."""
    return tuple(each.name for each in model.graph.output[:4]) == Detected._fields


def image_size(shape: Sequence[int]) -> tuple[int, int]:
    """The (width, height) of an input that is [B, 3, H, W] or [B, H, W, 3]."""
    return (shape[2], shape[1]) if shape[3] == 3 else (shape[3], shape[2])


def shape_of(declared: onnx.ValueInfoProto) -> Shape:
    sizes = declared.type.tensor_type.shape.dim
    return tuple(size.dim_value if size.dim_value > 0 else size.dim_param or None for size in sizes)


def inputs_of(model: ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [each for each in model.graph.input if each.name not in weights]


def make_inputs(model: ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
    """Noise for a trial run. `shapes` overrides the guess at an input's dynamic sizes."""
    if unknown := shapes.keys() - {each.name for each in inputs_of(model)}:
        raise ValueError(f"the model has no input {min(unknown)!r}")
    made, size = {}, _literal(model, "imgsz", None)
    height, width = size if isinstance(size, list) and len(size) == 2 else [_USUAL_SIDE] * 2
    for each in inputs_of(model):
        own = shape_of(each)
        guess = (1, 3, height, width) if len(own) == 4 else (1,) * len(own)
        guess = (1, height, width, 3) if own[3:] == (3,) else guess
        shape = [n if isinstance(n, int) else other for n, other in zip(own, guess, strict=True)]
        dtype = helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type or 1)
        noise = np.random.default_rng(0).random(shapes.get(each.name, shape))
        made[each.name] = noise.astype(dtype)
    return made


class Session:
    """A model in onnxruntime. Its errors begin with `failure`."""

    def __init__(self, model: ModelProto, failure: str, providers: Sequence[Any] = ()) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # an error is raised, and need not be logged as well
        # Each caller works beside the session's own threads, so together they just fill the CPUs.
        options.intra_op_num_threads = max(get_num_threads() - RUNS_AT_ONCE + 1, 1)
        self._failure, providers = failure, [*providers, "CPUExecutionProvider"]
        with self._naming_errors():
            self._own = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
        self.providers: list[str] = self._own.get_providers()

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's errors have no closer base in common
            raise ValueError(f"{self._failure}: {' '.join(str(error).split())}") from None

    def run(self, inputs: Arrays) -> dict[str, Array]:
        with self._naming_errors():
            results = self._own.run(None, dict(inputs))
        return dict(zip((each.name for each in self._own.get_outputs()), results, strict=True))


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs_in(inner)


def has_nms(model: ModelProto) -> bool:
    nodes = (node for graph in graphs_in(model.graph) for node in graph.node)
    return any(node.op_type == "NonMaxSuppression" for node in nodes)
