"""`evaluate`, `compare` and `demo`, on files as users save them."""

import os
import re

import numpy as np
import pytest
from commands import run
from PIL import Image
from samples import FOLDERS, lines, write_samples

import crowdnms
from crowdnms.evaluation import read_detections, read_labels, write_candidates, write_results
from crowdnms.scenes import generate

EXPECTED = pytest.approx({"ap": 0, "recall": 50, "mr": 50, "ji": 50}, abs=1e-3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    write_samples(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("labels", ["labels.odgt", "coco.json", "city.json", "city.mat", *FOLDERS])
@pytest.mark.parametrize("results", ["results.jsonl", "results.json", "candidates.npz"])
def test_every_pair_of_formats(labels, results):
    assert run(f"evaluate {labels} {results} --protocol crowdhuman --no-clip --json") == EXPECTED
    if labels.startswith("city"):
        subsets = run(f"evaluate {labels} {results} --json")
        assert (subsets["reasonable"], subsets["heavy"]) == (pytest.approx(50), None)


@pytest.mark.parametrize("files", [("labels.odgt", "results.jsonl"), ("coco.json", "results.json")])
def test_a_bom_crlf_and_blank_lines(folder, files):
    for name in files:
        text = (folder / name).read_text()
        (folder / name).write_bytes(("\ufeff\n" + text + " \n").replace("\n", "\r\n\r\n").encode())
    assert run(f"evaluate {' '.join(files)} --json") == EXPECTED


def test_sizes_come_from_upright_images(folder):
    assert "--images FOLDER" in run("evaluate labels.odgt results.json", 1)
    exif = Image.Exif()
    exif[274] = 6
    (folder / "Images").mkdir()
    Image.new("RGB", (250, 30)).save("Images/001.jpg", exif=exif)  # upright, it is 30 wide
    (folder / "results.json").write_text(
        '[{"image_id": 1, "bbox": [10, 10, 500, 200], "score": 1}]'
    )
    assert run("evaluate labels.odgt results.json --images Images --json")["recall"] == 50
    assert run("evaluate labels.odgt results.json --no-clip --json")["recall"] == 0


def test_choosing_a_category(folder):
    assert "no result with category_id 3" in run(
        "evaluate coco.json results.json --category car", 1
    )
    (folder / "coco.json").write_text(
        (folder / "coco.json").read_text().replace("person", "walker")
    )
    assert "give --category one of" in run("evaluate coco.json results.json", 1)
    assert run("evaluate coco.json results.json --category walker --json") == EXPECTED


def result(image="001", **box):
    return {"ID": image, "dtboxes": [{"box": [0, 0, 5, 5], "score": 1} | box]}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "the file is empty"),
        ("image,x,y\n", r"is in no known format. .* COCO .* CrowdHuman .*\.npz"),
        ("\n" + lines(result(), result("002"))[:-20], "line 3: the JSON is cut off"),
        (
            lines(result(score="high")),
            r"line 1: Expected `float`, got `str` - at `\$.dtboxes\[0\].score`",
        ),
        (lines(result(score=float("nan"))), r"scores\[0\], in image '001', is nan"),
        (lines(result(box=[0, 0, 5])), r"line 1: .*length 4.* at `\$.dtboxes\[0\].box`"),
        (lines(result(), result()), "line 2: image '001' is also on line 1"),
        (lines(result("new\nline")), r"a detection is for image 'new\\nline', which is not among"),
        ('[{"image_id": 1, "score": 1}]', r"Object missing required field `bbox` - at `\$\[0\]`"),
        ("[" * 100_000, "Expected `object`"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_result_file(folder, contents, message):
    (folder / "bad.json").write_text(contents)
    assert re.match(
        f"crowdnms evaluate: bad.json: {message}", run("evaluate labels.odgt bad.json", 1)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": None}, "has no array named 'scores'"),
        ({"scores": [1, 2]}, r"scores must have shape \[3\]"),
        ({"density": [0, 2, 0]}, r"density\[1\], in image '1', is 2.0"),
        ({"boxes": [[9, 9, 1, 1]] * 3}, r"boxes\[0\], in image '1'"),
        ({"width": [1, 2, 3]}, "image '1' has two sizes"),
        (
            {"image_id": np.array([1, 1, 1], object)},
            "cannot be read as an .npz file of plain arrays",
        ),
    ],
)
def test_a_bad_candidate_file(changes, message):
    columns = dict(np.load("candidates.npz")) | changes
    np.savez("bad.npz", **{name: column for name, column in columns.items() if column is not None})
    assert re.match(f"crowdnms compare: bad.npz: {message}", run("compare labels.odgt bad.npz", 1))


def test_cut_off_swapped_and_missing_files(folder):
    assert "results.jsonl: holds detections, not labels. Are the arguments swapped?" in run(
        "evaluate results.jsonl labels.odgt", 1
    )
    assert "absent.json: No such file" in run("evaluate labels.odgt absent.json", 1)
    assert "would be overwritten" in run("compare labels.odgt results.json --plot results.json", 1)
    for name in ("city.mat", "coco.json", "candidates.npz"):
        (folder / name).write_bytes((folder / name).read_bytes()[:400])
        files = f"labels.odgt {name}" if name.endswith("npz") else f"{name} results.json"
        assert re.search(f"{name}: .*cut off", run(f"evaluate {files}", 1))


def test_what_is_written_reads_back(folder):
    labels, original = read_labels("labels.odgt"), read_detections("results.jsonl")
    for write, name in [
        (write_results, "a.json"),
        (write_results, "a.odgt"),
        (write_candidates, "a.npz"),
    ]:
        write(name, original)
        copy = read_detections(name).aligned(labels)
        np.testing.assert_equal(
            (copy.boxes, copy.scores, copy.image), (original.boxes, original.scores, [0] * 3)
        )
        assert copy.sizes == ({} if name == "a.json" else original.sizes)


def test_compare_without_attributes():
    assert run("compare labels.odgt candidates.npz --json") == dict.fromkeys(
        ("greedy", "soft", "ma"), EXPECTED
    )
    printed = run("compare labels.odgt results.jsonl --ablation")
    for text in (
        "--ablation needs density and count",
        "adaptive needs density",
        "noh needs density and nearby",
        "density=0, count=0",
    ):
        assert text in printed
    assert "ma_strong" not in printed


def colours(path):
    return {colour for _, colour in Image.open(path).convert("RGB").getcolors(2**24)}


def test_tuning_prints_calls_that_run_and_draws():
    run("scenes set --images 30")
    printed = run(
        "compare set/val.odgt set/candidates.npz --tune "
        "--plot curves.png --picture one.png --images set"
    )
    assert "Tuned on the first 3 images, reported on the other 3" in printed
    calls = re.findall(r"^crowdnms\..*", printed, re.MULTILINE)
    assert len(calls) == 5
    for call in calls:
        assert len(eval(call, {"crowdnms": crowdnms}, generate().candidates).indices) > 20
    assert (0x1F, 0x77, 0xB4) in colours("curves.png")
    assert (0x00, 0xD0, 0x84) in colours("one.png")


def test_the_demo():
    printed = run("demo")
    found = dict(re.findall(r"^(\S.*NMS) +(\d+)", printed, re.MULTILINE))
    assert "Simulated" in printed
    assert len(found) == 5
    assert int(found["MA-NMS"]) > int(found["Greedy NMS"])
    assert {(0x00, 0xD0, 0x84), (0xFF, 0x3B, 0x30)} <= colours("crowdnms-demo.png")


def test_scenes_repeat_and_resemble_real_frames():
    first, again = generate(3).candidates, generate(3).candidates
    np.testing.assert_equal(first, again)
    assert len(first["scores"]) == 1150
    assert 300 < (first["scores"] > 0.05).sum() < 420
    assert 180 < len(crowdnms.greedy_nms(first["boxes"], first["scores"]).indices) < 360


def test_an_image_is_never_taken_from_another_folder(folder):
    from crowdnms.datasets.image_files import find_images
    from crowdnms.evaluation import Labels

    files = {1: "a/img/7.png", 2: "b/img/7.png"}
    labels = Labels([], [], images=files, file_names=files)
    (folder / "a/img").mkdir(parents=True)
    (folder / files[1]).touch()
    with pytest.raises(ValueError, match=r"lacks 1 .* 'b/img/7\.png'"):
        find_images(folder, labels)
    with pytest.raises(ValueError, match="would both be"):
        find_images(folder / "a", labels)
    assert find_images(folder / "a/img", labels, ["1"]) == [folder / files[1]]


def test_an_output_that_is_a_pipe_stays_one():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_results("pipe", read_detections("results.jsonl"))
    assert os.read(reader, 12) == b'{"ID": "001"'
    os.close(reader)
