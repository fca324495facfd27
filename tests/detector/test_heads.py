"""The detector's targets on scenes worked by hand, and its geometry with oracle heads."""

import types

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from crowdnms import crowd_attributes
from crowdnms.evaluation import Labels

torch = pytest.importorskip("torch")
pytest.importorskip("timm")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from crowdnms.detector import PRESETS, AttributeHead, Detector, NearbyHead  # noqa: E402
from crowdnms.detector.data import Samples, _crop  # noqa: E402
from crowdnms.detector.deltas import encode  # noqa: E402
from crowdnms.detector.model import CrowdRCNN  # noqa: E402
from crowdnms.detector.sampling import BACKGROUND, UNUSED, Target, assign, sample  # noqa: E402
from crowdnms.detector.trainer import learning_rate  # noqa: E402

# A close pair, one who touches the second of them, and one who is half outside the image.
PEOPLE = torch.tensor([[10.0, 20, 40, 80], [16, 20, 46, 80], [40, 20, 70, 80], [140, 50, 180, 130]])
SIZE = (160, 100)


def test_attribute_targets():
    targets = AttributeHead.targets(PEOPLE, torch.tensor([1, 2, 3, 0]))
    assert_allclose(targets, [[2 / 3, 1], [1 / 9, 0], [0, 0], [2 / 3, 1]], rtol=1e-6)
    density, count = AttributeHead.decode(torch.tensor([[1.2, 0.97], [-0.1, -0.8], [0.4, 0.4]]))
    assert_allclose(density, [0.9, 0, 0.4], rtol=1e-6)
    assert count.tolist() == [1, 0, 0]


def test_a_margin_raises_the_density_and_lowers_an_unrounded_count():
    outputs = torch.tensor([[1.2, 0.97], [-0.1, -0.8], [0.4, 0.04], [0.5, 0.2]])
    density, count = AttributeHead.decode(outputs, margin=0.05)
    assert_allclose(density, [0.9, 0, 0.45, 0.55], rtol=1e-6)
    assert_allclose(count, [0.92, -0.05, -0.01, 0.15], atol=1e-6)


def test_nearby_targets_and_losses():
    targets = NearbyHead.targets(PEOPLE, PEOPLE[[0, 2, 3]])
    assert_allclose(targets, [[2 / 3, 2, 0, 0, 0], [1 / 9, -8, 0, 0, 0], [0] * 5], atol=1e-6)
    assert not NearbyHead.targets(PEOPLE[:1], PEOPLE[:2]).any()
    # Only the first row is crowded enough for its deltas to count.
    overlap, deltas = NearbyHead.losses(torch.zeros(3, 5), targets, sampled=10)
    assert_allclose([overlap, deltas], [(2 / 3 + 1 / 9 - 0.02) / 3, 1.5 / 10], rtol=1e-5)


def test_a_neighbour_that_averaged_out_is_moved_to_its_overlap():
    _, nearby = NearbyHead.decode(torch.tensor([[1 / 3, 0.5, 0, 0, 0]]), PEOPLE[:1], PEOPLE[:1])
    assert_allclose(nearby, [[0.5, 0, 0, 0]], atol=0.05)


def test_ignore_regions_carry_no_loss_and_are_no_neighbours():
    target = Target.of(PEOPLE[:1], torch.tensor([[0.0, 0, 100, 100]]))
    boxes = torch.tensor([[10.0, 20, 40, 80], [80, 0, 120, 50], [81, 0, 121, 50], [19, 20, 49, 80]])
    assert assign(boxes, target, 0.5, 0.5).tolist() == [0, UNUSED, BACKGROUND, 0]
    assert assign(boxes[1:], target, 0.7, 0.5).tolist() == [UNUSED, BACKGROUND, UNUSED]
    assert assign(boxes[1:], target, 0.7, 0.5, keep_best=True).tolist() == [UNUSED, BACKGROUND, 0]
    padded = torch.cat([boxes, torch.zeros(2, 4)])
    (batch,) = CrowdRCNN(PRESETS["tiny"])._sample(padded[None], [target])
    assert (len(batch.boxes), len(batch.foreground)) == (4, 3)
    alone = Target.of(PEOPLE[:1], torch.zeros(0, 4))  # no ignore region hides the padding
    assert len(CrowdRCNN(PRESETS["tiny"])._sample(padded[None], [alone])[0].boxes) == 5
    assert not batch.attributes.any()
    ((foreground, background),) = sample(
        [torch.tensor([0] * 9 + [BACKGROUND] * 9 + [UNUSED] * 9)], 8
    )
    assert (len(foreground), len(background), background.max() < 18) == (4, 4, True)


@pytest.mark.parametrize(("crop", "margin"), [(None, None), (2.0, 0.05)])
@pytest.mark.parametrize("clip", [False, True])
def test_an_oracle_survives_decoding_resizing_and_flipping(
    tmp_path, monkeypatch, clip, crop, margin
):
    """Heads that output their training targets must give back the labels and their attributes."""
    config = PRESETS["tiny"].changed(scale=1.37, clip=clip, crowd_crop=crop, crowd_margin=margin)
    picture = Image.new("RGB", SIZE)
    picture.paste("white", PEOPLE[0].int().tolist())
    picture.save(tmp_path / "a.png")
    samples, model, flips = (
        Samples(Labels("a", PEOPLE), [tmp_path / "a.png"], config),
        CrowdRCNN(config),
        set(),
    )
    for number in range(6):
        image, (people, *_), _ = samples[number]
        x1, y1, x2, y2 = people[0].round().int()
        assert (image[:, y1 + 1 : y2 - 1, x1 + 1 : x2 - 1] > 2).all()
        flips.add(is_flipped := bool(x1 > 100))
        proposals = people + torch.tensor([1.0, -3, 0.5, 2])
        outputs = {
            model.box_head: torch.cat([torch.ones(4, 1), encode(people, proposals)], 1),
            model.attribute_head: AttributeHead.targets(people, torch.arange(4)),
            model.nearby_head: NearbyHead.targets(people, people if crop else proposals),
            model.rpn: (proposals[None], {}),
        }
        for module, output in outputs.items():
            monkeypatch.setattr(module, "forward", lambda *_, output=output: output)
        found = Detector(model).candidates(picture)

        expected = PEOPLE.numpy().clip(0, SIZE * 2 if clip else None)
        if is_flipped:
            expected = expected[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [SIZE[0], 0, SIZE[0], 0]
        density, count, nearby = crowd_attributes(expected)
        density, count = density + (margin or 0), count - (margin or 0)
        assert_allclose(found["boxes"], expected, atol=1e-3)
        assert_allclose([found["density"], found["count"]], [density, count], atol=1e-5)
        assert_allclose(found["nearby"][:3], nearby[:3], atol=1e-5)
    assert flips == {False, True}


def test_augmented_people_stay_on_their_pixels(tmp_path):
    picture, people = Image.new("RGB", (400, 300)), [[50, 60, 80, 140], [300, 200, 330, 280]]
    for box in people:
        picture.paste("white", box)
    picture.save(tmp_path / "a.png")
    config = PRESETS["tiny"].changed(crop=(160, 128), zoom=1.3, stretch=1.5, pastes=3)
    samples, counts = Samples(Labels("a", people), [tmp_path / "a.png"], config), set()
    for number in range(30):
        image, target, _ = samples[number]
        assert image.shape == (3, 128, 160)
        counts.add(len(target.people))
        for x, y in (target.people[:, :2] + target.people[:, 2:]).div(2).int().tolist():
            assert not (0 <= x < 160 and 0 <= y < 128) or image[0, y, x] > 2
    assert max(counts) > 2


def test_stretching_and_recolouring_keep_a_person_in_their_box(tmp_path):
    picture = Image.new("RGB", SIZE)
    picture.paste((128, 0, 0), (40, 20, 70, 80))
    picture.save(tmp_path / "a.png")
    config = PRESETS["tiny"].changed(
        stretch=1.5, recolour=0.5, pixel_mean=(0, 0, 0), pixel_std=(1, 1, 1)
    )
    samples, seen = Samples(Labels("a", PEOPLE[2:3]), [tmp_path / "a.png"], config), []
    for number in range(20):
        image, target, _ = samples[number]
        channel, y, x = (image > image.max() / 2).nonzero().T
        assert_allclose(target.people[0], [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1)
        seen.append((int(channel[0]), float(image.max()), int(x.max() - x.min())))
    assert all(len(set(values)) >= 3 for values in zip(*seen, strict=True))


def heads_input(model, head, proposals, deltas, monkeypatch):
    """What a head is given, on maps whose cells hold their own x."""
    maps = [torch.arange(0.0, 512, s).expand(1, 32, 512 // s, -1) for s in model.config.strides]
    outputs = torch.cat([torch.ones(len(deltas), 1), deltas], dim=1)
    monkeypatch.setattr(model, "_propose", lambda *_: (maps, proposals[None], {}))
    monkeypatch.setattr(model.box_head, "forward", lambda _: outputs)
    monkeypatch.setattr(NearbyHead, "decode", lambda *_: (None, None))  # it refuses NaN
    given = []
    head.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    model.eval().candidates(None, (512, 512), 0.001, ("attb", "noh"))
    return given[0].detach()


@pytest.mark.parametrize("head", ["attribute_head", "nearby_head"])
def test_a_wide_crop_is_taken_around_the_final_box(monkeypatch, head):
    model = CrowdRCNN(PRESETS["tiny"].changed(crowd_channels=None, crowd_dropout=0.5))
    proposals = torch.tensor([[90.0, 50, 120, 130]] * 2)
    deltas = encode(torch.tensor([[100.0, 50, 135, 130], [torch.nan] * 4]), proposals)
    given = heads_input(model, getattr(model, head), proposals, deltas, monkeypatch)
    assert_allclose(given[0, 0, 0], 87.5 + 10 * torch.arange(7), atol=1e-3)
    assert_allclose(given[1, 0, 0, 3], 105, atol=1e-3)  # the proposal stands in for a NaN box


@pytest.mark.parametrize("crop", [None, 2.0])
def test_training_describes_the_same_boxes_as_prediction(monkeypatch, crop):
    """Every final box is its proposal moved a tenth of its width to the right."""
    model, seen = CrowdRCNN(PRESETS["tiny"].changed(crowd_crop=crop)), {}
    moves = torch.tensor([0.0, 1, 0, 0, 0])
    monkeypatch.setattr(model.rpn, "forward", lambda *_: (torch.zeros(1, 1, 4), {}))
    monkeypatch.setattr(model.box_head, "forward", lambda pooled: moves.expand(len(pooled), 5))
    pooling, losses = model._crowd_features, NearbyHead.losses
    monkeypatch.setattr(
        model, "_crowd_features", lambda maps, boxes: pooling(maps, seen.setdefault("boxes", boxes))
    )
    monkeypatch.setattr(
        NearbyHead, "losses", lambda out, wanted, n: losses(out, seen.setdefault("noh", wanted), n)
    )
    model(torch.rand(1, 3, 96, 96), [Target.of(PEOPLE[[0, 2]], ignore=PEOPLE[1:2])])
    order = seen["boxes"][0][:, 0].argsort()
    assert_allclose(seen["boxes"][0][order, 0], [13, 43] if crop else [10, 40], atol=1e-4)
    # The ignore region between the two is no neighbour.
    assert_allclose(seen["noh"][order, 0], [3 / 57 if crop else 0, 0], atol=1e-4)


def test_dropout_acts_only_in_training():
    model = CrowdRCNN(PRESETS["tiny"].changed(crowd_dropout=0.3))
    for is_training, share in ((True, 0.3), (False, 0)):
        features = model.train(is_training)._crowd_features([torch.rand(1, 32, 30, 30)], [PEOPLE])
        assert (features == 0).float().mean() == pytest.approx(share, abs=0.05)


def test_context_is_found_only_on_levels_that_a_box_reads(monkeypatch):
    config = PRESETS["crowdhuman"].changed(backbone="resnet10t", channels=32, head_width=8)
    model, sides = CrowdRCNN(config), []
    model.context.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[-1]))
    proposals = torch.tensor([[0.0, 0, 250, 250], [10, 10, 40, 70]])
    heads_input(model, model.attribute_head, proposals, torch.zeros(2, 4), monkeypatch)
    assert sides == [512 // 4, 512 // 16]


@pytest.mark.parametrize("crop", [None, 2.0])
def test_every_weight_has_a_gradient_when_a_batch_has_nobody(crop):
    """Or else the other processes would wait for it."""
    model = CrowdRCNN(PRESETS["tiny"].changed(crowd_crop=crop))
    nobody = Target.of(PEOPLE[:0], PEOPLE[:0])
    sum(model(torch.rand(2, 3, 64, 64), [nobody] * 2).values()).backward()
    assert [name for name, each in model.named_parameters() if each.grad is None] == []


@pytest.mark.parametrize(("preset", "share"), [("slim", 0.02), ("crowdhuman", 0.03)])
def test_attb_is_a_small_share_of_the_operations(preset, share):
    config = PRESETS[preset]
    model = CrowdRCNN(config).to("meta").eval()
    image = torch.empty(1, 3, config.short_side + 4, config.long_side, device="meta")
    pooled = torch.empty(config.proposals, config.channels, 7, 7, device="meta")
    with FlopCounterMode(display=False) as counter:
        maps = list(model.fpn(dict(zip(model.levels, model.backbone(image), strict=True))).values())
        model.rpn.head(maps), model.box_head(pooled)
        plain = counter.get_total_flops()
        contexts = [model._with_context(each) for each in maps[: len(model.levels)]]
        model.attribute_head(pooled.new_empty(config.proposals, contexts[0].shape[1], 7, 7))
    assert 0 < counter.get_total_flops() / plain - 1 < share


def test_the_papers_schedules():
    rates = [learning_rate(PRESETS["crowdhuman"], step) for step in (399, 18_749, 18_750, 28_125)]
    assert_allclose(rates, [0.02, 0.04, 0.004, 0.0004])
    assert_allclose(
        [learning_rate(PRESETS["citypersons"], step) for step in (3719, 4650)], [0.02, 0.0002]
    )


def test_what_stays_frozen():
    model = CrowdRCNN(PRESETS["slim"]).train()
    trained = {name for name, each in model.backbone.named_parameters() if each.requires_grad}
    assert {name.split(".")[0] for name in trained} == {"layer2", "layer3"}
    assert not any("bn" in name for name in trained)
    assert not model.backbone.layer3[0].bn1.training


def test_a_high_density_quantile_makes_the_head_lean_high():
    targets = torch.tensor([[0.5, 0]])
    too_low, too_high = (
        AttributeHead.losses(torch.tensor([[guess, 0]]), targets, quantile=0.75)[0].item()
        for guess in (0.25, 0.75)
    )
    # An error of 0.25 costs 0.25 - beta / 2 = 0.2, times twice the quantile or its complement.
    assert (too_low, too_high) == pytest.approx((0.3, 0.1))


def test_a_quality_score_aims_higher_for_a_box_that_fits_better():
    """At a logit of 0 the loss's gradient is (0.5 - target) / rows."""
    model = CrowdRCNN(PRESETS["tiny"].changed(quality_scores=True))
    proposals = torch.tensor([[0.0, 0, 10, side] for side in (50, 70, 95)])
    batch = types.SimpleNamespace(
        is_foreground=torch.tensor([True, True, True, False]),
        foreground=proposals,
        people=torch.tensor([[0.0, 0, 10, 100]] * 3),
    )
    outputs = torch.zeros(4, 5, requires_grad=True)
    model._box_losses(outputs, batch, torch.arange(3))["score"].backward()
    assert_allclose(0.5 - 4 * outputs.grad[:, 0], [0.2, 0.6, 1, 0], atol=1e-5)


def test_a_blend_has_the_labels_of_both_images(tmp_path):
    picture = Image.new("RGB", SIZE)
    picture.paste("white", PEOPLE[0].int().tolist())
    picture.save(tmp_path / "a.png")
    labels = Labels("a", [PEOPLE[0].tolist(), [70, 0, 80, 9]], ignore=[False, True])
    samples = Samples(labels, [tmp_path / "a.png"], PRESETS["tiny"].changed(blend=1.0))
    for number in range(8):
        image, target, _ = samples[number]
        assert (len(target.people), len(target.ignore)) == (2, 2)
        covered = torch.zeros(image.shape[1:], dtype=torch.bool)
        for x1, y1, x2, y2 in target.people.round().int().tolist():
            covered[y1:y2, x1:x2] = True
        assert torch.equal(covered, image[0] > image.min())


def test_the_box_loss_is_least_for_deltas_that_give_the_person():
    people, proposals = PEOPLE[:1], PEOPLE[1:2] + torch.tensor([0, 3, 5, 9])
    batch = types.SimpleNamespace(is_foreground=torch.ones(1), foreground=proposals, people=people)
    outputs = torch.cat([torch.zeros(1, 1), encode(people, proposals)], 1)
    assert CrowdRCNN(PRESETS["tiny"])._box_losses(outputs, batch, torch.arange(1))["box"] == 0


def test_a_crop_moves_the_labels_and_ignores_whoever_it_cuts():
    people, region = np.array([[60.0, 0, 80, 50], [5, 0, 55, 50]]), np.array([[90.0, 0, 99, 9]])
    at_the_right = types.SimpleNamespace(uniform=lambda low, high: 1.0 * high, random=lambda: 1)
    _, kept, ignore = _crop(Image.new("RGB", (100, 50)), people, region, (50, 50), at_the_right)
    assert (kept.tolist(), ignore.tolist()) == (
        [[10, 0, 30, 50]],
        [[40, 0, 49, 9], [-45, 0, 5, 50]],
    )
