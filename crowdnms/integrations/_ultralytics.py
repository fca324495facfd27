"""Replaces the NMS of an Ultralytics model."""

from typing import Any

import numpy as np

from .._arrays import NUMPY
from .._geometry import to_xyxy
from .._options import METHODS, one_of
from .._postprocess import MethodName, postprocess
from ._swapping import WITHOUT_ATTRIBUTES, calls, redirected


def swap_ultralytics_nms(model: Any, method: str = "soft", **options: Any) -> Any:
    """Replace the NMS in an Ultralytics model's `predict`, `val` and `track`; return the model.

    It serves detection, rotated boxes, pose and segmentation, and leaves other models alone.
    `method` is "greedy", "soft" or "ma" on zeros. `options` go to the method; the thresholds and
    the cap default to each call's `iou`, `conf` and `max_det`. For "soft" and "ma", Ultralytics'
    default `iou` of 0.7 becomes 0.5, and the `conf` of 0.1 in `track` becomes 0.25. Tracks in
    progress start anew.
    """
    swap = _Swap(one_of("method", method, WITHOUT_ATTRIBUTES), options)
    if not hasattr(model, "task_map"):
        raise TypeError(f"model must be an ultralytics.YOLO, got {type(model).__name__}")
    one_of("the model's task", model.task, ("detect", "obb", "pose", "segment"))
    for role in ("predictor", "validator"):
        _owner(model.task_map[model.task][role])
    for name in ("classes", "class_agnostic", "multi_label", "box_format", "angles"):
        if name in options:
            raise TypeError(f"{name} is no option here: Ultralytics decides it in each call")
    swap.detect([], [])  # a bad option fails now

    # First in line, since a tracker's own callback may wrap the function that ours puts in place.
    for event in ("on_predict_start", "on_val_start"):
        others = [each for each in model.callbacks[event] if not isinstance(each, _Swap)]
        model.callbacks[event] = [swap, *others]
    model.predictor = None
    return model


def _owner(runner: type) -> Any:
    """The base class of a predictor or validator whose `postprocess` runs NMS."""
    for base in runner.__mro__:
        if calls(vars(base).get("postprocess"), "nms", "non_max_suppression"):
            return base
    raise TypeError(f"{runner.__name__} has no NMS that crowdnms can replace")


class _Swap:
    """The callback that runs when a predictor or validator starts."""

    def __init__(self, method: MethodName, options: dict[str, Any]) -> None:
        self.method, self.options = method, options

    def __call__(self, runner: Any) -> None:
        if self.method != "greedy":  # Ultralytics' defaults would leave decayed duplicates in
            if runner.args.iou == 0.7:
                runner.args.iou = 0.5
            if runner.args.mode == "track" and runner.args.conf == 0.1:
                runner.args.conf = 0.25
        # Set here, so that it does not hide another value that a tracker passes.
        runner.args.iou = self.options.get("iou_threshold", runner.args.iou)
        if hasattr(runner, "crowdnms_calls"):
            return
        owner, runner.crowdnms_calls = _owner(type(runner)), 0

        def suppress(*arguments: Any, **named: Any) -> Any:
            runner.crowdnms_calls += 1
            return self.suppress(*arguments, **named)

        # Subclasses reach the owner through super(), so ours must come just before it. The class
        # goes to a twin with the same attributes: Ultralytics rebuilds a predictor of another type.
        ours = redirected(owner.postprocess, "nms", "non_max_suppression", suppress)
        bases: tuple[type, ...] = (type(owner.__name__, (owner,), {"postprocess": ours}),)
        bases = bases if type(runner) is owner else (type(runner), *bases)
        twin: Any = object.__new__(type(type(runner).__name__, bases, {}))
        twin.__dict__ = vars(runner)

        def checked(*arguments: Any, **named: Any) -> Any:
            before = runner.crowdnms_calls
            results = type(twin).postprocess(twin, *arguments, **named)
            if runner.crowdnms_calls == before:
                raise TypeError(f"{type(runner).__name__} has no NMS that crowdnms can replace")
            return results

        runner.postprocess = checked

    def detect(self, boxes: Any, scores: Any, **call: Any) -> Any:
        zeros: dict[str, Any] = dict.fromkeys(METHODS[self.method].attributes, 0)
        return postprocess(boxes, scores, method=self.method, **zeros | self.options | call)

    def suppress(
        self, raw: Any, conf: float, iou: float, classes: Any = None, agnostic: bool = False,
        *, max_det: int, nc: int, multi_label: bool = False, end2end: bool = False,
        rotated: bool = False, return_idxs: bool = False,
    ) -> Any:  # fmt: skip
        """From [B, 4 + C + E, N] to each image's rows of box, score, label and the E extras.

        An upright box is xyxy. A rotated one stays cxcywh, and its angle is the last extra.
        """
        import torch

        raw = raw[0] if isinstance(raw, list | tuple) else raw
        if end2end or raw.shape[-1] == 6:
            raise ValueError(
                "crowdnms needs boxes before NMS, and this model gives final ones. Run it without "
                "nms=False, or export it without nms=True"
            )
        end = 4 + nc if nc else raw.shape[1]
        threshold = self.options.get("score_threshold", conf)
        threshold = 0 if threshold is None else threshold
        if classes is not None:
            is_wanted = np.isin(range(end - 4), torch.as_tensor(classes).tolist())
            threshold = np.where(is_wanted, NUMPY.convert("score_threshold", threshold), np.inf)
        scores = raw[:, 4:end]
        boxes = raw[:, :4].clone()
        boxes[:, 2:].clamp_(min=0)  # a head may predict a negative size; such a box hits nothing
        if self.method == "greedy" and iou != self.options.get("iou_threshold"):
            # Ultralytics hits above its threshold, not at it.
            iou = float(np.nextafter(np.float32(iou), np.float32(1)))
        cap = self.options.get("max_detections", max_det)
        found = self.detect(
            boxes.mT, scores.mT, box_format="cxcywh", iou_threshold=iou, multi_label=multi_label,
            score_threshold=threshold, max_detections=cap and min(cap, scores[0].numel()),
            class_agnostic=bool(agnostic), angles=raw[:, -1] if rotated else None,
        )  # fmt: skip
        rows, anchors = [], []
        for image, count in enumerate(found.valid.sum(1).tolist()):
            _, kept, labels, indices = (column[image, :count] for column in found)
            chosen = raw[image].T[indices].to(kept.dtype)
            own = chosen[:, :4] if rotated else to_xyxy(chosen[:, :4], "cxcywh", torch)
            rows.append(torch.cat([own, kept[:, None], labels[:, None], chosen[:, end:]], 1))
            anchors.append(indices)
        return (rows, anchors) if return_idxs else rows
