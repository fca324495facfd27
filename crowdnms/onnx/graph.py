"""The graph of a whole call: it chooses the candidates, suppresses them and lays out the result.

B counts images, N rows or anchors, C classes, n an image's candidates and K its kept boxes.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays import NUMPY
from .._inputs import Columns, arithmetic_dtype, shape_columns, shape_head
from .._options import BOX_FORMATS, Labelling, Options, Rule
from .builder import Shape, Value
from .suppression import Candidates, suppress


def add_nms(
    columns: Mapping[str, Value],
    shapes: Mapping[str, Shape],
    options: Options,
    labelling: Labelling | None = None,
) -> list[Value]:
    """The fields of `NMSResult` or, with a `labelling`, of `Detected`. Keys are as in `Columns`."""
    if "angles" in columns:
        raise ValueError("angles cannot be exported to ONNX: the graph takes only upright boxes")
    dtype, row_axes = _check(columns, shapes, options, labelling)
    graph, rule, cap = columns["boxes"].graph, options.rules[dtype.itemsize], options.max_detections
    columns, ranks = dict(columns), {name: len(shape) for name, shape in shapes.items()}
    thresholds = columns.pop("thresholds", None)  # the one column that all images share
    if labelling and ranks["scores"] == 1:
        columns["scores"] = columns["scores"].unsqueeze(1)
    for name in ("density", "count", "classes", *(() if labelling else ["scores"])):
        if ranks.get(name, 0) > row_axes:
            columns[name] = columns[name].along("Squeeze", row_axes)
    sizes = columns["scores"].shape().cut(0, row_axes)
    for name in [name for name in columns if ranks[name] == 0]:
        columns[name] = graph.op("Expand", columns[name], sizes)
    box_for_each_class = ranks["boxes"] > row_axes + 1
    last_size = shapes["scores"][-1] if ranks["scores"] > 1 else 1
    class_count = last_size if labelling and isinstance(last_size, int) else None

    def one_image(image: Mapping[str, Value]) -> list[Value]:
        return _one_image(
            image, thresholds, dtype, rule, cap, labelling, box_for_each_class, class_count
        )

    if row_axes == 1:
        return one_image(columns)

    # Each field's padding, the shape of one entry, and its dtype.
    score, index, box = (0, (), dtype), (-1, (), np.int64), (0, (4,), dtype)
    fields: list[tuple[Any, ...]] = [box, score, index, index] if labelling else [index, score]

    def with_cells(number: Value, image: Mapping[str, Value]) -> list[Value]:
        found = one_image(image)
        places = graph.op("Range", 0, found[1].size(), 1).unsqueeze(1)
        return [graph.concat(places * 0 + number, places, axis=1), *found]

    def append(number: Value, *lists: Value) -> list[Value | None]:
        found = with_cells(number, {name: column[number] for name, column in columns.items()})
        return [None, *map(graph.concat, lists, found)]

    if shapes["scores"][0] == 1:  # the usual deployment, which then needs no Loop for greedy
        image = {name: column.along("Squeeze", 0) for name, column in columns.items()}
        cells, *lists = with_cells(graph.integers(0), image)
    else:
        carried = [(0, (2,), np.int64), *fields]
        empty = [graph.constant(np.zeros([0, *entry]), kind) for _, entry, kind in carried]
        cells, *lists = graph.loop(sizes[0], empty, [(None, *f[1]) for f in carried], append)
    if cap is not None:
        width = graph.integers([cap])
    else:
        width = cells.take(1, axis=1).largest(-1) + 1 if labelling else sizes.cut(1, 2)
    padded = []
    for (padding, entry, kind), values in zip(fields, lists, strict=True):
        shape = graph.concat(sizes.cut(0, 1), width, *([size] for size in entry))
        padded.append(graph.op("ScatterND", graph.full(shape, padding, kind), cells, values))
    return padded


def _check(
    columns: Mapping[str, Value],
    shapes: Mapping[str, Shape],
    options: Options,
    labelling: Labelling | None,
) -> tuple[np.dtype[Any], int]:
    """Put stand-ins through the library's checks. Returns the dtype, and 2 for a batch, else 1."""
    row_axes = max(len(shapes["scores" if labelling else "boxes"]) - 1, 1)
    by_row = [name for name in columns if name != "thresholds"]
    leading = [shapes[n][: -1 if n in ("boxes", "nearby") else row_axes] for n in by_row]
    if labelling:
        leading.append(shapes["scores"])

    def size(name: str, axis: int) -> int:
        if isinstance(own := shapes[name][axis], int):
            return own
        if name in ("boxes", "nearby") and axis == len(shapes[name]) - 1:
            return 4
        if name in ("density", "count", "classes") and axis >= row_axes:
            return 1
        if name == "thresholds":
            return size("scores", row_axes) if len(shapes["scores"]) > 1 else 1
        if (name, axis) == ("scores", row_axes) and "thresholds" in shapes:
            return next((n for n in shapes["thresholds"] if isinstance(n, int)), 1)
        known = (n for shape in leading for n in shape[axis : axis + 1] if isinstance(n, int))
        return next(known, 2 if axis < row_axes else 1)

    stand_ins = {}
    for name, column in columns.items():
        dtype = column.dtype if column.dtype.kind in "biu" or column.dtype.itemsize > 2 else "f4"
        shape = [size(name, axis) for axis in range(len(shapes[name]))]
        stand_ins[name] = np.broadcast_to(np.zeros((), dtype), shape)
    shaped = (shape_head if labelling else shape_columns)(NUMPY, Columns(**stand_ins), options)
    return np.dtype(arithmetic_dtype(NUMPY, shaped.boxes, shaped.scores)), row_axes


def _one_image(
    image: Mapping[str, Value],
    thresholds: Value | None,
    dtype: np.dtype[Any],
    rule: Rule,
    cap: int | None,
    labelling: Labelling | None,
    box_for_each_class: bool,
    class_count: int | None,
) -> list[Value]:
    graph, scores = image["boxes"].graph, image["scores"].astype(dtype)
    if labelling:
        thresholds = thresholds and thresholds.astype(dtype)
        rows, labels, scores = _label(scores, thresholds or rule.score_floor, labelling.multi_label)
    else:
        rows = (scores > rule.score_floor).true_places()
        scores = scores[rows]
    chosen = {name: column[rows] for name, column in image.items() if name != "scores"}
    boxes, classes = chosen.pop("boxes").astype(dtype), chosen.pop("classes", None)
    if box_for_each_class:
        each = graph.op("Range", 0, rows.size(), 1) * boxes.shape()[1] + labels
        boxes = graph.op("Reshape", boxes, graph.integers([-1, 4]))[each]
    if labelling and not labelling.class_agnostic:
        classes = labels
    attributes = {name: column.astype(dtype) for name, column in chosen.items()}
    if thresholds:
        attributes["thresholds"] = thresholds[labels]
    if "nearby" in attributes:
        attributes["nearby"] = attributes["nearby"].transpose(1, 0)
    corners = _corners(boxes.transpose(1, 0), rule)
    good, candidates = _without_bad(
        Candidates(corners, scores, classes=classes, **attributes), rule
    )

    kept, scores = suppress(candidates, rule, cap, class_count)
    if not labelling:
        return [rows[good[kept]], scores]
    boxes = candidates.corners.take(kept, axis=1).transpose(1, 0)
    return [boxes, scores, labels[good[kept]], rows[good[kept]]]


def _label(scores: Value, floor: Value | float, multi_label: bool) -> tuple[Value, Value, Value]:
    """The (anchors, labels, scores) in [N, C] above a number or [C], by anchor and label."""
    graph, classes = scores.graph, scores.shape()[1]
    if multi_label:
        places = (scores > floor).flatten().true_places()
        anchors = places / classes
        return anchors, places - anchors * classes, scores.flatten()[places]
    best = scores.reduce("Max", axis=1)
    if isinstance(floor, Value):
        floor = floor[graph.op("ArgMax", scores, axis=1, keepdims=0)]
    anchors = (best > floor).true_places()
    passed = scores[anchors]
    labels = graph.op("ArgMax", passed, axis=1, keepdims=0)
    # As in the library, a NaN spoils its anchor, whatever the runtime's Max made of it.
    return anchors, labels, graph.where(passed.equals(passed).all(1), best[anchors], math.nan)


def _corners(boxes: Value, rule: Rule) -> Value:
    """[4, n] as xyxy."""
    box_format, graph = BOX_FORMATS[rule.box_format], boxes.graph
    if box_format == "xyxy":
        return boxes
    point, size = boxes.cut(0, 2), boxes.cut(2, 4)
    if box_format == "xywh":
        return graph.concat(point, point + size)
    half = size * 0.5
    return graph.concat(point - half, point + half)


def _without_bad(boxes: Candidates, rule: Rule) -> tuple[Value, Candidates]:
    """A graph cannot raise, so it drops what `_faults` flags. Returns the good rows, and those."""
    graph, (corners, scores, density, count, nearby, classes, _) = boxes.scores.graph, boxes
    vectors = [column.unsqueeze(0) for column in (scores, density, count) if column]
    numbers = graph.concat(corners, *vectors, *([nearby] if nearby else []))
    is_good = (graph.op("Abs", numbers) < math.inf).all(0)
    low, high = corners.cut(0, 2), corners.cut(2, 4)
    if rule.allow_inverted:  # NonMaxSuppression would flip such a box; with no area it hits nothing
        high = high.maximum(low)
        corners = graph.concat(low, high)
    sides = high - low
    width, height = sides[0], sides[1]
    too_large = 2.0 ** (np.finfo(scores.dtype).maxexp - 1)  # just above half the maximum
    is_good &= (width.minimum(height) >= 0) & (width * height < too_large)
    if density:
        is_good &= ~(density > 1)
    if classes and classes.dtype.kind not in "biu":
        given = classes.astype(np.float64)
        is_good &= given.astype(np.int64).astype(np.float64).equals(given)
    good = is_good.true_places()
    boxes = boxes._replace(corners=corners, classes=classes and classes.astype(np.int64))
    return good, Candidates._make(column and column.take(good, axis=-1) for column in boxes)
