"""All five methods beside the CPU peers, on one thread. Results are checked first."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import peers
from harness import (
    Frame,
    above,
    add_files_argument,
    describe_machine,
    mean_size,
    method_job,
    read_frames,
    tiled,
    time_jobs,
)
from matplotlib.figure import Figure

from crowdnms._options import METHODS
from crowdnms.cli.common import format_table

SOFT_PEER = "OpenCV soft"
MOST_BOXES_FOR_QUADRATIC = 20_000  # the reference and OpenCV's Soft-NMS take minutes beyond


def workloads(paths: list[Path], quick: bool) -> Iterator[tuple[str, list[Frame]]]:
    for path in paths or [None]:
        name, frames = read_frames(path)
        if mean_size(frames) >= 5000:
            yield name, frames
            continue
        confident = above(frames, 0.05)
        yield f"{name}, the first 20", [{n: c[:20] for n, c in f.items()} for f in confident]
        yield f"{name}, score > 0.05", confident
        yield name, frames
        # Many distinct images, or the branch predictor would learn them.
        for count, images in [] if quick else [(4, 48), (9, 24), (100, 4)]:
            large = [tiled(frames, count, first * len(frames) // images) for first in range(images)]
            yield f"{name}, {count} frames tiled", large


def check_against_reference(method: str, frames: list[Frame]) -> None:
    function, calls = method_job(method, frames[: 1 + 5000 // mean_size(frames)])
    for columns in calls:
        ours, expected = function(*columns), function(*columns, backend="reference")
        np.testing.assert_allclose(ours.scores, expected.scores, rtol=1e-4)
        np.testing.assert_array_equal(np.sort(ours.indices), np.sort(expected.indices))


def measure(frames: list[Frame]) -> dict[str, float]:
    methods = [name for name, each in METHODS.items() if frames[0].keys() >= set(each.attributes)]
    jobs = {name: method_job(name, frames) for name in methods} | peers.greedy_jobs(frames)
    if mean_size(frames) <= MOST_BOXES_FOR_QUADRATIC:
        jobs[SOFT_PEER] = peers.soft_job(frames)
        for method in methods:
            check_against_reference(method, frames)
    return time_jobs(jobs)


def report(times: dict[str, float]) -> str:
    greedy_peer = min(times.keys() - {*METHODS, SOFT_PEER}, key=times.__getitem__)
    rows = []
    for name, seconds in times.items():
        peer = greedy_peer if name in ("greedy", "adaptive") else SOFT_PEER
        ratio = f"{times[peer] / seconds:.1f}× {peer}" if name in METHODS and peer in times else ""
        title = f"crowdnms {name}" if name in METHODS else name
        rows.append([title, f"{seconds * 1e6:,.1f}", f"{1 / seconds:,.1f}", ratio])
    return format_table(["", "µs", "frames/s", "against the fastest peer"], rows)


def plot(results: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(12, 3 * ((len(results) + 1) // 2)), layout="constrained")
    for number, (title, times) in enumerate(results.items(), 1):
        axes = figure.add_subplot((len(results) + 1) // 2, 2, number, title=title, xscale="log")
        colours = ["#0072b2" if name in METHODS else "#999999" for name in times]
        bars = axes.barh(list(times), np.array(list(times.values())) * 1e6, color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
        axes.margins(x=0.25)
        axes.invert_yaxis()
    figure.suptitle(f"µs a frame, crowdnms in blue\n{describe_machine()}")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_files_argument(parser)
    parser.add_argument("--plot", type=Path, default=Path("cpu-benchmark.png"))
    parser.add_argument("--quick", action="store_true", help="leave out the tiled frames")
    arguments = parser.parse_args()
    print(describe_machine())
    results = {}
    for name, frames in workloads(arguments.files, arguments.quick):
        title = f"{name}: {mean_size(frames):,} boxes"
        results[title] = measure(frames)
        print(f"\n{title}, {len(frames)} frames\n{report(results[title])}", flush=True)
    plot(results, arguments.plot)
    print(f"\nSaved {arguments.plot}")


if __name__ == "__main__":
    main()
