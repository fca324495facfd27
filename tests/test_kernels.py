"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from problems import (
    DTYPES,
    Problem,
    assert_right,
    attributes_by_brute_force,
    make_problem,
    random_problem,
)

import crowdnms
from crowdnms._inputs import Columns
from crowdnms._methods import METHODS
from crowdnms._options import check_options
from crowdnms.scenes import generate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Tiles so small that a few boxes need several tiles, and several scans of them.
_TILED = {"resident_blocks": (), "tile": 8, "scan": 2}
REGIMES = {
    "resident": {"resident_blocks": (8, 64)},
    "rounds": _TILED | {"rounds": 12},
    "rounds, then replay": _TILED | {"rounds": 1},
    "replay": _TILED | {"rounds": 0},
}


@pytest.fixture(params=REGIMES)
def regime(request, tune_kernels):
    tune_kernels(**REGIMES[request.param])
    return request.param


def on_device(array):
    return torch.as_tensor(array, device=DEVICE)


def run(problem, **changes):
    return problem.run(on_device, backend="triton", **changes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=max(settings().max_examples // 25, 1))
@given(seed=st.integers(0, 2**32))
def test_agrees_with_the_reference(regime, method, dtype, seed):
    problem = random_problem(
        method, dtype, seed + 1000 * list(REGIMES).index(regime), [8, 9, 17, 20]
    )
    assert_right(problem, run(problem))


@pytest.mark.parametrize("layout", ["chain", "pile"])
@pytest.mark.parametrize(
    ("method", "options"),
    [("greedy", {}), ("ma", {}), ("noh", {"rescue_weight": 0.3, "decay": "linear"})],
)
def test_chains_and_piles_outlast_the_rounds(tune_kernels, method, options, layout):
    tune_kernels(resident_blocks=(), tile=16, scan=2, rounds=3)
    problem = make_problem(method, np.float32, layout, 50, 2, **options)
    assert_right(problem, run(problem))


def test_a_late_winner_spends_the_count_first(regime):
    """Box 3 is kept in the first round and box 1 in the second, but box 1 hits box 4 first."""
    lefts = np.array([-5.0, -2, 50, 3, 0])[:, None]
    boxes = np.c_[lefts, 0 * lefts, lefts + 12, 0 * lefts + 1]
    problem = make_problem("ma", np.float64, "grid", 5, 1)
    problem.columns = [boxes, np.array([1, 0.95, 0.1, 0.6, 0.5]), np.full(5, 0.9), np.zeros(5)]
    result = run(problem)
    assert result.indices.tolist() == [0, 1, 3, 4, 2]
    assert result.scores[3].item() == pytest.approx(0.5 * (1.5 - 10 / 14) * 0.9**3)


@pytest.mark.parametrize("cap", [None, 0, 3, 30])
def test_a_batch_is_padded_like_the_engines(regime, cap):
    problem = make_problem("greedy", np.float32, "grid", 27, 5, (0, 1)).take(
        np.arange(27).reshape(3, 9)
    )
    problem.columns[1][1] = -np.inf
    for own, expected in zip(
        run(problem, max_detections=cap), problem.run(max_detections=cap), strict=True
    ):
        assert_array_equal(own.cpu(), expected)


@pytest.mark.parametrize(
    ("method", "column", "value"),
    [
        ("greedy", 0, np.nan),
        ("greedy", 0, [5, 5, 4, 9]),
        ("greedy", 0, [0, 0, 2e19, 1e19]),
        ("greedy", 1, np.inf),
        ("soft", 1, -0.5),
        ("adaptive", 2, 1.5),
        ("noh", 3, [0, 0, 0, np.inf]),
        ("ma", 3, np.nan),
    ],
)
@pytest.mark.parametrize("name", ["resident", "rounds, then replay"])
def test_a_bad_row_raises_or_is_padding(tune_kernels, name, method, column, value):
    tune_kernels(**REGIMES[name])
    problem = make_problem(method, np.float32, "crowd", 10, 2)
    problem.columns[column][9] = value
    with pytest.raises(ValueError, match=r"\[9\] is "):
        run(problem)
    assert_right(problem.take(slice(9)), run(problem, check_values=False))
    problem.columns[1][9] = -np.inf
    assert_right(problem.take(slice(9)), run(problem))


def test_the_drop_ins_rule(regime):
    from crowdnms._torch import suppress_now

    boxes = on_device(np.float32([[0, 0, 12, 5], [4, 0, 16, 5], [12, 5, 0, 0], [1, 0, 12, 5]]))
    options = check_options("drop_in", 0.5, None, None, "xyxy", "triton", True, "hard")
    kept, _ = suppress_now((boxes, on_device(np.float32([4, 3, 2, 1])), None, None, None), options)
    assert kept.tolist() == [0, 1, 2]


def test_conversions_happen_on_the_device(tune_kernels):
    boxes = on_device(np.float16([[0, 0, 200, 200], [10, 0, 210, 200], [10, 0, 210, 200]]))
    scores = on_device([[0.75], [0.5], [0.25]]).bfloat16().requires_grad_()
    options = {"classes": on_device([1.0, 1.0, 2.0]), "backend": "triton", "score_threshold": 0.2}
    kept = crowdnms.ma_nms(boxes.T.contiguous().T, scores, 0, 0, **options)
    assert (kept.indices.tolist(), kept.scores.dtype) == ([0, 2], torch.float32)
    assert not kept.scores.requires_grad
    with pytest.raises(ValueError, match=r"classes\[1\] is 1.5"):
        crowdnms.soft_nms(boxes, scores, classes=on_device([1, 1.5, 2]), backend="triton")
    assert crowdnms.soft_nms(boxes[:0], scores[:0], backend="triton").indices.shape == (0,)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["grid", "mixed"])
def test_crowd_attributes(tune_kernels, layout, dtype):
    from crowdnms.kernels import launch

    tune_kernels(**_TILED)
    problem = make_problem("greedy", dtype, layout, 42, 1, (0, 1)).take(
        np.arange(42).reshape(2, 21)
    )
    cast, options = problem.prepared()
    rule = options.rules[cast.boxes.itemsize]
    tensors = Columns(on_device(cast.boxes), None, classes=on_device(cast.classes))
    found = [each.cpu().numpy() for each in launch.describe(tensors, rule)]
    for image in range(2):
        density, count, nearby = attributes_by_brute_force(
            cast.boxes[image], 0.5, cast.classes[image]
        )
        assert_array_equal(found[0][image], density)
        assert_array_equal(found[1][image], count)
        assert_array_equal(
            crowdnms.encode_nearby(cast.boxes[image], cast.boxes[image][found[2][image]]), nearby
        )
    tensors.boxes[1, 20, 0] = np.nan
    assert launch.describe(tensors, rule) is None


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sizes", [{}, {"tile": 8, "scan": 2}])
def test_a_whole_scene_in_tiles(tune_kernels, method, sizes):
    tune_kernels(resident_blocks=(), **sizes)
    frame = generate(0, people=6).candidates
    problem = Problem(
        method, [frame[n] for n in ("boxes", "scores", *METHODS[method].attributes)], {}
    )
    assert_right(problem, run(problem))
