"""Timing, and the frames to time on."""

import argparse
import math
import os
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import crowdnms
from crowdnms import _core
from crowdnms._methods import FUNCTIONS
from crowdnms._options import METHODS
from crowdnms.datasets.detections import ATTRIBUTES
from crowdnms.evaluation import read_detections
from crowdnms.scenes import generate

Frame = dict[str, Any]
Job = tuple[Callable[..., Any], Sequence[tuple[Any, ...]]]  # a function, and each call's arguments


def time_jobs(jobs: Mapping[str, Job], seconds: float = 0.3, rounds: int = 3) -> dict[str, float]:
    """Mean seconds a call, in the best pass over all of a job's arguments.

    Passing over many frames keeps the branch predictor from learning one, and the jobs take turns,
    so a slow spell of the machine hits them alike. A job that takes seconds runs once.
    """
    best = dict.fromkeys(jobs, math.inf)
    for round_number in range(rounds):
        for name, (function, calls) in jobs.items():
            if round_number and best[name] * len(calls) > 10 * seconds:
                continue
            deadline = time.perf_counter() + seconds / rounds
            while True:
                start = time.perf_counter()
                for arguments in calls:
                    function(*arguments)
                end = time.perf_counter()
                best[name] = min(best[name], (end - start) / len(calls))
                if end > deadline:
                    break
    return best


def method_job(name: str, frames: Sequence[Frame], convert: Any = None, **options: Any) -> Job:
    method = METHODS[name]
    names = ("boxes", "scores", *(("overlap", "nearby") if name == "noh" else method.attributes))
    calls = [tuple(map(convert or np.asarray, (frame[n] for n in names))) for frame in frames]
    function = FUNCTIONS[name]
    return (lambda *columns: function(*columns, **options)) if options else function, calls


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return (
        f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores, "
        f"{_core.instruction_sets()[-1]}; Python {platform.python_version()}, "
        f"NumPy {np.__version__}, crowdnms {crowdnms.__version__}"
    )


def add_files_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", type=Path, help=".npz candidates; else simulated scenes"
    )


def read_frames(path: Path | None) -> tuple[str, list[Frame]]:
    """A name for the source, and its frames."""
    if path is None:
        return "simulated", [generate(seed).candidates for seed in range(200)]
    found = read_detections(path)
    columns = {
        n: getattr(found, n)
        for n in ("boxes", "scores", *ATTRIBUTES)
        if getattr(found, n) is not None
    }
    if "density" in columns:
        columns.setdefault("overlap", columns["density"])
    frames = [
        {n: c[rows] for n, c in columns.items()} for rows in found.rows_by_image() if len(rows)
    ]
    return f"{path.parent.name}/{path.stem}", frames


def above(frames: Sequence[Frame], score: float) -> list[Frame]:
    cut = [
        {name: column[frame["scores"] > score] for name, column in frame.items()}
        for frame in frames
    ]
    return [frame for frame in cut if len(frame["scores"])]


def tiled(frames: Sequence[Frame], count: int, first: int = 0) -> Frame:
    """`count` frames side by side, as one large image."""
    parts = [frames[(first + number) % len(frames)] for number in range(count)]
    frame = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    step = np.percentile(frame["boxes"][:, 2:], 99, axis=0)
    cells = np.stack(np.divmod(np.arange(count), math.ceil(count**0.5)), axis=1)
    shifts = np.repeat(np.tile(cells * step, 2), [len(part["boxes"]) for part in parts], axis=0)
    return frame | {"boxes": (frame["boxes"] + shifts).astype(frame["boxes"].dtype)}


def head_output(frame: Frame, random: np.random.Generator) -> Any:
    """A simulated [84, 8400] head that holds a frame's candidates."""
    raw = np.r_[np.zeros((4, 8400)), random.uniform(0, 1e-4, (80, 8400))].astype(np.float32)
    anchors = np.sort(random.permutation(8400)[: len(frame["scores"])])
    raw[:4, anchors] = frame["boxes"][:8400].T
    raw[random.integers(4, 8, len(anchors)), anchors] = frame["scores"][:8400]
    return raw


def mean_size(frames: Sequence[Frame]) -> int:
    return round(sum(len(frame["scores"]) for frame in frames) / len(frames))
