"""Tuning, which would still run and look plausible with a sign flipped."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("protocol", "metric"),
    [
        *(("crowdhuman", name) for name in ("ap", "recall", "mr", "ji", "count")),
        ("citypersons", None),
    ],
)
def test_tuning_moves_each_metric_the_right_way(protocol, metric):
    """Two people overlap by 0.62, so 0.65 is the first threshold on the grid that finds both."""
    pytest.importorskip("msgspec")
    from crowdnms.evaluation import Detections, Labels, Setting, tune

    images, boxes = np.repeat(range(4), 2), np.tile([[0, 0, 50, 120], [0, 0, 31, 120]], (4, 1))
    found = Detections(images, boxes, [0.9, 0.8] * 4)
    settings = {"greedy": Setting("greedy")}
    labels = Labels(images, boxes, visibility=[1] * 8)
    outcome = tune(labels, found, settings, protocol, metric=metric, clip=False)
    assert outcome["greedy"].setting.options["iou_threshold"] == 0.65
