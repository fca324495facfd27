"""The searches that make matching scale, against trying every pair."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from crowdnms.datasets import neighbours
from crowdnms.evaluation import Detections, Labels, assignment, evaluate, matching


def random_boxes(random, rows, scale):
    corner = random.integers(-10, 10, (rows, 2))  # on a coarse grid, so edges and centres meet
    return np.c_[corner, corner + random.integers(0, 9, (rows, 2))] * scale


def all_pairs(found, labels):
    a, b = found.boxes[:, None], labels.boxes
    inter = (np.minimum(a, b)[..., 2:] - np.maximum(a, b)[..., :2]).clip(0).prod(axis=-1)
    inter *= found.image[:, None] == labels.image
    own, other = ((x[..., 2:] - x[..., :2]).prod(axis=-1) for x in (a, b))
    with np.errstate(invalid="ignore"):
        return inter / (own + other - inter), inter / own


@pytest.mark.parametrize("seed", range(12))
def test_overlaps_and_assignments_equal_the_dense_ones(seed, monkeypatch):
    monkeypatch.setattr("crowdnms.datasets.overlaps._ROWS_AT_ONCE", 500)
    monkeypatch.setattr(neighbours, "_AT_ONCE", 100)
    if seed % 2:
        monkeypatch.setattr(assignment, "_LARGEST_MATRIX", 0)
    random, scale = np.random.default_rng(seed), [1, 0.7, 1e9][seed % 3]
    labels = Labels(
        random.integers(4, size=400), random_boxes(random, 400, scale), random.random(400) < 0.1
    )
    found = Detections(
        random.integers(4, size=1500), random_boxes(random, 1500, scale), random.random(1500)
    ).aligned(labels)
    overlaps, (iou, ioa) = matching.Overlaps(found, labels, False), all_pairs(found, labels)
    weights = np.where((iou >= 0.5) & ~labels.ignore, iou, 0)
    edges = overlaps.edges(labels.ignore)
    assert sorted(zip(*edges[:2], strict=True)) == list(zip(*weights.nonzero(), strict=True))
    np.testing.assert_equal(overlaps.inside(labels.ignore), (ioa[:, labels.ignore] >= 0.5).any(1))
    thresholds = [0, 0.6, 1]
    solved = assignment.assignments(*edges, found.scores, thresholds)
    for threshold, (rows, people) in zip(thresholds, solved, strict=True):
        left = weights * (found.scores > threshold)[:, None]
        assert len(set(rows)) == len(set(people)) == np.count_nonzero(left[rows, people])
        best = left[linear_sum_assignment(left, maximize=True)].sum()
        assert left[rows, people].sum() == pytest.approx(best)


def test_best_first_is_stable():
    scores = np.random.default_rng(0).integers(-3, 9, 5000) / 7
    np.testing.assert_equal(matching.best_first(scores), np.argsort(-scores, kind="stable"))


@pytest.mark.parametrize(("count", "step"), [(20_000, 50), (4000, 8)], ids=["apart", "in a chain"])
def test_thousands_of_people_in_one_image(count, step):
    people = np.array([0, 0, 40, 100]) + np.arange(count)[:, None] * [step, 0, step, 0]
    found = Detections("a", people[1:] - [3, 0, 3, 0], np.linspace(0.9, 0.5, count - 1))
    figures = evaluate(Labels("a", people), found, clip=False)
    assert (figures["recall"], figures["ji"]) == pytest.approx((100 - 100 / count,) * 2)
