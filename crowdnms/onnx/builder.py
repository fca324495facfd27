"""Writes ONNX nodes from expressions that read like NumPy's, in any opset from OLDEST_OPSET on."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OLDEST_OPSET = 11  # the first with Range, CumSum and ScatterElements
INT64_MAX = 2**63 - 1
Shape = tuple[int | str | None, ...]  # a size that is no int is known only at run time

_AXES_ARE_INPUT_FROM = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}  # the others: 18
_RESULT_DTYPES: dict[str, type] = {
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less"), np.bool_),
    **dict.fromkeys(("ArgMax", "NonZero", "Shape", "Size"), np.int64),
}


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _binary(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.graph.op(op, *((other, self) if reflected else (self, other)))


@dataclasses.dataclass(eq=False)
class Value:
    graph: Graph
    name: str
    dtype: np.dtype[Any]

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __gt__, __lt__, __and__, __or__ = map(_binary, ("Greater", "Less", "And", "Or"))
    __rsub__ = _binary("Sub", reflected=True)
    equals, minimum, maximum = map(_binary, ("Equal", "Min", "Max"))

    def __ge__(self, other: Any) -> Value:
        if self.graph.opset < 12:
            return (self > other) | self.equals(other)
        return self.graph.op("GreaterOrEqual", self, other)

    def __invert__(self) -> Value:
        return self.graph.op("Not", self)

    def __getitem__(self, index: Any) -> Value:
        return self.take(index, 0)

    def take(self, index: Any, axis: int) -> Value:
        return self.graph.op("Gather", self, self.graph.integers(index), axis=axis)

    def cut(self, start: Any, end: Any, axis: int = 0) -> Value:
        """The bounds are numbers, or values of shape [1]."""
        bounds = [each if isinstance(each, Value) else [each] for each in (start, end, axis)]
        return self.graph.op("Slice", self, *map(self.graph.integers, bounds))

    def put(self, places: Value, values: Any) -> Value:
        """A copy of this vector with `values`, or one number, at `places`, which are distinct."""
        if not isinstance(values, Value):
            values = self.graph.full(places.shape(), values, self.dtype)
        return self.graph.op("ScatterElements", self, places, values)

    def astype(self, dtype: Any) -> Value:
        if self.dtype == dtype:
            return self
        return self.graph.op("Cast", self, to=element_type(dtype), dtype=dtype)

    def along(self, op: str, *axes: int, **attributes: Any) -> Value:
        """Squeeze, Unsqueeze or a reduction, whose axes were an attribute in older opsets."""
        if self.graph.opset < _AXES_ARE_INPUT_FROM.get(op, 18):
            return self.graph.op(op, self, axes=axes, **attributes)
        return self.graph.op(op, self, self.graph.integers(axes), **attributes)

    def unsqueeze(self, *axes: int) -> Value:
        return self.along("Unsqueeze", *axes)

    def reduce(self, how: str, axis: int = 0) -> Value:
        return self.along(f"Reduce{how}", axis, keepdims=0)

    def largest(self, least: float) -> Value:
        """Of `least` and a vector that may be empty. The result has shape [1]."""
        return self.graph.concat(self, [least]).along("ReduceMax", 0)

    def all(self, axis: int) -> Value:
        return self.astype(np.float32).reduce("Min", axis) > 0

    def flatten(self) -> Value:
        return self.graph.op("Reshape", self, self.graph.integers([-1]))

    def transpose(self, *order: int) -> Value:
        return self.graph.op("Transpose", self, perm=order)

    def shape(self) -> Value:
        return self.graph.op("Shape", self)

    def size(self) -> Value:
        return self.graph.op("Size", self)

    def true_places(self) -> Value:
        return self.graph.op("NonZero", self)[0]

    def top(self, count: Value) -> list[Value]:
        """A vector's `count` largest and their places, best first and lowest place on a tie."""
        return self.graph.node("TopK", [self, count], [self.dtype, np.int64])


class Graph:
    """A list of nodes under construction. Every name that it makes starts with `prefix`."""

    def __init__(self, opset: int, prefix: str) -> None:
        if opset < OLDEST_OPSET:
            raise ValueError(
                f"NMS needs opset {OLDEST_OPSET} or later, got {opset}; export with a newer one"
            )
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.dtypes: dict[str, np.dtype[Any]] = {}  # of every value, in loops too
        self._names = (f"{prefix}{number}" for number in itertools.count())
        self._constants: dict[tuple[Any, ...], Value] = {}

    def value(self, dtype: Any, name: str | None = None) -> Value:
        value = Value(self, name or next(self._names), np.dtype(dtype))
        self.dtypes[value.name] = value.dtype
        return value

    def node(
        self, op: str, inputs: Sequence[Value], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Value]:
        outputs = [self.value(dtype) for dtype in dtypes]
        names = [value.name for value in inputs], [value.name for value in outputs]
        self.nodes.append(helper.make_node(op, *names, name=outputs[0].name, **attributes))
        return outputs

    def op(self, op: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> Value:
        """Plain numbers take the dtype of the first input that is a Value, as does the result."""
        operands = inputs[1:] if op == "Where" else inputs
        like = next(each.dtype for each in operands if isinstance(each, Value))
        values = [self.constant(each, like) for each in inputs]
        result = _RESULT_DTYPES.get(op, like) if dtype is None else dtype
        return self.node(op, values, [result], **attributes)[0]

    def constant(self, numbers: Any, dtype: Any) -> Value:
        if isinstance(numbers, Value):
            return numbers
        with np.errstate(over="ignore"):
            array = np.array(numbers, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            tensor = numpy_helper.from_array(array)
            self._constants[key] = self.node("Constant", [], [dtype], value=tensor)[0]
        return self._constants[key]

    def integers(self, numbers: Any) -> Value:
        return self.constant(numbers, np.int64)

    def full(self, shape: Value, number: float, dtype: Any) -> Value:
        tensor = numpy_helper.from_array(np.array([number], dtype))
        return self.op("ConstantOfShape", shape, value=tensor, dtype=dtype)

    def concat(self, *parts: Any, axis: int = 0) -> Value:
        return self.op("Concat", *parts, axis=axis)

    def where(self, condition: Value, chosen: Any, other: Any) -> Value:
        return self.op("Where", condition, chosen, other)

    def loop(
        self,
        steps: Value,
        state: Sequence[Value],
        shapes: Sequence[Shape],
        body: Callable[..., Sequence[Value | None]],
    ) -> list[Value]:
        """`go_on, *state = body(step, *state)`, at most `steps` times. None goes on."""
        outer = self.nodes, self._constants
        self.nodes, self._constants = [], {}
        step, go_on = self.value(np.int64), self.value(np.bool_)
        carried = [self.value(value.dtype) for value in state]
        results = [self.op("Identity", value or go_on) for value in body(step, *carried)]
        inputs = [declare(step, ()), declare(go_on, ()), *map(declare, carried, shapes)]
        outputs = [declare(results[0], ()), *map(declare, results[1:], shapes)]
        graph = helper.make_graph(self.nodes, next(self._names), inputs, outputs)
        self.nodes, self._constants = outer
        start = [steps, self.constant(True, np.bool_), *state]
        return self.node("Loop", start, [value.dtype for value in state], body=graph)

    def model(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        """These nodes as a model of their own."""
        graph = helper.make_graph(self.nodes, "crowdnms", inputs, outputs)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)  # old runtimes read it


def declare(value: Value, shape: Shape | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(value.name, element_type(value.dtype), shape)
