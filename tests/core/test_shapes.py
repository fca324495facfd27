"""NMS on masks, poses and given overlaps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crowdnms
from crowdnms._geometry import iou
from crowdnms._shapes import _COCO_SIGMAS

METHODS = ["greedy", "soft", "adaptive", "ma"]
BACKENDS = ["cpp", "reference"]


def keywords(method, size, random):
    given = {"method": method, "score_threshold": random.choice([0.001, 0.3])}
    given["max_detections"] = random.choice([None, None, 7])
    given["classes"] = random.integers(0, 3, size) if random.random() < 0.3 else None
    if method in ("adaptive", "ma"):
        given["density"] = random.uniform(0, 0.9, size)
    if method == "ma":
        given["count"] = random.integers(0, 3, size)
    return given


def assert_same(found, wanted):
    assert_array_equal(found.indices, wanted.indices)
    assert_allclose(found.scores, wanted.scores, rtol=1e-9)


def blobs(random, size, height, width):
    """Speckled ellipses with gaps, some of them empty."""
    y, x = np.ogrid[:height, :width]
    cy, cx, ry, rx = random.random((4, size, 1, 1)) * np.reshape([height, width] * 2, (4, 1, 1, 1))
    inside = ((y - cy) / ry) ** 2 + ((x - cx) / rx) ** 2 < 0.3
    return inside & (random.random(inside.shape) < 0.9) & (random.random((size, height, 1)) < 0.8)


@pytest.mark.parametrize("width", [1, 15, 16, 33, 64, 80, 130])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("instruction_set")
def test_masks_equal_the_reference(method, width):
    random = np.random.default_rng(width)
    for size, threshold in ((0, 0.5), (9, 0), (150, 0.3)):
        given = keywords(method, size, random)
        if method in ("greedy", "soft") and width % 2:
            given["metric"] = "ios"
        arguments = blobs(random, size, 11, width), random.random(size), threshold
        found, wanted = (crowdnms.mask_nms(*arguments, backend=b, **given) for b in BACKENDS)
        assert_same(found, wanted)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_filled_boxes_and_their_matrix_give_what_the_boxes_give(method, backend):
    random = np.random.default_rng(1)
    corners = random.integers(0, 60, (200, 2))
    boxes = np.c_[corners, corners + random.integers(5, 30, (200, 2))]
    masks = np.zeros((200, 90, 90), np.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes, strict=True):
        mask[y1:y2, x1:x2] = 128
    scores, given = random.random(200), keywords(method, 200, random)
    own = {name: value for name, value in given.items() if name != "method"}
    wanted = getattr(crowdnms, f"{method}_nms")(boxes, scores, iou_threshold=0.3, **own)
    for form in (masks, masks.astype(np.int64) << 1, np.asfortranarray(masks)):
        assert_same(crowdnms.mask_nms(form, scores, 0.3, backend=backend, **given), wanted)
    overlaps = iou(boxes[:, None], boxes)
    assert_same(crowdnms.overlap_nms(overlaps, scores, 0.3, backend=backend, **given), wanted)


@pytest.mark.parametrize("points", [1, 8, 17])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("instruction_set")
def test_poses_equal_the_reference(method, points):
    random = np.random.default_rng(points)
    for size, threshold in ((0, 0.5), (30, 0.9), (400, 0.05), (400, 0.4)):
        people = random.uniform(0, 500, (20, 1, 3)) + random.uniform(0, 40, (20, points, 3))
        keypoints = people[random.integers(0, 20, size)] + random.normal(0, 4, (size, points, 3))
        arguments = keypoints, random.random(size), random.uniform(0, 4000, size), threshold
        given = keywords(method, size, random) | {"sigmas": _COCO_SIGMAS[-points:]}
        found, wanted = (crowdnms.pose_nms(*arguments, backend=b, **given) for b in BACKENDS)
        assert_same(found, wanted)


@pytest.mark.parametrize("backend", BACKENDS)
def test_oks_by_hand(backend):
    """One keypoint agrees, and the other has a distance at which the exponent is -1."""
    keypoints = np.float32([[[0, 0], [9, 9]], [[0, 0], [12, 13]]])
    _, scores = crowdnms.pose_nms(
        keypoints,
        np.float32([1, 1]),
        [600, 25],
        0.1,
        sigmas=[0.3, 0.1],
        method="soft",
        backend=backend,
    )
    assert scores.dtype == np.float32
    assert_allclose(scores, [1, 1 - (1 + np.exp(-1)) / 2], rtol=1e-6)
    same = crowdnms.pose_nms(np.ones((2, 17, 2)), [1, 2], [0, 0], 1, backend=backend)
    assert same.indices.tolist() == [1]
    apart = np.float32([np.zeros((17, 2)), np.full((17, 2), 2.05)]), np.float32([2, 1])
    assert crowdnms.pose_nms(*apart, [1, 1], 0, backend=backend).indices.tolist() == [0, 1]


def test_real_poses_and_masks_equal_the_reference(real_data):
    poses, masks = (dict(np.load(real_data / f"shapes/{name}.npz")) for name in ("poses", "masks"))
    for image in np.unique(poses["image_id"])[:10]:
        own = {name: column[poses["image_id"] == image] for name, column in poses.items()}
        areas = (own["boxes"][:, 2:] - own["boxes"][:, :2]).prod(axis=1)
        arguments = own["keypoints"], own["scores"], areas, 0.3
        assert_same(*(crowdnms.pose_nms(*arguments, backend=b) for b in BACKENDS))
        arguments = [masks[name][masks["image_id"] == image] for name in ("masks", "scores")]
        assert_same(*(crowdnms.mask_nms(*arguments, backend=b) for b in BACKENDS))


@pytest.mark.parametrize("backend", BACKENDS)
def test_overlaps_go_from_the_kept_row_and_ignore_the_diagonal_and_padding(backend):
    nan = np.nan
    overlaps = [[nan, 0.5, -3, nan], [0, 9, 1, nan], [1, 1, 0, nan], [nan] * 4]
    found = crowdnms.overlap_nms(overlaps, [0.9, 0.8, 0.7, -np.inf], backend=backend)
    assert found.indices.tolist() == [0, 2]
    found = crowdnms.overlap_nms(np.zeros((2, 2)), [1, 1], 0, backend=backend)
    assert found.indices.tolist() == [0, 1]


def spoiled(shape, place, value):
    array = np.zeros(shape)
    array[place] = value
    return array


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "shapes", "more", "cause"),
    [
        ("mask", np.zeros((9, 2, 2)), {}, "masks must be boolean or integer, got float64"),
        ("mask", np.zeros((9, 2), bool), {}, r"masks must have shape \[N, H, W\]"),
        ("mask", np.zeros((8, 2, 2), bool), {}, r"scores must have shape \[8\] to match masks"),
        ("mask", np.zeros((9, 2, 2), bool), {"classes": [0.5] * 9}, r"classes\[0\] is 0.5"),
        ("mask", np.zeros((9, 2, 2), bool), {"method": "ma"}, "'ma' needs density"),
        ("mask", np.zeros((9, 2, 2), bool), {"method": "noh"}, "method must be one of"),
        ("overlap", spoiled((9, 9), (2, 3), 1.5), {}, r"overlaps\[2, 3\] is 1.5"),
        ("overlap", spoiled((9, 9), (2, 8), np.nan), {}, r"overlaps\[2, 8\] is nan"),
        ("overlap", np.zeros((9, 9)), {"metric": "ios"}, "overlaps take no metric"),
        ("overlap", np.zeros((9, 9)), {"threshold": 2}, "^threshold must be in"),
        ("pose", spoiled((9, 17, 3), (4, 5, 1), np.nan), {}, r"keypoints\[4, 5, 1\] is nan"),
        ("pose", np.zeros((9, 17, 2)), {"areas": spoiled(9, 3, -1)}, r"areas\[3\] is -1"),
        ("pose", np.zeros((9, 14, 2)), {}, r"sigmas must have shape \[14\]"),
        ("pose", np.zeros((9, 1, 2)), {"sigmas": [0]}, "sigmas must be in"),
    ],
)
def test_bad_input_is_named(name, shapes, more, cause, backend):
    given = {"areas": np.ones(9), "threshold": 0.3} if name == "pose" else {}
    with pytest.raises((ValueError, TypeError), match=cause):
        getattr(crowdnms, f"{name}_nms")(shapes, np.ones(9), backend=backend, **given | more)


@pytest.mark.parametrize("metric", ["iou", "ios"])
def test_tensors_give_tensors_and_a_device_finds_the_same_overlaps(metric, monkeypatch):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    masks, scores = blobs(random, 60, 20, 30), random.random(60).astype(np.float32)
    wanted = crowdnms.mask_nms(masks, scores, 0.3, method="soft", metric=metric)

    class Elsewhere(torch.Tensor):
        is_cpu = False

        def numpy(self, **options):
            assert self.ndim < 3, "the masks went to the host"
            return super().numpy(**options)

    monkeypatch.setattr("crowdnms._torch._MOST_PIXELS_AT_ONCE", 60 * 70)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for kind in (torch.Tensor, Elsewhere):
        given = (
            torch.tensor(masks, device=device).as_subclass(kind),
            torch.tensor(scores, device=device),
        )
        with torch.autocast(device):
            found = crowdnms.mask_nms(*given, 0.3, method="soft", metric=metric)
        torch.testing.assert_close(
            tuple(found), tuple(torch.tensor(each, device=device) for each in wanted)
        )


def test_compiling_breaks_the_graph_and_exporting_is_refused():
    torch = pytest.importorskip("torch")

    class Keep(torch.nn.Module):
        def forward(self, masks, scores):
            return crowdnms.mask_nms(masks, scores * 2).scores + 1

    given = torch.ones(3, 4, 4, dtype=torch.bool), torch.tensor([1.0, 3, 2])
    assert torch.compile(Keep(), backend="eager")(*given).tolist() == [7]
    with pytest.raises(RuntimeError, match="NMS on masks cannot be traced"):
        torch.export.export(Keep(), given)
