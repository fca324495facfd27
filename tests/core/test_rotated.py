"""Rotated boxes, on every backend."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from problems import DTYPES, ROTATED_METHODS, assert_right, make_problem, rotated_problem

import crowdnms
from crowdnms import reference
from crowdnms._geometry import encode

CASES = json.loads(Path(__file__).with_name("rotated-cases.json").read_text())["cases"]
pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning:triton", "ignore::DeprecationWarning"
)


@pytest.fixture(params=["cpp", "reference", "triton"])
def backend(request):
    """Keywords for a call, and what converts its arrays."""
    if request.param != "triton":
        return {"backend": request.param}, np.asarray
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return {"backend": "triton"}, functools.partial(torch.as_tensor, device=device)


def overlaps_by_decay(boxes, angles, keywords, convert=np.asarray, **options):
    """u of each pair in [P, 2, 4], from the score that a linear decay leaves."""
    pairs = np.arange(len(boxes)).repeat(2)
    columns = boxes.reshape(-1, 4), np.ones(len(pairs), boxes.dtype)
    options |= {"classes": convert(pairs), "angles": convert(angles.ravel()), "score_threshold": 0}
    kept = crowdnms.soft_nms(*map(convert, columns), 0, **keywords, **options)
    scores = np.zeros(len(pairs))
    scores[kept.indices.tolist()] = kept.scores.tolist()
    return 1 - scores[1::2]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-9)])
def test_the_pairs_that_other_libraries_get_wrong(backend, dtype, tolerance):
    boxes, angles, wanted = (np.array([c[k] for c in CASES]) for k in ("boxes", "angles", "iou"))
    for order in ([0, 1], [1, 0]):
        pairs = boxes[:, order].astype(dtype), angles[:, order].astype(dtype)
        found = overlaps_by_decay(*pairs, *backend, box_format="cxcywh")
        assert_allclose(found, wanted, rtol=0, atol=tolerance)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("metric", ["iou", "ios"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-9)])
def test_awkward_pairs_have_the_true_overlap(dtype, tolerance, metric):
    """Near copies, quarter turns and specks, far from the origin."""
    random, size = np.random.default_rng(0), 1000
    first = np.c_[random.uniform(-1e4, 1e4, (size, 2)), np.exp(random.uniform(1, 5, (size, 2)))]
    step = 10 ** random.uniform(-7, 0, (size, 1))
    second = first + step * random.uniform(-0.9, 0.9, (size, 4)) * np.tile(first[:, 2:], 2)
    second[::7, 2:] *= 1e-4
    angles = random.choice([0, np.pi / 2, 1, -2.5], (size, 1)) + step * random.normal(
        size=(size, 2)
    )
    angles[::3, 1] += random.integers(-1, 2, len(angles[::3])) * np.pi / 2
    pairs = np.stack([first, second], 1).astype(dtype), angles.astype(dtype)
    found = overlaps_by_decay(*pairs, {}, box_format="cxcywh", metric=metric)
    pairs = zip(*pairs, strict=True)
    wanted = [reference.rotated_overlaps(*pair, "cxcywh", metric, 0)[1] for pair in pairs]
    assert_allclose(found, wanted, rtol=0, atol=tolerance)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("method", ROTATED_METHODS)
@settings(max_examples=settings().max_examples // 2)
@given(seed=st.integers(0, 2**32), dtype=st.sampled_from(DTYPES))
def test_picks_replay_through_the_reference(method, seed, dtype):
    problem = rotated_problem(method, dtype, seed, [0, 1, 7, 9, 33, 33, 140])
    assert_right(problem, problem.run())


@pytest.mark.parametrize("gate", [0.1, 0.45, 0.8])
@pytest.mark.parametrize("metric", ["iou", "ios"])
def test_the_tree_misses_no_hit_among_long_and_square_boxes(gate, metric):
    random, size = np.random.default_rng(1), 700
    shapes = np.c_[random.uniform(0, 500, (70, 2)), np.exp(random.uniform(1, 5, (70, 2)))]
    boxes = shapes.repeat(10, 0) * random.normal(1, [0.005, 0.005, 0.1, 0.1], (size, 4))
    angles = random.uniform(-3, 3, 70).repeat(10) + random.normal(0, 0.1, size)
    problem = make_problem("greedy", np.float64, "crowd", size, 1, box_format="cxcywh")
    problem.columns[0] = boxes
    problem.options |= {"angles": angles, "iou_threshold": gate, "metric": metric}
    assert_right(problem, problem.run())


def test_boxes_that_do_not_touch_never_hit(backend):
    """Buses side by side. Their upright hulls overlap."""
    (keywords, convert), steps = backend, np.arange(8)[:, None] * 10.01
    boxes = np.c_[steps * [-np.sin(0.7), np.cos(0.7)], np.full((8, 2), [100, 10])]
    columns = convert(np.float32(boxes)), convert(np.ones(8, np.float32))
    options = {"box_format": "cxcywh", "angles": convert(np.full(8, 0.7)), **keywords}
    assert len(crowdnms.greedy_nms(*columns, 0, **options).indices) == 8
    copies = convert(np.float32(boxes[[1, 1]])), convert(np.ones(2, np.float32))
    options["angles"] = options["angles"][:2]
    assert crowdnms.greedy_nms(*copies, 1, **options).indices.tolist() == [0]


def test_a_box_inside_another_has_an_ios_of_1(backend):
    angles = np.random.default_rng(0).uniform(-3, 3, (30, 2)).astype(np.float32)
    pairs = np.tile(np.float32([[100, 100, 80, 80], [90, 100, 20, 10]]), (30, 1, 1))
    assert (
        overlaps_by_decay(pairs, angles, *backend, box_format="cxcywh", metric="ios") == 1
    ).all()


def test_a_batch_and_postprocess_equal_single_calls(backend):
    (keywords, convert), random = backend, np.random.default_rng(0)
    problem = make_problem("greedy", np.float64, "crowd", 24, 1, angles=random.uniform(-1, 1, 24))
    rows = np.arange(24).reshape(2, 12)
    batch = problem.take(rows)
    found = batch.run(convert, max_detections=12, **keywords)
    boxes, scores, angles = map(convert, [*batch.columns, batch.options["angles"]])
    options = {"score_threshold": None, "max_detections": 12, **keywords}
    detected = crowdnms.postprocess(boxes, scores[..., None], angles=angles, **options)
    assert detected.indices.tolist() == found.indices.tolist()
    for image, own in enumerate(rows):
        kept = problem.take(own).run().indices
        assert kept.tolist() != problem.take(own).run(angles=None).indices.tolist()
        assert found.indices[image, : len(kept)].tolist() == kept.tolist()
        assert detected.boxes[image, : len(kept)].tolist() == batch.columns[0][image, kept].tolist()


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("size", [20, 300])
def test_crowd_attributes(size):
    random = np.random.default_rng(size)
    boxes, angles = make_problem("greedy", float, "crowd", size, 1).columns[0], random.random(size)
    classes = random.integers(2, size=size)
    iou = np.array(
        [reference.rotated_overlaps(boxes, angles, "xyxy", "iou", m) for m in range(size)]
    )
    iou *= (classes == classes[:, None]) & ~np.eye(size, dtype=bool)
    density, count, nearby = crowdnms.crowd_attributes(boxes, angles=angles, classes=classes)
    assert_allclose(density, iou.max(axis=1), atol=1e-12)
    assert_array_equal(count, (iou >= 0.5).sum(axis=1))
    assert_equal(nearby, encode(boxes, boxes[iou.argmax(axis=1)]) * (density[:, None] > 0))


@pytest.mark.parametrize(("angle", "cause"), [(45, "use np.radians"), (np.nan, "must be finite")])
def test_a_bad_angle_is_named_or_is_padding(backend, angle, cause):
    keywords, convert = backend
    boxes, scores = convert(np.float32([[0, 0, 4, 2]] * 2)), convert(np.float32([0.5, 1]))
    keywords["angles"] = convert(np.float32([-6.3, angle]))
    for function in (crowdnms.greedy_nms, crowdnms.postprocess):
        with pytest.raises(ValueError, match=rf"angles\[1\] is {angle}: .*{cause}"):
            function(boxes, scores, **keywords)
        assert function(boxes, scores, check_values=False, **keywords).indices.tolist() == [0]


def test_what_takes_no_angles_says_so():
    boxes, scores = [[0, 0, 4, 2]], [1.0]
    with pytest.raises(ValueError, match=r"angles must have shape \[1\]"):
        crowdnms.greedy_nms(boxes, scores, angles=[0, 0])
    with pytest.raises(TypeError, match="'noh' takes no angles"):
        crowdnms.postprocess(boxes, scores, method="noh", density=0, nearby=boxes, angles=[0])
    with pytest.raises(TypeError, match="angles"):
        crowdnms.noh_nms(boxes, scores, 0, boxes, angles=[0])
    with pytest.raises(TypeError, match="angles"):
        crowdnms.merge_boxes(boxes, scores, angles=[0])
