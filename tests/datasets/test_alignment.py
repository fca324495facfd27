"""Detections whose classes, units or images do not fit the labels must give no wrong figure."""

from pathlib import Path

import numpy as np
import pytest
from commands import run, run_with_notes
from samples import lines, voc, write

from crowdnms.evaluation import read_detections, write_candidates, write_results

HERE = Path()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def row(count, y=0):
    """So many xywh boxes side by side."""
    return [[20 + 30 * n, 20 + y, 20, 50] for n in range(count)]


def write_labels(boxes):
    people = [{"tag": "person", "fbox": box} for box in boxes]
    write(HERE, {"a.odgt": lines({"ID": "a", "width": 9999, "height": 999, "gtboxes": people})})


def write_found(boxes, scores=0.9, **columns):
    boxes = np.array(boxes, float)
    boxes[:, 2:] += boxes[:, :2]
    np.savez("a.npz", boxes=boxes, scores=np.resize(scores, len(boxes)), image_id="a", **columns)


def test_nothing_is_capped_unless_asked_and_a_cut_is_told():
    write_labels(row(300))
    write_found(row(300))
    figures, notes = run_with_notes("compare a.odgt a.npz --json --max-detections 300")
    assert "cut boxes" not in notes
    assert figures == run("compare a.odgt a.npz --json")
    assert [each["recall"] for each in figures.values()] == [100] * 3
    assert run("evaluate a.odgt a.npz --json --protocol coco")["map"] == pytest.approx(100)
    figures, notes = run_with_notes("compare a.odgt a.npz --json --max-detections 150")
    assert (figures["soft"]["recall"], "cut boxes in 1 of 1 images" in notes) == (50, True)
    figures, notes = run_with_notes("evaluate a.odgt a.npz --json --max-detections 75")
    assert (figures["recall"], "cut boxes in 1 of 1 images" in notes) == (25, True)


@pytest.mark.parametrize(("person", "other"), [(0, 1), (0, 2), (1, 3), ("Person", "car")])
def test_other_classes_are_not_people(person, other):
    write_labels(row(4))
    # The last box hides a person, unless it is left out before NMS.
    boxes = [*row(4), *row(3, 200), [20, 20, 20, 45]]
    write_found(boxes, [0.8] * 4 + [0.9] * 4, classes=[person] * 4 + [other] * 4)
    for name, save in (
        ("b.npz", write_candidates),
        ("b.json", write_results),
        ("b.odgt", write_results),
    ):
        save(name, read_detections("a.npz"))
        figures, notes = run_with_notes(f"compare a.odgt {name} --json")
        assert figures["greedy"]["ji"] == pytest.approx(100, abs=1e-3)
        assert "other classes than 'person': 4" in notes


def test_people_under_an_unusual_number():
    write_labels(row(4))
    write_found(row(4) + row(4, 200), classes=[14] * 4 + [0] * 4)
    assert "--class-map '14=person'" in run("evaluate a.odgt a.npz", 1)
    for option in ("--category 14", "--class-map 14=person"):
        assert run(f"evaluate a.odgt a.npz {option} --json")["ji"] == pytest.approx(100, abs=1e-3)


def test_a_lone_class_that_is_named_is_not_taken_for_people():
    write_labels(row(2))
    write_found(row(2), classes=["car"] * 2)
    assert "has no result of category 'person', only ['car']" in run("evaluate a.odgt a.npz", 1)


def write_two_classes(car, person):
    boxes = [(car, box) for box in row(12, 200)] + [(person, box) for box in row(12)]
    labels = {
        "images": [{"id": "a", "width": 999, "height": 999}],
        "categories": [{"id": car, "name": "car"}, {"id": person, "name": "person"}],
        "annotations": [{"image_id": "a", "category_id": n, "bbox": box} for n, box in boxes],
    }
    write(HERE, {"a.json": labels})


@pytest.mark.parametrize(
    ("labelled", "found"), [((0, 1), (0, 1)), ((0, 1), (1, 2)), ((1, 2), (0, 1)), ((3, 7), (0, 1))]
)
def test_classes_counted_from_zero_or_one(labelled, found):
    write_two_classes(*labelled)
    objects = [("car", box, 0) for box in row(12, 200)] + [("person", box, 0) for box in row(12)]
    write(HERE, {"v/a.xml": voc(objects, size=(999, 999))})
    write_found(row(12, 200) + row(12), classes=np.repeat(found, 12))
    for labels in ("a.json", "v"):
        assert run(f"evaluate {labels} a.npz --json")["ji"] == pytest.approx(100, abs=1e-3)
        assert run(f"evaluate {labels} a.npz --json --protocol coco")["map"] == pytest.approx(100)


def test_swapped_class_numbers_are_refused():
    write_two_classes(0, 1)
    write_found(row(12, 200) + row(12), classes=np.repeat([1, 0], 12))
    command = "evaluate a.json a.npz --protocol coco --json"
    assert "--class-map '0=person,1=car'" in run(command, 1)
    assert run(f"{command} --class-map 0=person,1=car")["map"] == pytest.approx(100)
    assert run(f"{command} --class-map same")["map"] == 0
    write_found(row(12))
    assert "some boxes have no class" in run(command, 1)


@pytest.mark.parametrize(("scores", "cause"), [([90, 40], "reach 90"), ([0.5, -2], "sigmoid")])
def test_ji_needs_probabilities(scores, cause):
    write_labels(row(2))
    write_found(row(2), scores)
    figures, notes = run_with_notes("evaluate a.odgt a.npz --json")
    assert (figures["recall"], figures["ji"], cause in notes) == (100, None, True)
    assert run("compare a.odgt a.npz --json --max-detections 1")["greedy"]["ji"] is None
    assert "probabilities" in run("compare a.odgt a.npz --metric ji", 1)


def test_normalised_labels():
    write_labels(np.divide(row(9), 999).tolist())
    write_found(row(9))
    assert "the labels look normalised" in run("evaluate a.odgt a.npz", 1)


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        (lambda x, y, w, h: [x / 999, y / 999, w / 999, h / 999], 1, "detections look normalised"),
        (lambda x, y, w, h: [x, y, x + w, y + h], 1, "only as x1, y1, x2, y2"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], 1, "as their centres"),
        (lambda x, y, w, h: [y, x, h, w], 1, "x and y swapped"),
        (lambda *box: [side / 2 for side in box], 0, "about 0% of the labels have a box"),
    ],
)
def test_boxes_in_other_units_or_layouts(change, status, cause):
    write_labels(row(30))
    boxes = [change(*box) for box in row(30)] + [[-9, -9, 50, 50]]  # as raw detectors have some
    write(HERE, {"a.json": [{"image_id": "a", "bbox": box, "score": 1} for box in boxes]})
    assert cause in run_with_notes("evaluate a.odgt a.json", status)[1]


def test_a_weak_detector_is_not_doubted():
    write_labels(row(30))
    write_found(row(9))
    assert run_with_notes("evaluate a.odgt a.npz")[1] == ""


def test_frames_without_labels_or_without_detections_are_told():
    write(HERE, {"gt.txt": "".join(f"{n},1,21,21,20,50,1,1,1\n" for n in (1, 2, 4, 5, 6))})
    write(HERE, {"a.json": [{"image_id": n, "bbox": row(1)[0], "score": 1} for n in range(1, 6)]})
    notes = run_with_notes("compare gt.txt a.json --no-clip --json")[1]
    assert "labels 5 of 6 frames" in notes
    assert "1 of the 5 images with people have no detections" in notes


def test_a_few_boxes_that_fit_another_layout_by_chance_are_scored():
    write_labels(row(3))
    boxes = [[x + w / 2, y + h / 2, w, h] for x, y, w, h in row(3)]
    write_found(boxes)
    assert (
        "few labels better with x and y as their centres"
        in run_with_notes("evaluate a.odgt a.npz")[1]
    )
