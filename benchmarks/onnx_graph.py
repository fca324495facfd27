"""The ONNX graph in onnxruntime on one thread, beside the library itself.

Density, count and nearby are the file's own or simulated; in both cases they come from labels.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
from harness import (
    Frame,
    add_files_argument,
    describe_machine,
    mean_size,
    read_frames,
    tiled,
    time_jobs,
)

import crowdnms
from crowdnms._methods import DEFAULTS, FUNCTIONS
from crowdnms._options import METHODS, Labelling, check_options
from crowdnms.cli.common import format_table
from crowdnms.onnx.builder import Graph, Value, declare
from crowdnms.onnx.graph import add_nms
from crowdnms.yolo.heads import LAYOUTS, Head
from crowdnms.yolo.tails import Tail

OPSET, CLASSES = 17, 80
TARGETS = {0.25: 0.5e-3, 0.001: 5e-3}  # seconds for Soft and MA on a frame, by score threshold


def load(build: Callable[..., Sequence[Value]], example: Frame, shapes: Mapping[str, Any]) -> Any:
    graph = Graph(OPSET, "nms")
    values = {name: graph.value(array.dtype, name) for name, array in example.items()}
    outputs = [*map(declare, build(values, shapes))]
    inputs = [declare(values[name], shapes[name]) for name in values]
    model = graph.model(inputs, outputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def compare(session: Any, library: Callable[[Frame], Any], feeds: list[Frame]) -> list[float]:
    for feed in feeds:
        np.testing.assert_allclose(session.run(None, feed)[1], library(feed).scores, rtol=1e-4)
    calls = [(feed,) for feed in feeds]
    jobs = {"onnx": (lambda feed: session.run(None, feed), calls), "library": (library, calls)}
    return list(time_jobs(jobs).values())


def time_method(method: str, frames: Sequence[Frame], **given: Any) -> list[float]:
    names = ("boxes", "scores", *METHODS[method].attributes)
    source = {"density": "overlap"} if method == "noh" else {}
    feeds = [{n: frame[source.get(n, n)].astype(np.float32) for n in names} for frame in frames]
    options = check_options(method, **DEFAULTS[method] | given)
    shapes = {name: ("N", *array.shape[1:]) for name, array in feeds[0].items()}
    session = load(lambda *inputs: add_nms(*inputs, options), feeds[0], shapes)
    return compare(session, lambda feed: FUNCTIONS[method](**feed, **given), feeds)


def time_head(method: str, frames: Sequence[Frame], is_v8: bool, threshold: float) -> list[float]:
    """What `crowdnms export` appends, on a head that holds a frame's candidates in four classes."""
    attributes = dict.fromkeys(METHODS[method].attributes, 0.0)
    labelling, anchors = Labelling(False, False), 8400 if is_v8 else 25200
    head = Head("head", LAYOUTS["yolov8" if is_v8 else "yolov5"], CLASSES, "xyxy")
    tail = Tail(head, method, attributes, labelling, {"score_threshold": threshold})
    feeds = []
    for frame in frames:
        boxes, scores = frame["boxes"][:anchors], frame["scores"][:anchors]
        raw, rows = np.zeros((1, anchors, head.class_channels.stop), "f4"), np.arange(len(boxes))
        raw[0, rows, :4], raw[0, :, 4] = boxes, head.layout.has_objectness
        raw[0, rows, head.class_channels.start + (boxes[:, 1] // 200).astype(int) % 4] = scores
        feeds.append({"head": head.by_anchor(raw).copy()})
    session = load(tail.add_to, feeds[0], {"head": feeds[0]["head"].shape})
    return compare(session, tail.by_library, feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_files_argument(parser)
    crowdnms.set_num_threads(1)
    print(f"{describe_machine()}, onnxruntime {onnxruntime.__version__}; one thread")
    for path in parser.parse_args().files or [None]:
        source, frames = read_frames(path)
        frames = frames[:: max(len(frames) // 20, 1)]
        print(f"\n{source}, {mean_size(frames):,} boxes a frame; ms in ONNX (in the library)\n")
        rows, misses = [], []
        for title, some, threshold in [
            *((f"a frame, threshold {each}", frames, each) for each in TARGETS),
            ("10 frames as one image, 0.001", [tiled(frames, 10)], 0.001),
        ]:
            times = {m: time_method(m, some, score_threshold=threshold) for m in METHODS}
            rows.append([title, *(f"{a * 1e3:.2f} ({b * 1e3:.3f})" for a, b in times.values())])
            late = [
                m for m in ("soft", "ma") if some is frames and times[m][0] > TARGETS[threshold]
            ]
            misses += [f"{method} at {threshold}" for method in late]
        for title, is_v8 in (("[1, 84, 8400], 0.25", True), ("[1, 25200, 85], 0.25", False)):
            heads = {m: time_head(m, frames[:4], is_v8, 0.25) for m in ("greedy", "soft", "ma")}
            cells = {m: f"{a * 1e3:.2f}" for m, (a, _) in heads.items()}
            rows.append([f"a head {title}", *(cells.get(method, "") for method in METHODS)])
        print(format_table(["", *METHODS], rows))
        ungated = time_method("soft", frames, decay="gaussian", iou_threshold=0)[0]
        print(f"\nUngated Gaussian Soft-NMS at 0.001: {ungated * 1e3:.1f} ms")
        print(f"Targets missed: {', '.join(misses) or 'none'}")


if __name__ == "__main__":
    main()
