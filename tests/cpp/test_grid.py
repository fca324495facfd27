"""Hard runs on the engine's grid, against the reference and against the tree."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal
from problems import DTYPES, LAYOUTS, Problem, assert_right, make_problem
from regions import ONE_LOOP, run_with

import crowdnms

pytestmark = [pytest.mark.usefixtures("instruction_set"), pytest.mark.parametrize("dtype", DTYPES)]
GATES = [0.4, 0.45, 0.5, 0.6, 2 / 3, 0.75, 0.9, 1]


@given(
    method=st.sampled_from(["greedy", "adaptive"]),
    layout=st.sampled_from(LAYOUTS),
    size=st.sampled_from([33, 64, 257, 700]),
    gate=st.sampled_from(GATES),
    box_format=st.sampled_from(["xyxy", "cxcywh"]),
    cap=st.sampled_from([None, None, 1, 40]),
    seed=st.integers(0, 2**32),
)
def test_agrees_with_the_reference(dtype, method, layout, size, gate, box_format, cap, seed):
    options = {"iou_threshold": gate, "box_format": box_format, "max_detections": cap}
    problem = make_problem(method, dtype, layout, size, seed, **options)
    assert_right(problem, run_with(problem, 16))  # the grid then takes 24 to 1,536 boxes


@settings(max_examples=settings().max_examples // 4)
@given(
    method=st.sampled_from(["greedy", "adaptive"]),
    layout=st.sampled_from(LAYOUTS),
    gate=st.sampled_from(GATES),
    seed=st.integers(0, 2**32),
)
def test_grids_in_regions_give_the_trees_result(dtype, method, layout, gate, seed):
    problem = make_problem(method, dtype, layout, 6000, seed, iou_threshold=gate)
    assert_equal(run_with(problem, 10 + seed % 40, 1 + seed % 3), run_with(problem, ONE_LOOP))


@pytest.mark.parametrize("gate", [0.4, 0.5, 0.8])
@pytest.mark.parametrize("axis", [0, 1])
def test_no_hit_is_missed_at_the_edge_of_a_zone_or_level(dtype, gate, axis):
    """A box that holds the kept one at one end has the farthest centre and the largest area."""
    random, size = np.random.default_rng(0), 4000
    sides = np.round(2 ** random.uniform(2, 6, (size, 2))) * 4
    corners = np.stack(np.divmod(np.arange(size), 64), 1) * 1024.0 + random.integers(
        64, size=(size, 2)
    )
    kept = np.c_[corners, corners + sides]
    hit = kept.copy()
    growth = sides[:, axis] * (1 / gate - 1)
    hit[::2, axis + 2] += growth[::2]
    hit[1::2, axis] -= growth[1::2]
    boxes = np.r_[kept, hit].astype(dtype)
    for scores in (np.arange(2 * size, 0, -1), np.arange(2 * size)):
        assert len(crowdnms.greedy_nms(boxes, scores.astype(dtype), gate).indices) == size


def test_the_tree_takes_over_where_the_grid_gives_up(dtype):
    """Slivers in both directions meet too many cells, and specks have no safe zone."""
    steps = np.arange(1000.0)[:, None]
    lying = steps * [0, 1, 0, 1] + [0, 0, 1e6, 1]
    specks = np.finfo(dtype).tiny ** 0.5 * 1e-3 * (steps * [1, 0, 1, 0] + [0, 0, 4, 1])
    for boxes in (np.r_[lying, lying[:, [1, 0, 3, 2]]], specks):
        boxes = np.r_[boxes, boxes].astype(dtype)
        scores = np.random.default_rng(0).random(len(boxes)).astype(dtype)
        problem = Problem("greedy", [boxes, scores], {})
        assert_right(problem, problem.run())
