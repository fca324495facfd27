"""A setting from `compare --save`, in everything that takes one; and labels of a few images."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from commands import run
from numpy.testing import assert_allclose

import crowdnms
from crowdnms.evaluation import read_detections
from crowdnms.scenes import write_data_set

pytest.importorskip("av")
pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from toy_detector import ULTRALYTICS, picture, write_detector, write_footage

SETTINGS = [
    {"method": "greedy", "iou_threshold": 0.6, "score_threshold": 0.41},
    {"method": "soft", "decay": "gaussian", "sigma": 0.9, "score_threshold": 0.21},
    {"method": "ma", "density": 0, "count": 0, "c1": 2, "score_threshold": 0.07},
    {"method": "soft", "score_threshold": 0.01, "max_detections": 3},
]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_detector("raw.onnx", facts=ULTRALYTICS)
    picture([(53, 35), (82, 45), (301, 153)]).save("a.png")


@pytest.mark.parametrize("setting", SETTINGS)
def test_predict_export_and_postprocess_give_the_same_boxes(setting):
    Path("best.json").write_text(f"\ufeff{json.dumps(setting, indent=1)}\n\n", newline="\r\n")
    run("predict raw.onnx a.png --setting best.json --out raw.jsonl --candidates a.npz")
    run("export raw.onnx --setting best.json --out whole.onnx")
    run("predict whole.onnx a.png --out whole.jsonl")
    candidates = read_detections("a.npz")
    wanted = crowdnms.postprocess(np.float32(candidates.boxes), candidates.scores, **setting)
    assert len(wanted.boxes) >= 3
    for found in map(read_detections, ("raw.jsonl", "whole.jsonl")):
        assert_allclose(found.boxes, wanted.boxes, atol=0.01)
        assert_allclose(found.scores, wanted.scores, atol=1e-4)


@pytest.mark.parametrize("flags", ["--tune --metric count", "--tune", ""])
def test_the_saved_setting_has_the_count_error_that_was_reported(flags):
    write_data_set(Path("set"), 60)
    arrays = dict(np.load("set/candidates.npz"))
    np.savez("bare.npz", **{name: arrays[name] for name in ("image_id", "boxes", "scores")})
    printed = run(f"compare set/val.odgt bare.npz {flags} --save best.json")
    setting = json.loads(Path("best.json").read_text())
    name = re.search(r"^Saved (.+) to best.json", printed, re.MULTILINE)[1]
    row = re.search(rf"^{re.escape(name)}  .* ([\d.]+) +([\d.]+)$", printed, re.MULTILINE)
    assert setting["score_threshold"] == pytest.approx(float(row[2]), abs=6e-4)

    labels = [json.loads(line) for line in Path("set/val.odgt").read_text().splitlines()]
    errors = []
    for image in labels[len(labels) // 2 if flags else 0 :]:
        own = arrays["image_id"] == image["ID"]
        found = crowdnms.postprocess(arrays["boxes"][own], arrays["scores"][own], **setting)
        errors.append(abs(len(found.boxes) - len(image["gtboxes"])))
    assert np.mean(errors) == pytest.approx(float(row[1]), abs=0.006)
    assert "each row's own confidence" in printed
    calls = re.findall(r"^.*crowdnms\.\w+_nms\(.*$", printed, re.MULTILINE)
    assert len(calls) == (3 if flags else 0)
    assert all("score_threshold=" in call for call in calls)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is no JSON"),
        ("[]", "one JSON object"),
        ('{"method": "best"}', "method must be"),
        ('{"method": "soft", "iou": 0.5}', "iou"),
        ('{"iou_threshold": 50}', "iou_threshold"),
        ('{"method": "ma", "density": "high", "count": 0}', "density"),
        ('{"method": "adaptive"}', "density"),
    ],
)
def test_a_bad_setting_is_refused(text, cause):
    Path("best.json").write_text(text)
    for command in ("predict raw.onnx a.png", "export raw.onnx --out whole.onnx"):
        assert cause in run(f"{command} --setting best.json", 1)
    assert not Path("whole.onnx").exists()


@pytest.mark.parametrize("has_length", [False, True])
def test_a_few_labelled_frames_are_scored_by_the_option_that_the_error_names(has_length):
    Path("set/gt").mkdir(parents=True)
    counts = write_footage("a.mp4", "set/gt/gt.txt")
    if has_length:
        Path("set/seqinfo.ini").write_text("[Sequence]\nseqLength=40\nimWidth=512\nimHeight=256\n")
    run("predict raw.onnx a.mp4 --candidates a.npz")
    for command in ("evaluate", "compare"):
        assert "--labelled-only" in run(f"{command} set/gt/gt.txt a.npz", 1)
    printed = run("compare set/gt/gt.txt a.npz --labelled-only")
    assert printed.startswith("13 images.")
    assert f"with {sum(counts[1::3])} to find" in printed
    if has_length:
        assert run("compare set/gt/gt.txt a.npz --no-labelled-only").startswith("40 images.")
