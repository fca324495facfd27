"""Compiles the kernels for a GPU that need not be present, and checks the code that comes out.

Real calls run on a stand-in driver that compiles each launch and skips it, so the signatures are
those of real launches. Usage: python tests/compile_kernels.py sm_90 [--all]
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

from crowdnms._inputs import Columns
from crowdnms.kernels import launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
IOU_KERNELS = {
    "suppress_resident",
    "keep_winners",
    "rescore_open",
    "prepare_replay",
    "run_replay",
    "describe_tiles",
}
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


def call(method, dtype, size, labels, cap=None, images=1, **options):
    problem = make_problem(method, dtype, "crowd", size, 1, labels, check_values=False, **options)
    cast, options = problem.take(np.tile(np.arange(size), (images, 1))).prepared()
    tensors = Columns(*(None if column is None else shifted(column, size % 2) for column in cast))
    launch.suppress(tensors, options.rules[cast.boxes.itemsize], cap)
    if method == "greedy" and size > 4096:
        launch.describe(tensors, options.rules[cast.boxes.itemsize])


def registers_and_spills(kernel):
    if "amdgcn" in kernel.asm:
        text, patterns = kernel.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"ScratchSize: (\d+)")
    else:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.ptx").write_text(kernel.asm["ptx"])
            arch = re.search(r"\.target (\w+)", kernel.asm["ptx"])[1]
            command = [
                triton.knobs.nvidia.ptxas.path,
                "-v",
                "--fmad=false",
                f"-arch={arch}",
                "k.ptx",
            ]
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
    lines = {
        number: path.read_text().split("\n") for number, path in sources.items() if path.exists()
    }
    has_library_code, source = re.search(r"math\.(exp|log)", kernel.asm["ttir"]), ""
    for line in ptx.split("\n"):
        if place := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            source = lines[place[1]][int(place[2]) - 1] if int(place[2]) else ""
        elif re.search(r"\b(fma|mad)\.[\w.]*f\d\d", line):
            assert has_library_code, f"fused: {source}"
            assert not source or re.search(r"tl\.(exp|log)\(", source), f"fused: {source}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--all", action="store_true", help="every method, size and use of classes")
    arguments = parser.parse_args()
    compiled = compile_instead_of_launching(TARGETS[arguments.target])
    methods = ["greedy", "soft", "noh", "ma"] + ["adaptive"] * arguments.all
    sizes = [100, 1000, 2000, 4000, 5000] if arguments.all else [1000, 5000]
    for method, dtype, size in itertools.product(methods, [np.float32, np.float64], sizes):
        for labels in (
            [None, (0, 1)] if arguments.all else [(0, 1) if method in ("greedy", "ma") else None]
        ):
            call(method, dtype, size, labels)

    before = len(compiled)
    for size, cap, images in [
        (257, 1, 1),
        (1024, 16, 2),
        (4097, 1, 1),
        (8192, 100, 3),
        (20001, None, 1),
    ]:
        call("ma", np.float32, size, (0, 1), cap, images, iou_threshold=1, c1=1, box_format="xywh")
    assert len(compiled) == before, "a new size or option caused a compile"
    assert {kernel.name for kernel in compiled.values()} >= IOU_KERNELS

    worst = {}
    for kernel in compiled.values():
        if kernel.name in IOU_KERNELS:
            check_arithmetic(kernel)
        usage = registers_and_spills(kernel)
        worst[kernel.name] = np.maximum(worst.get(kernel.name, 0), usage)
    print(f"{len(compiled)} kernels for {arguments.target} with Triton {triton.__version__}")
    for name, (registers, spills) in worst.items():
        print(f"{name:18} at most {registers:3} registers and {spills} bytes spilled")
    return int(max(spills for _, spills in worst.values()) > MOST_SPILLED_BYTES)


if __name__ == "__main__":
    sys.exit(main())
