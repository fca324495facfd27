"""From the raw output of a detector's head to final detections."""

from typing import Any, Literal

from . import _dispatch
from ._arrays import Like, Lists, Numbers
from ._inputs import Columns
from ._methods import BoxFormat, setting_of
from ._options import METHODS, Labelling, flag, one_of
from ._results import Detected

MethodName = Literal["greedy", "soft", "adaptive", "noh", "ma"]


def postprocess(
    boxes: Like | Lists,
    scores: Numbers,
    *,
    method: MethodName = "greedy",
    score_threshold: Numbers | float | None = 0.25,
    max_detections: int | None = None,
    box_format: BoxFormat = "xyxy",
    multi_label: bool = False,
    class_agnostic: bool = False,
    density: Numbers | float | None = None,
    count: Numbers | float | None = None,
    nearby: Numbers | None = None,
    angles: Numbers | None = None,
    **options: Any,
) -> Detected[Like]:
    """Filter by score, choose labels, run NMS and gather the results, in one call.

    Args:
        boxes: [B, N, 4], or [B, N, C, 4] with a box for each class. Views are fine. [N, 4] is
            one image, whose result is not padded.
        scores: [B, N, C]: each anchor's probability of each class. One image's may be [N].
        score_threshold: A number, or one for each class. An anchor's best class is chosen first,
            so `inf` leaves a class out.
        max_detections: A batch's result is this wide, or else as wide as its fullest image.
        multi_label: Each class above the threshold is a candidate, not only an anchor's best.
        class_agnostic: Boxes of different classes suppress each other.
        density, count, nearby: One for each anchor, where the method takes them.
        angles: One for each anchor, as in `greedy_nms`. The boxes come back before their turn, and
            `indices` picks their angles.
        options: Passed to the method, such as `iou_threshold` or `metric`.
    """
    if "classes" in options:
        raise TypeError(
            "classes come from the scores; to leave some out, give them a score_threshold of inf"
        )
    thresholds = None
    if isinstance(score_threshold, (list, tuple)) or getattr(score_threshold, "ndim", 0) > 0:
        thresholds, score_threshold = score_threshold, None
    options.update(
        score_threshold=score_threshold, max_detections=max_detections, box_format=box_format
    )
    columns = Columns(boxes, scores, density, count, nearby, None, angles, thresholds)
    setting = setting_of(one_of("method", method, METHODS), columns, options)
    labelling = Labelling(flag("multi_label", multi_label), flag("class_agnostic", class_agnostic))
    return _dispatch.detect(setting, columns, labelling)
