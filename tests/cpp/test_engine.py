"""The C++ engine against the reference, on each instruction set that this machine has."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from problems import (
    DTYPES,
    GATES,
    LAYOUTS,
    SIZES,
    assert_right,
    attributes_by_brute_force,
    hits_on_the_gate,
    make_problem,
    random_problem,
)

import crowdnms
from crowdnms._options import METHODS
from crowdnms.scenes import generate

pytestmark = [pytest.mark.usefixtures("instruction_set"), pytest.mark.parametrize("dtype", DTYPES)]


@pytest.mark.parametrize("method", METHODS)
@given(seed=st.integers(0, 2**32))
def test_agrees_with_the_reference(method, dtype, seed):
    problem = random_problem(method, dtype, seed)
    assert_right(problem, problem.run())


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=max(settings().max_examples // 25, 1))
@given(seed=st.integers(0, 2**32))
def test_agrees_where_the_tree_grows_a_level(method, dtype, seed):
    problem = random_problem(method, dtype, seed, [1023, 2047, 2048, 2049, 2561, 4100])
    assert_right(problem, problem.run())


@pytest.mark.parametrize("labels", [None, range(3), range(5000)])
def test_a_deep_tree_equals_its_far_apart_scenes(dtype, labels):
    scenes = [generate(seed).candidates for seed in range(70)]
    random = np.random.default_rng(0)
    for number, scene in enumerate(scenes):
        scene["boxes"] = (scene["boxes"] + np.tile(divmod(number, 9), 2) * 5000).astype(dtype)
        scene["classes"] = random.choice(labels or [0], len(scene["scores"]))

    def run(scene):
        columns = (scene[name] for name in ("boxes", "scores", "density", "count"))
        return crowdnms.ma_nms(*columns, classes=scene["classes"] if labels else None)

    whole = run({name: np.concatenate([scene[name] for scene in scenes]) for name in scenes[0]})
    parts = [run(scene) for scene in scenes]
    rows = np.concatenate([part.indices + 1150 * number for number, part in enumerate(parts)])
    scores = np.concatenate([part.scores for part in parts])
    order = np.lexsort((rows, -scores))
    assert_array_equal(whole.indices, rows[order])
    assert_array_equal(whole.scores, scores[order])


@pytest.mark.parametrize("copies", [256, 4096])
@pytest.mark.parametrize("offset", [0, 1e-3, 1000, -4e6])
def test_pruning_misses_no_hit_exactly_on_the_gate(dtype, offset, copies):
    for problem in hits_on_the_gate(dtype, offset, copies):
        assert len(problem.run().indices) == 1


def test_pruning_misses_no_hit_that_rounds_up_to_a_subnormal_gate(dtype):
    gate, width = float(np.finfo(dtype).smallest_subnormal), 2.0**100
    pair = np.array([[-width, 0, gate * width * 1.25, 1], [0, 0, width, 1]], dtype)
    kept = crowdnms.greedy_nms(np.repeat(pair, 256, axis=0), np.ones(512, dtype), gate)
    assert kept.indices.tolist() == [0]


@given(
    layout=st.sampled_from(LAYOUTS),
    size=st.sampled_from([*SIZES, 2100]),
    gate=st.sampled_from(GATES),
    labels=st.sampled_from([None, (3, -(2**40))]),
    seed=st.integers(0, 2**32),
)
@settings(max_examples=settings().max_examples // 2)
def test_crowd_attributes(dtype, layout, size, gate, labels, seed):
    problem = make_problem("greedy", dtype, layout, size, seed, labels)
    boxes, classes = problem.columns[0], problem.options.get("classes")
    density, count, nearby = crowdnms.crowd_attributes(boxes, gate, classes=classes)
    expected = attributes_by_brute_force(boxes, gate, classes)
    assert_array_equal(density, expected[0])
    assert_array_equal(count, expected[1])
    assert_allclose(nearby, expected[2], rtol=1e-6)


def test_a_weight_fades_to_zero_and_stays_there(dtype):
    boxes, scores = np.array([[0, 0, 4, 4]] * 2, dtype), np.ones(2, dtype)
    for exponent in (1, 80, 100, 110, 700, 740, 750, 755, 1e4, 1e30):
        kept = crowdnms.soft_nms(
            boxes, scores, decay="gaussian", sigma=1 / exponent, score_threshold=0
        )
        expected = np.exp(-np.array([0, exponent], dtype))
        assert_allclose(
            kept.scores, expected[expected > 0], rtol=1e-4, atol=np.finfo(dtype).smallest_subnormal
        )


def test_a_subnormal_density_is_raised_to_its_power(dtype):
    density = 9 * np.finfo(dtype).smallest_subnormal
    kept = crowdnms.ma_nms(
        np.array([[0, 0, 4, 4]] * 2, dtype), np.ones(2, dtype), density, 0, 0, c1=0.001
    )
    assert_allclose(kept.scores, [1, float(density) ** 0.001], rtol=1e-4)
