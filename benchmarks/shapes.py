"""`mask_nms`, `pose_nms` and `overlap_nms` beside their fastest peers, on one thread.

    python benchmarks/shapes.py MASKS.npz POSES.npz

Both files have `image_id` and `scores`; the first `masks`, the second `keypoints` and `boxes`.
Larger inputs are several images' candidates together.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import supervision
import torch
from harness import Job, describe_machine, time_jobs
from pycocotools import mask as coco_masks

import crowdnms
from crowdnms._geometry import area, iou
from crowdnms._shapes import _COCO_SIGMAS
from crowdnms.cli.common import format_table


def greedy(scores: Any, overlaps_of: Any, threshold: float) -> list[int]:
    """The usual NumPy loop, vectorised over the rows that are left."""
    order, kept = np.argsort(-scores, kind="stable"), []
    while len(order):
        kept.append(order[0])
        order = order[1:][overlaps_of(order[0], order[1:]) < threshold]
    return kept


def by_pycocotools(masks: Any, scores: Any) -> list[int]:
    """It is handed the masks in its own layout."""
    runs = coco_masks.encode(masks)
    overlaps = coco_masks.iou(runs, runs, [0] * len(runs))
    return greedy(scores, lambda m, rest: overlaps[m, rest], 0.5)


def poses_by_numpy(keypoints: Any, scores: Any, areas: Any, threshold: float) -> list[int]:
    x, y = keypoints[..., 0].copy(), keypoints[..., 1].copy()
    factors = (-1 / (2 * _COCO_SIGMAS) ** 2).astype(x.dtype)

    def similarities(m: int, rest: Any) -> Any:
        squares = (x[rest] - x[m]) ** 2 + (y[rest] - y[m]) ** 2
        return np.exp(squares * factors / (areas[m] + areas[rest])[:, None]).mean(axis=1)

    return greedy(scores, similarities, threshold)


def ours(function: Any, calls: list[tuple[Any, ...]]) -> dict[str, Job]:
    tensors = [tuple(torch.from_numpy(a) if np.ndim(a) else a for a in call) for call in calls]
    function(*tensors[0])  # the first call on tensors imports their backend
    return {
        "arrays": (function, calls),
        "tensors": (function, tensors),
        "Soft-NMS": (lambda *call: function(*call, method="soft"), calls),
    }


def pieces(columns: dict[str, Any], size: int, most: int) -> list[dict[str, Any]]:
    starts = range(0, len(columns["scores"]) - size + 1, size)[:most]
    return [{name: each[at : at + size] for name, each in columns.items()} for at in starts]


def mask_jobs(columns: dict[str, Any], size: int, zoom: int) -> dict[str, Job]:
    parts = pieces(columns, size, 1 if zoom > 2 else 7)
    calls = [(p["masks"].repeat(zoom, 1).repeat(zoom, 2), p["scores"]) for p in parts]
    own_layout = [(np.asfortranarray(m.transpose(1, 2, 0)).view(np.uint8), s) for m, s in calls]
    found = [(supervision.Detections(supervision.mask_to_xyxy(m), m, s),) for m, s in calls]
    return ours(crowdnms.mask_nms, calls) | {
        "pycocotools": (by_pycocotools, own_layout),
        "supervision": (lambda each: each.with_nms(class_agnostic=True, overlap_on="mask"), found),
        "one read": (lambda masks, _: masks.reshape(-1).view(np.uint64).max(), calls),
    }


def pose_jobs(columns: dict[str, Any], size: int) -> dict[str, Job]:
    parts = pieces(columns, size, 30)
    calls = [(p["keypoints"], p["scores"], area(p["boxes"]), 0.3) for p in parts]
    return ours(crowdnms.pose_nms, calls) | {"NumPy": (poses_by_numpy, calls)}


def overlap_jobs(columns: dict[str, Any], size: int) -> dict[str, Job]:
    calls = [(iou(p["boxes"][:, None], p["boxes"]), p["scores"]) for p in pieces(columns, size, 30)]
    by_numpy = lambda overlaps, scores: greedy(scores, lambda m, rest: overlaps[m, rest], 0.5)  # noqa: E731
    return ours(crowdnms.overlap_nms, calls) | {"NumPy": (by_numpy, calls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("masks", type=Path)
    parser.add_argument("poses", type=Path)
    masks, poses = (dict(np.load(path)) for path in vars(parser.parse_args()).values())
    crowdnms.set_num_threads(1)
    torch.set_num_threads(1)
    cases = {
        "100 masks of 160²": lambda: mask_jobs(masks, 100, 2),
        "1,000 masks of 160²": lambda: mask_jobs(masks, 1000, 2),
        "300 masks of 640²": lambda: mask_jobs(masks, 300, 8),
        **{f"{n:,} poses": lambda n=n: pose_jobs(poses, n) for n in (20, 150, 1000, 4000)},
        **{f"{n:,} rows of overlaps": lambda n=n: overlap_jobs(poses, n) for n in (150, 1000)},
    }
    rows = []
    for title, make_jobs in cases.items():
        times = time_jobs(make_jobs())
        own = [times.pop(name) for name in ("arrays", "tensors", "Soft-NMS")]
        read, peer = times.pop("one read", None), min(times, key=times.__getitem__)
        reads = f"{own[0] / read:.1f}" if read else ""
        rows.append(
            [title, *(f"{t * 1e6:,.0f}" for t in own), peer, f"{times[peer] / own[0]:.1f}×", reads]
        )
    header = ["input", "greedy µs", "on tensors", "Soft-NMS", "fastest peer", "speed-up", "reads"]
    print(describe_machine(), format_table(header, rows), sep="\n")


if __name__ == "__main__":
    main()
