"""The options, reading and figures that `crowdnms evaluate` and `crowdnms compare` share."""

import argparse
import math
import warnings
from pathlib import Path

import numpy as np

from .. import evaluation
from .._io.files import naming
from .._io.notices import Notice, notify
from ..datasets.reading import LABEL_FORMATS, RESULT_FORMATS
from ..evaluation import Detections, Labels
from ..evaluation.metrics import METRICS
from .common import add_label_choices, natural

_FEWEST_UNLABELLED = 10  # images; fewer may all hold a strong false box by chance
_HEADINGS = {
    "ap": "AP",
    "mr": "MR⁻²",
    "ji": "JI",
    "map": "mAP50-95",
    "map50": "mAP50",
    "map75": "mAP75",
    "count": "count error",
}


def add_options(parser: argparse.ArgumentParser, second: str) -> None:
    add = parser.add_argument
    add("labels", type=Path, metavar="LABELS", help=LABEL_FORMATS)
    add("detections", type=Path, metavar=second, help=RESULT_FORMATS)
    add("--protocol", choices=METRICS, help="by default, that of the labels; coco is mAP")
    add_label_choices(parser)
    add(
        "--class-map",
        type=_class_map,
        metavar="N=CATEGORY,...",
        help="the labels' category for each of the detector's classes, or 'same'",
    )
    add("--match-by", choices=("id", "name"), help="how the results' ids name the labelled images")
    add(
        "--labelled-only",
        action=argparse.BooleanOptionalAction,
        help="score only the images that have a label, such as a few frames of a video",
    )
    add("--max-detections", type=natural, metavar="K", help="per image; by default no cap")
    add("--images", type=Path, metavar="FOLDER", help="where to read unknown image sizes")
    add("--no-clip", action="store_true", help="do not clip boxes; figures then are unofficial")
    add("--json", action="store_true", help="print one JSON object, in percent")


def _class_map(text: str) -> dict[str, str] | str:
    if text == "same":
        return text
    pairs = [pair.partition("=") for pair in text.split(",")]
    if not all(map(all, pairs)):
        raise argparse.ArgumentTypeError(f"expected pairs such as 0=person,2=car, got {text!r}")
    return {own.strip(): category.strip() for own, _, category in pairs}


def read_files(arguments: argparse.Namespace) -> tuple[Labels, Detections]:
    """The labels, and the detections aligned to them."""
    category = arguments.category
    with warnings.catch_warnings():
        if arguments.labelled_only:
            warnings.filterwarnings("ignore", ".*the others count as empty", Notice)
        options = {"split": arguments.split, "images": arguments.images}
        labels = evaluation.read_labels(arguments.labels, category, arguments.protocol, **options)
    if labels.ignore.all():
        raise ValueError(f"{arguments.labels}: holds no people to find")
    # A number that is not one of the labels' classes is the detector's.
    is_detectors = category and category.isdecimal() and labels.categories.find(category) is None
    detections = evaluation.read_detections(
        arguments.detections, int(category) if is_detectors else None
    )
    if detections.are_shares:
        _add_sizes(labels, labels.ids, arguments.images)
    images = max(len(labels.ids), len(detections.ids))
    with naming(arguments.detections):
        if arguments.labelled_only:
            detections = detections.among(labels, arguments.match_by)
        detections = detections.aligned(labels, arguments.match_by, arguments.class_map)
    labelled = np.unique(labels.image)
    if arguments.labelled_only:
        labels, detections = labels.only(labelled), detections.only(labelled)
        if len(labelled) < images:
            notify(f"scoring the {len(labelled):,} of {images:,} images that have a label")
    elif arguments.labelled_only is None and _seems_partly_labelled(labels, detections):
        raise ValueError(
            f"{arguments.labels}: only {len(labelled):,} of its {len(labels.ids):,} images have a "
            "label, yet the detector finds as much in the others. Give --labelled-only to score "
            "just those, or --no-labelled-only if the others are truly empty"
        )
    with_boxes = [labels.ids[at] for at in np.flatnonzero(np.bincount(detections.image))]
    _add_sizes(
        labels, [each for each in with_boxes if each not in detections.sizes], arguments.images
    )
    peopled = np.flatnonzero(np.bincount(labels.image[~labels.ignore]))
    bare = np.count_nonzero(np.bincount(detections.image, minlength=len(labels.ids))[peopled] == 0)
    if bare > len(peopled) / 10:
        notify(
            f"{bare:,} of the {len(peopled):,} images with people have no detections; "
            "everyone there counts as missed"
        )
    return labels, detections


def _seems_partly_labelled(labels: Labels, detections: Detections) -> bool:
    """Whether most images have no label, and yet have boxes as strong as those that do."""
    has_label = np.bincount(labels.image, minlength=len(labels.ids)) > 0
    if labels.has_other_classes or (~has_label).sum() < max(has_label.sum(), _FEWEST_UNLABELLED):
        return False
    best = np.full(len(labels.ids), -np.inf)
    np.maximum.at(best, detections.image, detections.scores)
    typical = np.sort(best[has_label])[has_label.sum() // 10]  # a weak one, among the labelled
    return bool(typical > -np.inf and (best[~has_label] >= typical).mean() > 0.5)


def _add_sizes(labels: Labels, ids: list[str], folder: Path | None) -> None:
    if folder and (ids := [image for image in ids if image not in labels.sizes]):
        from .._io.images import image_size
        from ..datasets.image_files import find_images

        labels.sizes |= zip(ids, map(image_size, find_images(folder, labels, ids)), strict=True)


def json_ready(metrics: dict[str, float]) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else value for name, value in metrics.items()}


def heading(metric: str) -> str:
    return _HEADINGS.get(metric, metric)


def cell(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:.2f}"
