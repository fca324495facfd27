"""The settings that the papers' recipes depend on, and checkpoints from before they existed."""

import dataclasses
import json
import multiprocessing
import time
import types
from pathlib import Path

import numpy as np
import pytest
from commands import run, run_with_notes
from numpy.testing import assert_allclose
from PIL import Image
from samples import lines

from crowdnms.evaluation import read_labels

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")

from torchvision.models.detection._utils import BoxCoder  # noqa: E402
from torchvision.ops import MultiScaleRoIAlign  # noqa: E402

from crowdnms.detector import PRESETS, checkpoint, load, proposals, train, training  # noqa: E402
from crowdnms.detector.data import Faults, Samples, to_tensor  # noqa: E402
from crowdnms.detector.deltas import decode, encode  # noqa: E402
from crowdnms.detector.model import CrowdRCNN  # noqa: E402
from crowdnms.detector.pooling import pool  # noqa: E402
from crowdnms.detector.sampling import Target  # noqa: E402
from crowdnms.detector.trainer import Trainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:the model.s .* proposals")  # of untrained models
PAPER = PRESETS["crowdhuman"]
HALVES = "tf_mobilenetv3_small_minimal_100"  # its mean and std are 0.5, not ImageNet's
BOXES = torch.tensor([[40.0, 48, 68, 104], [9, 20, 500, 490], [30, 9, 150, 200], [8, 8, 260, 270]])
PATHS = [Path(f"{name}.png") for name in "abc"]


@pytest.fixture(autouse=True)
def three_images(tmp_path, monkeypatch):
    """One has nobody, one only an ignore region, and one two people."""
    monkeypatch.chdir(tmp_path)
    for n, path in enumerate(PATHS):
        pixels = np.random.default_rng(n).integers(256, size=(12, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels.repeat(8, 0).repeat(8, 1)).save(path)
    people = [{"tag": "person", "fbox": [x, 20, 30, 60]} for x in (40, 48)]
    boxes = {"a": [], "b": [people[0] | {"tag": "mask"}], "c": people}
    Path("a.odgt").write_text(lines(*({"ID": k, "gtboxes": v} for k, v in boxes.items())))


def test_aligned_pooling_reads_where_the_box_is():
    """Each cell holds the x of its own centre, so each bin must give its centre's x."""
    maps = [((torch.arange(512 // s) + 0.5) * s).expand(1, 1, 512 // s, -1) for s in PAPER.strides]
    boxes = BOXES[:3]
    centres = boxes[:, :1] + (boxes[:, 2:3] - boxes[:, :1]) * (torch.arange(7) + 0.5) / 7
    assert_allclose(pool(maps, [boxes], PAPER)[:, 0, 0], centres, atol=1e-3)


def test_pooling_and_deltas_are_torchvisions():
    torch.manual_seed(0)
    maps = {str(s): torch.rand(3, 2, 512 // s, 512 // s) for s in PAPER.strides}
    boxes = [BOXES, BOXES[:0], BOXES.flip(0)[:3]]
    expected = MultiScaleRoIAlign(list(maps), 7, 2)(maps, boxes, [(512, 512)])
    assert torch.equal(pool([*maps.values()], boxes, PAPER.changed(pool_aligned=False)), expected)
    coder, deltas = BoxCoder((10, 10, 5, 5)), 20 * torch.randn(4, 4)
    assert torch.equal(decode(deltas, BOXES), coder.decode_single(deltas, BOXES))
    assert torch.equal(encode(BOXES.flip(0), BOXES), coder.encode_single(BOXES.flip(0), BOXES))


def test_each_backbone_gets_its_own_statistics():
    white = Image.new("RGB", (1, 1), "white")
    assert_allclose(to_tensor(white, PAPER).ravel(), [2.2489, 2.4286, 2.64], atol=1e-4)
    assert_allclose(to_tensor(white, PAPER.changed(backbone=HALVES)), 1)
    assert_allclose(to_tensor(white, PAPER.changed(backbone=HALVES, pixel_mean=(0, 0, 0))), 2)
    command = "train a.odgt . --preset tiny --steps 1 --out run --set backbone="
    assert "timm has no weights named 'resnet18.typo'" in run(f"{command}resnet18.typo", 1)
    run(f"{command}{HALVES}")
    assert torch.load("run/checkpoint.pt")["config"]["pixel_std"] == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(("preset", "people"), [("crowdhuman", {2}), ("tiny", {0, 2})])
def test_the_papers_recipes_leave_out_empty_images(preset, people):
    config = PRESETS[preset].changed(short_side=None)
    samples = Samples(read_labels("a.odgt"), PATHS, config)
    assert {len(samples[number].target.people) for number in range(3)} == people
    setting = f"--set skip_empty_images={json.dumps(config.skip_empty_images)}"
    notes = run_with_notes(f"train a.odgt . --preset tiny --steps 1 --out run {setting}")[1]
    assert ("skip_empty_images: 2" in notes) == (0 not in people)


class Waits(torch.overrides.TorchFunctionMode):
    """The calls that would wait for a GPU: a value read, a size from data, or a blocking copy."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, _, arguments=(), options=None):
        name, options = function.__name__, options or {}
        index = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        index = index if isinstance(index, tuple) else (index,)
        if (
            name in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
            or name in ("nonzero", "masked_select", "unique", "bincount")
            or (name == "where" and len(arguments) == 1)
            or (name in ("tensor", "as_tensor") and "device" in options)
            or any(getattr(each, "dtype", None) == torch.bool for each in index)
        ):
            self.calls.append(name)
        return function(*arguments, **options)


@pytest.mark.parametrize("crop", [None, 2.0])
def test_a_pass_waits_four_times_whatever_its_images(monkeypatch, crop):
    def on_the_device(boxes, *arguments, greedy_nms=proposals.greedy_nms, **options):
        assert (boxes.ndim, options["check_values"]) == (3, False)  # then it never waits
        with torch._C.DisableTorchFunction():
            return greedy_nms(boxes, *arguments, **options)

    monkeypatch.setattr(proposals, "greedy_nms", on_the_device)
    config = PAPER.changed(backbone="resnet10t", channels=8, head_width=8, quality_scores=True)
    trainer = Trainer(CrowdRCNN(config.changed(crowd_crop=crop)), torch.device("cpu"), 1)
    one_pass = torch.rand(3, 3, 64, 64), [Target.of(BOXES / 4, BOXES[:1])] * 3
    with Waits() as waits:
        trainer.find_gradients([one_pass] * 2)
    assert waits.calls == ["tolist"] * (2 * 4 + 1)


class CountedSamples(Samples):
    def __getitem__(self, number):
        self.loaded.value = number + 1
        return super().__getitem__(number)


def test_the_next_step_loads_while_this_one_runs():
    config = PRESETS["tiny"].changed(batch_size=8, images_per_pass=1, steps=3)
    samples = CountedSamples(read_labels("a.odgt"), PATHS, config)
    samples.loaded = multiprocessing.get_context("spawn").Value("i", 0)
    trainer = types.SimpleNamespace(world=1, step=0, mixed=False)
    steps = training._steps(samples, Faults(3), trainer, rank=0, workers=1)
    assert len(next(steps)) == 8
    deadline = time.monotonic() + 20
    while samples.loaded.value < 16 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert samples.loaded.value == 16
    steps.close()


VERSION_1_FIELDS = """
preset backbone pretrained frozen_stride strides channels head_width pool_size pool_samples
context_dilation anchor_sizes anchor_ratios short_side long_side scale clip anchors_per_level
proposal_iou proposals foreground_iou background_iou sampled_anchors sampled_proposals
quality_scores density_weight density_quantile count_weight nearby_weight optimizer learning_rate
weight_decay max_gradient_norm steps warmup_steps milestones batch_size images_per_pass seed crop
zoom colour_jitter pastes blend
"""
VERSION_2_FIELDS = VERSION_1_FIELDS + "pool_aligned pixel_mean pixel_std skip_empty_images"
OLD_TINY = PRESETS["tiny"].changed(
    crowd_channels=None, crowd_width=None, crowd_crop=None, crowd_margin=None
)


def save_as(version, contents):
    names = {1: VERSION_1_FIELDS, 2: VERSION_2_FIELDS}[version].split()
    config = {name: contents["config"][name] for name in names}
    torch.save(contents | {"format_version": version, "config": config}, "run/checkpoint.pt")


def write_old(version):
    """A run as that version saved it after one step, with weights that come from a seed."""
    config = OLD_TINY.changed(
        backbone=HALVES,
        strides=(8, 16),
        anchor_sizes=((36,), (76,)),
        optimizer="sgd",
        steps=1,
        batch_size=3,
        sampled_anchors=9999,  # so that sampling leaves nothing to chance
        sampled_proposals=9999,
    )
    train(read_labels("a.odgt"), ".", "run", config, progress=False)
    contents, random = torch.load("run/checkpoint.pt"), np.random.default_rng(0)
    for name, tensor in sorted(contents["model"].items()):
        if tensor.ndim > 1:
            spread = tensor[0].numel() ** -0.5
            tensor.copy_(torch.tensor(random.normal(0, spread, tensor.shape)))
        else:
            tensor.fill_(name.endswith(("weight", "running_var")))
    contents["model"]["attribute_head.layers.5.bias"] += torch.tensor([0.4, 1.3])  # clear of 0
    save_as(version, contents)


# From the code that wrote each version, at commits 8c4f5cc and fb52588: the best box with its
# score and overlap, the mean of each other attribute, and the loss of the next step.
OLD_RESULTS = {
    1: ([112.18, 58.438, 132.766, 113.042], [0.4966, 0.50268], [0.39591, 1, 0.04307], 3.17475),
    2: ([107.945, 63.631, 131.32, 118.181], [0.49793, 0.50109], [0.39755, 1, 0.0515], 3.05246),
}


@pytest.mark.parametrize("version", OLD_RESULTS)
def test_an_old_checkpoint_predicts_and_resumes_as_it_did(version):
    box, score_and_overlap, means, loss = OLD_RESULTS[version]
    write_old(version)
    detector = load("run")
    found = detector.candidates("c.png")
    best = found["scores"].argmax()
    assert_allclose(found["boxes"][best], box, atol=0.01)
    assert_allclose([found["scores"][best], found["overlap"][best]], score_and_overlap, atol=1e-4)
    assert_allclose([found[n].mean() for n in ("density", "count", "nearby")], means, atol=1e-4)
    run("train a.odgt . --out run --resume --steps 2")
    step = json.loads(Path("run/log.jsonl").read_text().splitlines()[-1])
    assert step["loss"] == pytest.approx(loss, rel=1e-3)
    assert load("run").model.config == dataclasses.replace(detector.model.config, steps=2)


@pytest.mark.parametrize("version", OLD_RESULTS)
def test_an_old_run_resumes_under_its_settings(version):
    config, labels = OLD_TINY.changed(steps=1), read_labels("a.odgt")
    train(labels, ".", "run", config, progress=False)
    save_as(version, torch.load("run/checkpoint.pt"))
    with pytest.raises(ValueError, match="has crowd_channels=None, not 12"):
        train(labels, ".", "run", PRESETS["tiny"], resume=True, progress=False)
    train(labels, ".", "run", config.changed(steps=2), resume=True, progress=False)
    assert torch.load("run/checkpoint.pt")["step"] == 2


@pytest.mark.parametrize("version", OLD_RESULTS)
def test_no_setting_that_an_old_version_lacks_takes_a_new_default(version):
    stored = {1: VERSION_1_FIELDS, 2: VERSION_2_FIELDS}[version].split()
    assert sorted([*stored, *checkpoint._IMPLIED[version]]) == sorted(dataclasses.asdict(PAPER))
