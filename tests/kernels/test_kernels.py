"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from problems import (
    DTYPES,
    ROTATED_METHODS,
    Problem,
    assert_right,
    attributes_by_brute_force,
    make_problem,
    random_problem,
    rotated_problem,
)

import crowdnms
from crowdnms import _dispatch
from crowdnms._inputs import Columns
from crowdnms._options import METHODS
from crowdnms.scenes import generate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
IS_INTERPRETED = pytest.importorskip("triton").knobs.runtime.interpret
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The interpreter takes seconds for a problem of 20 boxes.
few_examples = settings(
    max_examples=max(settings().max_examples // (100 if IS_INTERPRETED else 50), 1)
)
# Sizes so small that a few boxes need several programs, runs, groups and chunks.
_SMALL = {"rows": 4, "scan": 8, "fan": 2, "tile": 8, "chunk": 4, "warps": 1, "room": 4}
REGIMES = {
    "one sweep": _SMALL | {"sweeps": 1},
    "sweeps": _SMALL | {"sweeps": 3},
    "sorted": _SMALL | {"sweeps": 1, "most_unsorted": 0, "pairs_per_sm": 0, "most_bytes": 0},
    "short lists": _SMALL | {"sweeps": 2, "max_neighbours": 4},
    "sequential loop": _SMALL | {"sweeps": 1, "sweep_budget": 0},
}


@pytest.fixture(params=REGIMES)
def regime(request, tune_kernels):
    tune_kernels(**REGIMES[request.param])
    return request.param


def on_device(array):
    return torch.as_tensor(array, device=DEVICE)


def run(problem, **changes):
    return problem.run(on_device, backend="triton", **changes)


@pytest.mark.parametrize("method", METHODS)
@few_examples
@given(seed=st.integers(0, 2**32))
def test_agrees_with_the_reference(regime, method, seed):
    seed += list(REGIMES).index(regime)
    problem = random_problem(method, DTYPES[seed % 2], seed, [8, 9, 17, 20])
    assert_right(problem, run(problem))


@pytest.mark.parametrize("method", ROTATED_METHODS)
@few_examples
@given(seed=st.integers(0, 2**32))
def test_rotated_boxes_agree_with_the_reference(regime, method, seed):
    seed += list(REGIMES).index(regime)
    problem = rotated_problem(method, DTYPES[seed % 2], seed, [9, 14] if IS_INTERPRETED else [60])
    assert_right(problem, run(problem))


def test_rotated_crowd_attributes(tune_kernels):
    from crowdnms.kernels import launch

    tune_kernels(**REGIMES["sorted"])
    angles = np.linspace(-6, 6, 12)
    cast, options = make_problem("greedy", np.float64, "crowd", 12, 1, angles=angles).prepared()
    tensors = Columns(on_device(cast.boxes), None, angles=on_device(angles))
    density, count, _ = launch.describe(tensors, options.rules[8])
    expected = crowdnms.crowd_attributes(cast.boxes, angles=angles)
    assert_allclose([density.tolist(), count.tolist()], expected[:2], atol=1e-12)
    assert expected[1].any()


@pytest.mark.parametrize("layout", ["chain", "pile"])
@pytest.mark.parametrize(
    ("method", "options"),
    [("greedy", {}), ("ma", {}), ("noh", {"rescue_weight": 0.3, "decay": "linear"})],
)
def test_chains_and_piles_outlast_the_sweeps(tune_kernels, method, options, layout):
    tune_kernels(**_SMALL | {"sweeps": 2, "max_neighbours": 16, "sweep_budget": 60})
    problem = make_problem(method, np.float32, layout, 40, 2, **options)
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
@pytest.mark.parametrize("name", ["one sweep", "sorted"])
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
    boxes = on_device(np.float32([[0, 0, 12, 5], [4, 0, 16, 5], [12, 5, 0, 0], [1, 0, 12, 5]]))
    setting = "drop_in", 0.5, None, None, "xyxy", "triton", True
    kept, _ = _dispatch.run(setting, boxes, on_device(np.float32([4, 3, 2, 1])), *[None] * 4)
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


@pytest.mark.parametrize("cap", [None, 3])
@pytest.mark.parametrize("rows", [(0,), (2, 0), (0, 5)])
def test_no_boxes_or_no_images(rows, cap):
    boxes, scores = np.zeros((*rows, 4), np.float32), np.zeros((*rows, 2), np.float32)
    for function, own in ((crowdnms.greedy_nms, scores[..., 0]), (crowdnms.postprocess, scores)):
        found = function(on_device(boxes), on_device(own), max_detections=cap, backend="triton")
        for field, expected in zip(found, function(boxes, own, max_detections=cap), strict=True):
            assert_array_equal(field.cpu(), expected, strict=True)


def test_a_small_card_sorts_sooner(monkeypatch):
    from crowdnms.kernels import tuning

    for sms, sorts in ((28, True), (132, False)):
        monkeypatch.setattr(tuning, "count_sms", lambda _, sms=sms: sms)
        assert tuning.Tuning().sorts(torch.empty(0), 1, 10_000) == sorts


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["grid", "mixed"])
@pytest.mark.parametrize("name", ["sorted", "short lists"])
def test_crowd_attributes(tune_kernels, name, layout, dtype):
    from crowdnms.kernels import launch

    tune_kernels(**REGIMES[name])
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


def random_head(method, dtype, seed, anchors):
    """postprocess's arguments for two images, as views of a [B, 4 + C, N] array."""
    problem = random_problem(method, dtype, seed, [2 * anchors])
    random, given = np.random.default_rng(seed), problem.named()
    given = {n: c.reshape(2, -1, *c.shape[1:]) if np.ndim(c) else c for n, c in given.items()}
    scores = np.round(random.random((2, anchors, random.choice([1, 3, 6]))) ** 3 * 16) / 16
    raw = np.concatenate([given["boxes"], scores.astype(dtype)], axis=2)
    raw = raw.swapaxes(1, 2).copy().swapaxes(1, 2) if seed % 2 else raw
    given.update(boxes=raw[..., :4], scores=raw[..., 4:], score_threshold=random.choice([0.1, 0.6]))
    if seed % 3 == 0:  # a box for each class
        others = random.integers(anchors, size=scores.shape[1:])
        given["boxes"] = given["boxes"][:, others]
    given.update(multi_label=random.random() < 0.5, class_agnostic=random.random() < 0.3)
    given.update(check_values=random.random() < 0.7, max_detections=random.choice([None, 0, 4, 30]))
    if random.random() < 0.3 and given["boxes"].ndim == 3:
        given = {name: each[0] if np.ndim(each) else each for name, each in given.items()}
    if random.random() < 0.4:
        given["score_threshold"] = random.choice([0.1, 0.3, 0.6, np.inf], scores.shape[-1])
    return {name: each for name, each in given.items() if name not in ("classes", "backend")}


@pytest.mark.parametrize(("method", "dtype"), [("greedy", np.float32), ("ma", np.float64)])
@few_examples
@given(seed=st.integers(0, 2**32))
def test_postprocess_equals_the_hosts(regime, method, dtype, seed):
    given = random_head(method, dtype, seed + 1000 * list(REGIMES).index(regime), 10)
    expected = crowdnms.postprocess(**given, method=method)
    tensors = {name: on_device(each) if np.ndim(each) else each for name, each in given.items()}
    found = crowdnms.postprocess(**tensors, method=method, backend="triton")
    assert_allclose(found.scores.cpu(), expected.scores, rtol=1e-9, strict=True)
    for name in ("boxes", "labels", "indices"):
        assert_array_equal(getattr(found, name).cpu(), getattr(expected, name), strict=True)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("cap", [None, 5])
def test_postprocess_names_a_bad_anchor(multi_label, cap):
    boxes, scores = on_device(np.float16([[[0, 0, 4, 4]] * 3] * 2)), on_device(np.zeros((2, 3, 2)))
    options = {"multi_label": multi_label, "max_detections": cap, "backend": "triton"}
    boxes[1, 2, 0] = 9
    assert not crowdnms.postprocess(boxes, scores, **options).valid.any()
    for value, message in ((0.5, r"boxes\[1, 2\] is \[9"), (np.nan, r"scores\[1, 2\] is nan")):
        scores[1, 2, 1] = value
        with pytest.raises(ValueError, match=message):
            crowdnms.postprocess(boxes, scores, **options)
        assert not crowdnms.postprocess(boxes, scores, **options, check_values=False).valid.any()


@pytest.mark.skipif(IS_INTERPRETED, reason="needs a GPU, or a simulator of one")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sizes", [{}, {"most_unsorted": 0, "pairs_per_sm": 0, "sweeps": 2}])
@settings(max_examples=max(settings().max_examples // 8, 1))
@given(seed=st.integers(0, 2**32))
def test_real_sizes_of_block(tune_kernels, method, sizes, seed):
    tune_kernels(**sizes)
    problem = random_problem(method, np.float32, seed, [100, 256, 257, 700])
    assert_right(problem, run(problem))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_whole_scene(method):
    frame = generate(0, people=6).candidates
    problem = Problem(
        method, [frame[n] for n in ("boxes", "scores", *METHODS[method].attributes)], {}
    )
    assert_right(problem, run(problem))


def test_link_names_the_fields_of_a_rule_in_their_order():
    from crowdnms._options import Rule
    from crowdnms.kernels.links import link

    names = list(inspect.signature(link.fn).parameters)
    assert [name.lower() for name in names[-len(Rule._fields) :]] == list(Rule._fields)
