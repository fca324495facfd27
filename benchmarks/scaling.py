"""Awkward layouts, merging, a million boxes, crowd_attributes, and the cost of the import."""

import argparse
import functools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import (
    Frame,
    add_files_argument,
    describe_machine,
    mean_size,
    method_job,
    read_frames,
    tiled,
    time_jobs,
)

import crowdnms
from crowdnms._geometry import to_xyxy
from crowdnms._options import METHODS
from crowdnms.cli.common import format_table
from crowdnms.scenes import generate

SIZE = 200_000


def layouts() -> dict[str, Frame]:
    random = np.random.default_rng(0)
    side = 25 * SIZE**0.5
    even = np.c_[random.uniform(0, side, (SIZE, 2)), random.uniform(30, 60, (SIZE, 2))]
    outlier, giants = even.copy(), even.copy()
    outlier[0, :2] = 1e9
    giants[::50, 2:] *= 10 ** random.uniform(1, 2.4, (SIZE // 50, 1))
    chain = np.c_[2.0 * np.arange(SIZE), np.zeros(SIZE), np.full((SIZE, 2), 10)]
    shared = {
        "scores": random.uniform(0.01, 1, SIZE),
        "density": random.uniform(0, 0.7, SIZE),
        "count": random.integers(3, size=SIZE),
        "nearby": random.normal(0, 0.3, (SIZE, 4)),
    }
    shared["overlap"] = shared["density"]
    changes = {
        "evenly spread": {"boxes": even},
        "one box repeated": {"boxes": even[[0] * SIZE]},
        "a chain of falling scores": {"boxes": chain, "scores": np.linspace(1, 0.01, SIZE)},
        "one far outlier": {"boxes": outlier},
        "2% giants": {"boxes": giants},
        "all scores equal": {"boxes": even, "scores": np.ones(SIZE)},
        "each its own class": {"boxes": even},
    }
    frames = {}
    for name, own in changes.items():
        frame = shared | own | {"boxes": to_xyxy(own["boxes"], "xywh")}
        frames[name] = {key: column.astype(np.float32) for key, column in frame.items()}
    frames["each its own class"]["classes"] = random.permutation(SIZE)
    return frames


def time_layouts() -> None:
    frames, columns = layouts(), []
    for method in METHODS:
        jobs = {
            name: method_job(method, [f], classes=f.get("classes")) for name, f in frames.items()
        }
        times = time_jobs(jobs, 0.2)
        columns.append(
            [f"{t * 1e3:.0f} ms, {t / times['evenly spread']:.1f}×" for t in times.values()]
        )
    print(format_table([f"{SIZE:,} boxes", *METHODS], zip(frames, *columns, strict=True)))


def time_merging() -> None:
    random, rows = np.random.default_rng(0), []
    for size in (25_000, 100_000, 400_000):
        side = 25 * size**0.5
        boxes = np.c_[random.uniform(0, side, (size, 2)), random.uniform(30, 60, (size, 2))]
        scores = random.uniform(0.1, 1, size)
        boxes[::50, 2:], scores[::50] = side / 3, scores[::50] / 10
        calls = [(to_xyxy(boxes, "xywh").astype(np.float32), scores.astype(np.float32))]
        functions = crowdnms.greedy_nms, crowdnms.merge_boxes
        times = time_jobs(
            {f.__name__: (functools.partial(f, metric="ios"), calls) for f in functions}
        )
        rows.append([f"{size:,}", *(f"{seconds * 1e3:.1f}" for seconds in times.values())])
    print(format_table(["IoS with 2% large, weak boxes, ms", *times], rows))


def kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def time_a_million(frames: list[Frame]) -> None:
    frame = tiled(frames, 10**6 // mean_size(frames) + 1)
    rows = []
    for name, method in METHODS.items():
        if frame.keys() >= set(method.attributes):
            function, calls = job = method_job(name, [frame])
            memory = "n/a"
            if sys.platform == "linux":
                import ctypes

                ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
                Path("/proc/self/clear_refs").write_text("5")  # resets the peak
                before = kilobytes("VmRSS")
                function(*calls[0])
                memory = f"{(kilobytes('VmHWM') - before) * 1024 / mean_size([frame]):.0f}"
            rows.append([name, f"{time_jobs({name: job})[name] * 1e3:.0f}", memory])
    print(format_table([f"{mean_size([frame]):,} tiled boxes", "ms", "peak bytes a box"], rows))


def time_attributes() -> None:
    labels = tiled([{"boxes": generate(seed).people} for seed in range(100)], 100_000 // 46 + 1)[
        "boxes"
    ]
    jobs = {
        name: (crowdnms.crowd_attributes, [(labels.astype(name),)])
        for name in ("float32", "float64")
    }
    for name, seconds in time_jobs(jobs).items():
        print(f"crowd_attributes, {len(labels):,} simulated labels, {name}: {seconds * 1e3:.1f} ms")


def time_import() -> None:
    code = "import numpy, time; t = time.time(); import crowdnms; print(time.time() - t)"
    run = functools.partial(subprocess.check_output, [sys.executable, "-c", code])
    print(
        f"import crowdnms, after NumPy: {np.median([float(run()) for _ in range(9)]) * 1e3:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_files_argument(parser)
    paths = parser.parse_args().files or [None]
    crowdnms.set_num_threads(1)
    print(describe_machine(), end="\n\n")
    time_layouts()
    print()
    time_merging()
    for path in paths:
        print()
        time_a_million(read_frames(path)[1])
    print()
    time_attributes()
    time_import()


if __name__ == "__main__":
    main()
