"""`crowdnms train` and `crowdnms predict`, on generated scenes and without downloads."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from commands import run_with_notes
from PIL import Image
from samples import PEOPLE, lines, write, write_samples, yolo

from crowdnms.cli import main
from crowdnms.evaluation import compare, read_detections, read_labels
from crowdnms.scenes import label_attributes, write_data_set

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")

from crowdnms.detector import PRESETS, load, training  # noqa: E402
from crowdnms.detector.checkpoint import read_checkpoint  # noqa: E402

TRAIN = "train set/train.odgt set --preset tiny --device cpu"
pytestmark = pytest.mark.filterwarnings("ignore:the model.s 200 proposals")  # of untrained models


@pytest.fixture(scope="module")
def data_set(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "set"
    write_data_set(folder, 150)
    return folder


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, data_set):
    monkeypatch.chdir(tmp_path)
    Path("set").symlink_to(data_set)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr()[status]

    return run


def weights(folder):
    return read_checkpoint(f"{folder}/checkpoint.pt")[1]["model"]


def log(folder):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def test_the_detector_and_both_heads_learn(run):
    run(f"{TRAIN} --out run --steps 450 --val set/val.odgt")
    run("predict run set --only set/val.odgt --nms greedy --out found.jsonl --candidates found.npz")
    labels = read_labels("set/val.odgt")
    candidates = read_detections("found.npz").aligned(labels)
    greedy = json.loads(run("evaluate set/val.odgt found.jsonl --json"))
    assert greedy == pytest.approx(log("run")[-1]["validation"]["greedy"], abs=0.05)
    assert greedy["ap"] > 65
    assert compare(labels, candidates)["ma"].metrics["ap"] > greedy["ap"]

    # 144 people are too many for 200 proposals, and the command says so.
    crowd = Image.new("RGB", (1024, 768))
    for n in range(16):
        crowd.paste(Image.open(f"set/Images/{n:05d}.png"), (n % 4 * 256, n // 4 * 192))
    crowd.save("crowd.png")
    printed, notes = run_with_notes("predict run crowd.png --nms greedy")
    assert (int(printed.split()[1]) < 100, "larger --proposals" in notes) == (True, True)
    printed, notes = run_with_notes("predict run crowd.png --nms greedy --proposals 10000")
    assert (int(printed.split()[1]) > 120, notes) == (True, "")

    assert run_with_notes("predict run set --only set/val.odgt")[1] == ""

    sure = candidates.take(candidates.scores > 0.5)
    truths = [
        label_attributes(sure.boxes[rows], labels.in_image(n)[0])
        for n, rows in enumerate(sure.rows_by_image())
    ]
    truth = {name: np.concatenate([each[name] for each in truths]) for name in truths[0]}
    for name in ("density", "count", "overlap"):
        assert np.corrcoef(getattr(sure, name), truth[name])[0, 1] > 0.3, name
    crowded = truth["overlap"] > 0.3
    assert np.corrcoef(sure.nearby[crowded, 0], truth["nearby"][crowded, 0])[0, 1] > 0.3


def test_a_killed_run_resumes_to_the_same_weights(run):
    chance = "--set crowd_dropout=0.3 --set stretch=1.2 --set recolour=0.5"
    command = f"{TRAIN} {chance} --steps 24 --checkpoint-every 4 --out"
    with subprocess.Popen(
        [sys.executable, "-m", "crowdnms", *command.split(), "killed"]
    ) as process:
        path = Path("killed/log.jsonl")
        while process.poll() is None and not (path.exists() and path.read_text().count("\n") > 5):
            time.sleep(0.01)
        process.kill()
    assert 0 < read_checkpoint("killed/checkpoint.pt")[1]["step"] < 24
    assert "holds an earlier run" in run(f"{command} killed", 1)
    assert "has seed=0, not 1" in run(f"{command} killed --resume --seed 1", 1)
    assert "has preset 'tiny'" in run(f"{command} killed --resume --preset slim", 1)
    assert "other labels" in run(f"{command} killed --resume".replace("train.odgt", "val.odgt"), 1)
    assert "past 1" in run(f"{command} killed --resume --steps 1", 1)
    run(f"{command} killed --resume")
    run(f"{command} whole")
    assert log("killed") == log("whole")
    torch.testing.assert_close(weights("killed"), weights("whole"), rtol=0, atol=0)


def test_accumulation_and_two_processes_give_the_batchs_gradient(run):
    """One image of the four has people, so some processes and some whole steps see nobody."""
    records = [json.loads(line) for line in Path("set/train.odgt").read_text().splitlines()[:4]]
    Path("sparse.odgt").write_text(lines(records[0], *(r | {"gtboxes": []} for r in records[1:])))
    # With room for every anchor and proposal, sampling leaves nothing to chance.
    settings = "images_per_pass=1 sampled_anchors=99999 sampled_proposals=9999"
    settings += " optimizer=sgd warmup_steps=0"
    command = "train sparse.odgt set --preset tiny --device cpu --steps 4"
    command += "".join(f" --set {each}" for each in settings.split())
    run(f"{command} --out one")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    subprocess.run(
        [sys.executable, *f"{launcher} -m crowdnms {command} --out two".split()],
        check=True,
        timeout=200,
    )
    assert {step["box"] > 0 for step in log("two")} == {False, True}
    assert [step["loss"] for step in log("two")] == pytest.approx(
        [step["loss"] for step in log("one")], rel=1e-3
    )
    # Batch norm's running statistics are the first process's, which sees half the images.
    learned = [
        {name: value for name, value in weights(run).items() if name.endswith(("weight", "bias"))}
        for run in ("two", "one")
    ]
    torch.testing.assert_close(*learned, rtol=0, atol=2e-5)


@pytest.mark.parametrize("steps", [1, 9])
def test_a_diverging_run_keeps_its_last_good_checkpoint(run, steps):
    settings = (
        f"--steps {steps} --set optimizer=sgd --set learning_rate=1e30 --set max_gradient_norm=1e30"
    )
    assert "the loss is not finite" in run(f"{TRAIN} --out run --checkpoint-every 1 {settings}", 1)
    assert np.isfinite(load("run").candidates("set/Images/00000.png")["boxes"]).all()


def test_faults_are_reported_before_training_starts(run):
    Path("few").mkdir()
    shutil.copy("set/Images/00000.png", "few")
    assert "few lacks 119 of the labelled images, such as '00001'" in run(
        "train set/train.odgt few --preset tiny --out run", 1
    )
    assert "there is no setting 'lr'" in run(f"{TRAIN} --out run --set lr=1", 1)
    assert "batch_size" in run(f"{TRAIN} --out run --batch-size 0", 1)
    assert "absent.pt: No such file" in run(f"{TRAIN} --out run --backbone-weights absent.pt", 1)
    write(Path(), {"nobody.odgt": lines({"ID": "00000", "gtboxes": []})})
    assert "validation labels hold no people" in run(f"{TRAIN} --out run --val nobody.odgt", 1)
    assert not Path("run").exists()


@pytest.mark.parametrize("labels", ["labels.odgt", "coco.json", "city.mat", "voc"])
def test_every_label_format_with_local_backbone_weights(run, labels):
    write_samples(Path())
    Path("leftImg8bit/train/town").mkdir(parents=True)
    for name in ("001", "002"):
        Image.effect_noise((300, 250), 40).save(f"leftImg8bit/train/town/{name}.png")
    backbone = timm.create_model("resnet10t").state_dict()
    torch.save(backbone, "backbone.pth")
    options = "--preset tiny --steps 2 --set pretrained=true --backbone-weights backbone.pth"
    run(f"train {labels} leftImg8bit --out run {options}")
    assert torch.equal(weights("run")["backbone.conv1.0.weight"], backbone["conv1.0.weight"])
    run(f"predict run/checkpoint.pt leftImg8bit --only {labels} --out found.json")
    assert json.loads(run(f"evaluate {labels} found.json --no-clip --json"))


def test_odd_images_and_the_python_call(run):
    run(f"{TRAIN} --out run --steps 1")
    Path("odd").mkdir()
    grey = Image.open("set/Images/00000.png").convert("L")
    exif = Image.Exif()
    exif[274] = 6
    grey.save("odd/grey.png")
    grey.convert("RGBA").save("odd/rgba.png")
    grey.rotate(90, expand=True).save("odd/turned.png", exif=exif)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save("odd/deep.png")
    detector = load("run")
    expected, *others = detector([np.asarray(grey.convert("RGB")), *Path("odd").iterdir()])
    assert len(expected.boxes) > 0
    np.testing.assert_equal(others, [expected] * 4)
    with pytest.raises(TypeError, match="uint8"):
        detector(np.zeros((9, 9, 3)))

    run("predict run odd --out found.jsonl --draw drawn")
    assert set(read_detections("found.jsonl").sizes.values()) == {grey.size}
    assert Image.open("drawn/turned.people.jpg").size == grey.size
    assert "grey: " in run("predict run odd/grey.png")
    assert "would be overwritten" in run("predict run odd --out odd/grey.png", 1)
    assert run("predict run odd --draw odd") == run("predict run odd --draw odd --overwrite")
    Path("odd/broken.jpg").write_text("not a picture")
    assert "broken.jpg: cannot be read" in run("predict run odd --out rest.jsonl", 1)
    assert len(read_detections("rest.jsonl").ids) == 4


@pytest.fixture(scope="module")
def untrained(tmp_path_factory, data_set):
    """A run whose boxes are everywhere, so that it keeps more than 100 an image."""
    out = tmp_path_factory.mktemp("run")
    settings = "--preset tiny --steps 1 --set proposals=1000 --set anchors_per_level=2000"
    assert main(f"train {data_set}/val.odgt {data_set} --out {out} {settings}".split()) == 0
    return out


def test_predict_has_no_cap_and_says_when_one_cuts(untrained):
    command = f"predict {untrained} set/Images/00000.png --confidence 0"
    printed, notes = run_with_notes(command)
    assert (int(printed.split()[1]) > 100, "cut boxes" in notes) == (True, False)
    printed, notes = run_with_notes(f"{command} --max-detections 7")
    assert printed.startswith("00000: 7 people")
    assert "cut boxes in 1 of 1 images" in notes


@pytest.mark.parametrize(("preset", "is_cut"), [("tiny", False), ("crowdhuman", True)])
def test_only_the_papers_presets_validate_with_a_cap(preset, is_cut):
    Path("one.odgt").write_text(Path("set/train.odgt").read_text().split("\n")[0])
    settings = f"--set preset={preset} --set proposals=1000 --set anchors_per_level=2000"
    notes = run_with_notes(f"{TRAIN} --out run --steps 1 --val one.odgt {settings}")[1]
    assert ("cut boxes" in notes) == is_cut
    assert "training" not in notes  # no progress bar, since this is no terminal


@pytest.mark.parametrize("output", ["--out a.json", "--out a.odgt", "--candidates a.npz"])
@pytest.mark.parametrize("only", ["", "--only coco.json"])
def test_our_own_files_say_which_image_they_mean(run, untrained, output, only):
    sizes = {"1.png": (64, 64), "2.png": (128, 128)}
    images = [{"id": 1, "file_name": "2.png"}, {"id": 2, "file_name": "1.png"}]
    write(Path("few"), sizes)
    write(Path(), {"coco.json": {"images": images, "annotations": []}})
    for _ in range(2):  # the second run replaces the first one's file
        run(f"predict {untrained} few {output} {only} --overwrite")
    found = read_detections(output.split()[1]).aligned(read_labels("coco.json"))
    large, small = (found.boxes[rows].max() for rows in found.rows_by_image())
    assert large > small + 32


def test_predict_replaces_an_output_only_when_asked(run, untrained):
    names = {"--out": "a.json", "--candidates": "a.npz", "--draw": "00000.people.jpg"}
    for option, name in names.items():
        Path(name).write_text("mine")
        arguments = f"set/Images/00000.png {option} {'.' if option == '--draw' else name}"
        # The checkpoint is absent, so the refusal comes before any work.
        assert "give --overwrite" in run(f"predict absent {arguments}", 1)
        assert Path(name).read_bytes() == b"mine"
        run(f"predict {untrained} {arguments} --overwrite")
        assert Path(name).read_bytes() != b"mine"
    assert "cannot be written" in run("predict absent set --out a.json/a.json", 1)
    os.link("set/val.odgt", "link.odgt")
    for labels in ("set/val.odgt", "link.odgt"):
        command = f"predict absent set --only set/val.odgt --out {labels} --overwrite"
        assert "is an input" in run(command, 1)


def test_train_replaces_a_run_only_when_asked(run):
    write(Path(), {"run/log.jsonl": '{"step": 1, "loss": 2}\n', "file": "text"})
    assert "would be overwritten" in run(f"{TRAIN} --out run", 1)
    assert "cannot be written" in run(f"{TRAIN} --out file", 1)
    run(f"{TRAIN} --out run --steps 2 --overwrite")
    assert "give --resume, --overwrite" in run(f"{TRAIN} --out run --steps 1", 1)
    run(f"{TRAIN} --out run --steps 1 --overwrite")
    assert [entry["step"] for entry in log("run")] == [1]


def test_a_folder_of_mot_sequences(run):
    for name, side in (("A", 64), ("B", 128)):
        files = {"img1/000001.jpg": (side, side), "gt/gt.txt": "1,1,9,9,20,50,1,1,1\n"}
        write(Path("mot", name), files)
    run("train mot mot --preset tiny --out run --steps 1 --val mot")
    for only in ("", "--only mot"):
        run(f"predict run mot --out found.jsonl --draw drawn --overwrite {only}")
        assert read_detections("found.jsonl").sizes == {
            "A/000001": (64, 64),
            "B/000001": (128, 128),
        }
        assert run("evaluate mot found.jsonl").startswith("2 images (0 with no detections)")
    write(Path(), {"mot/A/img1/\x1b[2J.jpg": (64, 64)})
    assert "A/\\x1b[2J: " in run("predict run mot")


def test_yolo_trains_on_train_and_predicts_on_val(run):
    files = {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [person]"}
    files |= {"train/images/a.png": (300, 250), "train/labels/a.txt": yolo([(0, PEOPLE[0])])}
    write(Path("yolo"), files | {"valid/images/a.png": (90, 90), "valid/labels/a.txt": ""})
    run("train yolo/data.yaml yolo --preset tiny --out run --steps 1")
    run("predict run yolo --only yolo/data.yaml --out found.jsonl")
    assert read_detections("found.jsonl").sizes == {"a": (90, 90)}


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_bad_checkpoints(run):
    torch.save({"format_version": 1, "config": Trap(), "model": {}}, "trap.pt")
    assert "trap.pt: is cut off, or is not" in run("predict trap.pt set", 1)
    assert not Path("sprung").exists()
    torch.save({"format_version": 4, "config": {}, "model": {}}, "new.pt")
    assert "upgrade crowdnms" in run("predict new.pt set", 1)
    torch.save(
        {"format_version": 1, "config": {"backbone": "hf-hub:a/resnet18"}, "model": {}}, "hub.pt"
    )
    assert "timm has no backbone" in run("predict hub.pt set", 1)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["slim", "crowdhuman", "citypersons"])
def test_the_presets_take_real_steps(run, preset):
    run(f"train set/train.odgt set --preset {preset} --out run --steps 2 --batch-size 1")
    assert [np.isfinite(step["loss"]) for step in log("run")] == [True] * 2
    detector = load("run")
    assert detector.model.config.anchor_ratios == PRESETS[preset].anchor_ratios
    assert len(detector.candidates("set/Images/00000.png")["nearby"]) > 0


def test_layers_past_the_last_stride_do_not_train():
    from crowdnms.detector.model import CrowdRCNN
    from crowdnms.detector.trainer import Trainer

    model = CrowdRCNN(PRESETS["tiny"].changed(backbone="mobilenetv3_small_050"))
    trained = [
        each.requires_grad
        for each in Trainer(model, torch.device("cpu"), 1).model.backbone.parameters()
    ]
    assert (trained[0], trained[-1]) == (True, False)


def write_few(images):
    Path("few").mkdir()
    for n in range(images):
        shutil.copy(f"set/Images/{n:05d}.png", "few")
    Path("few.odgt").write_text("\n".join(Path("set/train.odgt").read_text().split("\n")[:images]))


@pytest.mark.parametrize("workers", [0, 1])
def test_unreadable_images_are_skipped_unless_many(workers):
    write_few(4)
    os.truncate("few/00001.png", 2000)
    Path("few/00002.png").write_text("junk")
    command = f"train few.odgt few --preset tiny --workers {workers} --out run"
    notes = run_with_notes(f"{command} --steps 4 --val few.odgt")[1]
    assert re.findall(r"skipped few/(\d+).png: cannot be read", notes) == ["00002", "00001"]
    assert "validation images, whose people count as missed: 2" in notes
    assert read_checkpoint("run/checkpoint.pt")[1]["step"] == 4
    os.truncate("few/00003.png", 2000)
    last = run_with_notes(f"{command} --resume --steps 9", 1)[1].splitlines()[-1]
    assert last.startswith("crowdnms train: few/0000")
    assert last.endswith("Over 2 of 4 images are unreadable")


@pytest.mark.parametrize(("during", "saved"), [("collate", 0), ("compare", 2)])
def test_ctrl_c_saves_and_the_run_goes_on_as_if_unbroken(monkeypatch, during, saved):
    write_few(2)
    command = "train few.odgt few --preset tiny --steps 3 --val few.odgt --val-every 2 --out"
    original, presses = getattr(training, during), [signal.SIGINT]

    def pressing(*arguments, **options):
        if presses:
            signal.raise_signal(presses.pop())
        return original(*arguments, **options)

    monkeypatch.setattr(training, during, pressing)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        notes = run_with_notes(f"{command} stopped", 130)[1]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
    assert notes.endswith(f"saved step {saved} in stopped; go on with --resume\n")
    assert read_checkpoint("stopped/checkpoint.pt")[1]["step"] == saved
    run_with_notes(f"{command} stopped --resume")
    run_with_notes(f"{command} whole")
    torch.testing.assert_close(weights("stopped"), weights("whole"), rtol=0, atol=0)


def test_a_failed_write_is_one_line_and_keeps_the_last_checkpoint(run):
    run(f"{TRAIN} --out run --steps 1")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        message = run(f"{TRAIN} --out run --steps 2 --resume", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.endswith("checkpoint.pt: cannot be written: File too large\n")
    assert read_checkpoint("run/checkpoint.pt")[1]["step"] == 1
    assert sorted(path.name for path in Path("run").iterdir()) == ["checkpoint.pt", "log.jsonl"]


@pytest.mark.parametrize("rename", [lambda name: f"body.{name}", lambda n: n.replace("bn", "norm")])
def test_backbone_weights_under_other_names_are_refused(run, rename):
    state = timm.create_model("resnet10t").state_dict()
    torch.save({rename(name): value for name, value in state.items()}, "other.pth")
    message = run(f"{TRAIN} --out run --steps 1 --backbone-weights other.pth", 1)
    assert "other.pth is not a timm state dict of resnet10t: it lacks" in message


def test_predict_names_every_file_that_it_does_not_use(untrained):
    Path("few").mkdir()
    for name in ("a.jpg", "b.png", "c.heic", "labels.txt"):
        Path("few", name).write_text("junk")
    notes = run_with_notes(f"predict {untrained} few/a.jpg --out found.json", 1)[1]
    assert "a.jpg: cannot be read as an image" in notes
    assert ("density" in notes, Path("found.json").exists()) == (False, False)
    write(Path("few"), dict.fromkeys(["d.jfif", "e.gif", "f.pgm"], (64, 64)))
    notes = run_with_notes(f"predict {untrained} few --out found.jsonl", 1)[1]
    assert read_detections("found.jsonl").ids == ["d", "e", "f"]
    for text in ("skipped few/a.jpg", "skipped few/b.png", "their type ('.heic'): 1", "2 of 5"):
        assert text in notes
