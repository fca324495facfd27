"""The Triton kernels beside torchvision on CUDA, an eager PyTorch loop, and C++ with its copies."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torchvision
import triton
from harness import (
    Frame,
    Job,
    add_files_argument,
    head_output,
    mean_size,
    method_job,
    read_frames,
    tiled,
    time_jobs,
)

import crowdnms
from crowdnms._geometry import encode
from crowdnms._methods import FUNCTIONS
from crowdnms._options import METHODS

MOST_BOXES_FOR_EAGER = 10_000


def eager_loop(
    method: str, boxes: Any, scores: Any, density: Any = None, extra: Any = None
) -> list[int]:
    """The default rescoring rules as a PyTorch user would write them, with one wait a pick."""
    scores, kept, count = scores.clone(), [], extra
    while True:
        best, m = scores.max(0)
        best, m = torch.stack([best, m]).tolist()
        if best <= 0.001:
            return kept
        kept.append(m := int(m))
        scores[m] = 0
        u = torchvision.ops.box_iou(boxes[m : m + 1], boxes)[0]
        hit = u >= 0.5
        if method == "soft":
            weight = 1 - u
        elif method == "noh":
            distance = (encode(boxes[m], boxes, torch) - extra[m]).square().sum(1)
            weight = torch.exp(-distance / 0.08) * (density[m] >= 0.3)
        else:
            n_m = density[m].clamp(min=0.5)
            weight = torch.where(u < n_m, 1.5 - u, (n_m / u) ** 4)
            weight = torch.where(count < 0, weight ** torch.where(u < n_m, 3, 4), weight)
            count = count - hit.float()
        scores = torch.where(hit, scores * weight, scores)


def finished(job: Job) -> Job:
    def call(*arguments: Any) -> None:
        job[0](*arguments)
        if arguments[0].is_cuda:
            torch.cuda.synchronize()

    return call, job[1]


def check_same_boxes(name: str, ours: Any, theirs: Any) -> None:
    ours, theirs = (np.atleast_2d(torch.as_tensor(each).cpu().numpy()) for each in (ours, theirs))
    for own, other in zip(ours, theirs, strict=True):
        if len(np.setxor1d(own, other)) > 2 + 0.002 * len(own):  # ties, and rounding
            raise SystemExit(f"{name} and the Triton kernels disagree")


def show(title: str, *cells: str) -> None:
    """At once, so that a later failure loses nothing."""
    print(f"{title:48}", *(f"{cell:>14}" for cell in cells), flush=True)


def show_times(title: str, ours: float, *peers: float | None) -> None:
    show(title, f"{ours * 1e6:,.0f}", *(f"{peer / ours:.1f}×" if peer else "" for peer in peers))


def time_methods(title: str, frames: list[Frame], convert: Callable[[Any], Any]) -> None:
    is_batch = frames[0]["boxes"].ndim == 3
    greedy_calls = method_job("greedy", frames, convert)[1]
    if is_batch:
        images, size = frames[0]["scores"].shape
        image_of = convert(np.repeat(np.arange(images), size))
        greedy = {
            "torchvision loop": lambda b, s: [
                torchvision.ops.nms(*each, 0.5) for each in zip(b, s, strict=True)
            ],
            "batched_nms": lambda b, s: torchvision.ops.batched_nms(
                b.view(-1, 4), s.view(-1), image_of, 0.5
            ),
        }
    else:
        greedy = {"torchvision": lambda b, s: torchvision.ops.nms(b, s, 0.5)}
    for method in (
        name for name, each in METHODS.items() if frames[0].keys() >= set(each.attributes)
    ):
        is_rescoring = method not in ("greedy", "adaptive")
        cap = {"max_detections": 100 if is_batch and is_rescoring else None}
        ours, cpp = (
            method_job(method, frames, convert, backend=b, **cap) for b in ("triton", "cpp")
        )
        others = {name: (function, greedy_calls) for name, function in greedy.items()}
        if is_rescoring and not is_batch and mean_size(frames) <= MOST_BOXES_FOR_EAGER:
            others["eager loop"] = functools.partial(eager_loop, method), ours[1][:1]
        kept = ours[0](*ours[1][0]).indices
        check_same_boxes("C++", kept, cpp[0](*cpp[1][0]).indices)
        for name in others.keys() & {"torchvision" if method == "greedy" else "eager loop"}:
            check_same_boxes(name, kept, others[name][0](*others[name][1][0]))
        jobs = {"ours": ours, "cpp": cpp, **others}
        times = time_jobs({name: finished(job) for name, job in jobs.items()}, 0.2)
        peers = min(times[name] for name in greedy), times.get("eager loop"), times["cpp"]
        show_times(f"{title}, {method}", times["ours"], *peers)


def torchvision_postprocess(boxes: Any, scores: Any) -> Any:
    best, labels = scores[0].max(-1)
    anchors = (best > 0.25).nonzero()[:, 0]
    boxes, best, labels = boxes[0, anchors], best[anchors], labels[anchors]
    kept = torchvision.ops.batched_nms(boxes, best, labels, 0.5)[:300]
    return boxes[kept], best[kept], labels[kept], anchors[kept]


def ways_to_call(function: Callable[..., Any], *inputs: Any) -> Iterator[tuple[str, Any]]:
    """Each way's name and function. All read the same `inputs`, so none pays for a copy."""
    yield "eager", function
    yield "eager, unchecked", (unchecked := functools.partial(function, check_values=False))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = unchecked(*inputs)
    yield "captured graph", lambda *_: graph.replay() or captured
    torch.compiler.reset()
    for each in inputs:
        torch._dynamo.mark_static_address(each)
    yield "reduce-overhead", torch.compile(unchecked, fullgraph=True, mode="reduce-overhead")


def time_ways(title: str, function: Any, peer: Any, *inputs: Any) -> None:
    expected = function(*inputs, backend="cpp")
    for way, call in ways_to_call(function, *inputs):
        for _ in range(3):  # a compiled function replays a graph from its third call on
            check_same_boxes("C++", call(*inputs).indices, expected.indices)
        jobs = {"ours": call, "peer": peer, "cpp": functools.partial(function, backend="cpp")}
        times = time_jobs({name: finished((each, [inputs])) for name, each in jobs.items()}, 0.2)
        show_times(f"{title}, {way}", times["ours"], times["peer"], None, times["cpp"])


def time_pipelines(frame: Frame, convert: Callable[[Any], Any]) -> None:
    raw = convert(head_output(frame, np.random.default_rng(0))[None])
    head = raw[:, :4].mT, raw[:, 4:].mT
    theirs, ours = torchvision_postprocess(*head)[3], crowdnms.postprocess(*head).indices[0, :300]
    check_same_boxes("torchvision", ours, theirs)
    columns = convert(frame["boxes"][None]), convert(frame["scores"][None])
    for method, zeros in (("greedy", {}), ("ma", {"density": 0, "count": 0})):
        whole = functools.partial(crowdnms.postprocess, method=method, max_detections=300, **zeros)
        time_ways(f"postprocess, {method}", whole, torchvision_postprocess, *head)
        time_ways(
            f"1 × {len(frame['scores']):,}, {method}",
            functools.partial(FUNCTIONS[method], **zeros),
            lambda boxes, scores: torchvision.ops.nms(boxes[0], scores[0], 0.5),
            *columns,
        )


def cut(frame: Frame, size: int) -> Frame:
    return {name: column[:size] for name, column in frame.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_files_argument(parser)
    source, frames = read_frames((parser.parse_args().files or [None])[0])
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(
        f"{torch.cuda.get_device_name()}, "
        f"torch {torch.__version__}, Triton {triton.__version__}; {source}\n"
    )
    convert = functools.partial(torch.as_tensor, device="cuda")

    def frames_of(size: int, count: int) -> list[Frame]:
        return [
            cut(tiled(frames, 2 + int(1.2 * size / mean_size(frames)), n), size)
            for n in range(count)
        ]

    show("", "µs", "vs torchvision", "vs eager loop", "vs C++, copies")
    for size, count in ((100, 16), (1150, 16), (3000, 8), (10_000, 4), (100_000, 2)):
        time_methods(f"{size:,} boxes", frames_of(size, count), convert)
    parts = frames_of(1150, 32)
    time_methods("32 × 1,150", [{n: np.stack([p[n] for p in parts]) for n in parts[0]}], convert)
    time_pipelines(parts[0], convert)


if __name__ == "__main__":
    main()
