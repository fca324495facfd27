"""`crowdnms predict` on ONNX models."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import run, run_with_notes
from numpy.testing import assert_allclose

from crowdnms.evaluation import read_detections

pytest.importorskip("av")
pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
from toy_detector import ULTRALYTICS, picture, write_detector, write_footage  # noqa: E402

from crowdnms.cli import predict_video  # noqa: E402
from crowdnms.yolo.running import choose_providers  # noqa: E402

PEOPLE, CAR = [[48, 32, 112, 96], [304, 160, 368, 224]], [[176, 96, 240, 160]]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture([box[:2] for box in PEOPLE], [CAR[0][:2]]).save("a.png")


def boxes_of(words, above=0.45):
    run(f"predict {words} --out found.jsonl --overwrite")
    found = read_detections("found.jsonl")
    return np.array(sorted(found.boxes[found.scores > above].tolist()))


@pytest.mark.parametrize(
    ("layout", "normalize", "flags"),
    [
        ("yolov8", "unit", ""),
        ("yolov5", "unit", ""),
        ("yolox", "none", ""),
        ("yolox", "imagenet", "--normalize imagenet"),
        ("yolov8", "none", "--normalize none"),
    ],
)
def test_layouts_before_and_after_export(layout, normalize, flags):
    write_detector("raw.onnx", layout, normalize)
    flags += f" --layout {layout} --nms greedy"
    run(f"export raw.onnx {flags} --out whole.onnx")
    above = 0.9 if layout == "yolov8" else 0.45
    for model in (f"raw.onnx a.png {flags}", "whole.onnx a.png"):
        assert_allclose(boxes_of(model, above), PEOPLE, atol=0.01)
        assert_allclose(boxes_of(f"{model} --category 2", above), CAR, atol=0.01)


@pytest.mark.parametrize(("layout", "top"), [("yolov8", 64), ("yolox", 0)])
def test_the_image_is_centred_but_for_yolox(layout, top):
    write_detector("raw.onnx", layout)
    run(f"predict raw.onnx a.png --layout {layout} --normalize unit --candidates a.npz")
    assert (read_detections("a.npz").boxes[:, 1] % 16 == 0).all()
    picture([(48, 0)], size=(512, 368)).save("b.png")  # centred, it is 4 pixels off the anchors
    run(f"predict raw.onnx b.png --layout {layout} --normalize unit --candidates b.npz")
    assert (read_detections("b.npz").boxes[:, 1] % 16 == top // 8).all()


@pytest.mark.parametrize("shares", [False, True])
def test_metadata_gives_the_layout_the_size_and_the_names(shares):
    names = {"names": "{0: 'car', 1: 'tree', 2: 'person'}"}
    write_detector("raw.onnx", facts=ULTRALYTICS | names, shares=shares, free=True)
    run("export raw.onnx --nms soft --out whole.onnx")
    for model in ("raw.onnx", "whole.onnx"):
        assert_allclose(boxes_of(f"{model} a.png", 0.9), CAR, atol=0.01)
        assert_allclose(boxes_of(f"{model} a.png --category car", 0.9), PEOPLE, atol=0.01)
        assert "'tree'" in run(f"predict {model} a.png --category dog", 1)
    assert "2 objects above 0.9" in run("predict raw.onnx a.png --category car --confidence 0.9")


def test_a_run_that_finds_nobody_suggests_normalize():
    write_detector("raw.onnx", "yolox", "none")
    command = "predict raw.onnx a.png --layout yolox"
    assert "--normalize" not in run_with_notes(f"{command} --normalize none")[1]
    assert "--normalize unit; try" in run_with_notes(f"{command} --normalize unit")[1]


def test_a_yolox_is_told_which_pixels_it_gets_by_default():
    write_detector("raw.onnx", "yolox", "none")
    run("export raw.onnx --layout yolox --nms soft --out whole.onnx")
    for words in ("raw.onnx a.png --layout yolox", "whole.onnx a.png"):
        assert "taking --normalize none" in run_with_notes(f"predict {words}")[1]


def test_refusals_name_their_cause():
    write_detector("raw.onnx", facts=ULTRALYTICS)
    write_detector("bare.onnx")
    write_detector("decoded.onnx", "yolov5")
    write_detector("yolox.onnx", "yolox")
    run("export raw.onnx --nms soft --out whole.onnx")
    for name in ("junk.onnx", "junk.pt"):
        Path(name).write_text("not a model")
    for words, cause in {
        "junk.onnx": "neither a crowdnms checkpoint nor an ONNX model",
        "junk.pt": "neither a crowdnms checkpoint nor an ONNX model",
        "bare.onnx": "Give --layout",
        "bare.onnx --layout yolov8 --category car": "must be a number below 3",
        "decoded.onnx --layout yolox": "anchors at strides 8, 16 and 32",
        "yolox.onnx --layout yolov5": "needs --layout yolox",
        "raw.onnx --nms noh": "needs each box's density and nearby",
        "raw.onnx --confidence 30": "--confidence must be in [0, 1]",
        "raw.onnx --proposals 5": "is for a checkpoint",
        "raw.onnx --device mps": "cpu, cuda or cuda:N",
        "whole.onnx --nms greedy": "has its NMS within it",
        "whole.onnx --candidates a.npz": "has its NMS within it",
    }.items():
        model, _, flags = words.partition(" ")
        assert cause in run(f"predict {model} a.png {flags}", 1)


def test_the_gpu_provider_is_taken_where_there_is_one(monkeypatch):
    present = ["CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: present)
    assert choose_providers(None) == []
    with pytest.raises(ValueError, match="needs onnxruntime-gpu"):
        choose_providers("cuda")
    present.insert(0, "CUDAExecutionProvider")
    assert choose_providers(None) == [("CUDAExecutionProvider", {"device_id": 0})]
    assert choose_providers("cuda:1") == [("CUDAExecutionProvider", {"device_id": 1})]
    assert choose_providers("cpu") == []


def test_a_videos_outputs_keep_the_order_of_its_frames():
    write_detector("raw.onnx", facts=ULTRALYTICS)
    counts = write_footage("a.mp4", "gt.txt")
    run("predict raw.onnx a.mp4 --confidence 0.8 --counts a.csv --out det.txt --candidates a.npz")
    assert np.loadtxt("a.csv", delimiter=",", skiprows=1)[:, 2].tolist() == counts
    assert read_detections("a.npz").ids == [f"{number:06d}" for number in range(1, 41)]
    for results in ("a.npz", "det.txt --no-clip"):
        assert run(f"evaluate gt.txt {results} --labelled-only --json")["recall"] == 100


def test_a_videos_candidates_stop_at_their_limit(monkeypatch):
    write_detector("raw.onnx", facts=ULTRALYTICS)
    write_footage("a.mp4", "gt.txt")
    monkeypatch.setattr(predict_video, "_MOST_CANDIDATES", 500)
    message = run("predict raw.onnx a.mp4 --candidates a.npz", 1)
    saved = read_detections("a.npz")
    assert f"at most 500 boxes, so it stopped after frame {len(saved.ids)};" in message
    assert len(saved) > 500 >= (saved.image < len(saved.ids) - 1).sum()


def test_it_needs_no_torch():
    write_detector("raw.onnx", facts=ULTRALYTICS)
    write_footage("a.mp4", "gt.txt", 2)
    Path("yolo.pt").write_text("not a model")
    code = (
        "import sys; sys.modules['torch'] = None; from crowdnms.cli import main\n"
        "assert main('predict raw.onnx a.png --draw drawn'.split()) == 0\n"
        "assert main('predict raw.onnx a.mp4 --draw drawn'.split()) == 0\n"
        "assert main('predict yolo.pt a.png'.split()) == 1"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, "is neither" in done.stderr) == (0, True), done.stderr


def test_a_real_detector_scores_as_its_own_code_does(real_data):
    folder, model = real_data / "mot20-01", real_data / "models" / "bytetrack-nano.onnx"
    flags = f"--layout yolox --normalize imagenet --only {folder}/val.odgt --candidates a.npz"
    run(f"predict {model} {folder}/Images {flags}")
    ours = run(f"compare {folder}/val.odgt a.npz --json")
    theirs = run(f"compare {folder}/val.odgt {folder}/candidates.npz --labelled-only --json")
    for method in ("greedy", "soft"):
        assert ours[method]["ap"] == pytest.approx(theirs[method]["ap"], abs=0.5)
