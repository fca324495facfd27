"""Sends a call to the backend for its arrays, or into the graph that is being traced."""

import functools
from types import ModuleType
from typing import Any

from numpy import ndarray

from . import _core, _host, _host_shapes
from ._arrays import NUMPY, Array, Library, is_tensor, is_traced
from ._core import suppress_as_given
from ._inputs import Columns
from ._options import Labelling, Options, Setting, name_options
from ._results import Detected, NMSResult

_new_tuple = tuple.__new__  # NMSResult(...) takes twice as long


@functools.cache  # an import statement takes half a microsecond
def _tensor_backend() -> ModuleType:
    import crowdnms._torch as tensors

    return tensors


def _backend_of(boxes: Any) -> ModuleType:
    return _tensor_backend() if is_tensor(boxes) else _host


def library_of(boxes: Any) -> Library:
    return _backend_of(boxes).TensorLibrary(boxes) if is_tensor(boxes) else NUMPY


def run(
    setting: Setting, boxes: Any, scores: Any, density: Any, count: Any, nearby: Any, classes: Any,
    angles: Any = None,
) -> NMSResult[Any]:  # fmt: skip
    if type(boxes) is not ndarray and is_traced(boxes):
        import crowdnms.ops as ops

        columns = Columns(boxes, scores, density, count, nearby, classes, angles)
        return NMSResult(*ops.record(setting[0], columns, name_options(setting)))
    # C++ takes the usual forms of input as they are, and refuses the rest.
    if result := suppress_as_given(setting, boxes, scores, density, count, nearby, classes, angles):
        return result
    columns = _new_tuple(Columns, (boxes, scores, density, count, nearby, classes, angles, None))
    return _new_tuple(NMSResult, _backend_of(boxes).suppress(columns, _core.options_of(setting)))


def detect(setting: Setting, columns: Columns, labelling: Labelling) -> Detected[Any]:
    if is_traced(columns.boxes):
        import crowdnms.ops as ops

        return Detected(*ops.record(setting[0], columns, name_options(setting), labelling))
    options = _core.options_of(setting)
    result = options.direct and _core.detect(options.plan, *columns, *labelling)
    result = result or _backend_of(columns.boxes).detect(columns, options, labelling)
    return _new_tuple(Detected, result)


def describe(cast: Columns, options: Options) -> tuple[Array, Array, Array] | None:
    """Each box's (density, count, partner), or None if a value is bad."""
    return _backend_of(cast.boxes).describe(cast, options)


def merge(columns: Columns, options: Options, mode: str) -> tuple[Array, ...]:
    return _backend_of(columns.boxes).merge(columns, options, mode)


def run_on_shapes(setting: Setting, shapes: dict[str, Any], columns: Columns) -> NMSResult[Any]:
    """`shapes` holds the masks, keypoints or overlaps first, under their argument's name."""
    first = next(iter(shapes.values()))
    if is_traced(first):
        import crowdnms.ops as ops

        return NMSResult(*ops.shapes_outside_the_graph(setting, shapes, columns))
    backend = _tensor_backend() if is_tensor(first) else _host_shapes
    result = backend.suppress_shapes(shapes, columns, _core.options_of(setting))
    return _new_tuple(NMSResult, result)
