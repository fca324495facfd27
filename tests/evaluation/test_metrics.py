"""The protocols on small cases worked by hand, and against the official kits' values."""

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from crowdnms.evaluation import (
    Detections,
    Labels,
    Setting,
    compare,
    evaluate,
    read_detections,
    read_labels,
    tune,
)
from crowdnms.evaluation.metrics import Evaluation
from crowdnms.scenes import generate


def at(x, height=100, width=40):
    return [x, 0, x + width, height]


def crowdhuman(people, found, ignore=(), **options):
    labels = Labels(
        "a", [*people, *ignore], [0] * len(people) + [1] * len(ignore), sizes={"a": (1000, 500)}
    )
    return evaluate(labels, Detections("a", found, np.linspace(0.95, 0.55, len(found))), **options)


def test_found_false_found_missed():
    result = crowdhuman([at(0), at(100), at(200)], [at(0), at(500), at(100)])
    # The curve is (1/3, 1), (1/3, 1/2), (2/3, 2/3). Every FPPI step lands on the false box.
    assert result == approx(
        {"ap": 100 * 7 / 36, "recall": 200 / 3, "mr": 200 / 3, "ji": 50}, abs=1e-3
    )


def test_an_ignore_region_drops_only_unmatched_boxes():
    result = crowdhuman([at(0), at(100)], [at(50), at(0), at(100)], ignore=[at(0, width=95)])
    assert result == approx({"ap": 50, "recall": 100, "mr": 0, "ji": 100}, abs=1e-3)


def test_boxes_are_clipped_to_the_image():
    people, found = [at(980, width=100)], [at(980, width=20)]
    assert crowdhuman(people, found)["recall"] == 100
    assert crowdhuman(people, found, clip=False)["recall"] == 0
    with pytest.raises(ValueError, match=r"size of image 'a' is unknown.*--no-clip"):
        evaluate(Labels("a", people), Detections("a", found, [1]))


def test_ji_matches_for_total_iou_where_ap_is_greedy():
    result = crowdhuman([at(10), at(20)], [at(14), at(2)])
    assert (result["recall"], result["ji"]) == approx((50, 100), abs=1e-3)


def test_the_protocols_differ_at_a_half_and_on_ties():
    half = Labels(1, [at(0, width=30)], visibility=[1]), Detections(1, [at(10, width=30)], [1])
    assert evaluate(*half, clip=False)["recall"] == 0
    assert evaluate(*half, "citypersons")["reasonable"] == 0
    # The first detection fits both people equally; the second fits only the first person.
    tie = Labels(1, [at(10), at(26)], visibility=[1, 1]), Detections(1, [at(18), at(2)], [0.9, 0.8])
    assert evaluate(*tie, clip=False)["recall"] == 50
    assert evaluate(*tie, "citypersons")["reasonable"] == 0


def test_citypersons_subsets_include_both_ends():
    people = [at(0, 50), at(100, 75), at(200), at(300), at(400, 30)]
    labels = Labels(1, people, visibility=[0.65, 0.9, 1, 0.2, 1], protocol="citypersons")
    # The 15-pixel box is too small for any subset, so it is no false positive.
    result = evaluate(labels, Detections(1, [at(600, 15), at(0, 50)], [0.9, 0.8]))
    assert result == approx(
        {"reasonable": 200 / 3, "bare": 100, "partial": 50, "heavy": 50, "small": 50, "all": 80}
    )


def test_citypersons_misses_everyone_before_the_first_point():
    labels = Labels([1, 1], [at(0), at(100)], visibility=[1, 1], images=[1, 2, 3])
    result = evaluate(labels, Detections([2, 1], [at(0), at(0)], [0.9, 0.8]), "citypersons")
    assert result["reasonable"] == approx(100 * 0.5 ** (2 / 9))  # only two steps reach FPPI 1/3
    assert np.isnan(result["heavy"])


def test_images_without_labels_or_detections():
    labels = Labels([1, 2], [at(0), at(0)], images=[1, 2, 3])
    found = Detections([1, 3], [at(0), at(0)], [0.9, 0.85], sizes={1: (99, 200), 3: (99, 200)})
    assert evaluate(labels, found) == approx(
        {"ap": 0, "recall": 50, "mr": 50, "ji": 100 / 3}, abs=1e-3
    )
    assert evaluate(labels, Detections([], [], [])) == {"ap": 0, "recall": 0, "mr": 100, "ji": 0}


def test_counting_error():
    labels = Labels([1, 1, 2], [at(0), at(100), at(0)])
    found = Detections([1, 2, 2, 1, 1], [at(0)] * 5, [0.9, 0.8, 0.7, 0.7, 0.6])
    # Above 0.7 the counts are (1, 1). No threshold can split the tie and get (2, 1).
    assert Evaluation(labels, found, None, False).counting_error() == (0.5, 0.75)
    assert Evaluation(labels, found, None, False).counting_error(0.5) == (1, 0.5)


def test_tuning_sees_only_the_first_images():
    scenes = {seed: generate(seed, 20) for seed in range(8)}
    candidates = Detections.from_images({seed: scene.candidates for seed, scene in scenes.items()})

    def labels(shift):
        boxes = [scene.people + shift * (seed >= 4) for seed, scene in scenes.items()]
        return Labels(np.repeat(range(8), 20), np.concatenate(boxes))

    settings = {"greedy": Setting("greedy"), "ma": Setting("ma", {"c1": 4})}
    tuned, spoiled = (tune(labels(shift), candidates, settings, clip=False) for shift in (0, 30))
    assert [each.setting for each in tuned.values()] == [each.setting for each in spoiled.values()]
    assert tuned["ma"].setting.options["c1"] == 4
    default = compare(labels(0).part(4, 8), candidates.part(4, 8), clip=False)["greedy"]
    assert tuned["greedy"].metrics["ap"] > default.metrics["ap"] > spoiled["greedy"].metrics["ap"]


@pytest.mark.parametrize(
    ("labels", "detections", "expected"),
    [
        (
            "mot20-01/all.odgt",
            "mot20-01/greedy-detections.jsonl",
            [77.9122, 81.0366, 51.2740, 66.6870],
        ),
        *[
            (
                f"citypersons/{name}",
                "citypersons/mgan-detections.json",
                [11.4089, 6.2704, 11.9391, 51.5626, 15.5828, 41.7703],
            )
            for name in ("anno_val.mat", "val_gt.json")
        ],
    ],
)
def test_the_official_kits_values(real_data, labels, detections, expected):
    result = evaluate(read_labels(real_data / labels), read_detections(real_data / detections))
    assert list(result.values()) == approx(expected, abs=0.001)


@pytest.mark.filterwarnings("ignore:the cap on detections")
def test_the_method_table(real_data):
    table = [
        (Setting("greedy"), [78.78, 82.78, 51.27, 66.69]),
        (Setting("soft"), [80.51, 86.38, 51.26, 65.43]),
        (Setting("ma", zero_attributes=True), [80.70, 86.76, 51.37, 66.74]),
        (Setting("adaptive"), [79.94, 84.12, 51.24, 67.56]),
        (Setting("noh"), [83.00, 88.30, 51.02, 67.80]),
        (Setting("noh", {"rescue_weight": 0.6}), [83.95, 88.51, 50.09, 69.60]),
        (Setting("ma"), [81.88, 87.08, 51.24, 68.46]),
        (Setting("ma", count_shift=-0.5), [83.85, 88.51, 51.16, 69.82]),
    ]
    labels, candidates = (
        read_labels(real_data / "mot20-01/all.odgt"),
        read_detections(real_data / "mot20-01/candidates.npz"),
    )
    for setting, expected in table:
        metrics = compare(labels, candidates, {"it": setting}, max_detections=100)["it"].metrics
        assert list(metrics.values()) == approx(expected, abs=0.02), setting
    uncapped = [each.metrics["ap"] for each in compare(labels, candidates).values()]
    assert uncapped == approx([79.50, 82.46, 80.74, 83.99, 83.64], abs=0.02)


def test_one_way_of_naming_must_fit_all_the_ids():
    files = {0: "1.jpg", 1: "10.jpg", 2: "002.jpg"}
    labels = Labels([], [], images=files, file_names=files)
    assert labels.positions(["2", "1"], match_by="id").tolist() == [2, 1]
    assert labels.positions(["2", "1"], match_by="name").tolist() == [2, 0]
    with pytest.raises(ValueError, match=r"'1' is '10\.jpg' or '1\.jpg'\. Give --match-by"):
        labels.positions(["2", "1"])
    assert labels.positions(["1", "10", "002"]).tolist() == [0, 1, 2]
    for ids in (["0", "10"], ["1", "01"]):
        with pytest.raises(ValueError, match="not among the labelled images"):
            labels.positions(ids)


def test_tuning_for_the_count_fixes_the_confidence_early_and_keeps_what_is_given():
    labels = Labels([1, 2], [at(0), at(0)])
    found = Detections([1, 1, 2, 2], [at(0), at(99)] * 2, [0.9, 0.7, 0.5, 0.3], density=0, count=0)
    given = {"ma": Setting("ma", count_shift=1)}
    outcome = tune(labels, found, given, metric="count", clip=False)["ma"]
    assert outcome.setting == Setting("ma", {"score_threshold": 0.8}, count_shift=1)
    assert outcome.count_error == 1
