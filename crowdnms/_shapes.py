"""NMS on masks, poses and given overlaps: the same loop, with another way to get the overlap."""

from typing import Any, Literal

import numpy as np

from . import _dispatch
from ._arrays import Like, Lists, Numbers
from ._inputs import Columns
from ._methods import setting_of
from ._options import one_of, real_number
from ._results import NMSResult

ShapeMethod = Literal["greedy", "soft", "adaptive", "ma"]
# From COCO's keypoint evaluation: nose, eyes, ears, shoulders, elbows, wrists, hips, knees, ankles.
_COCO_SIGMAS = np.array([
    0.026, 0.025, 0.025, 0.035, 0.035, 0.079, 0.079, 0.072, 0.072, 0.062, 0.062, 0.107, 0.107,
    0.087, 0.087, 0.089, 0.089,
])  # fmt: skip


def _run(
    shapes: dict[str, Any], scores: Any, gate: Any, method: str, keywords: dict[str, Any]
) -> Any:
    one_of("method", method, ("greedy", "soft", "adaptive", "ma"))
    for name in ("box_format", "iou_threshold", "metric"):
        if name in keywords and not (name == "metric" and "masks" in shapes):
            raise TypeError(f"{next(iter(shapes))} take no {name}")
    if keywords.get("metric") == "iou":  # the only one of Adaptive and MA-NMS, so no option there
        del keywords["metric"]
    keywords["iou_threshold"] = gate
    density, count, classes = (keywords.pop(name, None) for name in ("density", "count", "classes"))
    columns = Columns(None, scores, density, count, None, classes)
    return _dispatch.run_on_shapes(setting_of(method, columns, keywords), shapes, columns)


def mask_nms(
    masks: Like | Lists,
    scores: Numbers,
    iou_threshold: float = 0.5,
    *,
    method: ShapeMethod = "greedy",
    **keywords: Any,
) -> NMSResult[Like]:
    """NMS by the overlap of one image's masks, in pixels. An empty mask hits nothing.

    Args:
        masks: [N, H, W], boolean or integer. Any value but 0 is part of the mask.
        keywords: The method's attributes and options, such as `density`, `metric`, `classes`,
            `score_threshold` and `max_detections`.
    """
    return _run({"masks": masks}, scores, iou_threshold, method, keywords)


def pose_nms(
    keypoints: Like | Lists,
    scores: Numbers,
    areas: Numbers,
    threshold: float,
    *,
    sigmas: Numbers | None = None,
    method: ShapeMethod = "greedy",
    **keywords: Any,
) -> NMSResult[Like]:
    """NMS by the object keypoint similarity (OKS) of one image's poses, as in mmpose.

    Args:
        keypoints: [N, K, 2], or [N, K, 3] whose last column is ignored.
        areas: [N], each person's area in square pixels.
        threshold: About 0.3 for a one-stage model's raw poses. mmpose's 0.9 is for poses whose
            boxes have been through NMS.
        sigmas: [K], by default those of COCO's 17 keypoints.
        keywords: As for `mask_nms`, but for `metric`.
    """
    shapes = {"keypoints": keypoints, "areas": areas}
    shapes["sigmas"] = _COCO_SIGMAS if sigmas is None else sigmas
    return _run(shapes, scores, real_number("threshold", threshold, 0, 1), method, keywords)


def overlap_nms(
    overlaps: Like | Lists,
    scores: Numbers,
    threshold: float = 0.5,
    *,
    method: ShapeMethod = "greedy",
    **keywords: Any,
) -> NMSResult[Like]:
    """NMS by any measure. A kept row m hits row i if `overlaps[m, i]` is above 0 and reaches
    `threshold`.

    Args:
        overlaps: [N, N], finite and at most 1. It need not be symmetric; the diagonal is ignored.
        keywords: As for `mask_nms`, but for `metric`.
    """
    threshold = real_number("threshold", threshold, 0, 1)
    return _run({"overlaps": overlaps}, scores, threshold, method, keywords)
