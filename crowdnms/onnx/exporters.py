"""Puts the graph of one call to a `crowdnms::` operator into either of torch's ONNX exporters.

Neither exporter has a public way to add a Loop, so this file alone uses their internals.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from onnx import GraphProto, helper, numpy_helper
from torch.onnx.ops._dtype_mappings import ONNX_DTYPE_TO_TORCH_DTYPE as _DTYPES

from .._options import Labelling, Options
from .builder import Graph, Shape, declare, element_type
from .graph import add_nms

# From an operator's named arguments: its tensors, named as in `Columns`, and its checked options.
Reader = Callable[..., tuple[dict[str, Any], Options, Labelling | None]]
_TENSORS = ("boxes", "scores", "density", "extra", "classes", "angles", "thresholds")
_calls = itertools.count()  # two calls in one model must share no name


def teach_the_running_exporter(operator: Any, read: Reader) -> None:
    """Do for the user what `custom_translation_table` or `register_custom_op_symbolic` would."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    names = [argument.name for argument in operator._schema.arguments]

    def named(arguments: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(names, arguments, strict=True))

    if torch._C._is_tracing():
        torch.onnx.register_custom_op_symbolic(
            operator.name(), lambda g, *arguments: _to_script(g, named(arguments), read), 1
        )
        return
    # The default exporter made its table before it ran the model, and keeps it in a local.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("torch.onnx."):
            registry = frame.f_locals.get("registry")
            if isinstance(registry, ONNXRegistry) and not registry.is_registered(operator):
                registry.register_op(operator, lambda *arguments: _to_ir(named(arguments), read))


def _build(
    opset: int,
    types: Mapping[str, tuple[int, Shape]],
    options: Options,
    labelling: Labelling | None,
) -> tuple[GraphProto, dict[str, Any]]:
    """`types` holds each input's element type and shape. Returns each value's dtype too."""
    graph = Graph(opset, f"crowdnms_{next(_calls)}_")
    columns = {
        name: graph.value(helper.tensor_dtype_to_np_dtype(kind))
        for name, (kind, _) in types.items()
    }
    results = add_nms(columns, {name: types[name][1] for name in types}, options, labelling)
    inputs, outputs = [*map(declare, columns.values())], [*map(declare, results)]
    return graph.model(inputs, outputs).graph, graph.dtypes


def _to_ir(arguments: dict[str, Any], read: Reader) -> list[Any]:
    """For the default exporter, which hands over onnx_ir's values."""
    import onnx_ir
    from onnxscript import evaluator

    recorder: Any = evaluator.default()
    tensors, options, labelling = read(**arguments)
    types = {
        name: (int(value.dtype), tuple(n if isinstance(n, int) else None for n in value.shape))
        for name, value in tensors.items()
    }
    graph = onnx_ir.serde.deserialize_graph(
        _build(recorder.opset.version, types, options, labelling)[0]
    )
    nodes, outputs = list(graph), list(graph.outputs)
    graph.outputs.clear()
    onnx_ir.convenience.replace_all_uses_with(list(graph.inputs), list(tensors.values()))
    graph.remove(nodes)
    recorder.nodes.extend(nodes)
    return outputs


def _to_script(g: Any, arguments: dict[str, Any], read: Reader) -> list[Any]:
    """For the TorchScript exporter, which hands over values of its own graph, for options too."""
    traced = dict(zip(arguments, g.original_node.inputs(), strict=True))
    for name, value in traced.items():
        if name in _TENSORS and not value.node().mustBeNone():
            arguments[name] = arguments[name], value.type()
        else:
            constant = value.toIValue()
            arguments[name] = constant.item() if isinstance(constant, torch.Tensor) else constant
    tensors, options, labelling = read(**arguments)
    types, kinds = {}, {dtype: kind for kind, dtype in _DTYPES.items()}
    for name, (value, example) in tensors.items():
        sizes = value.type().varyingSizes() or [None] * example.dim()
        types[name] = kinds[example.dtype()], tuple(sizes)
    graph, dtypes = _build(g.opset, types, options, labelling)
    inputs = zip(graph.input, tensors.values(), strict=True)
    return _replay(g, graph, dtypes, {declared.name: value for declared, (value, _) in inputs})


def _replay(g: Any, graph: GraphProto, dtypes: dict[str, Any], values: dict[str, Any]) -> list[Any]:
    def define(name: str, value: Any) -> None:
        """Beside a value of unknown dtype, this exporter would round a constant to float32."""
        dtype = _DTYPES[element_type(dtypes[name])]
        values[name] = value.setType(value.type().with_dtype(dtype))

    for node in graph.node:
        inputs, count = [values[name] for name in node.input], len(node.output)
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if body := attributes.get("body"):
            outputs = g.op("Loop", *inputs, outputs=count)
            loop = (outputs[0] if count > 1 else outputs).node()
            inner = dataclasses.replace(g, block=loop.addBlock())
            for declared in body.input:
                define(declared.name, inner.block.addInputToBlock())
            for result in _replay(inner, body, dtypes, values):
                inner.block.registerOutput(result)
        else:
            typed = {f"{name}_i": value for name, value in attributes.items() if name != "value"}
            if "value" in attributes:
                typed["value_t"] = torch.tensor(numpy_helper.to_array(attributes["value"]))
            outputs = g.op(node.op_type, *inputs, outputs=count, **typed)
        for name, value in zip(node.output, outputs if count > 1 else [outputs], strict=True):
            define(name, value)
    return [values[each.name] for each in graph.output]
