"""`postprocess`, on every backend."""

import functools
import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import make_problem

import crowdnms
from crowdnms._geometry import to_xyxy


def yolo_output(images=3, anchors=150, classes=4):
    """[B, 4 + C, N], with nothing in the second image."""
    boxes = make_problem("greedy", np.float32, "crowd", anchors, 1, box_format="cxcywh").columns[0]
    scores = np.random.default_rng(0).random((images, anchors, classes), np.float32) ** 8
    scores[1:2] *= 0.1
    return np.concatenate([np.tile(boxes, (images, 1, 1)), scores], axis=2).swapaxes(1, 2).copy()


def split(raw):
    return raw[..., :4, :].swapaxes(-1, -2), raw[..., 4:, :].swapaxes(-1, -2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::DeprecationWarning")
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("class_agnostic", [False, True])
@pytest.mark.parametrize("path", ["arrays", "tensors", "triton"])
def test_postprocess_equals_its_steps(path, multi_label, class_agnostic):
    raw, density = yolo_output(), np.linspace(0, 0.9, 150, dtype=np.float32)
    options = {
        "score_threshold": 0.25,
        "box_format": "cxcywh",
        "max_detections": 6 if path == "triton" else 70,
    }
    own = options | {
        "multi_label": multi_label,
        "class_agnostic": class_agnostic,
        "method": "ma",
        "count": 0,
    }
    given = raw
    if path != "arrays":
        torch = pytest.importorskip("torch")
        on_gpu = path == "triton" and pytest.importorskip("triton") and torch.cuda.is_available()
        given = torch.tensor(raw, device="cuda" if on_gpu else "cpu")
        own["backend"] = "triton" if path == "triton" else None
    batch = crowdnms.postprocess(*split(given), density=np.tile(density, (3, 1)), **own)
    assert all(type(field) is type(given) for field in batch)
    for image, (boxes, scores) in enumerate(zip(*split(raw), strict=True)):
        anchors, labels = np.nonzero((scores == scores.max(1, keepdims=True)) | multi_label)
        columns = boxes[anchors], scores[anchors, labels], density[anchors], 0
        kept, new_scores = crowdnms.ma_nms(
            *columns, classes=None if class_agnostic else labels, **options
        )
        expected = to_xyxy(columns[0][kept], "cxcywh"), new_scores, labels[kept], anchors[kept]
        single = crowdnms.postprocess(*split(given[image]), density=density, **own)
        for padded, alone, wanted, filler in zip(
            batch, single, expected, (0, 0, -1, -1), strict=True
        ):
            assert_allclose(np.reshape(alone.tolist(), wanted.shape), wanted, rtol=1e-5)
            assert padded[image][batch.valid[image]].tolist() == alone.tolist()
            assert (padded[image][len(kept) :] == filler).all()


# A whole person, their upper part, and someone else; the part is of another class at 0.4.
NESTED = np.float32([[0, 0, 10, 30], [0, 0, 10, 10], [50, 0, 60, 30]])
NESTED_SCORES = np.float32([[0.9, 0], [0.8, 0.4], [0.1, 0.7]])


@pytest.fixture(params=["arrays", "reference", "tensors", "triton"])
def postprocess(request):
    """`postprocess` on each path, from arrays to a dictionary of lists."""
    convert, backend = (
        np.asarray,
        {"arrays": None, "tensors": None}.get(request.param, request.param),
    )
    if request.param in ("tensors", "triton"):
        torch = pytest.importorskip("torch")
        on_gpu = backend and pytest.importorskip("triton") and torch.cuda.is_available()
        convert = functools.partial(torch.tensor, device="cuda" if on_gpu else "cpu")

    def call(boxes, scores, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if backend == "triton" else "error")
            found = crowdnms.postprocess(
                convert(boxes), convert(scores), backend=backend, **options
            )
        return crowdnms.Detected(*(field.tolist() for field in found))

    return call


def test_postprocess_with_ios(postprocess):
    assert postprocess(NESTED, NESTED_SCORES, metric="ios").indices == [0, 2]
    soft = postprocess(
        NESTED, NESTED_SCORES, method="soft", metric="ios", decay="gaussian", sigma=2
    )
    assert soft.scores == pytest.approx([0.9, 0.7, 0.8 * np.exp(-1 / 2)])


def test_postprocess_takes_one_score_for_each_box(postprocess):
    found = postprocess(NESTED, NESTED_SCORES[:, 0], iou_threshold=0.3)
    assert (found.boxes, found.labels, found.indices) == ([[0, 0, 10, 30]], [0], [0])


def test_postprocess_takes_a_box_for_each_class(postprocess):
    boxes = np.stack([NESTED, NESTED + 100], axis=1)
    found = postprocess(boxes[None], NESTED_SCORES[None], multi_label=True, iou_threshold=0.3)
    assert (found.indices, found.labels) == ([[0, 2, 1]], [[0, 1, 1]])
    assert found.boxes == boxes[found.indices, found.labels].tolist()
    batch = postprocess(np.stack([boxes, boxes + 1]), np.stack([0 * NESTED_SCORES, NESTED_SCORES]))
    assert batch.boxes == [[[0] * 4] * 3, (boxes[[0, 1, 2], [0, 0, 1]] + 1).tolist()]


def test_a_threshold_for_each_class(postprocess):
    apart = np.float32([[0, 0, 9, 9]]) + np.float32([[0], [20], [40], [60]])
    scores = np.float32([[0.9, 0.8, 0], [0, 0.6, 0], [0, 0.3, 0], [0, 0, 0.2]])
    thresholds = [np.inf, 0.3, 0.1]
    found = postprocess(apart, scores, score_threshold=thresholds, max_detections=2)
    assert (found.indices, found.labels) == ([1, 3], [1, 2])  # anchor 0 does not get its second
    found = postprocess(apart, scores, score_threshold=tuple(thresholds), multi_label=True)
    assert (found.indices, found.labels) == ([0, 1, 3], [1, 1, 2])


def test_a_box_that_decays_below_its_own_threshold_hits_nothing(postprocess):
    chain = np.float32([[0, 0, 12, 1], [4, 0, 16, 1], [8, 0, 20, 1]])
    scores = np.float32([[0.9, 0], [0.8, 0], [0, 0.25]])
    options = {"method": "soft", "class_agnostic": True, "max_detections": 2}
    found = postprocess(chain, scores, score_threshold=np.array([0.5, 0.1]), **options)
    assert (found.indices, found.scores) == ([0, 2], pytest.approx([0.9, 0.25]))
    for bad, cause in (([0.5], "2 numbers, one for each"), ([0.5, -1], r"threshold\[1\] must be")):
        with pytest.raises(ValueError, match=cause):
            postprocess(chain, scores, score_threshold=bad, **options)
    with pytest.raises(ValueError, match=r"score_threshold\[0\] must be .* got nan"):
        postprocess(chain, scores, score_threshold=[np.nan, 0])
    assert postprocess([], [], score_threshold=[0.5, 0.1]).indices == []


@pytest.mark.parametrize("method", ["greedy", "soft", "ma"])
@pytest.mark.parametrize("region_size", [8, 1400])
def test_thresholds_by_class_equal_the_reference(method, region_size):
    boxes, scores = (each.astype(float) for each in split(yolo_output(anchors=900)))
    options = {"method": method, "box_format": "cxcywh", "score_threshold": [0.3, 0.01, np.inf, 0]}
    options |= {"density": 0.6, "count": 1} if method == "ma" else {}
    usual = crowdnms._core.swap_region_size(region_size)
    try:
        for multi_label, agnostic, cap in itertools.product((0, 1), (0, 1), (None, 40)):
            options.update(multi_label=multi_label, class_agnostic=agnostic, max_detections=cap)
            found = crowdnms.postprocess(boxes, scores, **options)
            wanted = crowdnms.postprocess(boxes, scores, backend="reference", **options)
            for own, expected in zip(found, wanted, strict=True):
                assert_allclose(own, expected, rtol=1e-9)
    finally:
        crowdnms._core.swap_region_size(usual)


def test_postprocess_without_a_score_threshold(postprocess):
    assert postprocess(NESTED, np.float32([-1, 0, -np.inf]), score_threshold=None).indices == [1, 0]
    soft = postprocess(NESTED, np.float32([1e-6, 0, 1]), method="soft", score_threshold=None)
    assert soft.indices == [2, 0]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("wide_boxes", [False, True])
def test_postprocess_reads_scores_as_they_are_stored(dtype, wide_boxes):
    """Each threshold lies at or beside a stored score, in heads of every layout."""
    torch = pytest.importorskip("torch")
    boxes, scores = map(torch.from_numpy, split(yolo_output(anchors=333, classes=7)))
    scores = (scores - 0.01).to(getattr(torch, dtype))
    boxes = boxes.double() if wide_boxes else boxes.to(scores.dtype)
    best = scores.max().item()
    thresholds = [None, -0.005, 0, 0.3, best, best * (1 - 1e-7), best * (1 - 1e-12), 1e6]
    views = [scores, scores.contiguous(), scores.contiguous()[..., 1:], scores[..., 2:3]]
    for threshold, view, multi_label in itertools.product(thresholds, views, (False, True)):
        options = {"score_threshold": threshold, "multi_label": multi_label, "max_detections": 20}
        found, expected = (
            crowdnms.postprocess(boxes, view, box_format="cxcywh", backend=backend, **options)
            for backend in ("cpp", "reference")
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    for nan in (torch.nan, -torch.nan):
        scores[1, 200, 3] = nan
        with pytest.raises(ValueError, match=r"scores\[1, 200\] is nan"):
            crowdnms.postprocess(boxes, scores, box_format="cxcywh")


def test_postprocess_takes_a_tensor_as_its_threshold():
    threshold = pytest.importorskip("torch").tensor(0.75)
    assert len(crowdnms.postprocess(NESTED, NESTED_SCORES, score_threshold=threshold).scores) == 2
    threshold += 0.1
    assert len(crowdnms.postprocess(NESTED, NESTED_SCORES, score_threshold=threshold).scores) == 1


def test_postprocess_has_no_cap_by_default():
    boxes = np.arange(700)[:, None] // 2 * 10 + np.float32([0, 0, 5, 5])  # 350 people, twice
    scores = np.ones((700, 1), np.float32)
    assert len(crowdnms.postprocess(boxes, scores).boxes) == 350
    batch = np.stack([boxes] * 2), np.stack([scores * (boxes[:, :1] < 20), scores])
    for cap, counts in ((None, [2, 350]), (300, [2, 300]), (400, [2, 350])):
        found = crowdnms.postprocess(*batch, **{"max_detections": cap} if cap else {})
        assert {field.shape[1] for field in found} == {cap or 350}
        assert found.valid.sum(axis=1).tolist() == counts


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"method": "ma", "density": 0, "count": 0, "metric": "ios"}, TypeError, "takes no metric"),
        ({"density": 0}, TypeError, "method 'greedy' takes no density"),
        ({"classes": [0, 0, 0]}, TypeError, "classes come from the scores"),
        ({"method": "soft", "sigma": 0.1}, ValueError, "sigma is read only by decay='gaussian'"),
        ({"multi_label": "no"}, TypeError, "multi_label must be True or False"),
        ({"scores": np.ones((3, 0))}, ValueError, r"scores must have shape \[3, C\]"),
        ({"scores": np.ones(2)}, ValueError, r"scores must have shape \[3, C\] .* got \[2\]"),
        ({"boxes": np.ones((1, 3, 1, 4)), "scores": np.ones((1, 3, 2))}, ValueError, r"1, 3, 2, 4"),
        ({"boxes": np.ones((3, 2, 5))}, ValueError, r"boxes must have shape .* got \[3, 2, 5\]"),
        ({"boxes": np.ones((8, 50, 4)), "scores": np.ones((8, 50))}, ValueError, "ambiguous"),
        ({"boxes": np.ones((300, 4, 4)), "scores": np.ones((300, 4))}, ValueError, "ambiguous"),
        ({"boxes": np.ones((1, 300, 4)), "scores": np.ones((1, 300))}, ValueError, "ambiguous"),
    ],
)
def test_postprocess_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        crowdnms.postprocess(**{"boxes": NESTED, "scores": NESTED_SCORES} | changes)


def test_postprocess_names_the_callers_anchor():
    boxes, scores = split(yolo_output())
    with pytest.raises(TypeError, match="method 'adaptive' needs density"):
        crowdnms.postprocess(boxes, scores, method="adaptive")
    with pytest.raises(ValueError, match=r"scores must have shape \[3, 150, C\]"):
        crowdnms.postprocess(boxes, scores.swapaxes(1, 2))
    scores[2, 140, 3] = np.nan
    for multi_label in (False, True):
        with pytest.raises(ValueError, match=r"scores\[2, 140\] is nan"):
            crowdnms.postprocess(boxes, scores, box_format="cxcywh", multi_label=multi_label)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.usefixtures("contained_ultralytics")
def test_greedy_gives_ultralytics_detections(multi_label):
    theirs, torch = pytest.importorskip("ultralytics.utils.nms"), pytest.importorskip("torch")
    raw = torch.from_numpy(yolo_output())
    ours = crowdnms.postprocess(
        *split(raw), box_format="cxcywh", iou_threshold=0.45, multi_label=multi_label
    )
    rows = torch.cat([ours.boxes, ours.scores[..., None], ours.labels[..., None]], dim=2)
    expected = theirs.non_max_suppression(
        raw.clone(), 0.25, 0.45, multi_label=multi_label, max_time_img=99
    )
    assert len(expected[0]) > 20
    torch.testing.assert_close(
        [own[valid] for own, valid in zip(rows, ours.valid, strict=True)], expected
    )
