"""Replaces the final NMS of a torchvision detector."""

from typing import Any

from .._methods import FUNCTIONS, batched_nms
from .._options import METHODS, one_of
from ._swapping import WITHOUT_ATTRIBUTES, calls, redirected


def swap_torchvision_nms(model: Any, method: str = "soft", **options: Any) -> Any:
    """Replace the final NMS of a torchvision Faster R-CNN, RetinaNet or FCOS, and return the model.

    The model then returns the rescored scores. Its proposals, its weights and other models are
    left alone. These detectors predict no attributes, so `method` is "greedy", "soft" or "ma" on
    zeros. `options` go to the method; the thresholds and the cap default to the model's own.
    """
    one_of("method", method, WITHOUT_ATTRIBUTES)
    owner = getattr(model, "roi_heads", model)
    original = getattr(type(owner), "postprocess_detections", None)
    if not calls(original, "box_ops", "batched_nms"):
        raise TypeError(f"model must be a torchvision detector, got {type(model).__name__}")
    swapped = _Postprocessing(owner, method, options)
    swapped.rescore([], [], [], 0.5)  # a bad option fails now, and leaves the model as it was
    owner.postprocess_detections = swapped
    owner.detections_per_img = options.get("max_detections", owner.detections_per_img)
    if "score_threshold" in options:  # the model filters by its own before NMS
        owner.score_thresh = float(options["score_threshold"] or 0)
    return model


class _Postprocessing:
    """torchvision's own post-processing with our NMS. Being an object, it survives deepcopy."""

    def __init__(self, owner: Any, method: str, options: dict[str, Any]) -> None:
        self.owner, self.method, self.options = owner, method, options

    def __call__(self, *arguments: Any) -> Any:
        original = type(self.owner).postprocess_detections
        ours = redirected(original, "box_ops", "batched_nms", self.batched_nms)
        return ours(self.owner, *arguments)

    def rescore(self, boxes: Any, scores: Any, labels: Any, iou_threshold: float) -> Any:
        own = {
            "iou_threshold": iou_threshold,
            "score_threshold": self.owner.score_thresh,
            "max_detections": self.owner.detections_per_img,
        }
        zeros = dict.fromkeys(METHODS[self.method].attributes, 0)
        return FUNCTIONS[self.method](boxes, scores, classes=labels, **zeros | own | self.options)

    def batched_nms(self, boxes: Any, scores: Any, labels: Any, iou_threshold: float) -> Any:
        if self.method == "greedy" and not self.options:
            return batched_nms(boxes, scores, labels, iou_threshold)
        kept, new_scores = self.rescore(boxes, scores, labels, iou_threshold)
        scores[kept] = new_scores.to(scores.dtype)  # the caller reads its results from here
        return kept
