"""`torch.onnx.export` of models that call the library, in both exporters."""

import subprocess
import sys

import numpy as np
import pytest
from problems import DTYPES, assert_right, make_problem, random_problem

pytest.importorskip("torch")
pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
import onnx
import torch
from onnx_models import operators, session

import crowdnms
from crowdnms._options import METHODS

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*trace", "ignore:.*axis name"
)
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "script"])


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, columns):
        return self.function(*columns)


def crowd(*rows):
    """Boxes, scores, density, nearby and classes."""
    problem = make_problem("noh", np.float32, "crowd", int(np.prod(rows)), 1, labels=(-3, 2**40))
    columns = [*problem.columns, problem.options["classes"]]
    return [torch.tensor(each.reshape(*rows, *each.shape[1:])) for each in columns]


def export(function, example, folder, dynamo, dynamic_axes=0, **options):
    """The model, and a function that runs it on tensors."""
    names, path = [f"input{n}" for n in range(len(example))], str(folder / "model.onnx")
    axes = {axis: f"size{axis}" for axis in range(dynamic_axes)}
    if axes and dynamo:
        options["dynamic_shapes"] = ([axes] * len(names),)
    elif axes:
        options["dynamic_axes"] = dict.fromkeys(names, axes)
    module = Calling(function)
    torch.onnx.export(module, (example,), path, input_names=names, dynamo=dynamo, **options)
    loaded = session(path)

    def run(columns):
        feed = {each.name: columns[names.index(each.name)].numpy() for each in loaded.get_inputs()}
        return [torch.tensor(each) for each in loaded.run(None, feed)]

    return onnx.load(path), run


@each_exporter
def test_angles_are_refused(tmp_path, dynamo):
    def rotated(boxes, scores, density, *_):
        return crowdnms.greedy_nms(boxes, scores, angles=density)

    with pytest.raises(Exception, match="angles cannot be exported to ONNX"):
        export(rotated, crowd(9), tmp_path, dynamo)


def drop_ins(boxes, scores, _, __, classes):
    return crowdnms.nms(boxes, scores, 0.5), crowdnms.batched_nms(boxes, scores, classes, 0.3)


def one_image(boxes, scores, density, nearby, classes):
    passed = scores > 0.2
    return (
        *crowdnms.greedy_nms(boxes.half(), scores.half(), metric="ios", box_format="xywh"),
        *crowdnms.adaptive_nms(boxes[passed], scores[passed], density[passed, None]),
        *crowdnms.noh_nms(boxes.double(), scores, 0.4, nearby, rescue_weight=0.6, classes=classes),
        *crowdnms.postprocess(boxes, torch.stack([scores, density], dim=-1)),
        *crowdnms.postprocess(boxes, nearby.abs(), method="soft", score_threshold=[0.2, 0, 9, 0.1]),
    )


def batch(boxes, scores, density, *_):
    head = torch.stack([scores, density], dim=-1)
    found = crowdnms.soft_nms(boxes, scores, decay="gaussian", sigma=0.3, max_detections=30)
    return (
        *found,
        found.valid,
        *crowdnms.postprocess(boxes, head, method="ma", density=density, count=1, multi_label=True),
    )


@each_exporter
@pytest.mark.parametrize("function", [drop_ins, one_image, batch])
def test_any_number_of_boxes(function, dynamo, tmp_path):
    shapes = (
        [(2, 20), (3, 90), (1, 1), (2, 0)] if function is batch else [(20,), (200,), (1,), (0,)]
    )
    model, run = export(function, crowd(*shapes[0]), tmp_path, dynamo, len(shapes[0]))
    for shape in shapes:
        torch.testing.assert_close(run(crowd(*shape)), list(function(*crowd(*shape))))
    used = operators(model.graph)
    assert all(onnx.defs.has(name) for name in used)
    if function is drop_ins:  # `nms` needs no Loop. `batched_nms` has one, over its classes
        outermost = [node.op_type for node in model.graph.node]
        assert (outermost.count("NonMaxSuppression"), outermost.count("Loop")) == (1, 1)


@pytest.mark.parametrize(
    ("dynamo", "seeds"),
    [
        (False, range(4)),
        pytest.param(False, range(4, 60), marks=pytest.mark.slow),
        pytest.param(True, range(12), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("method", METHODS)
def test_options_survive_the_exporters_own_rewriting(method, dynamo, seeds, tmp_path):
    for seed in seeds:
        problem = random_problem(method, DTYPES[seed % 2], seed)
        columns = [torch.tensor(each) for each in problem.columns]

        def function(*tensors, problem=problem):
            return tuple(
                type(problem)(problem.method, tensors, problem.options).run(torch.as_tensor)
            )

        opset = [18, 20, 21][seed % 3] if dynamo else [11, 12, 13, 17, 18][seed % 5]
        example = [each.flip(0) for each in columns]
        _, run = export(function, example, tmp_path, dynamo, opset_version=opset)
        assert_right(problem, run(columns))


@pytest.mark.slow
def test_a_finished_export_converts_in_a_fresh_process(tmp_path):
    program = torch.export.export(Calling(drop_ins), (crowd(50),))
    torch.export.save(program, tmp_path / "saved.pt2")
    code = (
        "import torch, crowdnms.ops; torch.onnx.export(torch.export.load('saved.pt2'), f='a.onnx')"
    )
    subprocess.run([sys.executable, "-I", "-c", code], check=True, cwd=tmp_path)
    loaded = session(str(tmp_path / "a.onnx"))
    feed = {each.name: crowd(50)[int(each.name[-1])].numpy() for each in loaded.get_inputs()}
    found = [torch.tensor(each) for each in loaded.run(None, feed)]
    torch.testing.assert_close(found, list(drop_ins(*crowd(50))))


@each_exporter
def test_a_wrong_shape_is_refused(dynamo, tmp_path):
    def function(boxes, scores):
        return crowdnms.nms(boxes[:, :3], scores, 0.5)

    with pytest.raises(Exception, match=r"boxes must have shape \[N, 4\]"):
        export(function, crowd(20)[:2], tmp_path, dynamo, 1)


def test_a_tensor_as_an_option_does_not_freeze_the_result(tmp_path):
    def function(boxes, scores):
        return crowdnms.nms(boxes, scores, scores.mean())

    with pytest.raises(TypeError, match="must be Python numbers"):
        export(function, crowd(20)[:2], tmp_path, dynamo=False)


@each_exporter
def test_a_cap_from_a_dynamic_size_is_not_frozen(dynamo, tmp_path):
    def function(boxes, scores):
        return crowdnms.soft_nms(boxes, scores, max_detections=boxes.shape[0] // 2)

    with pytest.raises(Exception, match="an exported call's options must be"):
        export(function, crowd(20)[:2], tmp_path, dynamo, 1)
