"""What keeps the package easy to change and to call: imports that run one way, and its types."""

import ast
import graphlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the ground up. A module imports from its own layer and those below.
LAYERS = [
    ["_arrays", "_options", "_results", "_geometry"],
    ["_inputs", "_faults"],
    ["reference", "kernels", "onnx", "_gpu", "_host", "_host_shapes", "_torch", "ops"],
    ["_dispatch"],
    ["_methods", "_postprocess", "_attributes", "_merging", "_shapes", "_threads"],
    ["__init__", "_io", "integrations"],
    ["datasets"],
    ["evaluation", "scenes"],
    ["detector", "yolo"],
    ["cli", "__main__"],
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def read_imports():
    """Each module's imports from the package, those inside functions too."""
    files = {}
    for path in (
        p for top in ("crowdnms", "kernels", "detector") for p in ROOT.glob(f"{top}/**/*.py")
    ):
        parts = path.relative_to(ROOT).with_suffix("").parts
        files[".".join(parts if parts[0] == "crowdnms" else ("crowdnms", *parts))] = path

    def find(*names):
        return next((m for n in names for m in (n, f"{n}.__init__") if m in files), None)

    imports = {}
    for module, path in files.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found |= {find(alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
                names = [alias.name for alias in node.names if alias.name != "_core"]
                found |= {find(f"{base}.{name}", base) for name in names}
        imports[module] = found - {None, module}
    return imports


def height_of(module):
    return HEIGHTS[module.split(".")[1]]


def test_imports_run_one_way():
    imports = read_imports()
    assert "crowdnms.ops" in imports["crowdnms._dispatch"]  # one from inside a function
    graphlib.TopologicalSorter(imports).prepare()  # raises on a circle
    assert {module.split(".")[1] for module in imports} == HEIGHTS.keys()
    for module, others in imports.items():
        for other in others:
            assert height_of(other) <= height_of(module), f"{module} imports {other}"


def test_the_reference_shares_no_code_that_reads_options():
    assert read_imports()["crowdnms.reference"] == {"crowdnms._arrays", "crowdnms._geometry"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_the_benchmarks_import_what_the_package_has(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("crowdnms"):
            try:
                exec(ast.unparse(node), {})
            except ModuleNotFoundError as error:
                if error.name.startswith("crowdnms"):
                    raise
                pytest.skip(f"needs {error.name}")


CALLER = """
from typing import Any
import crowdnms
from numpy.typing import NDArray
from typing_extensions import assert_type
{imports}

def call(boxes: {given}, scores: {given}) -> None:
    indices, new_scores = crowdnms.greedy_nms(boxes, scores)
    assert_type(indices, {result})
    assert_type(crowdnms.soft_nms(boxes, [0.5], metric="ios").valid, {result})
    assert_type(crowdnms.adaptive_nms(boxes, scores, 0.5).scores, {result})
    assert_type(crowdnms.noh_nms(boxes, scores, scores, boxes).scores, {result})
    assert_type(crowdnms.ma_nms(boxes, scores, scores, 0).indices, {result})
    assert_type(crowdnms.nms(boxes, scores, 0.5), {result})
    assert_type(crowdnms.batched_nms(boxes, scores, scores, 0.5), {result})
    assert_type(crowdnms.postprocess(boxes, scores, method="soft").labels, {result})
    assert_type(crowdnms.merge_boxes(boxes, scores).groups, {result})
    assert_type(crowdnms.crowd_attributes(boxes)[2], {result})
    assert_type(crowdnms.encode_nearby(boxes, boxes), {result})
    crowdnms.greedy_nms("boxes", scores)  # type-var
    crowdnms.greedy_nms(boxes, None)  # arg-type
    crowdnms.postprocess(boxes, scores, method="sofft")  # arg-type
    crowdnms.soft_nms(boxes, scores, decay="gausian")  # arg-type
    crowdnms.ma_nms(boxes, scores, 0, 0, metric="ios")  # call-arg
    crowdnms.greedy_nms(boxes, scores).indices.nonsense  # attr-defined
"""


def test_mypy_follows_the_kind_of_boxes_and_finds_mistakes(tmp_path, request):
    pytest.importorskip("mypy")
    callers = {"arrays": ("NDArray[Any]",) * 2, "lists": ("list[list[float]]", "NDArray[Any]")}
    template = CALLER
    if importlib.util.find_spec("torch"):
        callers["tensors"] = "Tensor", "Tensor"
    else:  # an unknown Tensor might be a string
        template = CALLER.replace("  # type-var", "")
    expected = set()
    for name, (given, result) in callers.items():
        imports = "from torch import Tensor" if name == "tensors" else ""
        code = template.format(imports=imports, given=given, result=result)
        (tmp_path / f"{name}.py").write_text(code)
        marks = (line.partition("  # ")[2] for line in code.splitlines())
        expected |= {(name, str(number), mark) for number, mark in enumerate(marks, 1) if mark}
    cache = request.config.cache.mkdir("mypy")  # reading torch takes most of a minute
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", f"--cache-dir={cache}", "."]
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    found = re.findall(r"^(\w+)\.py:(\d+): error: .*\[([a-z-]+)\]$", done.stdout, re.MULTILINE)
    assert set(found) == expected, done.stdout + done.stderr
