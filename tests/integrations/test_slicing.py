"""The recipes of docs/pipelines.md for SAHI and supervision."""

import re
from pathlib import Path

import numpy as np
import pytest

import crowdnms


def recipe(name):
    """What docs/pipelines.md defines under this name."""
    page = (Path(__file__).parents[2] / "docs" / "pipelines.md").read_text(encoding="utf-8")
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
