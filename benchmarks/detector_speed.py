"""Whole-detector frames per second for each method, with the heads' and the NMS's cost apart."""

import argparse
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from harness import describe_machine, method_job, time_jobs
from PIL import Image

from crowdnms._io.files import list_images
from crowdnms._io.images import open_image
from crowdnms._options import METHODS
from crowdnms.cli.common import format_table
from crowdnms.detector import Detector, load
from crowdnms.detector.inference import HEADS, MIN_SCORE


def time_heads(
    detector: Detector, images: list[Image.Image], rounds: int
) -> tuple[float, dict[tuple[str, ...], float]]:
    """Seconds of a frame with no head, and what each choice of heads adds.

    A head costs less than frames vary, so it is timed where it runs, and not as a difference.
    """
    model, attributes = detector.model, detector.model.attributes
    device = next(model.parameters()).device
    plain: list[float] = []
    added: dict[tuple[str, ...], list[float]] = {heads: [] for heads in HEADS.values() if heads}

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def timed_attributes(*arguments: Any) -> Any:
        start, found = now(), attributes(*arguments)
        added[arguments[-1]].append(now() - start)
        return found

    with mock.patch.object(model, "attributes", timed_attributes):
        for image in images * rounds:
            start, _ = now(), detector.candidates(image, ())
            plain.append(now() - start)
            for heads in added:
                detector.candidates(image, heads)
    return median(plain), {(): 0.0} | {heads: median(own) for heads, own in added.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    detector, paths = load(arguments.checkpoint, arguments.device), list_images(arguments.images)
    images = [open_image(path) for path in paths[:: max(len(paths) // 6, 1)]]
    frames = [detector.candidates(image) for image in images]
    device = next(detector.model.parameters()).device
    print(
        torch.cuda.get_device_name(device) if device.type == "cuda" else describe_machine(),
        end="\n\n",
    )

    network, added = time_heads(detector, images, arguments.rounds)
    options = {"score_threshold": MIN_SCORE, "max_detections": 100}
    nms = time_jobs({name: method_job(name, frames, **options) for name in METHODS})
    plain, rows = network + nms["greedy"], []
    for name, heads in HEADS.items():
        frame, head = network + added[heads] + nms[name], added[heads]
        costs = f"{head * 1e3:.1f}", f"{nms[name] * 1e3:.3f}", f"{nms[name] / frame:.3%}"
        rows.append([name, f"{1 / frame:.2f}", f"{plain / frame - 1:+.1%}", *costs])
    print(
        format_table(
            ["method", "frames/s", "against greedy", "head ms", "NMS ms", "NMS share"], rows
        )
    )


if __name__ == "__main__":
    main()
