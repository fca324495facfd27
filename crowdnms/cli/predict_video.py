"""`crowdnms predict` on a video. Each frame is written out before the next is read."""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .._arrays import Array
from .._geometry import to_xywh
from .._io.files import VIDEO_SUFFIXES
from .._io.images import draw_people
from .._io.notices import notify, progress_bar
from .._io.outputs import check_outputs, growing
from .._io.video import Frame, Video, VideoWriter

if TYPE_CHECKING:
    from crowdnms.detector import Detector


def _drawing_path(video: Path, draw: Path) -> Path:
    if draw.is_dir() or draw.suffix.lower() not in VIDEO_SUFFIXES:
        return draw / f"{video.stem}.people.mp4"
    if draw.suffix.lower() != ".mp4":
        raise ValueError(f"--draw must name a folder or an .mp4 file, got {draw}")
    return draw


def _mot_rows(number: int, boxes: Array, scores: Array) -> bytes:
    """MOTChallenge counts pixels from 1."""
    rows = np.c_[to_xywh(boxes.astype(float)) + np.array([1, 1, 0, 0]), scores].tolist()
    return "".join(
        f"{number},-1,{x:.2f},{y:.2f},{w:.2f},{h:.2f},{score:.4f},-1,-1,-1\n"
        for x, y, w, h, score in rows
    ).encode()


def _find_people(
    detector: "Detector", video: Video, frame: Frame, arguments: argparse.Namespace
) -> tuple[Array, Array]:
    """The detector sees the picture as a player shows it, with square pixels."""
    (width, height), cap = video.size, arguments.max_detections
    shown = frame.image.resize((max(round(width * video.pixel_shape), 1), height))
    one_more = None if cap is None else cap + 1  # shows whether the cap cut any
    boxes, scores = detector(shown, arguments.nms, arguments.confidence, max_detections=one_more)
    if len(boxes) == one_more:
        notify("the cap on detections (--max-detections) cut boxes in some frames")
    return boxes[:cap] * np.array([width / shown.width, 1] * 2), scores[:cap]


def predict_video(arguments: argparse.Namespace) -> None:
    from crowdnms.detector import load
    from crowdnms.detector.interruption import Interruption

    source, out, counts = arguments.images, arguments.out, arguments.counts
    for name in ("only", "candidates"):
        if getattr(arguments, name):
            raise ValueError(f"--{name} is for images, and {source} is a video")
    if out and out.suffix.lower() not in ("", ".txt", ".csv"):
        raise ValueError(f"for a video, --out writes MOT rows to a .txt file, not to {out}")
    drawing = arguments.draw and _drawing_path(source, arguments.draw)
    inputs = arguments.checkpoint, arguments.checkpoint / "checkpoint.pt", source
    check_outputs([out, counts, drawing], inputs, arguments.overwrite)

    with contextlib.ExitStack() as stack:
        video = stack.enter_context(contextlib.closing(Video(source)))
        detector = load(arguments.checkpoint, arguments.device, proposals=arguments.proposals)
        interruption = stack.enter_context(Interruption())
        bar = stack.enter_context(progress_bar("detecting", video.stated_frames or 0, bool(counts)))
        total = most = 0
        for frame in video:
            boxes, scores = _find_people(detector, video, frame, arguments)
            if frame.number == 1:  # a run that cannot do one frame leaves earlier outputs alone
                rows, table, film = (
                    path and stack.enter_context(growing(path)) for path in (out, counts, drawing)
                )
                if table:
                    table.write(b"frame,seconds,crowdnms_count\n")
                if film:
                    writer = stack.enter_context(VideoWriter(film, video))
            if rows:
                rows.write(_mot_rows(frame.number, boxes, scores))
            if film:
                draw_people(frame.image, boxes, scores)
                writer.write(frame.image, frame.seconds)
            if table:
                table.write(f"{frame.number},{frame.seconds:.3f},{len(boxes)}\n".encode())
            else:
                print(f"frame {frame.number}: {len(boxes)} people", flush=True)
            total, most = total + len(boxes), max(most, len(boxes))
            bar.update()
            if interruption.is_asked:
                raise KeyboardInterrupt(
                    f"stopped after frame {frame.number:,}; the outputs end there"
                )
    if video.faults:
        raise ValueError(f"{source}: {'; '.join(video.faults)}. Did {frame.number:,} frames")
    print(
        f"{total / frame.number:,.1f} people a frame above {arguments.confidence}, "
        f"and at most {most:,}, in {frame.number:,} frames"
    )
