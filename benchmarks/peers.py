"""Other libraries' NMS, each on the input that it is fastest with, converted before the timing.

OpenVINO is in no extra, since it brings a package that reports usage. Install it without that:
pip install --no-deps openvino
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cv2
import lsnms
import numpy as np
import onnx
import onnxruntime
import powerboxes
import torch
import torchvision
from harness import Frame, Job

import crowdnms
from crowdnms._geometry import to_xywh, to_xyxy

Form = tuple[Callable[..., Any], Callable[[Frame], tuple[Any, ...]]]  # a function, and its input
torch.set_num_threads(1)
cv2.setNumThreads(1)
crowdnms.set_num_threads(1)


@functools.cache
def _onnx_session() -> Any:
    real, whole = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
    inputs = {"boxes": real, "scores": real, "limit": whole, "threshold": real}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("NonMaxSuppression", list(inputs), ["kept"])],
        "nms",
        [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in inputs.items()],
        [onnx.helper.make_tensor_value_info("kept", whole, None)],
    )
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 11)], ir_version=8
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _openvino_nms(threshold: float, limit: int | None) -> Form:
    """Compiled once, for any number of boxes. It is handed the arrays' own memory."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # even if it is installed
    try:
        import openvino
    except ImportError:
        raise SystemExit("the fastest peer is missing: pip install --no-deps openvino") from None
    ops = openvino.opset13
    boxes, scores = ops.parameter([1, -1, 4], np.float32), ops.parameter([1, 1, -1], np.float32)
    numbers = np.int64([limit or 2**24]), np.float32([threshold]), np.float32([-1])
    nms = ops.non_max_suppression(
        boxes, scores, *map(ops.constant, numbers), sort_result_descending=False, output_type="i32"
    )
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    settings["ENABLE_CPU_PINNING"] = False  # or it would bind our thread to one core
    model = openvino.Model([nms.output(0)], [boxes, scores])
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    infer = openvino._pyopenvino.InferRequest.infer  # without the Python that converts inputs

    def run(inputs: dict[int, Any]) -> Any:
        return next(iter(infer(request, inputs, True, True).values()))[:, 2]

    def tensors(frame: Frame) -> tuple[Any, ...]:
        arrays = frame["boxes"][None], frame["scores"][None, None]
        return ({n: openvino.Tensor(each, shared_memory=True) for n, each in enumerate(arrays)},)

    return run, tensors


def _greedy_forms(threshold: float, limit: int | None, sample: Frame) -> Iterator[tuple[str, Form]]:
    """Every way that each peer has of doing the job. The caller cuts results to `limit`."""
    has_classes = "classes" in sample

    def tensors(frame: Frame) -> tuple[Any, ...]:
        names = ("boxes", "scores", "classes")[: 2 + has_classes]
        return *(torch.from_numpy(frame[name]) for name in names), threshold

    yield (
        "torchvision",
        (torchvision.ops.batched_nms if has_classes else torchvision.ops.nms, tensors),
    )

    def rectangles(frame: Frame, convert: Any) -> tuple[Any, ...]:
        columns = [
            to_xywh(frame["boxes"].astype(float)),
            frame["scores"].astype(np.float32) + 1e-30,
        ]
        columns += [frame["classes"].astype(np.int32)] if has_classes else []
        return *map(convert, columns), 0.0, threshold

    for convert in (np.asarray, np.ndarray.tolist):
        opencv = cv2.dnn.NMSBoxesBatched if has_classes else cv2.dnn.NMSBoxes
        yield "OpenCV", (opencv, functools.partial(rectangles, convert=convert))

    def positive(frame: Frame, backend: str) -> tuple[Any, ...]:
        boxes = frame["boxes"].astype(float) - min(frame["boxes"].min(), 0)
        return (
            boxes,
            frame["scores"].astype(float) + 1e-30,
            threshold,
            0.0,
            frame.get("classes"),
            32,
            backend,
        )

    for backend in ("rust", "numba"):
        yield "lsnms", (lsnms.nms, functools.partial(positive, backend=backend))
    if has_classes:
        return

    def plain(frame: Frame, dtype: Any) -> tuple[Any, ...]:
        return frame["boxes"].astype(dtype), frame["scores"].astype(float), threshold, 0.0

    for function in (powerboxes.nms, powerboxes.rtree_nms):
        for dtype in dict.fromkeys((sample["boxes"].dtype, np.dtype(float))):
            yield "powerboxes", (function, functools.partial(plain, dtype=dtype))

    def feeds(frame: Frame) -> tuple[Any, ...]:
        numbers = {
            "limit": np.array([limit or len(frame["scores"])]),
            "threshold": np.array([threshold], np.float32),
        }
        return None, {
            "boxes": frame["boxes"][None],
            "scores": frame["scores"][None, None],
            **numbers,
        }

    if sample["boxes"].dtype == np.float32:
        yield "onnxruntime", (_onnx_session().run, feeds)
        yield "OpenVINO", _openvino_nms(threshold, limit)


def _fastest(forms: Sequence[Form], frames: Sequence[Frame]) -> Job:
    def cost(form: Form) -> float:
        function, convert = form
        function(*convert({name: column[:50] for name, column in frames[0].items()}))  # compiles
        calls = [convert(frame) for frame in frames[: 1 + 30_000 // len(frames[0]["scores"])]]
        start = time.perf_counter()
        for arguments in calls:
            function(*arguments)
        return time.perf_counter() - start

    function, convert = forms[0] if len(forms) == 1 else min(forms, key=cost)
    return function, [convert(frame) for frame in frames]


def greedy_jobs(
    frames: Sequence[Frame], threshold: float = 0.5, limit: int | None = None
) -> dict[str, Job]:
    """The peers' jobs, once their results are seen to agree with ours."""
    forms: dict[str, list[Form]] = {}
    for name, form in _greedy_forms(threshold, limit, frames[0]):
        forms.setdefault(name, []).append(form)
    jobs = {name: _fastest(own, frames) for name, own in forms.items()}
    for name, (function, calls) in jobs.items():
        differing = total = 0
        for frame, arguments in zip(frames, calls, strict=True):
            options = {"classes": frame.get("classes"), "max_detections": limit}
            ours = crowdnms.greedy_nms(
                frame["boxes"], frame["scores"], threshold, **options
            ).indices
            theirs = np.asarray(function(*arguments))
            theirs = theirs[0, :, 2] if name == "onnxruntime" else theirs
            theirs = theirs[np.argsort(-frame["scores"][theirs], kind="stable")][:limit]
            differing, total = differing + len(np.setxor1d(ours, theirs)), total + len(ours)
        # Peers break ties in other ways, and some round the IoU differently.
        if differing > 0.005 * total:
            raise SystemExit(f"{name} and crowdnms disagree on {differing} of {total} kept boxes")
    return jobs


def soft_job(frames: Sequence[Frame], gaussian: bool = False) -> Job:
    """OpenCV's Soft-NMS, checked against ours on the whole-pixel boxes that it needs."""
    method = (
        cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN
        if gaussian
        else cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR
    )

    def rectangles(frame: Frame, convert: Any) -> tuple[Any, ...]:
        boxes = to_xywh(frame["boxes"]).round().clip([-np.inf, -np.inf, 1, 1]).astype(np.int32)
        return (
            convert(boxes),
            convert(frame["scores"].astype(np.float32)),
            0.001,
            0.5,
            0,
            0.5,
            method,
        )

    forms = [
        (cv2.dnn.softNMSBoxes, functools.partial(rectangles, convert=c))
        for c in (np.asarray, np.ndarray.tolist)
    ]
    function, calls = _fastest(forms, frames)
    options: dict[str, Any] = (
        {"decay": "gaussian", "iou_threshold": 0} if gaussian else {"iou_threshold": 0.5 + 1e-7}
    )
    differing = total = 0
    for arguments in calls:
        boxes, scores = (
            to_xyxy(np.array(arguments[0], np.float32), "xywh"),
            np.array(arguments[1], np.float32),
        )
        kept, expected = crowdnms.soft_nms(boxes, scores, **options), function(*arguments)
        ours, theirs = np.zeros((2, len(scores)))
        ours[kept.indices], theirs[np.array(expected[1], int)] = kept.scores, expected[0]
        differing, total = (
            differing + (abs(ours - theirs) > 1e-3 * ours).sum(),
            total + len(kept.scores),
        )
    if differing > 0.005 * total:
        raise SystemExit(
            f"OpenCV's Soft-NMS and crowdnms disagree on {differing} of {total} scores"
        )
    return function, calls
