"""Notices detections whose boxes are not in the labels' pixels, or not in the file's layout."""

from collections.abc import Callable

import numpy as np

from .._arrays import Array
from .._io.notices import notify
from .labels import Labels
from .overlaps import Overlaps
from .tables import ScoredTable

_SAMPLE = 64  # images
_FEWEST_TO_DOUBT = 20  # labels; a sound detector may miss fewer altogether

# What a box would be, had its file meant another layout. Result files are read as xywh.
_REREADINGS: dict[str, Callable[..., list[Array]]] = {
    "as x1, y1, x2, y2, but result files hold x, y, width, height": (
        lambda x1, y1, x2, y2: [x1, y1, x2 - x1, y2 - y1]
    ),
    "with x and y as their centres, but files give the top left corner": (
        lambda x1, y1, x2, y2: [1.5 * x1 - x2 / 2, 1.5 * y1 - y2 / 2, (x1 + x2) / 2, (y1 + y2) / 2]
    ),
    "with x and y swapped": lambda x1, y1, x2, y2: [y1, x1, y2, x2],
}


def hits(found: ScoredTable, labels: Labels) -> tuple[Array, Array]:
    """Pairs (row, label) that could match, whatever their classes."""
    rows, people, _ = Overlaps(found, labels, strict=False, by_class=False).edges(labels.ignore)
    return rows, people


def check_units(found: ScoredTable, labels: Labels) -> None:
    """Both tables must be grouped by the same images."""
    has_boxes = np.bincount(found.image, minlength=len(labels.ids)) > 0
    images = np.unique(labels.image[~labels.ignore & has_boxes[labels.image]])
    if not len(images):
        return
    in_sample = np.zeros(len(labels.ids), bool)
    in_sample[images[:: len(images) // _SAMPLE + 1]] = True
    sample = found.take(in_sample[found.image]), labels.take(in_sample[labels.image])
    _check_scale(*sample)
    _check_layout(*sample)
    for image, size in found.sizes.items():
        labelled = labels.sizes.get(image, size)
        if max(abs(size[0] - labelled[0]), abs(size[1] - labelled[1])) > 1:
            notify(
                f"image {image!r} has size {labelled} in the labels and {size} in the detections; "
                "the figures hold only if the boxes are in the labels' pixels"
            )
            break


def _check_scale(found: ScoredTable, labels: Labels) -> None:
    # The median, since a raw detector puts some boxes far outside the frame.
    tables = {"detections": found, "labels": labels}
    extent = {name: np.median(table.boxes.max(axis=1)) for name, table in tables.items()}
    small, large = sorted(extent, key=extent.__getitem__)
    if 0 < extent[small] <= 2 < extent[large] / 4:
        raise ValueError(
            f"the {small} look normalised (most coordinates are at most {extent[small]:.2g}) and "
            f"the {large} are in pixels; multiply the {small} by the image's width and height"
        )


def _check_layout(found: ScoredTable, labels: Labels) -> None:
    people, as_given = np.count_nonzero(~labels.ignore), len(np.unique(hits(found, labels)[1]))
    if 2 * as_given >= people:
        return
    reread = found.take(slice(None))
    for layout, corners in _REREADINGS.items():
        reread.boxes = np.column_stack(corners(*found.boxes.T))
        fitting = len(np.unique(hits(reread, labels)[1]))
        if fitting <= max(2 * as_given + 1, people / 3):
            continue
        if fitting - as_given > 3 * (fitting + as_given) ** 0.5:  # more than chance would give
            raise ValueError(f"the boxes fit the labels only {layout}")
        return notify(f"the boxes fit these few labels better {layout}")
    if people >= _FEWEST_TO_DOUBT and 4 * as_given < people:
        notify(
            f"only about {as_given / people:.0%} of the labels have a box on them. Unless the "
            "detector is that weak, the boxes are of other images, or in a resized image's pixels"
        )
