"""The tutorial's commands and code run as written, on a detector of coloured squares."""

import re
from pathlib import Path

import numpy as np
import pytest
from commands import run

from crowdnms.evaluation import read_detections

pytest.importorskip("av")
pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from toy_detector import ULTRALYTICS, write_detector, write_footage

TEXT = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
STEPS, ULTRALYTICS_RECIPE, HUGGING_FACE_RECIPE = TEXT.split("\n### ")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_python(text):
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})


def test_the_steps_lead_to_the_right_counts(capsys):
    write_detector("model.onnx", facts=ULTRALYTICS, copies=2)
    truth = write_footage("station.mp4", "gt.txt")
    for command in re.findall(r"^crowdnms (.*)", STEPS, re.MULTILINE):
        run(command)
    first, tuned, exported = (
        np.loadtxt(f"{name}.csv", delimiter=",", skiprows=1)[:, 2].tolist()
        for name in ("counts", "tuned", "exported")
    )
    assert first != truth == tuned == exported
    run_python(STEPS)
    assert capsys.readouterr().out == f"0 people\n{truth[0]} people\n"


@pytest.mark.usefixtures("contained_ultralytics")
def test_the_ultralytics_recipe_keeps_every_anchor(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # it sets this for good
    model = pytest.importorskip("ultralytics").YOLO("yolov8n.yaml")
    for scores in model.model.model[-1].cv3:  # every anchor sees a faint person
        scores[-1].bias.data[0] = -3
    model.save("model.pt")
    write_footage("station.mp4", "gt.txt", 2)
    run_python(ULTRALYTICS_RECIPE)
    found = read_detections("boxes.npz")
    assert found.sizes == {"000001": (512, 256), "000002": (512, 256)}
    assert len(found) == 2 * sum(640 * 320 // stride**2 for stride in (8, 16, 32))


@pytest.mark.slow
def test_the_hugging_face_recipe_finds_people(real_data):
    Path("frames").mkdir()
    Path("frames/000001.jpg").symlink_to(real_data / "mot17-09/Images/000001.jpg")
    Path("one.odgt").write_text((real_data / "mot17-09/all.odgt").read_text().splitlines()[0])
    run_python(HUGGING_FACE_RECIPE)
    assert run("compare one.odgt boxes.npz --json")["soft"]["ap"] > 50
