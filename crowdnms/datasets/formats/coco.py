"""COCO's labels and results, and CityPersons' labels in the same layout."""

from typing import Annotated

import msgspec
import numpy as np

from ..categories import NO_CLASS, plain
from ..detections import Detections
from ..labels import Labels
from ..names import id_text
from .common import Request, choose_classes, classed_labels, corners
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

Number = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31)]


class CocoImage(Image):
    id: Id
    im_name: str | None = None  # CityPersons' word for `file_name`


class Category(Record):
    id: Number
    name: str | None = None
    supercategory: str | None = None


class Label(Record):
    image_id: Id
    bbox: LabelBox = None
    category_id: Number | None = None
    iscrowd: Flag = None
    ignore: Flag = None
    vis_ratio: float | None = None


class Result(Record):
    image_id: Id
    bbox: Box
    score: float
    category_id: Id | None = None
    file_name: str | None = None


class LabelFile(Record):
    images: list[CocoImage]
    annotations: list[Label]
    categories: list[Category] = msgspec.field(default_factory=list)


class ResultFile(Record):
    annotations: list[Result]
    images: list[CocoImage] = msgspec.field(default_factory=list)
    categories: list[Category] = msgspec.field(default_factory=list)


def _category_names(categories: list[Category], used: set[int]) -> dict[int, str]:
    """Without the unused root that Roboflow adds, which often has the name of a real class."""
    real = [category for category in categories if category.id in used]
    above = {plain(name) for category in real for name in (category.name, category.supercategory)}
    return {c.id: c.name or "" for c in categories if c.id in used or plain(c.name) not in above}


def read_labels(text: str, request: Request) -> Labels:
    file = decode(text, LabelFile)
    rows = file.annotations
    is_citypersons = any(label.vis_ratio is not None for label in rows)
    classes = np.array([NO_CLASS if a.category_id is None else a.category_id for a in rows], int)
    names = _category_names(file.categories, set(classes.tolist()))
    usual = "pedestrian" if is_citypersons else "person"
    categories, is_scored = choose_classes(names, classes, request, usual=usual)
    ignore = np.array([bool(label.iscrowd or label.ignore) for label in rows], bool) | ~is_scored
    ids = [image.id for image in file.images]
    return classed_labels(
        categories,
        classes,
        is_scored | is_citypersons,  # there the other categories are ignore regions
        np.array([label.image_id for label in rows], object),
        corners(xywh_of([label.bbox for label in rows])),
        ignore,
        np.array([label.vis_ratio for label in rows], float),
        images=ids,
        sizes=sizes_of(ids, file.images),
        file_names=files_of(ids, [image.file_name or image.im_name for image in file.images]),
        protocol="citypersons" if is_citypersons else "crowdhuman",
    )


def read_results(text: str) -> Detections:
    file = ResultFile(decode(text, list[Result])) if is_list(text) else decode(text, ResultFile)
    results = file.annotations
    ids, listed = [result.image_id for result in results], [image.id for image in file.images]
    # Images that are only listed need not be labelled.
    with_boxes = set(map(id_text, set(ids)))
    sizes = sizes_of(listed, file.images)
    return Detections(
        np.array(ids, object),
        corners_of([result.bbox for result in results]),
        [result.score for result in results],
        sizes={image: size for image, size in sizes.items() if id_text(image) in with_boxes},
        classes=classes_of([result.category_id for result in results]),
        class_names={category.id: category.name or "" for category in file.categories},
        file_names=files_of(listed, [image.file_name for image in file.images])
        | files_of(ids, [result.file_name for result in results]),
    )
