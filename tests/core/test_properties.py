"""What must hold without any reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal
from problems import DTYPES, Problem, random_problem

import crowdnms
from crowdnms._options import METHODS

seeded = given(seed=st.integers(0, 2**32), dtype=st.sampled_from(DTYPES))
each_method = pytest.mark.parametrize("method", METHODS)


@seeded
def test_a_huge_count_turns_the_suppression_factors_off(seed, dtype):
    problem = random_problem("ma", dtype, seed)
    never_spent = Problem("ma", [*problem.columns[:3], 1e9], problem.options)
    assert_equal(never_spent.run(), problem.run(c2=1, c3=1))


@seeded
def test_adaptive_at_density_zero_is_greedy(seed, dtype):
    problem = random_problem("greedy", dtype, seed)
    del problem.options["metric"]
    assert_equal(crowdnms.adaptive_nms(*problem.columns, 0, **problem.options), problem.run())


@each_method
@seeded
def test_a_batch_equals_its_images(method, seed, dtype):
    problem = random_problem(method, dtype, seed, [0, 3, 51, 450])
    rows = np.arange(len(problem.columns[1])).reshape(3, -1)
    batch, cap = problem.take(rows).run(), problem.options["max_detections"]
    assert batch.indices.shape == batch.scores.shape == (3, rows.shape[1] if cap is None else cap)
    for indices, scores, valid, own in zip(*batch, batch.valid, rows, strict=True):
        assert_equal((indices[valid], scores[valid]), problem.take(own).run())
        assert set(indices[valid.sum() :]) <= {-1}
        assert set(scores[valid.sum() :]) <= {0}


@each_method
@seeded
def test_classes_equal_separate_calls(method, seed, dtype):
    problem = random_problem(method, dtype, seed)
    classes = np.random.default_rng(seed).choice([-(2**62), 0, 5], len(problem.columns[1]))
    together = problem.run(classes=classes, max_detections=None)
    for label in set(classes):
        rows, own = np.flatnonzero(classes == label), classes[together.indices] == label
        alone = problem.take(rows).run(classes=None, max_detections=None)
        assert_array_equal(together.indices[own], rows[alone.indices])
        assert_array_equal(together.scores[own], alone.scores)


@each_method
@seeded
def test_a_cap_gives_a_prefix(method, seed, dtype):
    problem, cap = random_problem(method, dtype, seed), seed % 12
    indices, scores = problem.run(max_detections=None)
    assert_equal(problem.run(max_detections=cap), (indices[:cap], scores[:cap]))
