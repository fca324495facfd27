"""What the public functions accept, and how they refuse the rest."""

import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import crowdnms

BOXES = np.float32([[10, 10, 50, 90], [12, 10, 52, 90], [200, 10, 240, 90]])
SCORES = np.float32([0.9, 0.8, 0.7])
ARGUMENTS = {
    "greedy_nms": {},
    "soft_nms": {},
    "adaptive_nms": {"density": SCORES / 2},
    "noh_nms": {"density": SCORES / 2, "nearby": 0 * BOXES},
    "ma_nms": {"density": SCORES / 2, "count": 0 * SCORES},
    "batched_nms": {"idxs": [0, 0, 0], "iou_threshold": 0.5},
}


def call(name, **changes):
    return getattr(crowdnms, name)(**{"boxes": BOXES, "scores": SCORES} | ARGUMENTS[name] | changes)


@pytest.mark.parametrize(
    ("boxes", "scores", "expected"),
    [
        ("f4", "f4", "f4"),
        ("f2", "f2", "f4"),
        ("f4", "f8", "f8"),
        ("f8", "f2", "f8"),
        ("u1", "f4", "f8"),
        ("f4", "i8", "f4"),
    ],
)
def test_the_arithmetic_dtype(boxes, scores, expected):
    kept = crowdnms.ma_nms(BOXES.astype(boxes), np.array([3, 2, 1], scores), np.zeros(3), [0, 0, 0])
    assert (kept.indices.tolist(), kept.scores.dtype) == ([0, 2, 1], expected)


def test_an_option_is_not_taken_for_an_equal_one_of_another_type():
    columns = np.float32([[0, 0, 1, 1]]), np.float32([1])
    for name, good, bad in (("max_detections", 1, 1.0), ("iou_threshold", 1, True)):
        crowdnms.greedy_nms(*columns, **{name: good})
        with pytest.raises(TypeError, match=name):
            crowdnms.greedy_nms(*columns, **{name: bad})


def test_lists_numbers_and_scalar_arrays():
    expected = crowdnms.ma_nms(BOXES.astype(float), SCORES, np.full(3, 0.75), np.ones(3), 0.25)
    assert_equal(crowdnms.ma_nms(BOXES.tolist(), SCORES.tolist(), 0.75, 1, 0.25), expected)
    numbers = np.float32(0.75), np.array(1), np.array(0.25)
    assert_equal(crowdnms.ma_nms(BOXES.tolist(), SCORES, *numbers, classes=[2.0] * 3), expected)


@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_empty_input(backend):
    assert crowdnms.noh_nms([], [], [], [], classes=[], backend=backend).indices.shape == (0,)
    batch = crowdnms.soft_nms(
        np.zeros((2, 0, 4)), np.zeros((2, 0)), max_detections=3, backend=backend
    )
    assert batch.indices.tolist() == [[-1] * 3] * 2
    assert crowdnms.soft_nms(
        np.zeros((0, 5, 4)), np.zeros((0, 5)), backend=backend
    ).scores.shape == (0, 5)


@pytest.mark.parametrize("backend", ["cpp", "reference"])
@pytest.mark.parametrize(
    ("name", "argument", "value", "message"),
    [
        ("greedy_nms", "boxes", [0, 0, np.nan, 1], "[0, 0, nan, 1]: values must be finite"),
        ("greedy_nms", "boxes", [-np.inf, 0, 1, 1], "[-inf, 0, 1, 1]: values must be finite"),
        ("greedy_nms", "boxes", [0, 5, 1, 4], "[0, 5, 1, 4]: x2 < x1 or y2 < y1. Is box_format="),
        (
            "greedy_nms",
            "boxes",
            [0, 0, 2**64, 2**63],
            "[0, 0, 1.8446744e+19, 9.223372e+18]: its area",
        ),
        ("greedy_nms", "scores", np.inf, "inf: values must be finite"),
        ("soft_nms", "scores", -0.5, "-0.5: rescoring needs scores of at least 0. Apply a sigmoid"),
        ("adaptive_nms", "density", 1.5, "1.5: a density is an IoU"),
        ("adaptive_nms", "density", -np.inf, "-inf: values must be finite"),
        ("noh_nms", "nearby", [0, 0, 0, np.nan], "[0, 0, 0, nan]: values must be finite"),
        ("ma_nms", "count", np.inf, "inf: values must be finite"),
        ("ma_nms", "classes", 0.5, "0.5: labels must be whole"),
        ("ma_nms", "classes", np.nan, "nan: labels must be whole"),
    ],
)
def test_a_bad_value_is_named_or_taken_as_padding(name, argument, value, message, backend):
    good = {"boxes": BOXES, "scores": SCORES, "classes": 0 * SCORES} | ARGUMENTS[name]
    bad = {key: column.copy() for key, column in good.items()}
    bad[argument][1:] = value
    with pytest.raises(ValueError, match=re.escape(f"{argument}[1] is {message}")):
        call(name, **bad, backend=backend)
    batch = {key: np.stack([good[key], bad[key]]) for key in good}
    with pytest.raises(ValueError, match=re.escape(f"{argument}[1, 1] is {message}")):
        call(name, **batch, backend=backend)
    assert call(name, **bad, backend=backend, check_values=False).indices.tolist() == [0]
    bad["scores"][1:] = -np.inf
    assert call(name, **bad, backend=backend).indices.tolist() == [0]


@pytest.mark.parametrize(
    ("name", "changes", "error"),
    [
        ("greedy_nms", {"boxes": BOXES[:, :3]}, ValueError),
        ("greedy_nms", {"boxes": BOXES[0]}, ValueError),
        ("greedy_nms", {"boxes": [[0, 0, 1, 1], [0]]}, ValueError),
        ("greedy_nms", {"boxes": np.broadcast_to(BOXES[0], (2**24 + 1, 4))}, ValueError),
        ("greedy_nms", {"boxes": BOXES + 0j}, TypeError),
        ("greedy_nms", {"scores": SCORES[:2]}, ValueError),
        ("greedy_nms", {"scores": 0.5}, ValueError),
        ("greedy_nms", {"scores": None}, TypeError),
        ("greedy_nms", {"classes": ["a", "b", "c"]}, TypeError),
        ("greedy_nms", {"classes": np.zeros(4, int)}, ValueError),
        ("greedy_nms", {"iou_threshold": 1.01}, ValueError),
        ("greedy_nms", {"iou_threshold": np.nan}, ValueError),
        ("greedy_nms", {"iou_threshold": 10**400}, ValueError),
        ("greedy_nms", {"iou_threshold": "0.5"}, TypeError),
        ("greedy_nms", {"iou_threshold": SCORES}, TypeError),
        ("greedy_nms", {"max_detections": -1}, ValueError),
        ("greedy_nms", {"max_detections": 2.0}, TypeError),
        ("greedy_nms", {"score_threshold": np.nan}, ValueError),
        ("greedy_nms", {"box_format": "yxyx"}, ValueError),
        ("greedy_nms", {"backend": "cuda"}, ValueError),
        ("greedy_nms", {"backend": "triton"}, ValueError),
        ("greedy_nms", {"check_values": "no"}, TypeError),
        ("soft_nms", {"score_threshold": -0.1, "decay": "hard"}, ValueError),
        ("soft_nms", {"decay": "cubic"}, ValueError),
        ("soft_nms", {"sigma": 0, "decay": "gaussian"}, ValueError),
        ("soft_nms", {"sigma": 0.1}, ValueError),
        ("soft_nms", {"metric": "IOS"}, ValueError),
        ("adaptive_nms", {"sigma": 0.1, "decay": "linear"}, ValueError),
        ("noh_nms", {"sigma": 0.1}, ValueError),
        ("noh_nms", {"nearby": SCORES}, ValueError),
        ("noh_nms", {"nearby_sigma": -1}, ValueError),
        ("noh_nms", {"density_threshold": 2}, ValueError),
        ("noh_nms", {"rescue_weight": -0.1}, ValueError),
        ("ma_nms", {"density": None}, TypeError),
        ("ma_nms", {"density": 2}, ValueError),
        ("ma_nms", {"density": np.nan}, ValueError),
        ("ma_nms", {"count": 1e300}, ValueError),
        ("ma_nms", {"c1": 0}, ValueError),
        ("ma_nms", {"c2": 0.9}, ValueError),
        ("ma_nms", {"c3": 0.9}, ValueError),
        ("batched_nms", {"idxs": [0]}, ValueError),
        ("batched_nms", {"boxes": BOXES * [1, 1, -np.inf, 1]}, ValueError),
    ],
)
def test_a_bad_argument_is_named(name, changes, error):
    with pytest.raises(error, match=f"^{next(iter(changes))}"):
        call(name, **changes)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
@pytest.mark.parametrize("scores", [SCORES[None], SCORES, [[np.nan] * 3]])
def test_the_drop_ins_take_one_image(convert, scores):
    for function, labels in ((crowdnms.nms, ()), (crowdnms.batched_nms, ([[0, 0, 0]],))):
        with pytest.raises(ValueError, match=r"^boxes must have shape \[N, 4\], got \[1, 3, 4\]"):
            function(convert(BOXES[None]), scores, *labels, 0.5)


@pytest.mark.parametrize("backend", ["cpp", "reference"])
@pytest.mark.parametrize("cap", [2**25 + 4, 2**31 - 1, 2**63 - 1])
def test_a_huge_cap_is_no_limit_for_one_image_and_refused_for_a_batch(cap, backend):
    options = {"max_detections": cap, "backend": backend}
    for function, scores in (
        (crowdnms.greedy_nms, SCORES),
        (crowdnms.postprocess, SCORES[:, None]),
    ):
        assert function(BOXES, scores, **options).indices.tolist() == [0, 2]
        with pytest.raises(ValueError, match=r"^max_detections is the width .* Pass None"):
            function(np.stack([BOXES] * 2), np.stack([scores] * 2), **options)


def test_options_that_are_equal_but_of_another_type_are_checked_afresh():
    call("greedy_nms", max_detections=1, iou_threshold=1)
    for changes in (
        {"max_detections": 1.0, "iou_threshold": 1},
        {"max_detections": 1, "iou_threshold": True},
    ):
        with pytest.raises(TypeError):
            call("greedy_nms", **changes)


def test_crowd_attributes_worked_by_hand():
    boxes = [[0, 0, 10, 10], [2, 0, 10, 10], [-2, 0, 10, 10], [10, 0, 20, 20], [90, 0, 5, 5]]
    density, count, nearby = crowdnms.crowd_attributes(boxes, box_format="xywh")
    assert_allclose(density, [2 / 3, 2 / 3, 2 / 3, 20 / 480, 0])
    assert_array_equal(count, [2, 1, 1, 0, 0])
    half = np.log(0.5)
    assert_allclose(
        nearby,
        [[0.2, 0, 0, 0], [-0.2, 0, 0, 0], [0.2, 0, 0, 0], [-0.65, -0.25, half, half], [0] * 4],
    )
    with pytest.raises(ValueError, match=r"boxes\[3\] is"):
        crowdnms.crowd_attributes([*boxes[:3], [10, 0, 5, 5]])


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_crowd_attributes_of_a_padded_batch(library):
    images = [BOXES, np.float32([[0, 0, 0, 0], [0, 0, 10, 10], [0, 5, 10, 10]])]
    batch = crowdnms.crowd_attributes(pytest.importorskip(library).asarray(np.stack(images)))
    for number, image in enumerate(images):
        for own, alone in zip(batch, crowdnms.crowd_attributes(image), strict=True):
            assert_allclose(own[number], alone, rtol=1e-6)
    assert batch[0][1].tolist() == [0, 0.5, 0.5]


def test_batched_nms_keeps_labels_apart():
    assert crowdnms.batched_nms(BOXES, SCORES, [0, 1, 0], 0.5).tolist() == [0, 1, 2]
    assert crowdnms.batched_nms(BOXES, SCORES, [1, 1, 0], 0.5).tolist() == [0, 2]


def test_an_exported_call_keeps_its_metric_and_its_checks():
    torch = pytest.importorskip("torch")
    boxes, scores = torch.tensor([[0.0, 0, 10, 30], [0, 0, 10, 10]]), torch.tensor([0.9, 0.8])

    def kept(function, *columns, **options):
        class Model(torch.nn.Module):
            def forward(self, *columns):
                return function(*columns, **options).indices

        return torch.export.export(Model(), columns).module()(*columns).tolist()

    for function in (crowdnms.greedy_nms, crowdnms.soft_nms, crowdnms.postprocess):
        assert kept(function, boxes, scores, metric="ios") == [0]
    with pytest.raises(ValueError, match="sigma is read only"):
        kept(crowdnms.soft_nms, boxes, scores, sigma=0.1)


def test_encode_nearby():
    far = np.float32([[2**23, 0, 2**23 + 4, 2], [0, 0, 0, 5], [0, 0, 1, 1]])
    others = np.float32([[2**23 + 1, 0, 2**23 + 4, 4], [0, 0, 1, 1], [3, 3, 3, 3]])
    expected = [[0.125, 0.5, np.log(0.75), np.log(2)], [0] * 4, [0] * 4]
    assert_allclose(crowdnms.encode_nearby(far, others), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="nearby_boxes must have shape"):
        crowdnms.encode_nearby(far, others[:2])
    with pytest.raises(ValueError, match=r"nearby_boxes\[0\] is"):
        crowdnms.encode_nearby(far, others * np.nan)


def test_the_import_and_a_call_need_only_numpy():
    code = "import sys, crowdnms; crowdnms.soft_nms([[0, 0, 1, 1]], [1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "triton", "scipy", "matplotlib", "PIL"} & set(loaded)
