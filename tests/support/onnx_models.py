"""Builds and runs small ONNX models."""

import onnx
import onnxruntime
from numpy.testing import assert_allclose

from crowdnms.onnx.builder import Graph, declare
from crowdnms.onnx.graph import add_nms


def session(model):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def assert_same(found, wanted):
    for own, other in zip(found, wanted, strict=True):
        assert (own.shape, own.dtype) == (other.shape, other.dtype)
        assert_allclose(own, other, rtol=1e-4, atol=1e-30)


def operators(graph):
    inner = (operators(a.g) for node in graph.node for a in node.attribute if a.HasField("g"))
    return {f"{node.domain}{node.op_type}" for node in graph.node}.union(*inner)


def nms_model(columns, options, labelling=None, opset=17, dynamic=True):
    """The graph of one call, on inputs like these arrays."""
    graph = Graph(opset, "nms")
    values = {name: graph.value(array.dtype, name) for name, array in columns.items()}
    shapes = {n: (None,) * a.ndim if dynamic else a.shape for n, a in columns.items()}
    results = add_nms(values, shapes, options, labelling)
    rank = max(columns["scores" if labelling else "boxes"].ndim - 1, 1)
    ranks = [rank + 1, rank, rank, rank] if labelling else [rank, rank]
    inputs = [declare(values[name], shapes[name]) for name in values]
    outputs = [declare(value, [None] * n) for value, n in zip(results, ranks, strict=True)]
    return graph.model(inputs, outputs)
