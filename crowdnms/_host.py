"""Runs a call on NumPy arrays, on the C++ engine or the reference."""

import numpy as np

from . import _core, reference
from ._arrays import NUMPY, Array
from ._faults import bad_rows, raise_bad_value
from ._inputs import Columns, cast_columns, shape_columns
from ._options import Options


def suppress(given: Columns, options: Options) -> tuple[Array, Array]:
    if options.backend == "triton":
        raise ValueError("backend='triton' needs boxes in a tensor on a GPU")
    shaped = shape_columns(NUMPY, given, options.columns)
    cast = cast_columns(NUMPY, shaped)
    if options.backend == "reference":
        result = _suppress_by_reference(cast, options)
    else:
        result = _core.suppress(options.plan, *cast)
    if result is None:
        raise_bad_value(NUMPY, shaped, options.rules[cast.boxes.itemsize], options.columns)
    return result


def _suppress_by_reference(cast: Columns, options: Options) -> tuple[Array, Array] | None:
    rule, limit = options.rules[cast.boxes.itemsize], options.max_detections
    bad = bad_rows(NUMPY, cast, rule)
    if rule.check_values and bad.any():
        return None
    cast = cast._replace(scores=np.where(bad, -np.inf, cast.scores))
    limit = cast.scores.shape[-1] if limit is None else limit
    if cast.boxes.ndim == 2:
        rows, kept = reference.suppress(cast, rule, limit)
        return np.array(rows, np.int64), np.array(kept, cast.scores.dtype)
    indices = np.full((len(cast.boxes), limit), -1, np.int64)
    scores = np.zeros(indices.shape, cast.scores.dtype)
    for number in range(len(indices)):
        image = Columns(*(None if column is None else column[number] for column in cast))
        rows, kept = reference.suppress(image, rule, limit)
        indices[number, : len(rows)], scores[number, : len(rows)] = rows, kept
    return indices, scores
