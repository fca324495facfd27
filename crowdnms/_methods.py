"""The five methods and the two torchvision drop-ins.

N is the number of boxes in an image, B the number of images and K the number kept. The keywords
are spelled out in each signature so that editors show them and calls stay cheap.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ._arrays import Array
from ._dispatch import NMSResult, run

Backend = Literal["cpp", "triton", "reference"] | None
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
Decay = Literal["hard", "linear", "gaussian"]


def greedy_nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float = 0.5,
    *,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    classes: Array = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult:
    """Keep the best box, remove those that overlap it by `iou_threshold` or more, and repeat.

    A tie goes to the lowest index. The other methods share these arguments.

    Args:
        boxes: [N, 4], or [B, N, 4] for a batch. Tensors give tensors on the same device.
        scores: [N] or [B, N]. A row with score -inf is padding. Logits are fine here.
        iou_threshold: The IoU from which a kept box hits another, in [0, 1].
        score_threshold: A box stays while its current score is above this.
        max_detections: Stop after so many kept boxes per image.
        classes: Integer labels, shaped like `scores`. Only equal labels interact.
        box_format: The layout of `boxes`, in continuous coordinates.
        backend: By default Triton for GPU tensors, else C++.
        check_values: If False, a row with a bad value is padding instead of an error.

    Returns:
        `indices` and `scores`, each [K] or a padded [B, K], in the order kept.

    Raises:
        ValueError, TypeError: For a bad shape, value or option, which the message names.
    """
    given = (
        "greedy", iou_threshold, score_threshold, max_detections, box_format, backend,
        check_values, "hard",
    )  # fmt: skip
    return run(boxes, scores, None, None, classes, given)


def soft_nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float = 0.5,
    *,
    decay: Decay = "linear",
    sigma: float = 0.5,
    score_threshold: float | None = 0.001,
    max_detections: int | None = None,
    classes: Array = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult:
    """Soft-NMS: lower the scores of overlapping boxes instead of removing them.

    A box hit at IoU u is weighted by 1 - u ("linear"), exp(-u² / sigma) ("gaussian") or 0 ("hard").
    `decay="gaussian", iou_threshold=0` is the original Gaussian form. Scores must be at least 0.
    Duplicates come back with low scores: to count people, pass a confidence as `score_threshold`.
    See `greedy_nms` for the shared arguments.
    """
    given = (
        "soft", iou_threshold, score_threshold, max_detections, box_format, backend,
        check_values, decay, sigma,
    )  # fmt: skip
    return run(boxes, scores, None, None, classes, given)


def adaptive_nms(
    boxes: Array,
    scores: Array,
    density: Array,
    iou_threshold: float = 0.5,
    *,
    decay: Decay = "hard",
    sigma: float = 0.5,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    classes: Array = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult:
    """Adaptive-NMS: raise each kept box's IoU threshold to its density.

    `density` ([N], [B, N] or a number) is a box's IoU with the person it overlaps most.
    See `soft_nms` for `decay` and `sigma`, and `greedy_nms` for the shared arguments.
    """
    given = (
        "adaptive", iou_threshold, score_threshold, max_detections, box_format, backend,
        check_values, decay, sigma,
    )  # fmt: skip
    return run(boxes, scores, density, None, classes, given)


def noh_nms(
    boxes: Array,
    scores: Array,
    density: Array,
    nearby: Array,
    iou_threshold: float = 0.5,
    *,
    density_threshold: float = 0.3,
    nearby_sigma: float = 0.2,
    decay: Decay = "hard",
    sigma: float = 0.5,
    rescue_weight: float | None = None,
    score_threshold: float | None = 0.001,
    max_detections: int | None = None,
    classes: Array = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult:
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
    given = (
        "noh", iou_threshold, score_threshold, max_detections, box_format, backend,
        check_values, decay, sigma, density_threshold, nearby_sigma, rescue_weight,
    )  # fmt: skip
    return run(boxes, scores, density, nearby, classes, given)


def ma_nms(
    boxes: Array,
    scores: Array,
    density: Array,
    count: Array,
    iou_threshold: float = 0.5,
    *,
    c1: float = 4,
    c2: float = 3,
    c3: float = 4,
    weak_suppression: bool = True,
    score_threshold: float | None = 0.001,
    max_detections: int | None = None,
    classes: Array = None,
    box_format: BoxFormat = "xyxy",
    backend: Backend = None,
    check_values: bool = True,
) -> NMSResult:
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
    given = (
        "ma", iou_threshold, score_threshold, max_detections, box_format, backend,
        check_values, "hard", c1, c2, c3, weak_suppression,
    )  # fmt: skip
    return run(boxes, scores, density, count, classes, given)


def nms(boxes: Array, scores: Array, iou_threshold: float) -> Array:
    """A drop-in for `torchvision.ops.nms`: the int64 indices kept, best first.

    Like torchvision, and unlike `greedy_nms`, it keeps a box whose IoU equals the threshold and
    accepts inverted boxes.
    """
    given = "drop_in", iou_threshold, None, None, "xyxy", None, True, "hard"
    return run(boxes, scores, None, None, None, given).indices


def batched_nms(boxes: Array, scores: Array, idxs: Array, iou_threshold: float) -> Array:
    """A drop-in for `torchvision.ops.batched_nms`: `nms` within each label of `idxs`."""
    given = "drop_in", iou_threshold, None, None, "xyxy", None, True, "hard"
    return run(boxes, scores, None, None, idxs, given).indices


class Method(NamedTuple):
    title: str
    function: Callable[..., NMSResult]
    attributes: tuple[str, ...]  # what it takes after boxes and scores


METHODS = {
    "greedy": Method("Greedy NMS", greedy_nms, ()),
    "soft": Method("Soft-NMS", soft_nms, ()),
    "adaptive": Method("Adaptive-NMS", adaptive_nms, ("density",)),
    "noh": Method("NOH-NMS", noh_nms, ("density", "nearby")),
    "ma": Method("MA-NMS", ma_nms, ("density", "count")),
}
