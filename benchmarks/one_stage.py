"""`postprocess` beside Ultralytics' post-processing, at 8,400 anchors and 80 classes.

Ultralytics is not a dependency: install it yourself to run this. The head's output is simulated,
from the candidates of real frames if a file is given.
"""

import argparse
import os
from typing import Any

import numpy as np
import torch
import torchvision  # noqa: F401  Ultralytics uses its faster NMS only if it is already imported
from harness import Frame, add_files_argument, describe_machine, read_frames, time_jobs

import crowdnms
from crowdnms.cli.common import format_table

ANCHORS, CLASSES = 8400, 80


def raw_output(frame: Frame, random: np.random.Generator, share: float) -> torch.Tensor:
    """[1, 84, 8400], with the left `share` of the frame's candidates among the background."""
    raw = np.r_[random.uniform(8, 640, (4, ANCHORS)), random.uniform(0, 1e-4, (CLASSES, ANCHORS))]
    used = np.argsort(frame["boxes"][:, 0])[: int(share * min(len(frame["boxes"]), ANCHORS))]
    boxes, anchors = frame["boxes"][used], np.sort(random.choice(ANCHORS, len(used), replace=False))
    raw[:4, anchors] = np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]].T
    raw[4 + (boxes[:, 1] // 200).astype(int) % 4, anchors] = frame["scores"][used]
    return torch.tensor(raw[None], dtype=torch.float32)


def main() -> None:
    os.environ["YOLO_OFFLINE"] = "true"
    import ultralytics
    from ultralytics.utils.nms import non_max_suppression

    parser = argparse.ArgumentParser(description=__doc__)
    add_files_argument(parser)
    source, frames = read_frames((parser.parse_args().files or [None])[0])
    torch.set_num_threads(1)
    crowdnms.set_num_threads(1)
    print(f"{describe_machine()}, Ultralytics {ultralytics.__version__}; one thread; {source}\n")
    random, rows = np.random.default_rng(0), []
    for name, share, images, confidence, multi_label, classes in [
        ("quiet, confidence 0.25", 0.2, 1, 0.25, False, None),
        ("crowd, confidence 0.25", 1, 1, 0.25, False, None),
        ("crowd, one class by thresholds", 1, 1, 0.25, False, [0]),
        ("crowd, batch of 8", 1, 8, 0.25, False, None),
        ("crowd, 0.001, multi-label", 1, 1, 0.001, True, None),
    ]:
        outputs = [raw_output(frames[n % len(frames)], random, share) for n in range(images * 4)]
        calls = [(torch.cat(outputs[at : at + images]),) for at in range(0, len(outputs), images)]
        threshold: Any = confidence
        if classes:
            threshold = [confidence if label in classes else np.inf for label in range(CLASSES)]

        def ours(
            raw: torch.Tensor, threshold: Any = threshold, multi: bool = multi_label
        ) -> crowdnms.Detected:
            options = {"box_format": "cxcywh", "iou_threshold": 0.7, "multi_label": multi}
            options["max_detections"] = 300  # as Ultralytics has it
            return crowdnms.postprocess(
                raw[:, :4].mT, raw[:, 4:].mT, score_threshold=threshold, **options
            )

        def theirs(
            raw: torch.Tensor,
            boxes: torch.Tensor,
            confidence: float = confidence,
            multi: bool = multi_label,
            classes: list[int] | None = classes,
        ) -> list[torch.Tensor]:
            raw[:, :4] = boxes  # it converts them in place
            return non_max_suppression(raw, confidence, 0.7, classes, multi_label=multi)

        their_calls = [(raw.clone(), raw[:, :4]) for (raw,) in calls]
        for own, other in zip(calls, their_calls, strict=True):
            found = ours(*own)
            torch.testing.assert_close(found.scores[0][found.valid[0]], theirs(*other)[0][:, 4])
        restore = (lambda raw, boxes: raw[:, :4].copy_(boxes), their_calls)
        times = time_jobs(
            {"ours": (ours, calls), "theirs": (theirs, their_calls), "restore": restore}, 1
        )
        peer = times["theirs"] - times["restore"]
        rows.append(
            [
                name,
                f"{times['ours'] * 1e6:,.0f}",
                f"{peer * 1e6:,.0f}",
                f"{peer / times['ours']:.1f}×",
            ]
        )
    print(format_table(["", "crowdnms µs", "Ultralytics µs", "ratio"], rows))


if __name__ == "__main__":
    main()
