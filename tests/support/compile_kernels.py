"""Compiles the kernels for a GPU that need not be present, and checks the code that comes out.

Real calls run on a stand-in driver that compiles each launch and skips it, so the signatures are
those of real launches. Usage: python tests/support/compile_kernels.py sm_90 [--all | --forms]
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "0"

import numpy as np
import torch
import triton
from problems import make_problem
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

import crowdnms
from crowdnms._inputs import Columns
from crowdnms._methods import FUNCTIONS
from crowdnms._options import METHODS, Labelling
from crowdnms.kernels import launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
IOU_KERNELS = {"link", "sweep", "write_attributes"}
MOST_SPILLED_BYTES = 64


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(target):
    """Returns a dict that fills with the distinct compiled kernels."""
    compiled = {}
    triton.runtime.driver.set_active(AbsentGpu(target))
    real_run = triton.JITFunction.run

    def run(self, *args, grid, warmup, **kwargs):
        kernel = real_run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = run
    return compiled


def shifted(array, elements):
    """As a tensor that starts part-way into its storage."""
    return torch.from_numpy(np.append(array.flat[:elements], array))[elements:].view(array.shape)


def call(method, dtype, size, labels, cap=None, images=1, is_head=False, **options):
    problem = make_problem(method, dtype, "crowd", size, 1, labels, check_values=False, **options)
    cast, options = problem.take(np.tile(np.arange(size), (images, 1))).prepared()
    tensors = Columns(*(None if column is None else shifted(column, size % 2) for column in cast))
    rule, dtype = options.rules[cast.boxes.itemsize], tensors.boxes.dtype
    if not is_head:
        launch.suppress(tensors, rule, dtype, cap)
    elif cap:
        scores = tensors.scores[..., None].repeat(1, 1, 3 + size % 14)
        head = tensors._replace(scores=scores, classes=None)
        launch.detect(head, rule, dtype, cap, Labelling(method == "soft", size % 2 == 0))
    else:
        launch.describe(tensors, rule)


def compile_every_form():
    """Triton's layout passes can crash on one mix of arguments and not on the next."""
    rules = [(method, {}) for method in METHODS] + [("adaptive", {"decay": "linear"})]
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32]
    for (method, options), dtype in itertools.product(rules, dtypes):
        options = options | {"max_detections": 100, "check_values": False, "backend": "triton"}
        for size in (100, 100_000):  # the larger is sorted first
            boxes = torch.zeros(1, size, 4, dtype=dtype)
            column = boxes[..., 0]
            named = {n: boxes if n == "nearby" else column for n in METHODS[method].attributes}
            for classes in (None, column, column.long())[: 3 if size == 100 else 1]:
                FUNCTIONS[method](boxes, column, classes=classes, **named, **options)
            crowdnms.postprocess(boxes, boxes, method=method, **named, **options)
            if method != "noh" and dtype in (torch.float32, torch.float64):
                named |= {"angles": column, "score_threshold": [0.1] * 4}
                crowdnms.postprocess(boxes, boxes, method=method, **named, **options)
    options = {"max_detections": 100, "check_values": False, "backend": "triton"}
    for dtype, multi_label in itertools.product(dtypes, (False, True)):
        boxes = torch.zeros(1, 100, 4, dtype=dtype)
        for scores in (boxes, boxes.mT.contiguous().mT, boxes[..., ::2]):
            crowdnms.postprocess(boxes, scores, multi_label=multi_label, **options)
    for dtype, size in itertools.product((np.float32, np.float64), (100, 40_000)):
        for angles in (None, np.zeros(size)):
            call("greedy", dtype, size, (0, 1), is_head=True, angles=angles)


def registers_and_spills(kernel):
    if "amdgcn" in kernel.asm:
        text, patterns = kernel.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"ScratchSize: (\d+)")
    else:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.ptx").write_text(kernel.asm["ptx"])
            arch = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
            # Triton's own choice. Before 3.6 it has only one.
            wanted = () if triton.__version__.startswith("3.5") else (kernel.metadata.target.arch,)
            command = [get_ptxas(*wanted).path, "-v", "--fmad=false", f"-arch={arch}", "k.ptx"]
            text = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, check=True
            ).stderr
        patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores"
    return [int(re.search(pattern, text)[1]) for pattern in patterns]


def check_arithmetic(kernel):
    """The division is exact, and a fused multiply-add comes only from inside exp or log."""
    assert not kernel.metadata.enable_fp_fusion
    if "ptx" not in kernel.asm:
        assert "v_div_fixup" in kernel.asm["amdgcn"], "no correctly rounded division"
        return
    ptx = kernel.asm["ptx"]
    divisions = set(re.findall(r"\bdiv\.[\w.]*f\d\d", ptx))
    assert divisions in ({"div.rn.f32"}, {"div.rn.f64"}), divisions
    sources = {number: Path(name) for number, name in re.findall(r'\.file\s+(\d+) "([^"]+)"', ptx)}
    # Triton 3.5 names some of its own files by a path that does not exist.
    lines = {n: path.read_text().split("\n") for n, path in sources.items() if path.is_file()}
    has_library_code, source = re.search(r"math\.(exp|log)", kernel.asm["ttir"]), ""
    for line in ptx.split("\n"):
        if place := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            number = int(place[2])
            source = lines[place[1]][number - 1] if number and place[1] in lines else ""
        elif re.search(r"\b(fma|mad)\.[\w.]*f\d\d", line):
            assert has_library_code, f"fused: {source}"
            assert not source or re.search(r"tl\.(exp|log)\(", source), f"fused: {source}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--all", action="store_true", help="every rule, dtype and size")
    parser.add_argument("--forms", action="store_true", help="only compile every form of input")
    arguments = parser.parse_args()
    compiled = compile_instead_of_launching(TARGETS[arguments.target])
    if arguments.forms:
        launch.INTERPRETED = True  # lets CPU tensors through
        compile_every_form()
        return print(f"{len(compiled)} kernels with Triton {triton.__version__}")
    usual, huge = 1000, 40_000  # the larger is sorted first
    if arguments.all:
        methods, dtypes = ["greedy", "soft", "noh", "ma"], [np.float32, np.float64]
        calls = itertools.product(methods, dtypes, [usual, huge], [(0, 1)])
    else:
        calls = [("greedy", np.float32, usual, None), ("noh", np.float64, usual, None)]
    for each in calls:
        call(*each)
    rotated = itertools.product(["greedy", "ma"], [np.float32, np.float64])
    for method, dtype in rotated if arguments.all else [("greedy", np.float32)]:
        call(method, dtype, usual, None, angles=np.zeros(usual))
    call("greedy", np.float32, usual, None, is_head=True)
    call("ma", np.float32, 0, (0, 1))  # a video may start with nobody in it
    call("soft", np.float32, 0, None, cap=300, is_head=True)

    before, options = len(compiled), {"iou_threshold": 1, "box_format": "xywh"}
    for size, cap, images in [(1, 1, 1), (16, 0, 2), (257, 1, 1), (1024, 16, 2), (5000, 100, 64)]:
        call("ma", np.float32, size, (0, 1), cap, images, c1=1, **options)
    for size, cap in [(1, 1), (1024, 1), (1201, 16)]:
        call("soft", np.float32, size, None, cap, 2, is_head=True, metric="ios", **options)
    assert len(compiled) == before, "a new size or option caused a compile"
    assert {kernel.name for kernel in compiled.values()} >= IOU_KERNELS

    worst = {}
    for kernel in compiled.values():
        if kernel.name in IOU_KERNELS:
            check_arithmetic(kernel)
        usage = registers_and_spills(kernel)
        if usage[1] > MOST_SPILLED_BYTES:
            print(f"{usage[1]} bytes spilled: {kernel.src.signature}, {kernel.src.constants}")
        worst[kernel.name] = np.maximum(worst.get(kernel.name, 0), usage)
    print(f"{len(compiled)} kernels for {arguments.target} with Triton {triton.__version__}")
    for name, (registers, spills) in worst.items():
        print(f"{name:18} at most {registers:3} registers and {spills} bytes spilled")
    return int(max(spills for _, spills in worst.values()) > MOST_SPILLED_BYTES)


if __name__ == "__main__":
    sys.exit(main())
