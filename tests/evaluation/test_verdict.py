"""The bootstrap, the COCO protocol and what `compare` concludes, on simulated scenes."""

import re

import numpy as np
import pytest
from commands import run
from samples import lines

import crowdnms
from crowdnms.evaluation import (
    Detections,
    Labels,
    Setting,
    compare,
    differences,
    evaluate,
    read_labels,
    suppress_all,
    tune,
    write_candidates,
)
from crowdnms.evaluation.metrics import METRICS, Evaluation
from crowdnms.evaluation.resampling import Resamples
from crowdnms.scenes import generate

SCENES = [generate(seed, 9, (256, 192)) for seed in range(16)]


def xywh(boxes):
    return np.c_[boxes[:, :2], boxes[:, 2:] - boxes[:, :2]].astype(float).tolist()


def data_set(seeds=range(16), protocol="crowdhuman"):
    """Under the COCO protocol, a box's class is the third of the image that it stands in."""
    scenes = dict(enumerate(SCENES[seed] for seed in seeds))
    people = np.concatenate([scene.people for scene in scenes.values()])
    found = {n: dict(scene.candidates) for n, scene in scenes.items()}
    for columns in found.values() if protocol == "coco" else ():
        columns["classes"] = columns["boxes"][:, 0] // 86
    labels = Labels(
        np.repeat(list(scenes), 9),
        people,
        ignore=np.arange(len(people)) % 9 == 0,
        visibility=np.ones(len(people)),
        sizes=dict.fromkeys(scenes, (256, 192)),
        classes=people[:, 0] // 86 if protocol == "coco" else None,
        protocol=protocol,
    )
    return labels, Detections.from_images(found)


@pytest.mark.filterwarnings("ignore:boxes left out")
@pytest.mark.parametrize("metric", ["ap", "recall", "mr", "ji", "all", "map", "map50", "map75"])
def test_a_resample_scores_like_the_images_drawn(metric):
    protocol = next(name for name, metrics in METRICS.items() if metric in metrics)

    def evaluation(seeds):
        labels, found = data_set(seeds, protocol)
        return Evaluation(labels, suppress_all(found, Setting("soft"))[0], None, True)

    resamples = Resamples(16)
    values = evaluation(range(16)).resampled(metric, resamples)
    for value, weights in zip(values, resamples.weights[:3], strict=False):
        drawn = np.repeat(range(16), weights[resamples.block].astype(int))
        # Copies of the first detection are one point here, and AP starts at the first point.
        tolerance = 100 * weights.max() / (8 * len(drawn)) if metric == "ap" else 1e-6
        assert value == pytest.approx(evaluation(drawn).metric(metric), abs=tolerance)


def test_intervals_cover_the_truth_on_frames_that_resemble_their_neighbours():
    from scipy.signal import lfilter

    frames = lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=(400, 500)), axis=0)
    resamples = Resamples(400)
    means = resamples.total(frames) / resamples.images[:, None]
    margins = np.array([resamples.margin(each) for each in means.T])
    assert 0.9 < (abs(frames.mean(axis=0)) < margins).mean() < 0.98


def test_differences_are_paired():
    settings = {
        "a": Setting("greedy"),
        "same": Setting("greedy"),
        "bad": Setting("greedy", {"iou_threshold": 0}),
    }
    gaps = differences(compare(*data_set(), settings))
    assert gaps["same"] == (0, 0, 0)
    assert gaps["bad"].low < gaps["bad"].value < gaps["bad"].high < 0
    assert list(differences(compare(*data_set(), settings), "mr"))[-1] == "bad"


@pytest.mark.filterwarnings("ignore:boxes left out")
def test_map_equals_pycocotools():
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    labels, found = data_set(protocol="coco")
    found = suppress_all(found.aligned(labels), Setting("soft"), 100)[0]
    rows = zip(labels.image, labels.classes, xywh(labels.boxes), labels.ignore, strict=True)
    truth = coco.COCO()
    truth.dataset = {
        "images": [{"id": n} for n in range(16)],
        "categories": [{"id": n} for n in set(labels.classes)],
        "annotations": [
            {"id": n, "image_id": i, "category_id": c, "bbox": b, "area": 9, "iscrowd": crowd}
            for n, (i, c, b, crowd) in enumerate(rows, 1)
        ],
    }
    truth.createIndex()
    table = np.column_stack([found.image, xywh(found.boxes), found.scores, found.classes])
    official = COCOeval(truth, truth.loadRes(table), "bbox")
    official.evaluate()
    official.accumulate()
    official.summarize()
    assert list(evaluate(labels, found).values()) == pytest.approx(100 * official.stats[:3])


@pytest.mark.filterwarnings("ignore:boxes left out")
def test_huge_images_are_scored_in_pieces_with_the_same_map(monkeypatch):
    from crowdnms.evaluation import coco_protocol

    labels, found = data_set(protocol="coco")
    found.scores = found.scores.round(1)  # ties, whose order must stay

    def figures():
        evaluation = Evaluation(labels, found, None, True)
        return [*evaluation.metrics().values(), *evaluation.resampled("map", Resamples(16))]

    whole = figures()
    monkeypatch.setattr(coco_protocol, "_PAIRS_TO_SPLIT", 100)
    monkeypatch.setattr(coco_protocol, "_PIECE", 8)
    assert figures() == pytest.approx(whole, abs=1e-9)
    monkeypatch.setattr(coco_protocol, "_MOST_PAIRS", 5)
    with pytest.raises(ValueError, match="too many boxes that overlap"):
        figures()


@pytest.mark.filterwarnings("ignore:labels left out")
def test_labels_of_one_class_do_not_pass_for_all(tmp_path):
    from samples import write_samples

    write_samples(tmp_path)
    nothing = Detections([], [], [])
    with pytest.raises(ValueError, match='read them with protocol="coco"'):
        evaluate(read_labels(tmp_path / "coco.json"), nothing, "coco")
    assert evaluate(read_labels(tmp_path / "coco.json", protocol="coco"), nothing)["map"] == 0


@pytest.mark.filterwarnings("ignore:boxes left out")
def test_tuning_for_map_keeps_classes_apart():
    labels, found = data_set(protocol="coco")
    outcomes = tune(labels, found, {"greedy": Setting("greedy")}, with_untuned=True)
    assert outcomes["greedy, tuned"].metrics["map"] > outcomes["greedy"].metrics["map"]
    assert outcomes["greedy"].setting.call(found).endswith("classes=classes)")
    twins = Detections("a", [[0, 0, 9, 9]] * 2, [0.9, 0.8], classes=[1, 2])
    assert len(suppress_all(twins, Setting("greedy"))[0]) == 2


@pytest.mark.parametrize("metric", ["ap", "count"])
def test_untuned_rows_get_their_confidence_from_the_first_images_too(metric):
    labels, found = data_set()
    settings = {"greedy": Setting("greedy")}
    untuned = tune(labels, found, settings, metric=metric, with_untuned=True)["greedy"]
    early, late = (
        compare(labels.part(*span), found.part(*span), settings)["greedy"].confidence
        for span in ((0, 8), (8, 16))
    )
    assert untuned.confidence == pytest.approx(early, rel=1e-5) != late


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A function that writes images of the given people and candidates."""
    monkeypatch.chdir(tmp_path)

    def write(people, found):
        records = (
            {"ID": n, "gtboxes": [{"tag": "person", "fbox": box} for box in xywh(np.array(each))]}
            for n, each in enumerate(people)
        )
        (tmp_path / "a.odgt").write_text(lines(*records))
        write_candidates("a.npz", Detections.from_images(dict(enumerate(found))))
        return "compare a.odgt a.npz --no-clip"

    return write


PAIR = [[0, 0, 40, 100], [10, 0, 50, 100]]  # at IoU 0.6


def test_the_last_line_is_the_verdict(files):
    found = {"boxes": PAIR, "scores": [0.9, 0.5]}
    printed = run(files([PAIR] * 9, [found] * 9) + " --metric recall")
    assert printed.endswith("among soft, ma are noise; soft is ahead of greedy.\n")
    assert re.search(r"\ngreedy +-50\.00 +-50\.00 to -50\.00 +9 +0\n", printed)
    assert re.search(r"\nsoft +best +9 +0\n", printed)
    assert re.search(
        r"\nsoft +best +18 +0\n",
        run("compare a.odgt a.npz --no-clip --metric recall --confidence 0.1"),
    )
    logits = found | {"scores": [2, -1], "density": [0.7, 0.7]}
    printed = run(files([PAIR] * 9, [logits] * 9) + " --metric recall")
    assert printed.splitlines()[-1].startswith(
        "Winner by recall: adaptive; it leads greedy by 50.00"
    )
    assert "fewer than 5 images" in run(files([PAIR] * 4, [logits] * 4)).splitlines()[-1]


def test_a_lead_in_one_stretch_of_frames_is_noise(files):
    found = {"boxes": [*PAIR, PAIR[0]], "scores": [2, -1, -2], "density": [0.7] * 3}
    command = files([PAIR] * 10 + [PAIR[:1]] * 90, [found] * 100)
    assert run(f"{command} --metric recall").endswith("among adaptive, greedy are noise.\n")


def test_tuning_on_logits_and_a_tuning_that_does_not_carry_over(files):
    found = {"boxes": [*PAIR, PAIR[0]], "scores": [2, -1, -2], "density": [0] * 3}
    printed = run(files([PAIR] * 5 + [PAIR[:1]] * 5, [found] * 10) + " --tune --metric count")
    assert "# greedy: tuning took count error 0.00 to 1.00, so keep the defaults" in printed
    calls = re.findall(r"^crowdnms\..*", printed, re.MULTILINE)
    assert [len(eval(call, {"crowdnms": crowdnms}, found).indices) for call in calls] == [1, 1]


@pytest.mark.parametrize("threshold", [0.45, 0.7, 1])
def test_boxes_that_have_been_through_nms_get_no_verdict(files, threshold):
    found = []
    for scene in SCENES:
        boxes, scores = scene.candidates["boxes"], scene.candidates["scores"]
        kept = crowdnms.nms(boxes, scores, threshold)
        found.append({"boxes": boxes[kept], "scores": scores[kept]})
    last = run(files([scene.people for scene in SCENES], found)).splitlines()[-1]
    assert ("through NMS already" in last) == (threshold < 1)


@pytest.mark.parametrize("ids", [[10, 9, 2, 1], ["d", "c", "b", "a"]])
def test_coco_breaks_ties_by_image_id(ids):
    """The hits come first, so precision is 1 up to a recall of a half: 51 of the 101 points."""
    person, elsewhere = [0, 0, 9, 9], [20, 20, 29, 29]
    labels = Labels(ids, [person] * 4, protocol="coco")
    found = Detections(ids, [elsewhere, elsewhere, person, person], [0.5] * 4)
    assert evaluate(labels, found)["map"] == pytest.approx(100 * 51 / 101)
