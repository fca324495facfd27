"""Runs a call on NumPy arrays, on the C++ engine or the reference."""

import numpy as np

from . import _core, reference
from ._arrays import NUMPY, Array
from ._faults import NEEDS_PROBABILITIES, bad_rows, check_thresholds, raise_bad_value
from ._geometry import to_xyxy
from ._inputs import (
    Columns,
    arithmetic_dtype,
    cast_columns,
    check_count,
    shape_boxes,
    shape_columns,
    shape_head,
)
from ._options import BOX_FORMATS, Labelling, Options


def suppress(given: Columns, options: Options, anchors: Array = None) -> tuple[Array, Array]:
    """`anchors` holds the caller's number for each row, for an error to name."""
    if options.backend == "triton":
        raise ValueError("backend='triton' needs boxes in a tensor on a GPU")
    shaped = shape_columns(NUMPY, given, options)
    cast = cast_columns(NUMPY, shaped)
    result: tuple[Array, Array] | None
    if options.backend == "reference":
        result = suppress_by_reference(cast, options)
    else:
        result = _core.suppress(options.plan, *cast)
    if result is None:
        rule = options.rules[cast.boxes.itemsize]
        raise_bad_value(NUMPY, shaped, rule, anchors, classes=options.classes_name)
    return result


def suppress_by_reference(cast: Columns, options: Options) -> tuple[Array, Array] | None:
    rule, cap = options.rules[cast.boxes.itemsize], options.max_detections
    bad = bad_rows(NUMPY, cast, rule)
    if rule.check_values and bad.any():
        return None
    columns = cast._replace(scores=np.where(bad, -np.inf, cast.scores))._asdict()
    if cast.boxes.ndim == 2:
        return reference.suppress(options.method, **columns, **options.named)
    indices = np.full(bad.shape if cap is None else (len(bad), cap), -1, np.int64)
    scores = np.zeros(indices.shape, cast.scores.dtype)
    for number in range(len(indices)):
        image = {name: column[number] for name, column in columns.items() if column is not None}
        rows, kept = reference.suppress(options.method, **image, **options.named)
        indices[number, : len(rows)], scores[number, : len(rows)] = rows, kept
    return indices, scores


def detect(given: Columns, options: Options, labelling: Labelling) -> tuple[Array, ...]:
    """postprocess's boxes, scores, labels and anchors."""
    head = shape_head(NUMPY, given, options)
    dtype = arithmetic_dtype(NUMPY, head.boxes, head.scores)
    if head.thresholds is not None:
        check_thresholds(head.thresholds, options.rules[8])
    if options.direct:
        cast = [NUMPY.cast(c, dtype) if isinstance(c, np.ndarray) else c for c in head]
        if result := _core.detect(options.plan, *cast, *labelling):
            return result
    return _detect_in_steps(head, dtype, labelling, options)


def _detect_in_steps(
    head: Columns, dtype: type, labelling: Labelling, options: Options
) -> tuple[Array, ...]:
    """The reference's way, which also words the error for what C++ has refused."""
    rule, scores = options.rules[dtype().itemsize], NUMPY.cast(head.scores, dtype)
    floors = rule.score_floor if head.thresholds is None else NUMPY.cast(head.thresholds, dtype)
    anchors, labels, scores = _candidates(scores, floors, labelling.multi_label)
    images = (np.arange(len(anchors))[:, None],) if anchors.ndim == 2 else ()
    each_class = (labels,) if head.boxes.ndim > head.scores.ndim else ()
    boxes = NUMPY.cast(head.boxes[(*images, anchors, *each_class)], dtype)
    attributes = {name: getattr(head, name) for name in (*options.attributes, "angles")}
    attributes |= {n: c[(*images, anchors)] for n, c in attributes.items() if np.ndim(c)}
    classes = None if labelling.class_agnostic else labels
    thresholds = None if head.thresholds is None else head.thresholds[labels]
    chosen = Columns(boxes, scores, classes=classes, thresholds=thresholds, **attributes)
    rows, scores = suppress(chosen, options, anchors)

    box_format = BOX_FORMATS[rule.box_format]
    if not images:
        return to_xyxy(boxes[rows], box_format), scores, labels[rows], anchors[rows]
    valid = rows >= 0
    if options.max_detections is None:
        width = valid.sum(axis=1).max(initial=0)
        rows, scores, valid = rows[:, :width], scores[:, :width].copy(), valid[:, :width]
    kept = np.nonzero(valid)[0], rows[valid]
    padded = np.zeros((*rows.shape, 4), dtype), np.full(rows.shape, -1), np.full(rows.shape, -1)
    padded[0][valid] = to_xyxy(boxes[kept], box_format)
    padded[1][valid], padded[2][valid] = labels[kept], anchors[kept]
    return padded[0], scores, padded[1], padded[2]


def _candidates(scores: Array, floors: Array, multi_label: bool) -> tuple[Array, ...]:
    """The (anchors, labels, scores) above `floors`, or NaN. A batch is padded with score -inf."""
    passes = ~(scores <= floors)
    if not multi_label:  # argmax takes a NaN for the best
        passes &= np.arange(scores.shape[-1]) == scores.argmax(axis=-1)[..., None]
    counts = passes.sum(axis=(-2, -1))
    check_count(width := int(counts.max(initial=0)))
    is_used = np.arange(width) < counts[..., None]
    anchors, labels = np.zeros((2, *is_used.shape), np.int64)
    chosen = np.full(is_used.shape, -np.inf, scores.dtype)
    anchors[is_used], labels[is_used] = np.nonzero(passes)[-2:]
    chosen[is_used] = scores[passes]
    return anchors, labels, chosen


def describe(cast: Columns, options: Options) -> tuple[Array, Array, Array] | None:
    return _core.describe(options.plan, cast.boxes, cast.classes, cast.angles)


def merge(given: Columns, options: Options, mode: str) -> tuple[Array, ...]:
    given = given._replace(boxes=shape_boxes(NUMPY, "boxes", given.boxes, batch=False))
    shaped = shape_columns(NUMPY, given, options)
    cast = cast_columns(NUMPY, shaped)
    result = _core.merge(options.plan, cast.boxes, cast.scores, cast.classes, mode == "union")
    if result is None:
        raise_bad_value(NUMPY, shaped, options.rules[cast.boxes.itemsize])
    if mode == "average" and (is_negative := (cast.scores < 0) & (cast.scores > -np.inf)).any():
        row = is_negative.argmax()
        cause = NEEDS_PROBABILITIES.format("mode='average'")
        raise ValueError(f"scores[{row}] is {cast.scores[row]:.8g}: {cause}")
    return result
