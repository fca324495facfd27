"""NMS on rotated boxes beside powerboxes' R-tree and OpenCV, on one thread.

The angles are simulated: each candidate of a frame is turned by the angle of the person that it
shows, and a little noise. A large image is frames side by side.
"""

import argparse
from typing import Any

import cv2
import numpy as np
import powerboxes
import torch
from harness import Frame, add_files_argument, describe_machine, read_frames, tiled, time_jobs

import crowdnms
from crowdnms.cli.common import format_table


def turned(frame: Frame, size: int, random: np.random.Generator) -> tuple[Any, Any, Any]:
    """cxcywh boxes, scores and angles of the `size` leftmost candidates."""
    rows = np.sort(np.argsort(frame["boxes"][:, 0])[:size])
    boxes, scores = frame["boxes"][rows], frame["scores"][rows]
    people = crowdnms.merge_boxes(boxes, scores).groups
    angles = random.uniform(-1.5, 1.5, people.max() + 1)[people] + random.normal(0, 0.05, len(rows))
    centred = np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]
    return centred, scores, angles.astype(np.float32)


def for_powerboxes(boxes: Any, scores: Any, angles: Any) -> tuple[Any, Any]:
    return np.c_[boxes, np.degrees(angles)].astype(float), scores.astype(float)


def turned_without_panic(scene: Frame, size: int, random: np.random.Generator) -> tuple[Any, ...]:
    """powerboxes panics on a few pairs, so such a scene gets other angles."""
    for _ in range(100):
        call = turned(scene, size, random)
        try:
            powerboxes.rtree_rotated_nms(*for_powerboxes(*call), 0.5, 0)
            powerboxes.rotated_nms(*for_powerboxes(*call), 0.5, 0)
            return call
        except BaseException as error:
            if type(error).__name__ != "PanicException":
                raise
    raise RuntimeError("powerboxes panics on every try")


def ours(function: Any) -> Any:
    return lambda boxes, scores, angles: function(boxes, scores, angles=angles, box_format="cxcywh")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_files_argument(parser)
    source, frames = read_frames((parser.parse_args().files or [None])[0])
    for library in (torch, crowdnms):
        library.set_num_threads(1)
    cv2.setNumThreads(1)
    random, rows = np.random.default_rng(0), []
    usual = min(len(frame["scores"]) for frame in frames)
    for size, images in ((20, 200), (100, 200), (1000, 50), (10_000, 5)):
        scenes = [tiled(frames, -(-size // usual), 3 * n) for n in range(images)]
        calls = [turned_without_panic(scene, size, random) for scene in scenes]
        in_degrees = [for_powerboxes(*call) for call in calls]
        for_opencv = [([(r[:2], r[2:4], r[4]) for r in b.tolist()], s) for b, s in in_degrees]
        greedy = ours(crowdnms.greedy_nms)
        jobs = {
            "arrays": (greedy, calls),
            "tensors": (greedy, [tuple(map(torch.from_numpy, call)) for call in calls]),
            "soft": (ours(crowdnms.soft_nms), calls),
            "R-tree": (lambda *call: powerboxes.rtree_rotated_nms(*call, 0.5, 0), in_degrees),
            "powerboxes": (lambda *call: powerboxes.rotated_nms(*call, 0.5, 0), in_degrees),
            "OpenCV": (lambda *call: cv2.dnn.NMSBoxesRotated(*call, 0, 0.5), for_opencv),
        }
        greedy(*jobs["tensors"][1][0])  # the first call on tensors imports their backend
        theirs = set(jobs["R-tree"][0](*in_degrees[0]).tolist())
        assert len(theirs ^ set(greedy(*calls[0]).indices.tolist())) <= size / 1000
        times = time_jobs(jobs)
        own = [times.pop(name) for name in ("arrays", "tensors", "soft")]
        peer = min(times, key=times.__getitem__)
        cells = [f"{seconds * 1e6:,.1f}" for seconds in own]
        rows.append([f"{size:,}", *cells, peer, f"{times[peer] / own[0]:.1f}×"])
    header = ["boxes", "greedy µs", "on tensors", "Soft-NMS", "fastest peer", "speed-up"]
    print(f"{describe_machine()}; {source}", format_table(header, rows), sep="\n")


if __name__ == "__main__":
    main()
