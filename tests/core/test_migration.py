"""Runs the rows of docs/migration.md to the letter. .ci/slow installs mmcv and TensorFlow."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import make_boxes

from crowdnms import nms
from crowdnms._geometry import to_xywh

PAGE = (Path(__file__).parents[2] / "docs" / "migration.md").read_text("utf-8")
USUAL = {"t": 0.5, "c": 0.001, "k": 1000, "g": 0.5}
VARIED = [USUAL, {"t": 0.25, "c": 0.3, "k": 20, "g": 0.1}]
DEFAULTS = {"mmcv": {"t": 0.3, "c": 0, "k": -1}, "TensorFlow": {"c": -np.inf}}


def read_rows():
    for section in PAGE.split("\n## ")[1:]:
        library, ours = section.split()[0], None
        for number, line in enumerate(re.findall(r"^\| `.*", section, re.M), 1):
            call, own, returned = (cell.strip(" `") for cell in line.split("|")[1:4])
            ours = ours if own == "the same" else own
            yield pytest.param(library, call, ours, returned, id=f"{library}-{number}")


def run_onnx_operator(boxes, scores, k, t, c, **attributes):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    values = boxes, scores, np.int64([k]), np.float32([t]), np.float32([c])
    node = helper.make_node("NonMaxSuppression", list("bsktc"), ["kept"], **attributes)
    kept = helper.make_tensor_value_info("kept", TensorProto.INT64, None)
    graph = helper.make_graph(
        [node], "nms", [], [kept], [*map(numpy_helper.from_array, values, "bsktc")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0]


def names_of(library):
    if library == "ONNX":
        pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
        return {"NonMaxSuppression": run_onnx_operator}
    if library == "TensorFlow":
        return {"image": pytest.importorskip("tensorflow").image}
    if library == "OpenCV":
        return {"dnn": pytest.importorskip("cv2").dnn}
    return {"ops": pytest.importorskip(f"{library}.ops"), "torch": pytest.importorskip("torch")}


def assert_row_holds(library, call, ours, returned, frames, each_values):
    scope, random = names_of(library), np.random.default_rng(0)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], scope)
    for b, s in frames:
        b, ids = b.copy(), random.integers(3, size=len(b), dtype=np.int32)
        bb, ss = np.stack([b, b[::-1]]), random.permutation(6 * len(b)).reshape(2, -1, 3)
        if "box_format" in ours:
            b = to_xywh(b)
        if "ordered(b)" in ours:
            b[::3], b[1::3] = b[::3, [2, 1, 0, 3]], b[1::3, [2, 3, 0, 1]]
        columns = {"b": b, "s": s, "ids": ids, "bb": bb, "ss": np.float32(ss / ss.size)}
        if "angles" in ours:  # alike within a pile, so that many boxes are hit
            b[:, 2:] = b[:, 2:].mean(axis=0)  # OpenCV gets a box inside another wrong
            columns["a"] = np.float32(np.sin(b[:, 0] / 50) + random.normal(0, 0.1, len(b)))
        if library == "torchvision":
            columns = {n: pytest.importorskip("torch").from_numpy(c) for n, c in columns.items()}
        for values in each_values:
            scope |= columns | values
            theirs, scope["r"] = eval(call, scope), eval(ours, scope)
            expected = eval(returned, scope)
            if not isinstance(expected, tuple):
                theirs, expected = [theirs], [expected]
            for their, own in zip(theirs, expected, strict=True):
                assert_allclose(np.asarray(their), np.asarray(own), 1e-4, err_msg=str(values))


@pytest.mark.parametrize(("library", "call", "ours", "returned"), list(read_rows()))
def test_rows_on_simulated_boxes(library, call, ours, returned):
    """Whole numbers, so that IoUs fall exactly on the threshold."""
    random, frames = np.random.default_rng(1), []
    for layout in ("grid", "crowd", "grid"):
        xywh = make_boxes(random, layout, 60).round()
        corners = np.c_[xywh[:, :2], xywh[:, :2] + xywh[:, 2:] + 1] + 20
        frames.append((np.float32(corners), random.random(60, np.float32)))
    each_values = [*VARIED, USUAL | DEFAULTS.get(library, {})]
    assert_row_holds(library, call, ours, returned, frames, each_values)


@pytest.mark.parametrize(("library", "call", "ours", "returned"), list(read_rows()))
def test_rows_on_real_frames(library, call, ours, returned, real_data):
    found, frames = dict(np.load(real_data / "mot20-01" / "candidates.npz")), []
    for image in np.unique(found["image_id"])[::50]:
        rows = np.flatnonzero(found["image_id"] == image)
        rows = rows[np.unique(found["scores"][rows], return_index=True)[1]]  # no equal scores
        boxes = found["boxes"][rows]
        frames.append((boxes.round() if "astype(int)" in call else boxes, found["scores"][rows]))
    assert_row_holds(library, call, ours, returned, frames, [USUAL | {"c": 0.05, "k": 100}])


@pytest.mark.filterwarnings("ignore")  # torch deprecates two of the three
def test_the_drop_ins_raise_where_the_page_says_that_they_do_not_work():
    torch = pytest.importorskip("torch")
    columns = torch.tensor([[0, 0, 9, 9.0]] * 2), torch.tensor([0.9, 0.5])
    with pytest.raises(RuntimeError):
        torch.jit.script(nms)
    with pytest.raises(RuntimeError):
        torch.vmap(lambda *own: nms(*own, 0.5))(*(each[None] for each in columns))
    with pytest.raises(TypeError, match="dense tensor of real numbers"):
        nms(*(torch.quantize_per_tensor(each, 0.1, 0, torch.quint8) for each in columns), 0.5)
