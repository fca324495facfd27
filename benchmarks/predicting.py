"""A frame of `crowdnms predict` beside onnxruntime alone, on images and on a video made of them.

    python benchmarks/predicting.py MODEL.onnx IMAGES [options of predict, such as --layout yolox]

A command's start, as measured on one image, is taken off its time.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

import av
import onnxruntime
from harness import describe_machine

from crowdnms import cli
from crowdnms._io.files import list_images
from crowdnms._io.images import open_image
from crowdnms.cli.common import format_table
from crowdnms.yolo import models


def write_video(path: Path, images: list[Path]) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25)
        codec = stream.codec_context
        codec.width, codec.height = (side // 2 * 2 for side in open_image(images[0]).size)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(open_image(image))))
        container.mux(stream.encode(None))


def time_command(*words: object) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["predict", *map(str, words), "--overwrite"]) == 0
    return time.perf_counter() - start


def time_runtime(path: Path, runs: int) -> float:
    """With its default options, on an input that is ready."""
    inputs = models.make_inputs(models.read_model(path), {})
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    session.run(None, inputs)
    start = time.perf_counter()
    for _ in range(runs):
        session.run(None, inputs)
    return (time.perf_counter() - start) / runs


def main() -> None:
    onnxruntime.disable_telemetry_events()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    arguments, options = parser.parse_known_args()
    model, images = arguments.model, list_images(arguments.images)
    with tempfile.TemporaryDirectory() as folder:
        video, out = Path(folder, "a.mp4"), Path(folder, "out")
        write_video(video, images)
        jobs = {
            "images, --out": (arguments.images, "--out", out),
            "video, --counts and --out": (video, "--counts", f"{out}.csv", "--out", out),
            "video, --candidates": (video, "--candidates", f"{out}.npz"),
            "video, --draw": (video, "--draw", f"{out}.mp4"),
        }
        options += ["--device", "cpu"]
        time_command(model, images[0], *options)
        pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
        for _ in range(3):
            for name, words in jobs.items():
                alone, start = time_runtime(model, 100), time_command(model, images[0], *options)
                frame = (time_command(model, *words, *options) - start) / (len(images) - 1)
                pairs[name].append((frame, alone))
    rows = []
    for name, own in pairs.items():
        frame, alone = (statistics.median(times) for times in zip(*own, strict=True))
        rows.append([name, f"{frame * 1e3:.1f}", f"{alone * 1e3:.1f}", f"{frame / alone - 1:+.0%}"])
    print(f"{describe_machine()}, onnxruntime {onnxruntime.__version__}")
    print(format_table(["", "a frame, ms", "onnxruntime alone", "more"], rows))


if __name__ == "__main__":
    main()
