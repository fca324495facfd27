"""COCO's mean average precision over all classes, from the hotcoco library."""

import collections
from typing import Any

import hotcoco
import numpy as np

from .._arrays import Array
from .._geometry import to_xywh
from ..datasets.detections import Detections
from ..datasets.labels import Labels
from ..datasets.overlaps import Overlaps
from .matching import best_first
from .resampling import Resamples

# Positions among the IoU thresholds 0.5, 0.55, ..., 0.95.
_THRESHOLDS = {"map": slice(None), "map50": slice(0, 1), "map75": slice(5, 6)}
_RECALLS = np.linspace(0, 1, 101)
# The library holds the IoU of every pair in an image, and aborts where memory runs out.
_PAIRS_TO_SPLIT, _MOST_PAIRS, _PIECE = 1 << 22, 1 << 28, 256


def _pieces(labels: Labels, found: Detections) -> tuple[Array, Array, Array]:
    """Cuts huge images into pieces of about `_PIECE` boxes, none of which can match in another.

    Returns each label's piece, each detection's, and each piece's image.
    """

    def pairs(owners: Array, count: int) -> Array:
        sides = (np.bincount(side, minlength=count) for side in np.split(owners, [len(labels)]))
        return np.multiply(*sides)

    image, image_of = np.r_[labels.image, found.image], np.arange(len(labels.ids))
    piece, huge = image.copy(), np.flatnonzero(pairs(image, len(image_of)) > _PAIRS_TO_SPLIT)
    if len(huge):
        from scipy.sparse import coo_matrix, csgraph

        rows, near = Overlaps(found, labels, strict=False).links(labels.ignore)
        links = np.ones(len(rows), bool), (near, rows + len(labels))
        group = csgraph.connected_components(coo_matrix(links, (len(image),) * 2))[1]
        for position in huge:
            nodes = np.flatnonzero(image == position)
            _, own, sizes = np.unique(group[nodes], return_inverse=True, return_counts=True)
            number = (np.cumsum(sizes) - sizes) // _PIECE
            piece[nodes] = len(image_of) + number[own]
            image_of = np.r_[image_of, np.full(number[-1] + 1, position)]
        if (largest := pairs(piece, len(image_of))).max() > _MOST_PAIRS:
            raise ValueError(
                f"image {labels.ids[image_of[largest.argmax()]]!r} has too many boxes that overlap "
                "for the COCO protocol; give --max-detections, or use another protocol"
            )
    return piece[: len(labels)], piece[len(labels) :], image_of


def _without_ties(found: Detections) -> Array:
    """Scores in the same order. As in pycocotools, ties go by the image's id, then by row."""
    are_numbers = all(image.removeprefix("-").isdecimal() for image in found.ids)
    ids = np.array([int(image) for image in found.ids] if are_numbers else found.ids, object)
    image_rank = np.argsort(np.argsort(ids))
    rows = np.argsort(image_rank[found.image], kind="stable")
    scores = np.empty(len(found))
    scores[rows[best_first(found.scores[rows])]] = -np.arange(len(found))
    return scores


class CocoScores:
    """Aligned detections against their labels. Ignore regions are COCO's crowds."""

    def __init__(self, labels: Labels, found: Detections) -> None:
        labelled, guessed = (
            np.zeros(len(table), int) if table.classes is None else table.classes
            for table in (labels, found)
        )
        classes = np.union1d(labelled, guessed)  # the library wants ids that are not negative
        label_piece, box_piece, self._image_of = _pieces(labels, found)
        scores = _without_ties(found)
        rows = zip(
            label_piece.tolist(),
            np.searchsorted(classes, labelled).tolist(),
            to_xywh(labels.boxes).tolist(),
            labels.ignore.tolist(),
            strict=True,
        )
        annotations = [
            {
                "id": n,
                "image_id": image,
                "category_id": kind,
                "bbox": box,
                "area": 1,
                "iscrowd": int(crowd),
            }
            for n, (image, kind, box, crowd) in enumerate(rows, 1)
        ]
        truth = hotcoco.COCO(
            {
                "images": [{"id": n} for n in range(len(self._image_of))],
                "categories": [{"id": n, "name": str(n)} for n in range(len(classes))],
                "annotations": annotations,
            }
        )
        table = box_piece, to_xywh(found.boxes), scores, np.searchsorted(classes, guessed)
        self._run: Any = hotcoco.COCOeval(truth, truth.loadRes(np.column_stack(table)), "bbox")
        self._run.params.maxDets = [max(len(found), 1)]  # COCO's own 100 would hide a crowd
        self._run.params.areaRng, self._run.params.areaRngLbl = [[0, 1e40]], ["all"]
        self._run.evaluate()
        self._run.accumulate()

    def metric(self, name: str) -> float:
        precision = np.asarray(self._run.eval["precision"])[_THRESHOLDS[name]]
        return 100 * float(precision[precision >= 0].mean())  # -1 marks a class without labels

    def resampled(self, name: str, resamples: Resamples) -> Array:
        """The metric on each resample, from the library's matches."""
        by_class = collections.defaultdict(list)
        for matches in filter(None, self._run.evalImgs):
            image = self._image_of[matches["image_id"]]
            by_class[matches["category_id"]].append(matches | {"image_id": image})
        total, classes = np.zeros((2, len(resamples.images)))
        for images in by_class.values():
            labelled = np.zeros(len(resamples.block))
            for each in images:
                labelled[each["image_id"]] += each["gtIgnore"].count(False)
            labelled = resamples.total(labelled)
            if labelled.any():
                total += _average_precision(images, _THRESHOLDS[name], labelled, resamples)
                classes += labelled > 0
        return np.where(classes > 0, 100 * total / np.maximum(classes, 1), np.nan)


def _average_precision(
    images: list[dict[str, Any]], thresholds: slice, labelled: Array, resamples: Resamples
) -> Array:
    """One class's AP on each resample, which holds `labelled` objects of it."""
    order = np.argsort([-score for each in images for score in each["dtScores"]], kind="stable")
    image = np.array([each["image_id"] for each in images for _ in each["dtScores"]], int)[order]
    matched, ignored = (
        np.hstack([np.array(each[key][thresholds], bool, ndmin=2) for each in images])[:, order]
        for key in ("dtMatched", "dtIgnore")
    )
    values = []
    for is_found, counts in zip(matched, ~ignored, strict=True):
        found, seen = resamples.curves(image[counts], is_found[counts])
        envelope = np.maximum.accumulate((found / np.maximum(seen, 1))[:, ::-1], axis=1)[:, ::-1]
        reached = np.searchsorted(_RECALLS, found / np.maximum(labelled, 1)[:, None], side="right")
        values.append((np.diff(reached, prepend=0) * envelope).sum(axis=1) / len(_RECALLS))
    return np.mean(values, axis=0)
