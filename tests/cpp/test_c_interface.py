"""The C interface: its docs' example through both CMake routes, and its agreement with Python."""

import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from driver import BAD_ARGUMENT, BAD_OPTION, BAD_VALUE, OK, OUT_OF_MEMORY, Driver
from problems import (
    DTYPES,
    ROTATED_METHODS,
    Problem,
    hits_on_the_gate,
    make_problem,
    random_problem,
    rotated_problem,
)

from crowdnms._options import METHODS

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cmake"), reason="needs Linux and CMake"
)
ROOT = Path(__file__).parents[2]
DOCS = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "c.md").read_text("utf-8"), re.S))
DRIVER = """
enable_language(CXX)
add_executable(driver crowdnms/tests/support/engine_driver.cpp)
target_link_libraries(driver PRIVATE crowdnms::crowdnms)
target_link_options(driver PRIVATE -fno-fast-math)
"""


def build_example(folder, lists, *flags):
    (folder / "main.c").write_text(DOCS["c"])
    (folder / "CMakeLists.txt").write_text(lists)
    strict = "-DCMAKE_C_FLAGS=-std=c99 -pedantic -Wall -Werror"
    subprocess.run(["cmake", "-S", folder, "-B", folder / "build", strict, *flags], check=True)
    subprocess.run(["cmake", "--build", folder / "build"], check=True)
    return folder / "build"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Under a parent project whose flags would break the engine, if they reached it."""
    folder = tmp_path_factory.mktemp("c")
    (folder / "crowdnms").symlink_to(ROOT)
    return build_example(folder, DOCS["cmake"] + DRIVER, "-DCMAKE_CXX_FLAGS=-ffast-math")


@pytest.fixture
def driver(build):
    with Driver(build / "driver") as running:
        yield running


def test_the_example_through_add_subdirectory_and_find_package(build, tmp_path):
    subprocess.run(["cmake", "--install", build, "--prefix", tmp_path / "prefix"], check=True)
    earlier = "find_package(crowdnms 0.1 REQUIRED)"  # a later release serves it
    lists = DOCS["cmake"].replace("add_subdirectory(crowdnms)", earlier)
    installed = build_example(tmp_path, lists, f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    for folder in (build, installed):
        assert subprocess.check_output([folder / "example"], text=True) == DOCS["text"]


def assert_same_as_python(driver, problem):
    """Returns the error code."""
    reply = driver.suppress(problem)
    try:
        expected = problem.run()
    except (TypeError, ValueError) as error:
        message = str(error)
    else:
        assert (reply.error, reply.message, reply.bad_row) == (OK, "", -1), problem.options
        assert [c.tobytes() for c in reply[:2]] == [c.tobytes() for c in expected], problem.options
        return OK
    assert len(reply.indices) == 0
    if row := re.match(r"\w+\[(\d+)\]", message):
        assert (reply.error, reply.bad_row) == (BAD_VALUE, int(row[1])), message
    else:
        assert reply.error == BAD_OPTION, message
        assert re.search(rf"\b{reply.message.split()[0]}\b", message)
    return reply.error


def test_results_and_defaults_equal_pythons(driver):
    for method, dtype in itertools.product(METHODS, DTYPES):
        for seed in range(100):
            assert assert_same_as_python(driver, random_problem(method, dtype, seed)) == OK
        for layout in ("crowd", "pile"):
            plain = make_problem(method, dtype, layout, 500, 1)
            assert assert_same_as_python(driver, plain) == OK


@pytest.mark.parametrize("dtype", DTYPES)
def test_pruning_has_its_slack(driver, dtype):
    for problem in hits_on_the_gate(dtype, offset=0, copies=256):
        assert len(driver.suppress(problem).indices) == 1


def test_every_option_is_refused_or_rounded_as_in_python(driver):
    numbers = [np.nan, -1e300, -1, -1e-300, 0, 1e-300, 1e-42, 1e-6, 0.7, 1, 1 + 1e-12, 1e39, 1e300]
    own = {name for method in METHODS.values() for name in method.options}
    values = dict.fromkeys(sorted(own | {"iou_threshold", "score_threshold"}), numbers)
    values |= {"metric": ["ios", -1, 2], "box_format": [-1, 3], "weak_suppression": [False]}
    values |= {
        "decay": ["gaussian", -1, 3],
        "max_detections": [-1, 0, 7],
        "sigma": [np.inf, *numbers],
    }
    for method, dtype in itertools.product(METHODS, DTYPES):
        columns = make_problem(method, dtype, "pile", 40, 4).columns
        starts = [{}, {"decay": "gaussian"}] if "sigma" in METHODS[method].options else [{}]
        for start, name in itertools.product(starts, values):
            for value in values[name]:
                assert_same_as_python(driver, Problem(method, columns, start | {name: value}))


def test_bad_values_are_found_or_skipped_as_in_python(driver):
    random, refused = np.random.default_rng(0), 0
    for method, dtype, seed in itertools.product(METHODS, DTYPES, range(60)):
        problem = random_problem(method, dtype, seed, [1, 2, 9, 33, 300])
        for _ in range(2):
            column = problem.columns[random.integers(len(problem.columns))]
            column.flat[random.integers(column.size)] = random.choice(
                [np.nan, np.inf, -np.inf, -9, 3e38]
            )
        refused += assert_same_as_python(driver, problem) == BAD_VALUE
        problem.options["check_values"] = False
        assert assert_same_as_python(driver, problem) == OK
    assert refused > 300


def test_columns_and_sizes(driver):
    for method, facts in METHODS.items():
        problem = make_problem(method, np.float32, "crowd", 20, 1)
        for name in ("boxes", "scores", "density", "count", "nearby"):
            if name in ("boxes", "scores", *facts.attributes):
                reply = driver.suppress(problem, **{name: None})
                assert (reply.error, name in reply.message) == (BAD_ARGUMENT, True)
            else:  # so that one image serves every method
                unread = {name: np.full(80, np.nan, np.float32)}
                assert driver.suppress(problem, **unread).error == OK
        for size in (-1, 2**24 + 1, 2**32 + 5):
            assert driver.suppress(problem, size).error == BAD_ARGUMENT
    assert (
        "output" in driver.suppress(problem.take([]), 20, **problem.prepared()[0]._asdict()).message
    )


def test_running_out_of_memory_is_an_error_code(driver):
    import resource

    size, small = 1_000_000, make_problem("soft", np.float32, "crowd", 20, 1)
    corners = np.float32(np.arange(size)[:, None] * [2, 0, 2, 0] + [0, 0, 1, 1])
    large = Problem("soft", [corners, np.ones(size, np.float32)], {})
    assert driver.suppress(small).error == OK
    held = int(Path(f"/proc/{driver.pid}/statm").read_text().split()[0]) * resource.getpagesize()
    limit = held + 34 * size  # the driver's own arrays take 32 bytes a box
    resource.prlimit(driver.pid, resource.RLIMIT_AS, (limit, limit))
    assert driver.suppress(large).error == OUT_OF_MEMORY
    assert driver.suppress(small).error == OK


@pytest.mark.parametrize("dtype", DTYPES)
def test_rotated_boxes(driver, dtype):
    for method, seed in itertools.product(ROTATED_METHODS, range(20)):
        assert assert_same_as_python(driver, rotated_problem(method, dtype, seed)) == OK
    angles = np.array([0, 1, 45, 2], dtype)
    soft, noh = (make_problem(m, dtype, "crowd", 4, 1, angles=angles) for m in ("soft", "noh"))
    assert assert_same_as_python(driver, soft) == BAD_VALUE
    assert driver.suppress(noh).error == BAD_OPTION
