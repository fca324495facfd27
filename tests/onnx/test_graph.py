"""The ONNX graph, run by onnxruntime, against the reference and the library."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from problems import DTYPES, Problem, assert_right, make_problem, random_problem

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_same, nms_model, operators, session

import crowdnms
from crowdnms._inputs import Columns
from crowdnms._options import METHODS, Labelling, check_options

OPSETS = [11, 12, 13, 17, 18, 21]
CASES = json.loads((Path(__file__).parents[1] / "support" / "cases.json").read_text())
seeded = given(seed=st.integers(0, 2**32), dtype=st.sampled_from(DTYPES))
fewer = settings(max_examples=settings().max_examples // 5)
each_method = pytest.mark.parametrize("method", METHODS)


def split(problem):
    """Its arrays as they are, and its checked options."""
    named = problem.named()
    columns = {name: named.pop(name, None) for name in Columns._fields}
    arrays = {name: np.asarray(column) for name, column in columns.items() if column is not None}
    return arrays, check_options(problem.method, **named)


def in_onnx(columns, options, *more, **keywords):
    return session(nms_model(columns, options, *more, **keywords)).run(None, columns)


def drop_in(boxes, scores, threshold, **classes):
    options = check_options("drop_in", iou_threshold=threshold)
    return in_onnx({"boxes": boxes, "scores": scores, **classes}, options)[0]


@each_method
@seeded
def test_results_replay_through_the_reference(method, seed, dtype):
    problem = random_problem(method, dtype, seed)
    assert_right(problem, in_onnx(*split(problem), opset=OPSETS[seed % len(OPSETS)]))


@each_method
@pytest.mark.parametrize("layout", ["crowd", "chain", "grid"])
def test_many_rounds(method, layout):
    problem = make_problem(method, np.float32, layout, 1200, seed=3, iou_threshold=0.3)
    assert_right(problem, in_onnx(*split(problem)))


@pytest.mark.parametrize("case", [c for c in CASES if "raises" not in c], ids=lambda c: c["name"])
def test_known_cases(case):
    arguments = [np.array(each, case["dtype"]) for each in case["args"]]
    arguments[0] = arguments[0].reshape(-1, 4)
    if case["call"] == "nms":
        assert drop_in(*arguments, *case["options"].values()).tolist() == case["indices"]
        return
    problem = Problem(case["call"].removesuffix("_nms"), arguments, case["options"])
    indices, scores = in_onnx(*split(problem))
    assert indices.tolist() == case["indices"]
    assert_allclose(scores, case["scores"], atol=1e-5)


@each_method
@fewer
@seeded
def test_each_image_of_a_batch_is_right(method, seed, dtype):
    problem, images = random_problem(method, dtype, seed, [0, 3, 51, 300]), [1, 3][seed % 2]
    rows = np.arange(len(problem.columns[1])).reshape(images, -1)
    batch = problem.take(rows)
    indices, scores = in_onnx(*split(batch), opset=OPSETS[seed % 5], dynamic=seed % 3 == 0)
    assert indices.shape == scores.shape == batch.run().indices.shape
    for own, row_indices, row_scores in zip(rows, indices, scores, strict=True):
        count = (row_indices >= 0).sum()
        assert_right(problem.take(own), (row_indices[:count], row_scores[:count]))
        assert set(row_indices[count:]) <= {-1}
        assert set(row_scores[count:]) <= {0}


def test_a_batch_of_no_images():
    batch = make_problem("soft", np.float32, "crowd", 9, 1).take(np.zeros((0, 9), int))
    assert_same(in_onnx(*split(batch)), batch.run())


@each_method
@fewer
@seeded
def test_a_row_with_a_bad_value_is_padding(method, seed, dtype):
    problem, random = random_problem(method, dtype, seed, [64]), np.random.default_rng(seed)
    problem.options["classes"] = random.choice([0, 0, 0, 0, 1, 0.5, np.nan, np.inf, 1e30], 64)
    for column in problem.columns:
        bad = [np.nan, np.inf, -np.inf, np.finfo(dtype).max, -np.finfo(dtype).max, -1e3, 2]
        column.flat[random.choice(column.size, len(bad), replace=False)] = bad
    problem.columns[0][0] = np.finfo(dtype).max * np.array([-1, 0, 1, 0])  # an area of inf × 0
    found, wanted = in_onnx(*split(problem)), problem.run(check_values=False)
    assert_equal(np.sort(found[0]), np.sort(wanted.indices))
    assert_same(found[1:], wanted[1:])


@seeded
def test_the_drop_ins(seed, dtype):
    problem, random = random_problem("greedy", np.float32, seed), np.random.default_rng(seed)
    (boxes, scores), options = problem.columns, problem.options
    boxes = np.where(random.random((len(boxes), 1)) < 0.2, boxes[:, [2, 1, 0, 3]], boxes)
    scores = scores + random.random(len(scores)).astype(dtype) * dtype(1e-12)
    classes = {"classes": options["classes"]} if "classes" in options else {}
    threshold = options["iou_threshold"]
    # NonMaxSuppression computes in float32, so the library does too, on the scores' ranks.
    ranks = np.where(scores > -np.inf, np.unique(scores, return_inverse=True)[1], -np.inf)
    wanted = crowdnms.batched_nms(boxes, ranks.astype("f4"), options.get("classes"), threshold)
    assert_equal(drop_in(boxes, scores, threshold, **classes), wanted)


@each_method
@fewer
@seeded
def test_postprocess(method, seed, dtype):
    random = np.random.default_rng(seed)
    images, anchors, classes = map(random.choice, ([0, 1, 3], [0, 1, 40, 40, 40], [1, 3]))
    size = max(images, 1) * anchors
    problem = make_problem(method, dtype, "crowd", size, 1, box_format="cxcywh")
    columns, _ = split(problem.take(np.arange(size).reshape(images, anchors) if images else ...))
    scores = random.random((*columns["scores"].shape, classes)).astype(dtype) ** 3
    scores[random.random(scores.shape) < 0.05] = np.nan
    columns["scores"] = scores[:, 0] if scores.shape == (anchors, 1) else scores
    if seed % 2 and columns["scores"].ndim > 2:
        columns["boxes"] = columns["boxes"][..., None, :] + np.arange(classes, dtype=dtype)[:, None]
    labelling = Labelling(*map(bool, random.integers(2, size=2)))
    options = problem.options | {"score_threshold": 0.1}
    options["max_detections"] = [None, None, 0, 7, 200][random.integers(5)]
    checked = split(Problem(method, problem.columns, options))[1]
    wanted = crowdnms.postprocess(
        **columns, method=method, check_values=False, **labelling._asdict(), **options
    )
    keywords = {"opset": random.choice(OPSETS).item(), "dynamic": seed % 3 == 0}
    assert_same(in_onnx(columns, checked, labelling, **keywords), wanted)


@pytest.mark.parametrize("dtypes", ["f2 f2 f2", "i4 f4 f8", "f4 f8 u1", "u1 f2 ?"])
def test_dtypes_upright_columns_and_constants(dtypes):
    boxes, scores, _, count = make_problem("ma", np.float64, "grid", 60, 1).columns
    columns = [boxes + 3, scores[:, None], count.clip(0)[:, None]]
    boxes, scores, count = map(np.ndarray.astype, columns, dtypes.split())
    problem = Problem("ma", [boxes, scores, 0.55, count], {"classes": count.astype("i1")})
    assert_same(in_onnx(*split(problem)), problem.run())


@each_method
def test_another_runtime_agrees(method):
    problem = make_problem(method, np.float32, "crowd", 40, 1, labels=(0, 1))
    columns, options = split(problem)
    with np.errstate(all="ignore"):
        assert_right(problem, ReferenceEvaluator(nms_model(columns, options)).run(None, columns))


def test_greedy_on_one_image_needs_no_loop():
    batch = make_problem("greedy", np.float32, "crowd", 9, 1).take(np.arange(9)[None])
    used = operators(nms_model(*split(batch), dynamic=False).graph)
    assert used & {"Loop", "NonMaxSuppression"} == {"NonMaxSuppression"}


def test_greedy_takes_many_classes_in_passes():
    """No matrix may hold every class for every candidate."""
    problem = make_problem("greedy", np.float32, "pile", 3000, 1, labels=range(-600, 603))
    columns, options = split(problem)
    model = nms_model(columns, options)
    assert_same(session(model).run(None, columns), problem.run())
    assert "NonMaxSuppression" in operators(model.graph) - {n.op_type for n in model.graph.node}
    head = {
        "boxes": columns["boxes"][:40],
        "scores": columns["scores"].reshape(40, 75).repeat(3, 1),
    }
    wanted = crowdnms.postprocess(**head, multi_label=True, score_threshold=None)
    assert_same(in_onnx(head, options, Labelling(True, False), dynamic=False), wanted)


def test_wrong_shapes_and_old_opsets_are_refused():
    columns, options = split(make_problem("soft", np.float32, "crowd", 9, 1))
    with pytest.raises(ValueError, match=r"scores must have shape \[9\] .* got \[8\]"):
        nms_model(columns | {"scores": columns["scores"][1:]}, options, dynamic=False)
    with pytest.raises(ValueError, match="opset 11 or later, got 10"):
        nms_model(columns, options, opset=10)


def test_importing_the_library_and_its_command_leaves_onnx_alone():
    code = "import sys, crowdnms.cli; sys.exit(any(n.startswith('onnx') for n in sys.modules))"
    subprocess.run([sys.executable, "-I", "-c", code], check=True)
