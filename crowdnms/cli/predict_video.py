"""`crowdnms predict` on a video. Only the candidates are held until the end."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array
from .._geometry import to_xywh
from .._io.files import VIDEO_SUFFIXES, noting_reads
from .._io.images import draw_people
from .._io.interruption import Interruption
from .._io.notices import notify, progress_bar
from .._io.outputs import check_outputs, growing
from .._io.video import Frame, Video, VideoWriter
from ..evaluation import Detections, write_candidates
from .common import how_many
from .predict_models import open_model
from .predict_people import Finder

_MOST_CANDIDATES = 10_000_000  # about 1.5 GB while they are written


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


def _read(video: Video, width: int) -> Iterator[tuple[Frame, Any]]:
    for frame in video:
        is_square = width == frame.image.width
        shown = frame.image if is_square else frame.image.resize((width, frame.image.height))
        yield frame, shown


def predict_video(arguments: argparse.Namespace) -> None:
    source, out, counts = arguments.images, arguments.out, arguments.counts
    if arguments.only:
        raise ValueError(f"--only is for images, and {source} is a video")
    if out and out.suffix.lower() not in ("", ".txt", ".csv"):
        raise ValueError(f"for a video, --out writes MOT rows to a .txt file, not to {out}")
    drawing = arguments.draw and _drawing_path(source, arguments.draw)
    outputs = out, counts, drawing, arguments.candidates
    check_outputs(outputs, [arguments.model, source], arguments.overwrite)

    with contextlib.ExitStack() as stack:
        video = stack.enter_context(contextlib.closing(Video(source)))
        with noting_reads() as inputs:
            finder = Finder(open_model(arguments), arguments, keeps_weak=False)
        check_outputs(outputs, inputs, arguments.overwrite)
        # The detector sees the picture as a player shows it, with square pixels.
        width = max(round(video.size[0] * video.pixel_shape), 1)
        stretch = np.array([video.size[0] / width, 1] * 2, np.float32)
        interruption = stack.enter_context(Interruption())
        is_quiet = bool(counts or arguments.candidates)
        bar = stack.enter_context(progress_bar("detecting", video.stated_frames or 0, is_quiet))
        frames = stack.enter_context(contextlib.closing(finder.find_in(_read(video, width))))
        candidates, held, total, most = {}, 0, 0, 0
        for frame, found in frames:
            boxes, scores = found.boxes * stretch, found.scores
            if found.was_capped:
                notify("the cap on detections (--max-detections) cut boxes in some frames")
            if frame.number == 1:  # a run that cannot do one frame leaves earlier outputs alone
                rows, table, film = (
                    path and stack.enter_context(growing(path)) for path in (out, counts, drawing)
                )
                if table:
                    table.write(b"frame,seconds,crowdnms_count\n")
                if film:
                    writer = stack.enter_context(VideoWriter(film, video))
            if arguments.candidates:  # under the ids of MOTChallenge's frames
                own = found.candidates | {"boxes": found.candidates["boxes"] * stretch}
                candidates[f"{frame.number:06d}"], held = own, held + len(own["boxes"])
            if rows:
                rows.write(_mot_rows(frame.number, boxes, scores))
            if film:
                draw_people(frame.image, boxes, scores)
                writer.write(frame.image, frame.seconds)
            if table:
                table.write(f"{frame.number},{frame.seconds:.3f},{len(boxes)}\n".encode())
            if not is_quiet:
                print(f"frame {frame.number}: {len(boxes)} {finder.noun}", flush=True)
            total, most = total + len(boxes), max(most, len(boxes))
            bar.update()
            if interruption.is_asked or held > _MOST_CANDIDATES:
                break

    if arguments.candidates:
        sizes = dict.fromkeys(candidates, video.size)
        write_candidates(arguments.candidates, Detections.from_images(candidates, sizes))
    stop = f"stopped after frame {frame.number:,}; the outputs end there"
    if interruption.is_asked:
        raise KeyboardInterrupt(stop)
    if held > _MOST_CANDIDATES:
        raise ValueError(f"--candidates holds at most {_MOST_CANDIDATES:,} boxes, so it {stop}")
    if not total:
        finder.notify_of_nobody()
    if video.faults:
        raise ValueError(f"{source}: {'; '.join(video.faults)}. Did {frame.number:,} frames")
    print(
        f"{total / frame.number:,.1f} {finder.noun} a frame {finder.counted}, "
        f"and at most {most:,}, in {how_many(frame.number, 'frame')}"
    )
