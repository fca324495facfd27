"""A setting from `compare --save`, in everything that takes one; and labels of a few images."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from commands import run, run_with_notes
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
    printed, notes = run_with_notes("compare set/gt/gt.txt a.npz --labelled-only")
    assert notes == "note: scoring the 13 of 40 images that have a label\n"
    assert printed.startswith("13 images.")
    assert f"with {sum(counts[1::3])} to find" in printed
    if has_length:
        assert run("compare set/gt/gt.txt a.npz --no-labelled-only").startswith("40 images.")


def test_a_frame_with_only_an_ignore_region_is_scored_as_empty():
    write_footage("a.mp4", "gt.txt", 2, [1])
    run("predict raw.onnx a.mp4 --candidates a.npz")
    assert run("compare gt.txt a.npz --labelled-only").startswith("1 image")
    Path("gt.txt").write_text(Path("gt.txt").read_text() + "2,1,1,1,1,1,0,1,1\n")
    printed = run("compare gt.txt a.npz --labelled-only")
    assert (printed.startswith("2 images"), "with 2 to find" in printed) == (True, True)


def test_serial_ids_are_not_taken_for_a_videos_first_frames():
    write_footage("a.mp4", "gt.txt")
    run("predict raw.onnx a.mp4 --candidates a.npz")
    rows = np.loadtxt("gt.txt", delimiter=",", dtype=int).tolist()

    def write_labels(pattern):
        images = [{"id": n + 1, "file_name": pattern.format(3 * n + 2)} for n in range(13)]
        boxes = [
            {"id": n, "image_id": (frame + 1) // 3, "category_id": 1, "bbox": [x - 1, y - 1, w, h]}
            for n, (frame, _, x, y, w, h, *_) in enumerate(rows)
        ]
        categories = [{"id": 1, "name": "person"}]
        labels = {"images": images, "annotations": boxes, "categories": categories}
        Path("coco.json").write_text(json.dumps(labels))

    command = "evaluate coco.json a.npz --labelled-only --json"
    for pattern in ("frame_{:06d}.jpg", "{:06d}.jpg"):
        write_labels(pattern)
        assert "--match-by name" in run(command, 1)
    assert run(f"{command} --match-by name") == run(command.replace("coco.json", "gt.txt"))


def test_a_given_confidence_is_saved_and_boxes_that_miss_the_labels_save_nothing():
    write_detector("raw.onnx", facts=ULTRALYTICS, copies=2)
    write_footage("a.mp4", "gt.txt")
    run("predict raw.onnx a.mp4 --candidates a.npz")
    run("compare gt.txt a.npz --labelled-only --confidence 0.4 --save a.json")
    assert json.loads(Path("a.json").read_text())["score_threshold"] == 0.4
    rows = np.loadtxt("gt.txt", delimiter=",", dtype=int)
    np.savetxt("gt.txt", rows * [1, 1, 1, 1, 3, 3, 1, 1, 1], "%d", ",")
    _, message = run_with_notes("compare gt.txt a.npz --labelled-only --save b.json", 1)
    assert ("do not fit the labels" in message, Path("b.json").exists()) == (True, False)
