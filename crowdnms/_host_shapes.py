"""Runs a call on masks, poses or given overlaps in NumPy arrays.

Each row gets a box of zeros as a stand-in, so that all else is shaped and checked as for boxes.
"""

import functools
import math
from typing import Any

import numpy as np

from . import _core, reference
from ._arrays import NUMPY, Array, Library
from ._faults import raise_bad_value
from ._host import suppress_by_reference
from ._inputs import Columns, arithmetic_dtype, cast_columns, check_count, shape_column
from ._options import METRICS, Options

_SHAPES = {"masks": "[N, H, W]", "keypoints": "[N, K, 2] or [N, K, 3]", "overlaps": "[N, N]"}
_SIGMAS = 1e-6, 1e2  # so that no square leaves the range of float32


def shape_shapes(library: Library, name: str, value: Any) -> Array:
    array = library.convert(name, value)
    if array.shape == (0,):
        return array.reshape({"masks": (0, 1, 1), "keypoints": (0, 17, 2)}.get(name, (0, 0)))
    shape = tuple(array.shape)
    is_right = {
        "masks": len(shape) == 3,
        "keypoints": len(shape) == 3 and shape[1] > 0 and shape[2] in (2, 3),
        "overlaps": len(shape) == 2 and shape[0] == shape[1],
    }
    if not is_right[name]:
        raise ValueError(f"{name} must have shape {_SHAPES[name]}, got {list(shape)}")
    if name == "masks" and library.kind(array) == "f":
        raise TypeError(
            f"masks must be boolean or integer, got {array.dtype}. Pass masks > 0.5 for "
            "probabilities, or masks > 0 for logits"
        )
    check_count(shape[0], name, "rows")
    return array


def _as_bytes(masks: Array) -> Array:
    if masks.itemsize > 1 or not masks.flags.c_contiguous:
        masks = np.not_equal(masks, 0, order="C")
    return masks.view(np.uint8)


def _pose_columns(shapes: dict[str, Any], keypoints: Array, dtype: Any) -> tuple[Array, Array]:
    size, points, _ = keypoints.shape
    areas = shape_column(NUMPY, "areas", shapes["areas"], (size,), "keypoints")
    sigmas = NUMPY.convert("sigmas", shapes["sigmas"])
    if size and sigmas.shape != (points,):
        raise ValueError(
            f"sigmas must have shape [{points}] to match keypoints, got {list(sigmas.shape)}. "
            "The default is for COCO's 17"
        )
    if not all(_SIGMAS[0] <= sigma <= _SIGMAS[1] for sigma in sigmas.ravel().tolist()):
        raise ValueError(f"sigmas must be in {list(_SIGMAS)}, got {sigmas.tolist()}")
    return NUMPY.cast(areas, dtype), NUMPY.cast(sigmas, dtype)


def _faults(
    name: str, array: Array, areas: Array, scores: Array
) -> list[tuple[str, Array, Array, str]]:
    """Each is an argument's name, its values, which of them are bad, and why."""
    is_row = scores != -math.inf
    if name == "keypoints":
        points, most, largest = array[..., :2], _core.MAX_KEYPOINT, _core.MAX_POSE_AREA
        return [
            (name, points, ~(abs(points) <= most) & is_row[:, None, None], f"in ±{most:g}"),
            ("areas", areas, ~((areas >= 0) & (areas <= largest)) & is_row, f"in [0, {largest:g}]"),
        ]
    if name == "overlaps":
        is_bad = ~((array <= 1) & (array > -math.inf)) & is_row & is_row[:, None]
        np.fill_diagonal(is_bad, False)
        return [(name, array, is_bad, "finite and at most 1")]
    return []


def _by_reference(
    name: str, array: Array, pose: tuple[Array, Array], cast: Columns, options: Options
) -> tuple[Array, Array] | None:
    for _, _, is_bad, _ in _faults(name, array, pose[0], cast.scores):
        cast.boxes[np.nonzero(is_bad)[0]] = math.nan
    metric = METRICS[options.rules[8].metric]
    overlaps = {
        "masks": functools.partial(reference.mask_overlaps, array, metric, cast.boxes.dtype),
        "keypoints": functools.partial(reference.pose_overlaps, array, *pose),
        "overlaps": array.__getitem__,
    }
    named = options.named | {"overlaps_of": overlaps[name]}
    return suppress_by_reference(cast, options._replace(named=named))


def suppress_shapes(
    shapes: dict[str, Any], given: Columns, options: Options
) -> tuple[Array, Array]:
    name = next(iter(shapes))
    if options.backend == "triton":
        raise ValueError(f"backend='triton' takes only boxes, not {name}")
    array = shape_shapes(NUMPY, name, shapes[name])
    names = ("scores", *options.attributes, *(() if given.classes is None else ("classes",)))
    columns = {n: shape_column(NUMPY, n, getattr(given, n), (len(array),), name) for n in names}
    dtype = arithmetic_dtype(NUMPY, np.float32(0) if name == "masks" else array, columns["scores"])
    shaped = Columns(np.zeros((len(array), 4), dtype), **columns)
    cast = cast_columns(NUMPY, shaped)
    array = _as_bytes(array) if name == "masks" else NUMPY.cast(array, dtype)
    pose = _pose_columns(shapes, array, dtype) if name == "keypoints" else (None, None)
    if options.backend == "reference":
        result = _by_reference(name, array, pose, cast._replace(boxes=cast.boxes.copy()), options)
    else:
        result = _core.suppress_shapes(options.plan, array, *pose, *cast[:6])
    if result is not None:
        return result
    for argument, values, is_bad, allowed in _faults(name, array, pose[0], cast.scores):
        if is_bad.any():
            place = np.argwhere(is_bad)[0].tolist()
            found = f"{argument}{place} is {values[tuple(place)]:.8g}"
            raise ValueError(f"{found}: values must be {allowed}")
    raise_bad_value(NUMPY, shaped, options.rules[cast.boxes.itemsize])
