"""One-stage post-processing, and other libraries' detectors."""

import copy
import functools
import itertools
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import make_problem

import crowdnms
from crowdnms._geometry import to_xyxy
from crowdnms.integrations import swap_torchvision_nms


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


def recipe(name):
    """What docs/pipelines.md defines under this name."""
    page = (Path(__file__).parents[1] / "docs" / "pipelines.md").read_text(encoding="utf-8")
    blocks, scope = re.findall(r"```python\n(.*?)```", page, re.S), {"crowdnms": crowdnms}
    exec(next(code for code in blocks if f" {name}(" in code), scope)
    return scope[name]


# Four tiles of 160 pixels see these; none sees the first two whole, which are of two classes.
PAINTED = [
    [50, 30, 190, 90, 0],
    [54, 34, 190, 90, 1],
    [150, 100, 200, 200, 0],
    [5, 200, 30, 250, 0],
]


def painting():
    """Each object has a value of its own in its class's channel."""
    image = np.zeros((256, 256, 3), np.uint8)
    for value, (x1, y1, x2, y2, label) in enumerate(PAINTED, 1):
        image[y1:y2, x1:x2, label] = value
    return image


def painted_rows(tile):
    """A perfect detector, surer of larger parts: [K, 6] boxes, scores and labels."""
    rows = []
    for value in np.unique(tile[tile > 0]):
        y, x, label = np.nonzero(tile == value)
        rows.append([x.min(), y.min(), x.max() + 1, y.max() + 1, 0.5 + len(x) / 2e4, label[0]])
    return np.reshape(rows, (-1, 6))


def test_the_slicer_recipe_makes_cut_objects_whole():
    sv = pytest.importorskip("supervision")

    def detect(tile):
        rows = painted_rows(tile)
        return sv.Detections(rows[:, :4], confidence=rows[:, 4], class_id=rows[:, 5].astype(int))

    slicer = sv.InferenceSlicer(detect, 160, 64, sv.OverlapFilter.NONE)
    parts, merge = slicer(painting()), recipe("merge_slices")
    whole = merge(parts)
    assert len(parts.with_nms(0.5)) > len(PAINTED)
    assert sorted(np.c_[whole.xyxy, whole.class_id].tolist()) == sorted(PAINTED)
    assert len(merge(slicer(0 * painting()))) == 0


def test_the_sahi_recipe_makes_cut_objects_whole():
    pytest.importorskip("sahi")
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class Model(DetectionModel):
        def perform_inference(self, image):
            self.rows = painted_rows(image).tolist()

        def _create_object_prediction_list_from_original_predictions(self, shift_amount_list, **_):
            shift = shift_amount_list[0]
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(r[:4], int(r[5]), score=r[4], shift_amount=shift)
                    for r in self.rows
                ]
            ]

    def predict(kind, **options):
        tiles = {"slice_height": 160, "slice_width": 160, "perform_standard_pred": False}
        tiles |= {"overlap_height_ratio": 0.4, "overlap_width_ratio": 0.4, "verbose": 0}
        model = Model(load_at_init=False, device="cpu")
        result = get_sliced_prediction(painting(), model, postprocess_type=kind, **tiles | options)
        return sorted(
            [*p.bbox.box, p.category.id, p.score.value] for p in result.object_prediction_list
        )

    assert recipe("MergeSlices")()([]) == []
    assert [row[:5] for row in predict("CROWDNMS")] == sorted(PAINTED)
    assert predict("CROWDNMS") == predict("GREEDYNMM")
    assert len(predict("CROWDNMS", postprocess_class_agnostic=True)) == len(PAINTED) - 1
    assert len(predict("CROWDNMS", postprocess_match_metric="IOU")) > len(PAINTED)


@pytest.mark.parametrize("name", ["FasterRCNN", "RetinaNet", "FCOS"])
def test_torchvision_detectors(name):
    torch, detection = (
        pytest.importorskip("torch"),
        pytest.importorskip("torchvision.models.detection"),
    )
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 32, 8, stride=8)
    backbone.out_channels = 32
    options = {"box_score_thresh" if name == "FasterRCNN" else "score_thresh": 0.005}
    options["rpn_anchor_generator" if name == "FasterRCNN" else "anchor_generator"] = (
        detection.anchor_utils.AnchorGenerator(((48,),), ((1.0,),))
    )
    model = getattr(detection, name)(backbone, 3, min_size=96, max_size=96, **options).eval()
    if name == "FCOS":  # untrained, its boxes would be too small to overlap
        torch.nn.init.constant_(model.head.regression_head.bbox_reg.bias, 0.5)
    images = [torch.rand(3, 96, 96), torch.rand(3, 64, 96)]
    original = model(images)
    assert len(original[0]["boxes"]) > 5
    torch.testing.assert_close(
        swap_torchvision_nms(copy.deepcopy(model), "greedy")(images), original
    )

    # With its NMS turned off, the model shows the candidates that ours must have seen.
    plain = copy.deepcopy(model)
    owner = getattr(plain, "roi_heads", plain)
    threshold, cap = owner.nms_thresh, 500
    owner.nms_thresh, owner.detections_per_img = 1.0, 10**6
    raw = plain(images)[0]
    kept = crowdnms.soft_nms(
        raw["boxes"],
        raw["scores"],
        threshold,
        classes=raw["labels"],
        score_threshold=1e-4,
        max_detections=cap,
    )
    soft = copy.deepcopy(
        swap_torchvision_nms(copy.deepcopy(model), score_threshold=1e-4, max_detections=cap)
    )(images)[0]
    assert (kept.scores < raw["scores"][kept.indices]).any()
    assert_array_equal(soft["scores"].detach(), kept.scores)
    torch.testing.assert_close(model(images), original)

    strict = copy.deepcopy(model)
    getattr(strict, "roi_heads", strict).score_thresh = 0.9999
    assert len(strict(images)[0]["boxes"]) == 0
    lowered = swap_torchvision_nms(strict, "greedy", score_threshold=0.005)
    torch.testing.assert_close(lowered(images), original)
    saved = pickle.dumps(lowered, protocol=2)
    assert b"crowdnms.integrations\n_Postprocessing" in saved  # as in models saved by 0.1.0
    torch.testing.assert_close(pickle.loads(saved)(images), original)

    with pytest.raises(ValueError, match="sigma"):
        swap_torchvision_nms(model, sigma=-1)
    with pytest.raises(TypeError, match="torchvision detector"):
        swap_torchvision_nms(backbone)
