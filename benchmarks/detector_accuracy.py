"""Do a detector's learned attributes help? Reads the candidates that `crowdnms predict` wrote."""

import argparse
import copy
from pathlib import Path

import numpy as np

from crowdnms import crowd_attributes
from crowdnms._geometry import iou
from crowdnms.cli.common import format_table
from crowdnms.evaluation import (
    Detections,
    Labels,
    Outcome,
    Setting,
    compare,
    differences,
    read_detections,
    read_labels,
)
from crowdnms.scenes import label_attributes

# A density just above the threshold softens MA-NMS for every box, which needs no head.
CONSTANT_DENSITY = 0.55
ZEROS, CONSTANT = "ma, attributes zeroed", f"ma, density {CONSTANT_DENSITY} and count 0"
GAINS = (("ma", "greedy"), ("noh", "greedy"), ("ma", "soft"), ("ma", ZEROS), ("ma", CONSTANT))


def with_label_attributes(labels: Labels, candidates: Detections) -> tuple[Detections, np.ndarray]:
    """The same boxes with a perfect head's attributes, and which boxes match a person."""
    ideal, matches = copy.deepcopy(candidates), np.zeros(len(candidates), bool)
    ideal.density, ideal.count, ideal.overlap = np.zeros((3, len(candidates)), np.float32)
    ideal.nearby = np.zeros((len(candidates), 4), np.float32)
    for position, rows in enumerate(candidates.rows_by_image()):
        boxes, (people, _) = candidates.boxes[rows], labels.in_image(position)
        for name, column in label_attributes(boxes, people).items():
            getattr(ideal, name)[rows] = column
        matches[rows] = (iou(boxes[:, None], people) >= 0.5).any(axis=1)
    return ideal, matches


def with_own_attributes(candidates: Detections) -> Detections:
    """A tempting mistake: attributes worked out from the candidates, as if they were labels."""
    own = copy.deepcopy(candidates)
    for rows in candidates.rows_by_image():
        own.density[rows], own.count[rows], _ = crowd_attributes(candidates.boxes[rows])
    return own


def run_methods(
    labels: Labels, learned: Detections, ideal: Detections, threshold: float, cap: int | None
) -> dict[str, Outcome]:
    settings = {name: Setting(name) for name in ("greedy", "soft", "adaptive", "noh", "ma")}
    ceilings = {
        f"{name}, attributes from labels": Setting(name) for name in ("adaptive", "noh", "ma")
    }
    settings[f"greedy, iou_threshold={threshold}"] = Setting("greedy", {"iou_threshold": threshold})
    settings[ZEROS] = Setting("ma", zero_attributes=True)
    constant = copy.deepcopy(learned)
    constant.density[:], constant.count[:] = CONSTANT_DENSITY, 0
    outcomes = compare(labels, learned, settings, max_detections=cap)
    headless = {CONSTANT: constant, "ma, attributes from candidates": with_own_attributes(learned)}
    for name, candidates in headless.items():
        outcomes |= compare(labels, candidates, {name: Setting("ma")}, max_detections=cap)
    return outcomes | compare(labels, ideal, ceilings, max_detections=cap)


def accuracy_table(outcomes: dict[str, Outcome]) -> str:
    rows = ([name, *(f"{v:.2f}" for v in each.metrics.values())] for name, each in outcomes.items())
    return format_table(["method", "AP", "recall", "MR⁻²", "JI"], rows)


def gain(outcomes: dict[str, Outcome], method: str, baseline: str, metric: str) -> str:
    """With its paired 95% interval."""
    gaps = differences({name: outcomes[name] for name in (method, baseline)}, metric)
    own, other = gaps[method], gaps[baseline]  # the better one's is all zeros
    low, high = own.low - other.high, own.high - other.low
    return f"{own.value - other.value:+.2f} ({low:+.2f} to {high:+.2f})"


def gain_table(outcomes: dict[str, Outcome]) -> str:
    rows = (
        [" over ".join(pair), *(gain(outcomes, *pair, metric) for metric in ("ap", "mr", "ji"))]
        for pair in GAINS
    )
    return format_table(["gain", "AP", "MR⁻²", "JI"], rows)


def error_table(learned: Detections, ideal: Detections, matches: np.ndarray) -> str:
    """Against the best constants there are: the median for MAE and the mean for RMSE."""
    rows = []
    for title in ("density", "count", "count, rounded", "overlap", "nearby"):
        name, _, is_rounded = title.partition(",")
        used = matches & (learned.scores > 0.3) & ((name != "nearby") | (ideal.overlap > 0.3))
        guess, truth = getattr(learned, name)[used], getattr(ideal, name)[used]
        guess = guess.round() if is_rounded else guess
        absolute = (abs(each - truth).mean() for each in (guess, np.median(truth, axis=0)))
        squared = (np.sqrt(((each - truth) ** 2).mean()) for each in (guess, truth.mean(axis=0)))
        rows.append([title, *(f"{error:.3f}" for error in (*absolute, *squared))])
    return format_table(["attribute", "MAE", "constant's MAE", "RMSE", "constant's RMSE"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("candidates", type=Path)
    parser.add_argument("--greedy-threshold", type=float, default=0.6, help="from `compare --tune`")
    parser.add_argument("--max-detections", type=int, help="per image; by default no cap")
    arguments = parser.parse_args()
    labels = read_labels(arguments.labels)
    learned = read_detections(arguments.candidates).aligned(labels)
    ideal, matches = with_label_attributes(labels, learned)
    outcomes = run_methods(
        labels, learned, ideal, arguments.greedy_threshold, arguments.max_detections
    )
    tables = accuracy_table(outcomes), gain_table(outcomes), error_table(learned, ideal, matches)
    print(*tables, sep="\n\n")


if __name__ == "__main__":
    main()
