"""Ahead-of-time compiles. Each needs a process of its own, in which the interpreter is off."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "arguments",
    [
        "sm_90",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("sm_90 --all", "sm_90 --forms", "sm_80", "gfx942")
        ),
    ],
)
def test_the_kernels_compile_to_exact_arithmetic_without_spilling(arguments):
    pytest.importorskip("triton")
    script = Path(__file__).parents[1] / "support" / "compile_kernels.py"
    run = subprocess.run(
        [sys.executable, script, *arguments.split()], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
