"""Regions, classes, boxes without area and tied scores, where the engine leaves its one loop."""

import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal
from problems import DTYPES, assert_right, attributes_by_brute_force, make_problem, random_problem
from regions import ONE_LOOP, run_with

import crowdnms
from crowdnms._options import METHODS

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=settings().max_examples // 4)
@given(seed=st.integers(0, 2**32), dtype=st.sampled_from(DTYPES))
def test_small_regions_give_the_one_loops_result(method, dtype, seed):
    problem = random_problem(method, dtype, seed, [700, 3000])
    assert_equal(run_with(problem, 4 + seed % 25, 1 + seed % 3), run_with(problem, ONE_LOOP))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("greedy", {}),
        ("greedy", {"metric": "ios", "max_detections": 4000}),
        ("soft", {"decay": "gaussian", "iou_threshold": 0.2}),
        ("adaptive", {}),
        ("noh", {"rescue_weight": 0.3, "decay": "linear", "nearby_sigma": 1}),
        ("ma", {"labels": (0, 0, 0, 0, 0, 0, 1, 2)}),
    ],
)
def test_a_large_image_is_the_same_in_any_regions_on_any_threads(method, options):
    problem = make_problem(method, np.float32, "crowd", 50_000, 1, **options)
    expected = run_with(problem, ONE_LOOP)
    assert_equal(problem.run(), expected)
    assert_equal(run_with(problem, 150, threads=3), expected)


def test_rescues_are_the_same_in_regions():
    problem = make_problem("noh", np.float32, "crowd", 8000, 1, rescue_weight=0.6)
    problem.columns[3][:] = 0  # each box expects its duplicates, and so rescues many
    assert_equal(run_with(problem, 300), run_with(problem, ONE_LOOP))


def test_merging_is_the_same_at_any_region_size():
    columns = make_problem("greedy", np.float32, "crowd", 3000, 2).columns
    merging = types.SimpleNamespace(run=lambda: crowdnms.merge_boxes(*columns))
    assert_equal(run_with(merging, 100), run_with(merging, ONE_LOOP))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("piles", [3, 60])
def test_regions_that_give_up_on_a_pile_lose_nothing(method, piles):
    problem = make_problem(method, np.float32, "crowd", 12_000, 2)
    boxes, random = problem.columns[0], np.random.default_rng(0)
    corners = np.tile(random.uniform(0, boxes.max(), (piles, 2)), 2) + np.array([0, 0, 200, 200])
    boxes[::8] = corners[random.integers(piles, size=1500)] + random.normal(0, 9, (1500, 4))
    assert_equal(run_with(problem, 200, threads=2), run_with(problem, ONE_LOOP))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layout", ["crowd", "pile", "grid"])
def test_a_cap_cuts_the_whole_result_short(method, layout):
    for seed in (1, 2, 3):  # with negative scores, and with ties
        problem = make_problem(method, np.float32, layout, 1500, seed, labels=range(3))
        whole = problem.run()
        for cap in (1, 10, 60, 200):
            assert_equal(tuple(problem.run(max_detections=cap)), [each[:cap] for each in whole])


def run_script(code):
    command = [sys.executable, "-c", "import numpy as np, crowdnms\n" + textwrap.dedent(code)]
    return subprocess.check_output(command, text=True, timeout=120).strip()


def test_a_pile_across_regions_is_not_quadratic():
    """If it were, the script would take over ten minutes."""
    script = """
        corners = np.stack(np.divmod(np.arange(1500**2), 1500), 1).astype(np.float32)
        boxes = np.c_[corners, corners + 1]
        boxes[::5] = 700, 700, 800, 701
        print(len(crowdnms.greedy_nms(boxes, np.ones(len(boxes), np.float32)).indices))
    """
    assert run_script(script) == str(1500**2 // 5 * 4 + 1)


def test_merging_among_large_weak_boxes_is_not_quadratic():
    """If each large box were compared with all that it covers, this would take ten minutes."""
    script = """
        small = np.stack(np.divmod(np.arange(1500**2), 1500), 1).astype(np.float32) * 2
        large = np.random.default_rng(0).uniform(-50, 0, (len(small) // 5, 2)).astype(np.float32)
        boxes = np.r_[np.c_[small, small + 1], np.c_[large, large + 3100]]
        scores = np.r_[np.ones(len(small)), np.full(len(large), 0.1)].astype(np.float32)
        groups = crowdnms.merge_boxes(boxes, scores, metric="ios").groups
        print(groups.max() + 1, groups[len(small):].max())
    """
    assert run_script(script) == f"{1500**2} 0"


def test_a_thread_with_a_small_stack_is_enough():
    """A C program may give it 64 KB. The first labels take the sort to its full depth."""
    script = """
        import threading
        random = np.random.default_rng(0)
        def work():
            classes = np.r_[np.arange(20), 1 << np.arange(5, 63)][::-1]
            crowdnms.greedy_nms(np.ones((78, 1)) * [0, 0, 1, 1], [1] * 78, classes=classes)
            for size in (3, 5000, 400_000):  # the flat scan, the grid or the tree, and regions
                corners = random.uniform(0, 3 * size**0.5, (size, 2))
                boxes, scores = np.c_[corners, corners + 5], random.random(size)
                for method in ("greedy", "soft"):
                    crowdnms.postprocess(boxes, np.c_[scores, scores**3 + 0.1], method=method)
                crowdnms.merge_boxes(boxes, scores), crowdnms.crowd_attributes(boxes)
            print("done")
        threading.stack_size(64 << 10)
        threading.Thread(target=work).start()
    """
    assert run_script(script) == "done"


def test_tied_scores_in_a_tree_whose_last_entry_is_nearly_empty():
    """The sanitizers see a read past the last leaf."""
    boxes = np.arange(2100.0)[:, None] * [2, 0, 2, 0] + [0, 0, 1, 1]
    assert_array_equal(crowdnms.greedy_nms(boxes, np.ones(2100)).indices, np.arange(2100))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", ["greedy", "ma"])
@pytest.mark.parametrize("size", [600, 2500])
def test_ties_and_boxes_without_area(method, dtype, size):
    problem = make_problem(method, dtype, "crowd", size, 3)
    boxes = problem.columns[0]
    assert len(set(problem.columns[1])) == 5
    assert_right(problem, problem.run())
    boxes[::3], boxes[1::7, ::2] = 0, 0
    assert_right(problem, problem.run())
    assert_array_equal(
        crowdnms.crowd_attributes(boxes)[0], attributes_by_brute_force(boxes, 0.5)[0]
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_classes_are_merged_in_order_of_score_then_row(dtype):
    random = np.random.default_rng(0)
    for size, spread in ((17, 1), (300, 1e-6), (5000, 1e-13), (5000, 30)):
        scores = (random.choice([-1, 1], size) * np.exp(random.normal(0, spread, size) / 4)).astype(
            dtype
        )
        scores[random.integers(size, size=size // 4)] = random.choice(
            [0.0, -0.0, scores[0]], size // 4
        )
        boxes, classes = np.tile(dtype([0, 0, 1, 1]), (size, 1)), random.permutation(size) << 40
        kept = crowdnms.greedy_nms(boxes, scores, classes=classes)
        assert_array_equal(kept.indices, np.argsort(-scores, kind="stable"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_pruning_by_area_misses_no_hit_on_the_gate(dtype):
    """The IoU of nested boxes is the ratio of their areas. Each box fills leaves of its own."""
    random = np.random.default_rng(0)
    for width, share in random.uniform([1, 0.01], [50, 0.2], (100, 2)):
        pair = dtype([[0, 0, width, 7], [0, 0, width * share, 7]])
        gate = float(crowdnms.crowd_attributes(pair)[0][0])
        assert len(crowdnms.greedy_nms(pair.repeat(160, 0), np.ones(320, dtype), gate).indices) == 1
