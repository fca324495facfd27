"""AP of each method on a detector's raw candidates, beside the MA-NMS paper's on CrowdHuman.

The attributes are taken from the labels, so those rows are ceilings for a trained head.
"""

import argparse
from pathlib import Path

from detector_accuracy import gain, with_label_attributes

from crowdnms.cli.common import format_table
from crowdnms.evaluation import Setting, compare, read_detections, read_labels
from crowdnms.evaluation.comparing.comparison import default_settings

# Wang et al. 2023, with their own detector and learned attributes.
PAPER = {
    "greedy": "85.0",
    "soft": "86.6",
    "adaptive": "87.3",
    "ma": "90.2",
    "ma_strong": "88.6",
    "ma_strong_weak": "89.1",
    "ma_strong_factors": "89.3",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("candidates", type=Path)
    parser.add_argument("--max-detections", type=int, help="per image; by default no cap")
    arguments = parser.parse_args()
    labels = read_labels(arguments.labels)
    ideal, _ = with_label_attributes(labels, read_detections(arguments.candidates).aligned(labels))
    settings = default_settings(ideal, ablation=True)
    settings["ma on zeros"] = Setting("ma", zero_attributes=True)
    outcomes = compare(labels, ideal, settings, max_detections=arguments.max_detections)
    rows = [
        [
            name,
            "from the labels" if each.setting.columns(ideal) else "none",
            f"{each.metrics['ap']:.2f}",
            PAPER.get(name, ""),
        ]
        for name, each in outcomes.items()
    ]
    print(format_table(["method", "attributes", "AP", "the paper's AP"], rows))
    for pair in (("soft", "greedy"), ("ma", "soft"), ("noh", "soft")):
        print(f"{' over '.join(pair)}: {gain(outcomes, *pair, 'ap')}")


if __name__ == "__main__":
    main()
