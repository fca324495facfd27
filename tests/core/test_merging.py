"""`merge_boxes` against docs/rules.md, restated here with nothing from the package."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from problems import DTYPES, SIZES, random_problem

import crowdnms

# A person, their legs as the next tile saw them, and someone else.
BOXES = np.float32([[10, 10, 50, 70], [12, 50, 52, 90], [200, 10, 240, 90]])
SCORES = np.float32([0.75, 0.25, 0.5])


def corners_of(boxes, box_format):
    point, other = boxes[:, :2], boxes[:, 2:]
    if box_format == "cxcywh":
        return np.c_[point - other / 2, point + other / 2]
    return np.c_[point, point + other] if box_format == "xywh" else boxes


def groups_of(corners, scores, classes, iou_threshold, metric, score_threshold):
    low, high = corners[:, :2], corners[:, 2:]
    areas, groups, leaders = (high - low).prod(axis=1), np.full(len(scores), -1), []
    is_open = scores > (-np.inf if score_threshold is None else score_threshold)
    for m in np.argsort(-scores, kind="stable"):
        if not is_open[m]:
            continue
        inter = (np.minimum(high[m], high) - np.maximum(low[m], low)).clip(0).prod(axis=1)
        with np.errstate(all="ignore"):
            u = inter / (
                np.minimum(areas[m], areas) if metric == "ios" else areas[m] + areas - inter
            )
        joins = is_open & (inter > 0) & (u >= u.dtype.type(iou_threshold))
        joins &= True if classes is None else classes == classes[m]
        joins[m] = True
        groups[joins], is_open[joins] = len(leaders), False
        leaders.append(m)
    return np.array(leaders, np.int64), groups


def assert_merged_right(merged, boxes, scores, mode, box_format, classes=None, **options):
    corners = corners_of(boxes, box_format)
    leaders, groups = groups_of(corners, scores, classes, **options)
    assert_equal(merged[1:], (scores[leaders], leaders, groups))
    assert [each.dtype for each in merged] == [boxes.dtype] * 2 + [np.int64] * 2
    assert merged.boxes.shape == (len(leaders), 4)
    for number, own in enumerate(corners_of(merged.boxes, box_format)):
        members, weights = corners[groups == number], scores[groups == number].astype(float)
        if mode == "union":
            expected = np.r_[members[:, :2].min(axis=0), members[:, 2:].max(axis=0)]
        else:
            expected = np.average(members.astype(float), 0, weights if weights.any() else None)
        slack = 8 * np.finfo(boxes.dtype).eps * len(members) ** 0.5 * abs(members).max()
        assert abs(own - expected).max() <= slack
        if len(members) == 1:
            assert_array_equal(merged.boxes[number], boxes[leaders[number]])


@pytest.mark.usefixtures("instruction_set")
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(DTYPES),
    mode=st.sampled_from(["average", "union"]),
)
def test_agrees_with_the_rule(seed, dtype, mode):
    problem = random_problem("greedy", dtype, seed, [*SIZES, 2100])
    boxes, scores = problem.columns
    del problem.options["max_detections"]
    if mode == "average":
        scores = np.where(scores == -np.inf, scores, abs(scores))
    merged = crowdnms.merge_boxes(boxes, scores, mode=mode, **problem.options)
    assert_merged_right(merged, boxes, scores, mode, **problem.options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mode": "union"}, [10, 10, 52, 90]),
        ({}, [10.5, 20, 50.5, 75]),  # a quarter of the way to the second box
    ],
)
def test_worked_by_hand(options, expected):
    """The first two share 38 × 20: 0.475 of the smaller, and an IoU of 0.235."""
    merged = crowdnms.merge_boxes(BOXES, SCORES, 0.4, metric="ios", **options)
    assert_equal(merged, ([expected, BOXES[2]], [0.75, 0.5], [0, 2], [0, 0, 1]))
    assert crowdnms.merge_boxes(BOXES, SCORES, 0.4, **options).groups.tolist() == [0, 2, 1]


def test_a_box_joins_the_first_that_removes_it_and_no_chain_forms():
    boxes = [[0, 0, 10, 10], [8, 0, 18, 10], [5, 0, 15, 10]]  # the last is closer to the second
    assert crowdnms.merge_boxes(boxes, [3, 2, 1], 0.3).groups.tolist() == [0, 1, 0]


def test_scores_of_zero_take_the_plain_mean():
    assert_allclose(crowdnms.merge_boxes(BOXES[:2], [0, 0], 0.2).boxes, [[11, 30, 51, 80]])


def test_padding_is_ignored_whatever_it_holds():
    boxes, scores = np.r_[[[np.nan] * 4], BOXES], np.r_[-np.inf, SCORES]
    merged = crowdnms.merge_boxes(boxes, scores, 0.2, classes=[0.5, 1, 1, 1])
    assert_equal(merged, ([[10.5, 20, 50.5, 75], BOXES[2]], [0.75, 0.5], [1, 3], [-1, 0, 0, 1]))
    assert [each.shape for each in crowdnms.merge_boxes([], [])] == [(0, 4), (0,), (0,), (0,)]


def test_lists_views_and_tensors():
    expected = crowdnms.merge_boxes(BOXES, SCORES, 0.2)
    rows = np.c_[BOXES, SCORES, np.ones(3, np.float32)]
    assert_equal(crowdnms.merge_boxes(BOXES.astype(int).tolist(), SCORES.tolist(), 0.2), expected)
    assert_equal(crowdnms.merge_boxes(rows[:, :4], rows[:, 4:5], 0.2, classes=rows[:, 5]), expected)
    torch = pytest.importorskip("torch")
    rows = torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True)
    merged = crowdnms.merge_boxes(rows[:, :4], rows[:, 4], 0.2, classes=rows[:, 5])
    torch.testing.assert_close(tuple(merged), tuple(map(torch.from_numpy, expected)))
    assert not merged.boxes.requires_grad


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"boxes": BOXES[None], "scores": SCORES[None]}, r"boxes must have shape \[N, 4\], got"),
        ({"boxes": BOXES[:, ::-1]}, r"boxes\[0\] is .*box_format"),
        ({"scores": SCORES[:2]}, r"scores must have shape \[3\]"),
        ({"scores": [1, np.nan, 1]}, r"scores\[1\] is nan"),
        ({"scores": [1, -np.inf, -0.5]}, r"scores\[2\] is -0.5: mode='average' needs .* sigmoid"),
        ({"classes": [0, 0.5, 0]}, r"classes\[1\] is 0.5"),
        ({"mode": "mean"}, "mode must be one of 'average', 'union'"),
        ({"metric": "giou"}, "metric must be one of 'iou', 'ios'"),
        ({"iou_threshold": 2}, r"iou_threshold must be in \[0, 1\]"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        crowdnms.merge_boxes(**{"boxes": BOXES, "scores": SCORES} | changes)
