"""Label and result files as tools and people save them."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands import run, run_with_notes
from samples import PEOPLE, REGION, lines, voc, write, write_samples, yolo

from crowdnms.datasets.image_files import find_images
from crowdnms.evaluation import Labels, read_labels

CASES = json.loads(Path(__file__).with_name("file-cases.json").read_text())["cases"]
HERE = Path()
pytestmark = pytest.mark.filterwarnings("ignore::crowdnms.evaluation.Notice")  # commands show them


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_file_cases(case):
    for name, contents in case["files"].items():
        is_image = isinstance(contents, dict) and "blank_image" in contents
        write(HERE, {name: tuple(contents["blank_image"]) if is_image else contents})
    if "figures" in case:
        figures = run([*case["arguments"], "--json"])
        assert {k: figures[k] for k in case["figures"]} == pytest.approx(case["figures"], abs=0.01)
    else:
        message = run([*case["arguments"], "--json"], 1)
        assert [word for word in case["error_mentions"] if word not in message] == []


def xywh(labels):
    return np.c_[labels.boxes[:, :2], labels.boxes[:, 2:] - labels.boxes[:, :2]].round(6).tolist()


def test_mot_classes_flags_and_first_pixel():
    rows = [f"2,{kind},11,21,{kind},50,{int(kind == 1)},{kind},1" for kind in range(1, 14)]
    write(HERE, {"gt.txt": "\n".join([*rows, "2,0,11,21,99,50,0,1,1"])})
    labels = read_labels("gt.txt")
    assert xywh(labels) == [[10, 20, width, 50] for width in (1, 2, 7, 8, 12, 13, 99)]
    assert labels.ignore.tolist() == [False] + [True] * 6
    assert labels.ids == ["000001", "000002"]


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", " "])
def test_mot15_has_no_classes(separator):
    row = separator.join(["1", "1", "11", "21", "30", "50", "1", "7", "3.5", "0"])
    write(HERE, {"gt.txt": f"\ufeff\r\n{row}\r\n\r\n"})
    labels = read_labels("gt.txt")
    assert (xywh(labels), labels.ignore.tolist()) == ([[10, 20, 30, 50]], [False])


def test_real_mot_files(real_data):
    labels = read_labels(real_data / "formats")
    people = np.array(labels.ids)[labels.image[~labels.ignore]]
    names, counts = np.unique([image.split("/")[0] for image in people], return_counts=True)
    assert (names.tolist(), counts.tolist()) == (["MOT17-04", "TUD-Stadtmitte"], [336, 1156])
    assert (labels.ignore.sum(), labels.sizes["MOT17-04/000001"]) == (32, (1920, 1080))


@pytest.mark.parametrize("image_id", ["B/000001", "B_000001", "B/img1/000001.jpg", "x\\B\\1.jpg"])
def test_sequences_whose_frames_share_their_stems(image_id):
    write(HERE, {"m/A/gt/gt.txt": "1,1,1,1,9,9,1,1,1", "m/B/gt/gt.txt": "1,1,51,1,9,9,1,1,1"})
    found = {"image_id": image_id, "bbox": [50, 0, 9, 9], "score": 1}
    write(HERE, {"b.json": [found], "either.json": [found | {"image_id": "000001"}]})
    assert run("evaluate m b.json --no-clip --json")["recall"] == 50
    assert "could be 'A/000001' or 'B/000001'" in run("evaluate m either.json", 1)


@pytest.mark.parametrize(
    ("data", "more"),
    [
        ("val: images/val", {}),
        ("path: /an/old/place\nval: [images\\val]", {}),
        ("path: ../set\nval: val.txt", {"set/val.txt": "./images/val/a.png\r\n\r\n"}),
        ("val: images/val", {"set/labels/val/a.txt": "1 0.1 0.2 0.5 0.2 0.3 0.6"}),
        ("val: images/val\nkpt_shape: [1, 2]", {"set/labels/val/a.txt": "1 .3 .4 .4 .4 .9 .9"}),
    ],
)
def test_yolo_layouts(data, more):
    files = {
        "set/data.yaml": f"{data}\nnames: [no, Person]",
        "set/images/val/a.png": (200, 100),
        "set/labels/val/a.txt": "\ufeff1 0.3 0.4 0.4 0.4 \r\n\r\n0 0.5 0.5 0.1 0.1",
    }
    write(HERE, files | more)
    for source in ("set/data.yaml", "set", "set/labels/val"):
        assert xywh(read_labels(source)) == [[20, 20, 80, 40]]


def test_yolo_labels_beside_or_apart_from_their_images():
    rows = yolo([(0, REGION), (1, PEOPLE[0])])
    write(HERE, {"a/1.txt": rows, "a/classes.txt": "car\nperson\n", "b/1.png": (300, 250)})
    with pytest.raises(ValueError, match="give --images FOLDER"):
        read_labels("a")
    assert xywh(read_labels("a", images="b")) == [PEOPLE[0]]
    write(HERE, {"b/1.txt": rows})
    with pytest.raises(ValueError, match="give --category one of '0', '1'"):
        read_labels("b")
    assert xywh(read_labels("b", "0")) == [REGION]


def test_a_junk_image_costs_yolo_only_its_own_labels():
    write_samples(HERE)
    Path("yolo/images/val/002.png").write_text("junk")
    figures, notes = run_with_notes("evaluate yolo results.json --json")
    assert (figures["recall"], "002.png: cannot be read" in notes) == (50, True)
    Path("yolo/images/val/001.png").write_text("junk")
    assert "Most of the images are unreadable" in run("evaluate yolo results.json", 1)


def test_voc_goes_by_its_own_name_then_by_filename():
    write(HERE, {f"v/{n}.xml": voc([("person", REGION, 0)], f"old{n}.png", (0, 0)) for n in "ab"})
    write(HERE, {"new/a.png": (9, 9), "new/b.png": (9, 9), "old/olda.png": (9, 9)})
    labels = read_labels("v")
    assert labels.sizes == {}
    assert find_images("new", labels) == [Path("new/a.png"), Path("new/b.png")]
    assert find_images("old", labels, ["a"]) == [Path("old/olda.png")]


@pytest.mark.parametrize(
    ("name", "contents", "labels", "message"),
    [
        ("x.csv", "image,x,y\n", "x.csv", "CrowdHuman (.odgt), CityPersons (.mat or JSON), COCO"),
        ("x.json", [{"data": 1}], "x.json", "MOTChallenge (gt.txt or a folder of sequences), YOLO"),
        ("x/a.png", (9, 9), "x", "no data.yaml (YOLO), gt.txt (MOTChallenge), XML files"),
        ("det.txt", "1,-1,5,5,9,9,0.7,-1,-1,-1", "det.txt", "line 1: the flag is 0.7"),
        ("gt.txt", "0,1,5,5,9,9,1,1,1", "gt.txt", "frames count from 1"),
        ("gt.txt", "1;1;5,5;5;9;9;1;1;1", "gt.txt", "with a point for decimals"),
        ("gt.txt", "1,1,5,5,9,9,#N/A,1,1", "gt.txt", "line 1: expected only numbers"),
        ("gt.txt", "1,1,nan,5,9,9,1,1,1", "gt.txt", "no label has a box of four numbers"),
        ("mot/gt/gt.txt", "1,1,5,5,9,9,1,1,1\n1,1,5", "mot", "gt/gt.txt: line 2: has 3 values"),
        ("mot/seqinfo.ini", "[Sequence]\nimWidth=wide", "mot", "imWidth must be a whole number"),
        ("voc/002.xml", "<annotation><object>", "voc", "002.xml: cannot be read as XML"),
        ("voc/002.xml", "<annotations/>", "voc", "002.xml: is not Pascal VOC"),
        ("yolo/labels/val/002.txt", "0 30 40 20 80", "yolo", "002.txt: line 1: 80 is not normal"),
        ("yolo/labels/val/002.txt", "0 .3 .4 .2 .8 .9", "yolo", "line 1: has 6 values"),
        ("yolo/data.yaml", "val: elsewhere", "yolo", "names 'elsewhere', but there is no"),
    ],
)
def test_bad_labels(name, contents, labels, message):
    write_samples(HERE)
    write(HERE, {name: contents})
    assert message in run(f"evaluate {labels} results.json", 1)


def test_odd_boxes_are_counted():
    people = [{"tag": "person", "fbox": box} for box in (*PEOPLE, [5, 5, -1, 9], [5, 5, 9, -1])]
    boxes = (PEOPLE[0], [140, 10, -40, 100], PEOPLE[1])
    found = [{"box": box, "score": 0.5} for box in boxes]
    write(HERE, {"both.odgt": lines({"ID": "a", "gtboxes": people, "dtboxes": found})})
    figures, notes = run_with_notes("evaluate both.odgt both.odgt --no-clip --json")
    assert (figures["recall"], figures["ji"]) == pytest.approx((100, 200 / 3), abs=1e-3)
    assert "labels dropped for a negative width or height: 2, the first in image 'a'" in notes
    assert "counted as false for a negative width or height: 1," in notes
    assert run("compare both.odgt both.odgt --no-clip --json")["greedy"] == figures


@pytest.mark.parametrize(
    ("labels", "file", "good", "odd"),
    [
        ("labels.odgt", "labels.odgt", '"fbox": [100,', '"fbox": [null,'),
        ("labels.odgt", "labels.odgt", '"fbox": [100,', '"fbox": ['),
        ("coco.json", "coco.json", "    100,\n    10,", "NaN, 10,"),
        ("mot", "mot/gt/gt.txt", "101,", "nan,"),
        ("yolo", "yolo/labels/val/001.txt", "1 0.4 ", "1 inf "),
        ("voc", "voc/001.xml", "<xmin>100</xmin>", ""),
    ],
)
def test_one_label_without_a_box_costs_only_itself(labels, file, good, odd):
    write_samples(HERE)
    write(HERE, {file: Path(file).read_text().replace(good, odd)})
    figures, notes = run_with_notes(f"evaluate {labels} results.jsonl --json")
    assert figures["recall"] == 100
    assert "labels dropped for want of a box of four numbers: 1," in notes


def test_labels_of_other_classes_are_counted():
    write_samples(HERE)
    write(HERE, {"voc/003.xml": voc([("pedestrian", REGION, 0)] * 2)})
    notes = run_with_notes("evaluate voc results.json")[1]
    assert "labels left out for being of other classes ('car', 'pedestrian'): 3" in notes


@pytest.mark.parametrize(
    "name",
    [
        "train\\a b.png",
        "C:\\Users\\me\\export\\a b.png",
        "s3://bucket/batch/a b.png",
        "https://example.org/x/a%20b.png?signature=1.2/3",
        "/data/upload/3/8f2a3b1c-a b.png",
        "/data/local-files/?d=train/a%20b.png",
        "./A B.PNG",
    ],
)
def test_file_names_as_labelling_tools_write_them(name):
    write(HERE, {"train/a b.png": (9, 9), "train/b.png": (9, 9)})
    labels = Labels([], [], images=[7, 8], file_names={7: "b.png", 8: name})
    assert find_images(HERE, labels) == [Path("train/b.png"), Path("train/a b.png")]
    assert labels.positions(["a b"]).tolist() == [1]


def test_two_prefixes_are_two_images():
    write(HERE, {"20240102-a.png": (9, 9)})
    with pytest.raises(ValueError, match="lacks 1"):
        find_images(HERE, Labels([], [], images=["20240101-a"]))


def test_file_names_of_another_set_outweigh_ids_that_fit():
    write_samples(HERE)
    write(HERE, {"x.json": [{"image_id": 1, "file_name": "x.png", "bbox": PEOPLE[0], "score": 1}]})
    assert "give --match-by id" in run("evaluate coco.json x.json", 1)
    assert run("evaluate coco.json x.json --match-by id --json")["recall"] == 50
