"""The five methods and the two torchvision drop-ins.

N is the number of boxes in an image, B the number of images and K the number kept. The keywords
are spelled out in each signature so that editors show them and calls stay cheap.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal

from ._arrays import Like, Lists, Numbers
from ._dispatch import run
from ._inputs import Columns, refuse_batch
from ._options import DEFAULT_SIGMA, METHODS, Setting, keywords_of
from ._results import NMSResult

Backend = Literal["cpp", "triton", "reference"] | None
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Decay = Literal["hard", "linear", "gaussian"]
Metric = Literal["iou", "ios"]


def greedy_nms(
    boxes: Like | Lists,
    scores: Numbers,
    iou_threshold: float = 0.5,
    *,
    metric: Metric = "iou",
    score_threshold: float | None = None,
    max_detections: int | None = None,
    classes: Numbers | None = None,
    angles: Numbers | None = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult[Like]:
    """Keep the best box, remove those that overlap it by `iou_threshold` or more, and repeat.

    A tie goes to the lowest index. The other methods share these arguments.

    Args:
        boxes: [N, 4], or [B, N, 4] for a batch. Tensors give tensors on the same device.
        scores: [N] or [B, N]. A row with score -inf is padding. Logits are fine here.
        iou_threshold: The IoU from which a kept box hits another, in [0, 1].
        metric: "ios" divides the intersection by the smaller area, so that a whole box hits its
            parts. Only this method and `soft_nms` take it.
        score_threshold: A box stays while its current score is above this.
        max_detections: Stop after so many kept boxes per image.
        classes: Integer labels, shaped like `scores`. Only equal labels interact.
        angles: In radians, shaped like `scores`. Each box is turned about its centre, +x towards
            +y, which is clockwise on a screen. NOH-NMS takes none.
        box_format: The layout of `boxes`, in continuous coordinates.
        backend: By default Triton for GPU tensors, else C++.
        check_values: If False, a row with a bad value is padding instead of an error.

    Returns:
        `indices` and `scores`, each [K] or a padded [B, K], in the order kept.

    Raises:
        ValueError, TypeError: For a bad shape, value or option, which the message names.
    """
    setting = (
        "greedy", iou_threshold, score_threshold, max_detections, box_format, backend, check_values,
        metric,
    )  # fmt: skip
    return run(setting, boxes, scores, None, None, None, classes, angles)


def soft_nms(
    boxes: Like | Lists,
    scores: Numbers,
    iou_threshold: float = 0.5,
    *,
    metric: Metric = "iou",
    decay: Decay = "linear",
    sigma: float = DEFAULT_SIGMA,
    score_threshold: float | None = 0.001,
    max_detections: int | None = None,
    classes: Numbers | None = None,
    angles: Numbers | None = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult[Like]:
    """Soft-NMS: lower the scores of overlapping boxes instead of removing them.

    A box hit at IoU u is weighted by 1 - u ("linear"), exp(-u² / sigma) ("gaussian") or 0 ("hard").
    `decay="gaussian", iou_threshold=0` is the original Gaussian form. Scores must be at least 0.
    Duplicates come back with low scores: to count people, pass a confidence as `score_threshold`.
    See `greedy_nms` for the shared arguments.
    """
    setting = (
        "soft", iou_threshold, score_threshold, max_detections, box_format, backend, check_values,
        sigma, metric, decay,
    )  # fmt: skip
    return run(setting, boxes, scores, None, None, None, classes, angles)


def adaptive_nms(
    boxes: Like | Lists,
    scores: Numbers,
    density: Numbers | float,
    iou_threshold: float = 0.5,
    *,
    decay: Decay = "hard",
    sigma: float = DEFAULT_SIGMA,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    classes: Numbers | None = None,
    angles: Numbers | None = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult[Like]:
    """Adaptive-NMS: raise each kept box's IoU threshold to its density.

    `density` ([N], [B, N] or a number) is a box's IoU with the person it overlaps most.
    See `soft_nms` for `decay` and `sigma`, and `greedy_nms` for the shared arguments.
    """
    setting = (
        "adaptive", iou_threshold, score_threshold, max_detections, box_format, backend,
        check_values, sigma, decay,
    )  # fmt: skip
    return run(setting, boxes, scores, density, None, None, classes, angles)


def noh_nms(
    boxes: Like | Lists,
    scores: Numbers,
    density: Numbers | float,
    nearby: Numbers,
    iou_threshold: float = 0.5,
    *,
    density_threshold: float = 0.3,
    nearby_sigma: float = 0.2,
    decay: Decay = "hard",
    sigma: float = DEFAULT_SIGMA,
    rescue_weight: float | None = None,
    score_threshold: float | None = 0.001,
    max_detections: int | None = None,
    classes: Numbers | None = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult[Like]:
    """NOH-NMS: spare boxes that lie where a kept box expects its neighbour.

    Args:
        density: [N], [B, N] or a number: a box's IoU with the person it overlaps most.
        nearby: [N, 4] or [B, N, 4]: where that person is, as `encode_nearby` gives it.
        density_threshold: Below this density a kept box applies `decay`, as in `soft_nms`.
        nearby_sigma: The width of the Gaussian around `nearby`.
        rescue_weight: A box that receives a Gaussian weight of at least this removes all that it
            hits once it is kept. The authors' code uses 0.6.

    See `greedy_nms` for the shared arguments.
    """
    setting = (
        "noh", iou_threshold, score_threshold, max_detections, box_format, backend, check_values,
        sigma, density_threshold, nearby_sigma, rescue_weight, decay,
    )  # fmt: skip
    return run(setting, boxes, scores, density, None, nearby, classes)


def ma_nms(
    boxes: Like | Lists,
    scores: Numbers,
    density: Numbers | float,
    count: Numbers | float,
    iou_threshold: float = 0.5,
    *,
    c1: float = 4,
    c2: float = 3,
    c3: float = 4,
    weak_suppression: bool = True,
    score_threshold: float | None = 0.001,
    max_detections: int | None = None,
    classes: Numbers | None = None,
    angles: Numbers | None = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult[Like]:
    """MA-NMS: suppress weakly up to a kept box's density, and strongly beyond it.

    Args:
        density: [N], [B, N] or a number: a box's IoU with the person it overlaps most.
        count: Likewise: its number of neighbours. Each hit spends one, and hits are harder once it
            is negative. With no head that predicts these two, pass 0 for both.
        c1: The exponent of the strong weight, above 0.
        c2, c3: The exponents of the weak and the strong weight on a spent count, at least 1.
        weak_suppression: If False, an overlap below the density is no hit at all.

    Duplicates come back with low scores: to count people, pass a confidence as `score_threshold`.
    See `greedy_nms` for the shared arguments.
    """
    setting = (
        "ma", iou_threshold, score_threshold, max_detections, box_format, backend, check_values,
        c1, c2, c3, weak_suppression,
    )  # fmt: skip
    return run(setting, boxes, scores, density, count, None, classes, angles)


def nms(boxes: Like | Lists, scores: Numbers, iou_threshold: float) -> Like:
    """A drop-in for `torchvision.ops.nms`: the int64 indices kept, best first.

    Like torchvision, and unlike `greedy_nms`, it keeps a box whose IoU equals the threshold and
    accepts inverted boxes.
    """
    return batched_nms(boxes, scores, None, iou_threshold)


def batched_nms(
    boxes: Like | Lists, scores: Numbers, idxs: Numbers | None, iou_threshold: float
) -> Like:
    """A drop-in for `torchvision.ops.batched_nms`: `nms` within each label of `idxs`."""
    setting = "drop_in", iou_threshold, None, None, "xyxy", None, True
    indices = run(setting, boxes, scores, None, None, None, idxs)[0]
    if indices.ndim != 1:  # C++ and a traced call take a batch from anyone
        refuse_batch(boxes)
    return indices


# By the names in `_options.METHODS`.
FUNCTIONS: dict[str, Callable[..., NMSResult[Any]]] = {
    function.__name__.removesuffix("_nms"): function
    for function in (greedy_nms, soft_nms, adaptive_nms, noh_nms, ma_nms)
}
DEFAULTS = {
    method: {
        name: inspect.signature(function).parameters[name].default for name in keywords_of(method)
    }
    for method, function in FUNCTIONS.items()
}


def setting_of(method: str, columns: Columns, options: dict[str, Any]) -> Setting:
    """For a function that takes a method by name, and that method's arguments by keyword."""
    wanted, defaults = METHODS[method].attributes, DEFAULTS[method]
    for name in ("density", "count", "nearby"):
        column = getattr(columns, name)
        if (column is None) == (name in wanted):
            raise TypeError(f"method {method!r} {'needs' if column is None else 'takes no'} {name}")
    if method == "noh" and columns.angles is not None:
        raise TypeError("method 'noh' takes no angles, since `nearby` describes an upright box")
    for name in options:
        if name not in defaults:
            raise TypeError(f"method {method!r} takes no {name}")
    return method, *{**defaults, **options}.values()
