"""swap_torchvision_nms, on small untrained detectors."""

import copy
import pickle

import pytest
from numpy.testing import assert_array_equal

import crowdnms
from crowdnms.integrations import swap_torchvision_nms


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

    setting = {"method": "ma", "density": 0, "count": 0, "c1": 2, "score_threshold": 0.006}
    setting |= {"iou_threshold": 0.4, "max_detections": cap}
    wanted = crowdnms.postprocess(
        raw["boxes"], torch.eye(3)[raw["labels"]] * raw["scores"][:, None], **setting
    )
    found = swap_torchvision_nms(copy.deepcopy(model), **setting)(images)[0]
    assert len(wanted.boxes) > 5
    assert_array_equal(found["boxes"].detach(), wanted.boxes)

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
