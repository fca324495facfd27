"""The engine's checks on the NEON build, under qemu."""

import subprocess
from pathlib import Path

import pytest
from driver import OK, Driver
from numpy.testing import assert_array_equal
from problems import (
    DTYPES,
    SIZES,
    assert_right,
    attributes_by_brute_force,
    random_problem,
    rotated_problem,
)

from crowdnms._options import METHODS

pytestmark = pytest.mark.slow
COMPILERS = {"gcc": ["aarch64-linux-gnu-g++"], "clang": ["clang++", "--target=aarch64-linux-gnu"]}


@pytest.fixture(scope="module", params=COMPILERS)
def engine(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("neon") / "driver"
    sources = "tests/support/engine_driver.cpp cpp/c_interface.cpp cpp/engine.cpp"
    flags = (
        "-std=c++17 -O3 -ffp-contract=off -static -pthread -Wall -Werror -Iinclude -DWITH_ENGINE"
    )
    command = [*COMPILERS[request.param], *flags.split(), *sources.split(), "-o", program]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    with Driver("qemu-aarch64", program) as driver:
        yield driver


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", METHODS)
def test_agrees_with_the_reference(engine, method, dtype):
    for seed in range(150):
        problem = random_problem(method, dtype, seed, SIZES if seed % 30 else [2049, 4100])
        reply = engine.suppress(problem)
        assert reply.error == OK
        assert_right(problem, reply[:2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_rotated_boxes(engine, dtype):
    for seed in range(30):
        problem = rotated_problem("soft", dtype, seed, [7, 33, 140])
        assert_right(problem, engine.suppress(problem)[:2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_crowd_attributes(engine, dtype):
    for seed in range(50):
        problem = random_problem("greedy", dtype, seed)
        options = problem.options
        if options["box_format"] == "xyxy":
            given = problem.columns[0], options["iou_threshold"], options.get("classes")
            assert_array_equal(engine.describe(*given), attributes_by_brute_force(*given)[:2])
