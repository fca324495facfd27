"""`crowdnms export`, on models that pass a simulated head through."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import run, run_with_notes
from problems import make_problem

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
import onnx
from onnx import helper, numpy_helper
from onnx_models import assert_same, session

import crowdnms
from crowdnms.onnx import suppression

ANCHORS = 120
COMMAND = "export in.onnx --out out.onnx --layout"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_model(shapes, dtype=np.float32, opset=17, gain=1, inner="inner", facts=None, **saving):
    """Each output is its own input times a weight. `inner` names a value on the way."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [helper.make_node("Identity", ["gain"], [inner])]
    nodes += [helper.make_node("Mul", [f"in_{name}", inner], [name]) for name in shapes]
    inputs, outputs = (
        [helper.make_tensor_value_info(start + name, kind, shapes[name]) for name in shapes]
        for start in ("in_", "")
    )
    weights = [numpy_helper.from_array(np.array(gain, dtype), "gain")]
    graph = helper.make_graph(nodes, "detector", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    helper.set_model_props(model, facts or {"task": "detect"})
    onnx.save(model, "in.onnx", **saving)


def crowd(images, dtype=np.float32):
    """Cxcywh boxes, three class scores, density and nearby, each [B, N, channels]."""
    problem = make_problem("noh", dtype, "crowd", images * ANCHORS, 1, box_format="cxcywh")
    boxes, _, density, nearby = (each.reshape(images, ANCHORS, -1) for each in problem.columns)
    scores = np.random.default_rng(0).random((images, ANCHORS, 3)) ** 3
    return boxes, scores.astype(dtype), density, nearby


def assert_gives(feed, wanted, *others):
    loaded = session("out.onnx")
    assert [each.name for each in loaded.get_outputs()] == [*wanted._fields, *others]
    found = loaded.run(None, {f"in_{name}": array for name, array in feed.items()})
    assert wanted.valid.sum() > 10
    assert_same(found[:4], wanted)


def turned(array):
    return array.swapaxes(1, 2)


@pytest.mark.parametrize(
    ("batch", "dtype", "opset"),
    [(1, np.float32, 11), (2, np.float16, 12), ("batch", np.float16, 17), (None, np.float64, 21)],
)
@pytest.mark.parametrize("layout", ["yolov8", "yolov5"])
@pytest.mark.parametrize("method", ["greedy", "soft"])
def test_layouts(method, layout, batch, dtype, opset):
    boxes, scores, objectness, _ = crowd(batch if isinstance(batch, int) else 3, dtype)
    if layout == "yolov8":
        head = turned(np.dstack([boxes, scores]))
    else:
        head = np.dstack([boxes, abs(objectness), scores])
        scores = scores * abs(objectness).astype(np.promote_types(dtype, "f4"))
    write_model({"head": [batch, *head.shape[1:]]}, dtype, opset)
    assert "on 3 classes" in run(f"{COMMAND} {layout} --nms {method}")
    assert_gives(
        {"head": head}, crowdnms.postprocess(boxes, scores, method=method, box_format="cxcywh")
    )


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--nms greedy --metric ios --class-agnostic", {"metric": "ios", "class_agnostic": True}),
        ("--nms soft --decay gaussian --sigma 0.2", {"decay": "gaussian", "sigma": 0.2}),
        ("--nms adaptive --density d --max-detections 20", {"max_detections": 20}),
        ("--nms noh --density d --nearby n --rescue-weight 0.6", {"rescue_weight": 0.6}),
        (
            "--nms ma --density d --count 1 --no-weak-suppression --c1 2 --multi-label",
            {"count": 1, "weak_suppression": False, "c1": 2, "multi_label": True},
        ),
    ],
)
def test_options_and_attributes(flags, options):
    boxes, scores, density, nearby = crowd(2)
    feed = {"d": density[..., 0], "head": turned(np.dstack([boxes, scores])), "n": turned(nearby)}
    write_model({name: ["B", *array.shape[1:]] for name, array in feed.items()})
    shared = "--head head --iou-threshold 0.4 --score-threshold 0.1 --box-format xywh"
    run(f"{COMMAND} yolov8 {flags} {shared}")
    read = {n: a for n, a in (("density", density), ("nearby", nearby)) if f"--{n}" in flags}
    options = options | {"iou_threshold": 0.4, "score_threshold": 0.1, "box_format": "xywh"}
    wanted = crowdnms.postprocess(boxes, scores, method=flags.split()[1], **read, **options)
    assert_gives(feed, wanted, *(n[0] for n in ("density", "nearby") if n not in read))


@pytest.mark.parametrize("flags", ["", "--class-agnostic", "--multi-label --class-agnostic"])
@pytest.mark.parametrize("method", ["greedy", "soft"])
def test_a_threshold_for_each_class(method, flags):
    boxes, scores, _, _ = crowd(2)
    head = turned(np.dstack([boxes, scores]))
    write_model({"head": head.shape})
    run(f"{COMMAND} yolov8 --nms {method} --score-threshold 0.5,inf,0.05 {flags}")
    options = {flag[2:].replace("-", "_"): True for flag in flags.split()}
    options |= {"score_threshold": [0.5, np.inf, 0.05], "box_format": "cxcywh"}
    assert_gives({"head": head}, crowdnms.postprocess(boxes, scores, method=method, **options))


@pytest.mark.parametrize("inner", ["labels", "crowdnms_0"])
def test_name_clashes_spare_channels_and_external_data(inner):
    boxes, scores, _, keypoints = crowd(1)
    feed = {"boxes": turned(np.dstack([boxes, scores, keypoints]))}
    saving = {"save_as_external_data": True, "size_threshold": 0, "location": "weights"}
    write_model({"boxes": [1, "channels", "anchors"]}, inner=inner, **saving)
    flags = "--nms soft --num-classes 3 --input-shape in_boxes=1,11,50"
    _, notes = run_with_notes(f"{COMMAND} yolov8 {flags}")
    Path("weights").unlink()
    model = onnx.load("out.onnx")
    assert f"output 'boxes' is now {model.graph.output[4].name!r}" in notes
    assert model.metadata_props[0].value == "detect"
    wanted = crowdnms.postprocess(boxes, scores, method="soft", box_format="cxcywh")
    assert_gives(feed, wanted, model.graph.output[4].name)


@pytest.mark.parametrize(
    ("shape", "model", "flags", "words"),
    [
        ([1, 1000], {}, "yolov8 --nms soft", "output is 'head' [1, 1000]"),
        ([1, 90, 7], {}, "yolov8 --nms soft", "[1, 90, 7], with more channels than anchors"),
        ([1, 7, 90], {}, "yolov5 --nms soft", "[1, 7, 90], with more channels than anchors"),
        ([1, 90, 5], {}, "yolov5 --nms soft", "[1, 90, 5], with no room"),
        ([1, 7, 90], {}, "yolov8 --nms soft --num-classes 4", "no room for 4 scores"),
        ([1, 7, 90], {"gain": 9}, "yolov8 --nms soft", "where a score should be"),
        ([1, 7, 90], {"facts": {"task": "obb"}}, "yolov8 --nms soft", "rotated boxes"),
        ([1, 7, 90], {"facts": {"task": "pose"}}, "yolov8 --nms soft", "needs --num-classes"),
        ([1, 90, 6], {"facts": {"end2end": "True"}}, "yolov5 --nms soft", "a head that needs none"),
        ([1, 90, 6], {"facts": {"head": "RTDETRDecoder"}}, "yolov5 --nms soft", "needs none"),
        ([1, 90, 6], {"facts": {"author": "Ultralytics"}}, "yolov5 --nms soft", "--layout yolov8"),
        ([1, 7, 90], {"opset": 10}, "yolov8 --nms soft", "opset 11 or later, got 10"),
        ([1, 7, 90], {}, "yolov8 --nms soft --head other", "outputs: 'head' [1, 7, 90]"),
        ([1, 7, 90], {}, "yolov8 --nms ma --count 0", "needs --density"),
        ([1, 7, 90], {}, "yolov8 --nms soft --score-threshold 0.1,0.2", "or 3 numbers"),
        ([1, 7, 90], {}, "yolov8 --nms soft --c1 2", "takes no --c1"),
        ([1, 7, 90], {}, "yolov8 --nms soft --sigma 2", "only by decay='gaussian'"),
        ([1, 7, 90], {}, "yolov8 --nms soft --iou-threshold 50", "must be in [0, 1]"),
        ([1, 7, 90], {}, "yolov8 --nms adaptive --density 2", "density is 2.0"),
        ([1, 7, 90], {}, "yolov8 --nms adaptive --density head", "[1, 1, 90] or [1, 90], but"),
        ([1, 7, 90], {}, "yolov8 --nms soft --input-shape in_head=2,2", "on in_head [2, 2]"),
        ([1, 7, 90], {}, "yolov8 --nms soft --input-shape x=1", "no input 'x'"),
    ],
)
def test_refusals(shape, model, flags, words):
    write_model({"head": shape}, **model)
    assert words in run(f"{COMMAND} {flags}", status=1)
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize("content", [b"", b"PK\3\4 a checkpoint", "weights"])
def test_files_that_are_no_whole_model(content):
    write_model(
        {"head": [1, 7, 90]}, save_as_external_data=True, size_threshold=0, location="weights"
    )
    Path(content).unlink() if content == "weights" else Path("in.onnx").write_bytes(content)
    assert "in.onnx cannot be read as an ONNX model" in run(f"{COMMAND} yolov8 --nms soft", 1)


def test_a_model_with_nms_is_refused():
    """Its rows of box, score and label have the shape of a yolov5 head with one class."""
    write_model({"head": [1, 300, 6]})
    model = onnx.load("in.onnx")
    model.graph.node.append(helper.make_node("NonMaxSuppression", ["head", "head"], ["kept"]))
    onnx.save(model, "in.onnx")
    assert "has NMS already" in run(f"{COMMAND} yolov5 --nms soft", status=1)


def test_ultralytics_users_hear_where_the_new_file_runs():
    write_model({"head": [1, 7, 90]}, facts={"author": "Ultralytics", "end2end": "False"})
    assert "ultralytics.YOLO would misread" in run_with_notes(f"{COMMAND} yolov8 --nms soft")[1]


def test_a_graph_that_disagrees_is_not_written(monkeypatch):
    write_model({"head": [1, 7, 90]})
    monkeypatch.setattr(suppression._Rounds, "decay_weights", lambda _, u: 1 - u * 0.99)
    assert "disagree" in run(f"{COMMAND} yolov8 --nms soft", status=1)
    assert not Path("out.onnx").exists()


def test_it_replaces_an_output_only_when_asked():
    write_model({"head": [1, 7, 90]})
    original, command = Path("in.onnx").read_bytes(), "export --layout yolov8 --nms soft"
    Path("other.onnx").write_bytes(original)
    assert "is an input" in run(f"{command} in.onnx --out in.onnx --overwrite", 1)
    assert "give --overwrite" in run(f"{command} absent --out other.onnx", 1)
    assert "cannot be written" in run(f"{command} absent --out in.onnx/out.onnx", 1)
    assert Path("in.onnx").read_bytes() == Path("other.onnx").read_bytes() == original
    run(f"{command} in.onnx --out out.onnx")
    run(f"{command} in.onnx --out out.onnx --max-detections 9 --overwrite")
    assert session("out.onnx").get_outputs()[0].shape == [1, 9, 4]
    assert "already ends in NMS" in run(f"{command} out.onnx --out twice.onnx", 1)


def test_it_needs_only_numpy_onnx_and_onnxruntime():
    write_model({"head": [1, 7, 90]})
    absent = ["torch", "onnxscript", "scipy", "msgspec", "PIL", "tqdm", "yaml", "hotcoco"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import crowdnms.cli as c; "
    words = f"{COMMAND} yolov8 --nms soft".split()
    subprocess.run([sys.executable, "-I", "-c", f"{code}sys.exit(c.main())", *words], check=True)
    assert Path("out.onnx").exists()


@pytest.mark.parametrize("layout", ["yolov8", "yolov5"])
def test_attributes_with_an_axis_of_one_beside_several_classes(layout):
    boxes, scores, density, _ = crowd(1)
    head = np.dstack([boxes, np.ones_like(density), scores])
    feed = {"head": head, "density": density, "count": density.round()}
    if layout == "yolov8":
        feed = {
            name: turned(each) for name, each in (feed | {"head": np.delete(head, 4, 2)}).items()
        }
    write_model({name: each.shape for name, each in feed.items()})
    run(f"{COMMAND} {layout} --nms ma --density density --count count")
    wanted = crowdnms.postprocess(
        boxes, scores, method="ma", density=density, count=density.round(), box_format="cxcywh",
        score_threshold=0.25,
    )  # fmt: skip
    assert_gives(feed, wanted)


def write_constant_head(boxes, last="Identity"):
    """A model of a 640 × 640 image, whose head always has these boxes and low scores."""
    head = np.c_[boxes, np.full((len(boxes), 2), 0.01)][None].astype(np.float32)
    nodes = [
        helper.make_node(last, ["values"], ["made"]),
        helper.make_node("Identity", ["made"], ["head"]),
    ]
    image, output = (
        helper.make_tensor_value_info(name, 1, shape)
        for name, shape in (("image", [1, 3, 640, 640]), ("head", head.shape))
    )
    graph = helper.make_graph(
        nodes, "a", [image], [output], [numpy_helper.from_array(head, "values")]
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        "in.onnx",
    )


@pytest.mark.parametrize(
    ("scale", "last", "options", "cause"),
    [
        ([640, 640, 90, 200], "Identity", "", None),
        ([1, 1, 0.2, 0.4], "Identity", "", None),
        ([1, 1, 3, 4], "Identity", "", "not yet decoded"),
        (
            [1, 1, 1.3, 1.3] / np.random.default_rng(0).random((ANCHORS, 4)) ** [0, 0, 1, 1],
            "Identity",
            "",
            "not yet",
        ),
        (np.where(np.arange(ANCHORS) < 3, 1, 0.01)[:, None], "Identity", "", "only scores"),
        ([80, 80, 9, 20], "Identity", "", "not yet decoded"),
        ([0.01] * 4, "Identity", "", "only scores"),
        ([1] * 4, "Sigmoid", "", "only scores"),
        ([640, 640, 90, 200], "Identity", "--box-format xyxy", "another --box-format"),
    ],
)
def test_the_boxes_must_be_in_pixels_or_shares(scale, last, options, cause):
    write_constant_head(np.random.default_rng(0).random((ANCHORS, 4)) * scale, last)
    printed = run(f"{COMMAND} yolov5 --nms soft {options}", status=int(bool(cause)))
    assert (cause or "Wrote") in printed
    assert Path("out.onnx").exists() == (cause is None)


def test_a_stock_yolox_is_refused(real_data):
    model = real_data / "models/bytetrack-nano.onnx"
    assert "not yet decoded" in run(f"export {model} --out out.onnx --layout yolov5 --nms soft", 1)


def test_external_data_is_an_input():
    write_model({"head": [1, 7, 90]}, save_as_external_data=True, location="data", size_threshold=0)
    assert "is an input" in run(
        "export in.onnx --out data --layout yolov8 --nms soft --overwrite", 1
    )
