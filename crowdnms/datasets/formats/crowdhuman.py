"""CrowdHuman's labels and results: a JSON object for each image, line by line or in one list."""

from typing import Any

import numpy as np

from ..._io.notices import listing, notify
from ..categories import plain
from ..detections import Detections
from ..labels import Labels
from ..names import id_text
from .common import corners
from .decoding import (
    Box,
    Flag,
    Id,
    Image,
    LabelBox,
    Record,
    classes_of,
    corners_of,
    decode,
    files_of,
    is_list,
    sizes_of,
    xywh_of,
)


class Extra(Record):
    ignore: Flag = None


class LabelledBox(Record):
    tag: str
    fbox: LabelBox
    vbox: LabelBox = None
    extra: Extra | None = None


class LabelLine(Image):
    ID: Id
    gtboxes: list[LabelledBox]


class ScoredBox(Record):
    box: Box
    score: float
    tag: Id | None = None


class ResultLine(Image):
    ID: Id
    dtboxes: list[ScoredBox]


def _decode_images(text: str, layout: Any) -> list[Any]:
    if is_list(text):
        place, records = "entry", dict(enumerate(decode(text, list[layout]), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        place, records = "line", {n: decode(line, layout, n) for n, line in lines if line.strip()}
    seen: dict[str, int] = {}
    for number, record in records.items():
        image = id_text(record.ID)
        if seen.setdefault(image, number) != number:
            raise ValueError(f"{place} {number}: image {image!r} is also on {place} {seen[image]}")
    return list(records.values())


def read_labels(text: str) -> Labels:
    lines = _decode_images(text, LabelLine)
    ids = [line.ID for line in lines]
    boxes = [box for line in lines for box in line.gtboxes]
    tags = {tag: plain(tag) for tag in {box.tag for box in boxes}}
    if unusual := {tag for tag, name in tags.items() if name not in ("person", "mask")}:
        notify(
            f"labels taken as ignore regions for the tag {listing(unusual)}: "
            f"{sum(box.tag in unusual for box in boxes):,}"
        )
    full, visible = xywh_of([box.fbox for box in boxes]), xywh_of([box.vbox for box in boxes])
    with np.errstate(all="ignore"):
        visibility = visible[:, 2] * visible[:, 3] / (full[:, 2] * full[:, 3])
    return Labels(
        np.repeat(np.array(ids, object), [len(line.gtboxes) for line in lines]),
        corners(full),
        ignore=[tags[b.tag] != "person" or bool(b.extra and b.extra.ignore) for b in boxes],
        visibility=np.where(np.isinf(visibility), np.nan, visibility),
        images=ids,
        sizes=sizes_of(ids, lines),
    )


def read_results(text: str) -> Detections:
    lines = _decode_images(text, ResultLine)
    ids = [line.ID for line in lines]
    boxes = [box for line in lines for box in line.dtboxes]
    return Detections(
        np.repeat(np.array(ids, object), [len(line.dtboxes) for line in lines]),
        corners_of([box.box for box in boxes]),
        [box.score for box in boxes],
        sizes=sizes_of(ids, lines),
        classes=classes_of([box.tag for box in boxes]),
        file_names=files_of(ids, [line.file_name for line in lines]),
    )
