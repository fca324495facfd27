"""What other forms of input cost, each as a multiple of the plain case in the same run."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import (
    Frame,
    Job,
    above,
    add_files_argument,
    describe_machine,
    head_output,
    mean_size,
    method_job,
    read_frames,
    tiled,
    time_jobs,
)

import crowdnms
from crowdnms.cli.common import format_table

Pair = tuple[Any, Any]  # boxes and scores
Row = tuple[str, Job, Job]  # a title, the form and its plain case


def columns_of_one_table(boxes: Any, scores: Any) -> Pair:
    table = np.c_[boxes, scores, scores]
    return table[:, :4], table[:, 4]


def with_zeros(boxes: Any, scores: Any) -> Pair:
    return np.r_[boxes, 0 * boxes], np.r_[scores, 0 * scores]


def with_flat_boxes(boxes: Any, scores: Any) -> Pair:
    return np.r_[boxes, boxes * np.float32([0, 1, 0, 1])], np.r_[scores, scores]


def quantised(boxes: Any, scores: Any) -> Pair:
    return boxes, np.ceil(scores * 6) / 6


SMALL_FORMS: dict[str, Callable[[Any, Any], Pair]] = {
    "column slices": columns_of_one_table,
    "CPU tensors": lambda boxes, scores: (torch.from_numpy(boxes), torch.from_numpy(scores)),
    "float16": lambda boxes, scores: (boxes.astype(np.float16), scores.astype(np.float16)),
    "int32 boxes": lambda boxes, scores: (boxes.astype(np.int32), scores),
    "lists": lambda boxes, scores: (boxes.tolist(), scores.tolist()),
}


def forms(method: str, small: list[Frame], frames: list[Frame]) -> Iterator[Row]:
    large = [tiled(frames, 1 + 11_000 // mean_size(frames), 9 * n) for n in range(8)]
    for own_frames, changes in (
        (small, SMALL_FORMS),
        (frames, {"six levels of score": quantised}),
        (large, {"as many rows of zeros": with_zeros, "as many flat boxes": with_flat_boxes}),
    ):
        function, calls = plain = method_job(method, own_frames)
        for name, change in changes.items():
            job = function, [change(*each) for each in calls]
            yield f"{name}, {mean_size(own_frames):,} boxes", job, plain


def heads(frames: list[Frame]) -> Iterator[Row]:
    random = np.random.default_rng(0)
    outputs = [head_output(frame, random).T for frame in frames[:4]]
    for name, convert in (("transposed", np.asarray), ("contiguous", np.ascontiguousarray)):
        calls = [(convert(raw[:, :4]), convert(raw[:, 4:])) for raw in outputs]
        one_max = np.max, [each[1:] for each in calls]  # of float32, which is the quickest
        yield f"postprocess, {name}", (crowdnms.postprocess, calls), one_max
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            tensors = [tuple(torch.from_numpy(c).to(dtype) for c in each) for each in calls]
            yield f"postprocess, {name}, {dtype}", (crowdnms.postprocess, tensors), one_max


def compare(rows: Iterator[Row]) -> dict[str, str]:
    cells = {}
    for title, job, plain in rows:
        times = time_jobs({"form": job, "plain": plain}, 0.2)
        cells[title] = f"{times['form'] * 1e6:,.1f} µs, {times['form'] / times['plain']:.2f}"
    return cells


def on_threads(count: int, job: Job) -> Job:
    def call(*columns: Any) -> None:
        crowdnms.set_num_threads(count)
        job[0](*columns)

    return call, job[1]


def large_images(method: str, frames: list[Frame]) -> dict[str, str]:
    cells, random = {}, np.random.default_rng(0)
    for size in (120_000, 1_000_000):
        frame = tiled(frames, size // mean_size(frames) + 1)
        order = random.permutation(mean_size([frame]))
        for name, own in (("", frame), (", shuffled", {n: c[order] for n, c in frame.items()})):
            jobs = {str(n): on_threads(n, method_job(method, [own])) for n in (2, 1)}
            times = time_jobs(jobs | {"frame": method_job(method, frames)}, 0.3)
            per_box = times["1"] / len(order) / (times["frame"] / mean_size(frames))
            cells[f"{len(order):,} boxes{name}: a box"] = (
                f"{times['1'] * 1e3:.1f} ms, {per_box:.2f}"
            )
            cells[f"{len(order):,} boxes{name}: gain of a second thread"] = (
                f"{times['1'] / times['2']:.2f}×"
            )
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_files_argument(parser)
    paths = parser.parse_args().files or [None]
    frames, small = read_frames(paths[0])[1], above(read_frames(paths[-1])[1], 0.025)
    crowdnms.set_num_threads(1)
    print(describe_machine(), end="\n\n")
    greedy, soft = (
        compare(forms(method, small, frames)) | large_images(method, frames)
        for method in ("greedy", "soft")
    )
    rows = zip(greedy, greedy.values(), soft.values(), strict=True)
    print(format_table(["time, and over the plain case", "greedy", "soft"], rows), end="\n\n")
    print(format_table(["8,400 × 80", "time, and over one max"], compare(heads(frames)).items()))


if __name__ == "__main__":
    main()
