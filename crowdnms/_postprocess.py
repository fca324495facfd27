"""From the raw output of a one-stage head to final detections."""

import math
from typing import Any, NamedTuple

from . import _core
from ._arrays import NUMPY, Array, Library, is_tensor, library_of
from ._geometry import to_xyxy
from ._inputs import arithmetic_dtype, shape_boxes, shape_column
from ._methods import METHODS, BoxFormat
from ._options import one_of, real_number


class Detected(NamedTuple):
    """Final detections, best first. A batch is padded with zeros, and label and index -1."""

    boxes: Array  # [B, K, 4] xyxy
    scores: Array  # [B, K]
    labels: Array  # [B, K]
    indices: Array  # [B, K] the anchor that each came from, for masks or keypoints

    @property
    def valid(self) -> Array:
        """The mask of entries that are not padding."""
        return self.indices >= 0


def postprocess(
    boxes: Array,
    scores: Array,
    *,
    method: str = "greedy",
    score_threshold: float = 0.25,
    max_detections: int = 300,
    box_format: BoxFormat = "xyxy",
    multi_label: bool = False,
    class_agnostic: bool = False,
    density: Array = None,
    count: Array = None,
    nearby: Array = None,
    **options: Any,
) -> Detected:
    """Filter by score, choose labels, run NMS and gather the results, in one call.

    Args:
        boxes: [B, N, 4], or [N, 4] for one image, whose result is not padded. Views are fine.
        scores: [B, N, C] or [N, C]: each anchor's probability of each class.
        method: "greedy", "soft", "adaptive", "noh" or "ma".
        multi_label: Each class above the threshold is a candidate, not only an anchor's best.
        class_agnostic: Boxes of different classes suppress each other.
        density, count, nearby: One for each anchor, where the method takes them.
        options: Passed to the method, such as `iou_threshold`.
    """
    given = {"density": density, "count": count, "nearby": nearby}
    wanted = METHODS[one_of("method", method, METHODS)].attributes
    for name, column in given.items():
        if (column is None) == (name in wanted):
            raise TypeError(f"method {method!r} {'needs' if column is None else 'takes no'} {name}")
    real_number("score_threshold", score_threshold)

    if "classes" in options:
        raise TypeError("classes come from the scores; to keep only some, pass only their columns")

    library = home = library_of(boxes)
    is_on_cpu = is_tensor(boxes) and boxes.is_cpu
    if is_on_cpu and options.get("backend") != "triton" and not home.is_tracing():
        library = NUMPY  # its small operations cost a fraction of torch's
    boxes, scores = shape_boxes(library, "boxes", boxes), library.convert("scores", scores)
    rows = tuple(boxes.shape[:-1])
    if not library.same_shape(scores.shape[:-1], rows) or scores.shape[-1] == 0:
        raise ValueError(
            f"scores must have shape [{', '.join(map(str, rows))}, C] "
            f"to match boxes, got {list(scores.shape)}"
        )
    attributes = [shape_column(library, name, given[name], rows) for name in wanted]
    dtype = arithmetic_dtype(library, boxes, scores)
    scores = scores if scores.dtype == dtype else library.cast(scores, dtype)
    options.update(
        score_threshold=score_threshold, max_detections=max_detections, box_format=box_format
    )

    def detect(anchors: Array, labels: Array, own_scores: Array) -> Detected:
        own_boxes = library.cast(library.take_rows(boxes, anchors), dtype)
        own_attributes = [
            c if isinstance(c, float) else library.take_rows(c, anchors) for c in attributes
        ]
        classes = None if class_agnostic else labels
        rows, kept_scores = METHODS[method].function(
            own_boxes, own_scores, *own_attributes, classes=classes, **options
        )
        kept_boxes = to_xyxy(_take_or_pad(library, own_boxes, rows, 0), box_format, library.xp)
        kept_labels, kept_anchors = (
            _take_or_pad(library, each, rows, -1) for each in (labels, anchors)
        )
        return Detected(kept_boxes, kept_scores, kept_labels, kept_anchors)

    if library is not NUMPY:
        result = detect(*_every_candidate(library, scores, score_threshold, multi_label))
        return Detected(*map(library.deliver, result))
    try:
        result = detect(*_passing_candidates(scores, score_threshold, multi_label))
    except ValueError as error:
        try:  # fail again with one row for each anchor, so that the error has the caller's row
            detect(*_every_candidate(library, scores, score_threshold, False))
        except ValueError as clearer:
            raise clearer from None
        raise error
    return result if home is NUMPY else Detected(*map(home.xp.from_numpy, result))


def _passing_candidates(scores: Array, threshold: float, multi_label: bool) -> tuple[Array, ...]:
    """The (anchors, labels, scores) above the threshold, on the host."""
    batch, arguments = scores if scores.ndim == 3 else scores[None], (threshold, bool(multi_label))
    found = _core.candidates(batch, *arguments) or _core.candidates(batch.copy(), *arguments)
    assert found is not None
    return found if scores.ndim == 3 else tuple(column[0] for column in found)


def _every_candidate(
    library: Library, scores: Array, threshold: float, multi_label: bool
) -> tuple[Array, ...]:
    """The same with the others left in as padding: to cut them out, a GPU would have to wait."""
    xp, (*batch, anchors, classes) = library.xp, scores.shape
    own_scores = scores.reshape(*batch, anchors * classes) if multi_label else xp.amax(scores, -1)
    places = xp.ones_like(own_scores, dtype=xp.int64).cumsum(-1) - 1
    own_scores = xp.where(own_scores <= threshold, -math.inf, own_scores)
    if multi_label:
        return places // classes, places % classes, own_scores
    return places, scores.argmax(-1), own_scores


def _take_or_pad(library: Library, column: Array, rows: Array, padding: int) -> Array:
    if rows.ndim == 1:
        return column[rows]
    # Row -1, the padding, finds one more row at the end.
    last = library.full((column.shape[0], 1, *column.shape[2:]), padding, column.dtype)
    return library.take_rows(library.xp.concatenate([column, last], axis=1), rows)
