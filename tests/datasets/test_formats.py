"""Subsets, result files, and the files that could be read in two ways."""

from pathlib import Path

import numpy as np
import pytest
from commands import run, run_with_notes
from samples import PEOPLE, REGION, voc, write, write_samples, yolo

from crowdnms.evaluation import read_detections, read_labels, write_candidates, write_results

HERE = Path()
PICTURE = (300, 250)
ROW, XML = yolo([(0, PEOPLE[0])]), voc([("person", PEOPLE[0], 0)])
MOT_ROW, WIDER = "1,1,11,11,40,200,1,1,1\n", "1\n1 10 10 50 210\n"
pytestmark = pytest.mark.filterwarnings("ignore::crowdnms.evaluation.Notice")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


SUBSETS = {
    "data file": lambda name, image: {
        "data.yaml": "train: images/train\nvalid: images/val\nTest: images/test\nnames: [person]",
        f"images/{name}/{image}.png": PICTURE,
        f"labels/{name}/{image}.TXT": ROW,
    },
    "labels folder": lambda name, image: {
        f"images/{name}/{image}.png": PICTURE,
        f"labels/{name}/{image}.txt": ROW,
    },
    "Roboflow": lambda name, image: {
        f"{name}/images/{image}.png": PICTURE,
        f"{name}/labels/{image}.txt": ROW,
    },
    "Darknet": lambda name, image: {
        f"obj_{name}_data/{image}.png": PICTURE,
        f"obj_{name}_data/{image}.txt": ROW,
    },
    "VOC": lambda name, image: {
        f"ImageSets/Main/{name}.txt": f"\ufeff{image}\r\n\r\n",
        f"Annotations/{image}.xml": XML,
    },
    "WiderPerson": lambda name, image: {
        f"{name}.txt": image,
        f"Annotations/{image}.jpg.txt": WIDER,
    },
    "MOT": lambda name, image: {
        f"{name}/a/gt/gt.txt": MOT_ROW,
        f"{name}/a/img1/{image}.png": PICTURE,
    },
}


@pytest.mark.parametrize("layout", SUBSETS)
def test_split_chooses_a_subset(layout):
    images = {"train": "1", "val": "01", "test": "001"}
    for name, image in images.items():
        write(HERE / "set", SUBSETS[layout](name, image))
    for name, image in images.items():
        labels = read_labels("set", split=name)
        assert (labels.ids, labels.boxes.round(6).tolist()) == ([image], [[10, 10, 50, 210]])
    assert "give --split one of" in run("evaluate set a.json --split other", 1)
    if layout in ("data file", "WiderPerson"):
        assert (read_labels("set").ids, read_labels("set", for_training=True).ids) == (
            ["01"],
            ["1"],
        )


def test_a_split_is_never_passed_over():
    write_samples(HERE)
    assert "has no 'test' subset" in run("evaluate coco.json results.json --split test", 1)


def test_widerperson_counts_only_pedestrians():
    rows = "".join(f"{kind} {kind} 2 30 40\r\n" for kind in range(1, 6))
    write(HERE, {"Annotations/a.jpg.txt": f"5\r\n{rows}", "Images/a.jpg": PICTURE})
    labels = read_labels("Annotations")
    assert (labels.ignore.tolist(), labels.sizes) == ([False, *[True] * 4], {"a": PICTURE})
    write(HERE, {"Annotations/a.jpg.txt": f"6\n{rows}"})
    assert "its number of rows, 5" in run("evaluate Annotations a.json", 1)


def test_mot_gives_visibility():
    write(HERE, {"gt.txt": "1,1,1,1,9,9,1,1,0.2\n1,2,1,1,9,9,1,1,1\n1,3,1,1,9,9,1,1,-1\n"})
    np.testing.assert_equal(read_labels("gt.txt").visibility, [0.2, 1, np.nan])


def test_labels_txt_names_mot_classes():
    rows = [(1, 2, 10), (1, 1, 20), (1, 3, 30), (0, 0, 40), (0, 2, 50)]
    gt = "".join(f"1,1,{x + 1},1,9,9,{flag},{kind},0,0\n" for flag, kind, x in rows)
    write(HERE, {"gt.txt": gt, "labels.txt": "car\nPedestrian\nstatic_person\n"})
    labels = read_labels("gt.txt")
    assert (labels.boxes[:, 0].tolist(), labels.ignore.tolist()) == ([10, 30, 40, 50], [0, 1, 1, 1])
    cars = read_labels("gt.txt", "car")
    assert cars.boxes[~cars.ignore, 0].tolist() == [20]


@pytest.mark.parametrize("row", ["1,1,1,1,9,9", "1,1,1,1,9,9,1,-1,-1,-1"])
def test_labels_txt_is_passed_over_for_rows_without_a_class(row):
    write(HERE, {"gt.txt": row, "labels.txt": "car\nperson\n"})
    assert read_labels("gt.txt").ignore.tolist() == [False]


@pytest.mark.parametrize("names", ["x1,y1,x2,y2,conf,class", "cx,cy,w,h", "x,y,w,h,conf,vx,vy"])
def test_a_header_with_other_columns_is_refused(names):
    write(HERE, {"gt.txt": f"frame,id,{names}\n{MOT_ROW}"})
    assert "line 1: expected only numbers" in run("evaluate gt.txt a.json", 1)


def test_roboflows_unused_root_is_no_class():
    names = [(0, "workers", "none"), (1, "worker", "workers")]
    coco = {
        "images": [{"id": 1}],
        "categories": [{"id": n, "name": name, "supercategory": above} for n, name, above in names],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": REGION}],
    }
    write(HERE, {"a.json": coco})
    assert read_labels("a.json").categories.names == {1: "worker"}


@pytest.mark.parametrize("names", [("a.txt", "b.txt"), ("a/det/det.txt", "b/det/det.txt")])
def test_mot_results_of_several_sequences(names):
    rows = "2,7,11,21,30,50,0.5,-1,-1,-1\n", "1 -1 1 1 9 9 0.25\n"
    write(HERE / "found", dict(zip(names, rows, strict=True)))
    found = read_detections("found")
    assert (found.ids, found.scores.tolist(), found.classes) == (
        ["a/000002", "b/000001"],
        [0.5, 0.25],
        None,
    )
    assert found.boxes.tolist() == [[10, 20, 40, 70], [0, 0, 9, 9]]


def test_the_first_row_of_mot_results_is_read_like_any_other():
    write(HERE, {"a.txt": "1,-1,1.1E+01,21,30,50,0.5\n", "b.txt": "1,-1,n/a,21,30,50,0.5\n"})
    assert read_detections("a.txt").boxes.tolist() == [[10, 20, 40, 70]]
    with pytest.raises(ValueError, match="line 1: expected only numbers"):
        read_detections("b.txt")


def test_a_trackers_classes_are_read_and_an_empty_file_found_nobody():
    write(HERE, {"a.txt": "1,1,1,1,9,9,0.5,0,-1\n1,2,1,1,9,9,0.5,2,-1\n", "det.txt": ""})
    assert read_detections("a.txt").classes.tolist() == [0, 2]
    assert len(read_detections("det.txt")) == 0


def test_yolo_results_take_their_size_from_the_labels_or_the_images():
    write_samples(HERE)
    write(HERE, {"found/001.txt": yolo([(1, PEOPLE[0])]).replace("\n", " 0.9\n")})
    assert run("evaluate coco.json found --json")["recall"] == 50
    assert "give --images" in run("evaluate labels.odgt found", 1)
    assert run("evaluate labels.odgt found --images yolo/images --json")["recall"] == 50
    for writer in (write_results, write_candidates):
        with pytest.raises(ValueError, match="no pixels yet"):
            writer("a.npz", read_detections("found"))
    write(HERE, {"tracks/001.txt": "0 0.5 0.5 0.1 0.1 7"})
    assert "7 is no score" in run("evaluate coco.json tracks", 1)
    assert "Labels come first" in run("evaluate coco.json yolo/labels/val", 1)


def test_poses_without_visibilities_are_not_taken_for_outlines():
    rows = ROW.replace("\n", " 0.1 0.2" * 5 + "\n") * 2
    write(HERE, {"images/a.png": PICTURE, "labels/a.txt": rows})
    assert "kpt_shape" in run("evaluate labels a.json", 1)
    write(HERE, {"data.yaml": "val: images"})
    assert "kpt_shape" in run("evaluate data.yaml a.json", 1)
    write(HERE, {"data.yaml": "val: images\ntask: segment"})
    assert read_labels("data.yaml").boxes[0, 0] == pytest.approx(30)
    write(HERE, {"data.yaml": "val: images\nkpt_shape: [5, 2]"})
    assert read_labels("labels").boxes.round(6).tolist() == [[10, 10, 50, 210]] * 2


def test_a_wrong_size_is_refused_in_any_format():
    image = {"id": 1, "width": 200, "height": 250}
    write(HERE, {"a.json": {"images": [image], "annotations": [{"image_id": 1, "bbox": REGION}]}})
    assert "has the size 200 × 250" in run("evaluate a.json b.json", 1)


def test_a_folder_of_other_text_is_not_taken_for_yolo():
    write(HERE, {"set/a.png": PICTURE, "set/a.txt": "Pedestrian 0.0 0 -0.2 712 143 810 307\n"})
    assert "is in no known format: it has no data.yaml" in run("evaluate set a.json", 1)


def test_unread_arrays_are_named():
    write_samples(HERE)
    columns = dict(np.load("candidates.npz"))
    np.savez("a.npz", **columns, labels=[1, 1, 3])
    assert "'labels'; to have it read, name it 'classes'" in run("evaluate coco.json a.npz", 1)
    np.savez("a.npz", **columns, densities=[0, 0, 0])
    assert "are not read: 'densities'" in run_with_notes("evaluate coco.json a.npz")[1]


def test_an_image_that_was_read_is_never_replaced():
    pytest.importorskip("matplotlib")
    write_samples(HERE)
    command = "compare yolo/data.yaml results.json --plot yolo/images/val/002.png --overwrite"
    assert "is an input" in run(command, 1)


def test_every_way_to_mark_an_ignore_region():
    marks = [{}, {"ignore": 1}, {"iscrowd": 1}, {"category_id": 2}]
    rows = [{"image_id": 1, "bbox": REGION, "category_id": 1, "vis_ratio": 1} | m for m in marks]
    classes = [{"id": 1, "name": "pedestrian"}, {"id": 2, "name": "rider"}]
    write(HERE, {"city.json": {"images": [{"id": 1}], "categories": classes, "annotations": rows}})
    write(HERE, {"a.xml": voc([("person", REGION, flag) for flag in ("false", 1, "True", "true")])})
    for name in ("city.json", "a.xml"):
        assert read_labels(name).ignore.tolist() == [False, True, True, True]
