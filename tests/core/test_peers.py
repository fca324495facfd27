"""Against other libraries, within the differences that docs/rules.md lists."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import DTYPES, make_problem

import crowdnms


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["grid", "crowd", "chain", "pile"])
@pytest.mark.parametrize("threshold", [0, 0.25, 0.5, 0.75, 1])  # the same in float32 and float64
def test_the_drop_ins_equal_torchvision_class_by_class(dtype, layout, threshold):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    problem = make_problem("greedy", dtype, layout, 400, 3, (0, 1, 7))
    boxes, scores, labels = map(torch.from_numpy, (*problem.columns, problem.options["classes"]))
    boxes[::13] = boxes[::13, [2, 3, 0, 1]]
    assert_array_equal(
        crowdnms.nms(boxes, scores, threshold), torchvision.ops.nms(boxes, scores, threshold)
    )
    kept = crowdnms.batched_nms(boxes, scores, labels, threshold)
    assert (scores[kept].diff() <= 0).all()
    for label in (0, 1, 7):
        rows = (labels == label).nonzero()[:, 0]
        expected = rows[torchvision.ops.nms(boxes[rows], scores[rows], threshold)]
        assert_array_equal(kept[labels[kept] == label], expected)


@pytest.mark.parametrize("sigma", [0.1, 0.5, 2])
@pytest.mark.parametrize("seed", [1, 2, 4])
def test_ungated_gaussian_soft_nms_equals_opencv(sigma, seed):
    cv2 = pytest.importorskip("cv2")
    boxes, scores = make_problem("soft", np.float32, "crowd", 300, seed, box_format="xywh").columns
    boxes = boxes.round()  # OpenCV takes whole pixels
    expected, rows = cv2.dnn.softNMSBoxes(boxes.astype(np.int32), scores, 0.001, 0, sigma=sigma)
    kept = crowdnms.soft_nms(boxes, scores, 0, decay="gaussian", sigma=sigma, box_format="xywh")
    assert_array_equal(kept.indices, rows)
    assert_allclose(kept.scores, expected, rtol=1e-4)
