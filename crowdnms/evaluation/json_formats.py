"""The JSON layouts of CrowdHuman, COCO and CityPersons. Unknown keys are passed over."""

import itertools
import math
import re
from typing import Annotated, Any

import msgspec
import numpy as np

from .._arrays import Array
from .._geometry import to_xyxy
from .data import Detections, Labels, Size, id_text

Length = Annotated[float, msgspec.Meta(ge=0)]
Box = tuple[float, float, Length, Length]  # xywh
Id = int | float | str
Flag = bool | float | None


class Record(msgspec.Struct, gc=False, kw_only=True):
    pass


class Sized(Record, kw_only=True):
    width: float | None = None
    height: float | None = None


class Extra(Record):
    ignore: Flag = None


class LabelledBox(Record):
    tag: str
    fbox: Box
    vbox: tuple[float, float, float, float] | None = None
    extra: Extra | None = None


class LabelLine(Sized):
    ID: Id
    gtboxes: list[LabelledBox]


class ScoredBox(Record):
    box: Box
    score: float


class ResultLine(Sized):
    ID: Id
    dtboxes: list[ScoredBox]


class CocoImage(Sized):
    id: Id
    file_name: str | None = None
    im_name: str | None = None  # CityPersons' word for it


class CocoLabel(Record):
    image_id: Id
    bbox: Box
    category_id: int | None = None
    iscrowd: Flag = None
    ignore: Flag = None
    vis_ratio: float | None = None


class CocoCategory(Record):
    id: int
    name: str = ""


class CocoFile(Record):
    images: list[CocoImage]
    annotations: list[CocoLabel]
    categories: list[CocoCategory] = []


class CocoResult(Record):
    image_id: Id
    bbox: Box
    score: float
    category_id: int | None = None


def _decode(text: str, layout: Any, line: int | None = None) -> Any:
    try:
        return msgspec.json.decode(text, type=layout)
    except RecursionError:
        cause = "the JSON is nested too deeply"
    except msgspec.DecodeError as error:
        cause = str(error)
        if offset := re.search(r" \(byte (\d+)\)$", cause):
            data, at = text.encode(), int(offset[1])
            line = line or data.count(b"\n", 0, at) + 1
            excerpt = data[max(at - 15, 0) : at + 15].decode(errors="replace")
            cause = f"{cause[: offset.start()]} near {excerpt!r}"
        elif cause.endswith("truncated"):
            line, cause = line or text.rstrip().count("\n") + 1, "the JSON is cut off"
    raise ValueError(f"line {line}: {cause}" if line else cause)


def _decode_lines(text: str, layout: Any) -> list[Any]:
    records = []
    seen: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            records.append(_decode(line, layout, number))
            image = id_text(records[-1].ID)
            if seen.setdefault(image, number) != number:
                raise ValueError(f"line {number}: image {image!r} is also on line {seen[image]}")
    return records


def _corners(boxes: list[Box]) -> Array:
    flat = np.fromiter(itertools.chain.from_iterable(boxes), np.float64, 4 * len(boxes))
    with np.errstate(over="ignore"):  # the tables refuse what overflows
        return to_xyxy(flat.reshape(-1, 4), "xywh")


def _sizes(ids: list[Id], images: list[Any]) -> dict[Id, Size]:
    sizes = ((image.width, image.height) for image in images)
    return {key: size for key, size in zip(ids, sizes, strict=True) if None not in size}


def _visibility(box: LabelledBox) -> float:
    full = box.fbox[2] * box.fbox[3]
    return box.vbox[2] * box.vbox[3] / full if box.vbox and full else math.nan


def crowdhuman_labels(text: str) -> Labels:
    lines = _decode_lines(text, LabelLine)
    ids = [line.ID for line in lines]
    boxes = [box for line in lines for box in line.gtboxes]
    return Labels(
        np.repeat(np.array(ids, object), [len(line.gtboxes) for line in lines]),
        _corners([box.fbox for box in boxes]),
        ignore=[box.tag != "person" or bool(box.extra and box.extra.ignore) for box in boxes],
        visibility=[_visibility(box) for box in boxes],
        images=ids,
        sizes=_sizes(ids, lines),
    )


def crowdhuman_results(text: str) -> Detections:
    lines = _decode_lines(text, ResultLine)
    ids = [line.ID for line in lines]
    boxes = [box for line in lines for box in line.dtboxes]
    return Detections(
        np.repeat(np.array(ids, object), [len(line.dtboxes) for line in lines]),
        _corners([box.box for box in boxes]),
        [box.score for box in boxes],
        sizes=_sizes(ids, lines),
    )


def _choose_category(file: CocoFile, wanted: str | int | None, default: str) -> int | None:
    names: dict[int | None, str] = {label.category_id: "" for label in file.annotations}
    names.pop(None, None)
    used = list(names)
    names |= {category.id: category.name for category in file.categories}
    if wanted is None and len(names) <= 1:
        return next(iter(names), None)
    for key, name in names.items():
        if str(default if wanted is None else wanted) in (name, str(key)):
            return key
    if wanted is None and len(used) == 1:
        return used[0]
    choices = ", ".join(repr(name or key) for key, name in itertools.islice(names.items(), 20))
    raise ValueError(f"has no category {wanted or default!r}; give --category one of {choices}")


def coco_labels(text: str, wanted: str | int | None) -> Labels:
    file = _decode(text, CocoFile)
    is_citypersons = any(label.vis_ratio is not None for label in file.annotations)
    category = _choose_category(file, wanted, "pedestrian" if is_citypersons else "person")
    # In CityPersons the other categories are ignore regions; in COCO they are background.
    labels = [a for a in file.annotations if is_citypersons or a.category_id in (category, None)]
    ids = [image.id for image in file.images]
    names = {image.id: image.file_name or image.im_name for image in file.images}
    return Labels(
        np.array([label.image_id for label in labels], object),
        _corners([label.bbox for label in labels]),
        ignore=[
            bool(a.iscrowd or a.ignore) or a.category_id not in (category, None) for a in labels
        ],
        visibility=np.array([label.vis_ratio for label in labels], float),
        images=ids,
        sizes=_sizes(ids, file.images),
        file_names={image: name for image, name in names.items() if name},
        protocol="citypersons" if is_citypersons else "crowdhuman",
        category=category,
    )


def coco_results(text: str, category: int | None) -> Detections:
    results = _decode(text, list[CocoResult])
    present = sorted({result.category_id for result in results} - {None})
    if category is None and len(present) > 1:
        raise ValueError(f"holds categories {present[:20]}; give --category the id to score")
    chosen = [r for r in results if category is None or r.category_id in (category, None)]
    if results and not chosen:
        raise ValueError(f"has no result with category_id {category}, only {present[:20]}")
    return Detections(
        np.array([result.image_id for result in chosen], object),
        _corners([result.bbox for result in chosen]),
        [result.score for result in chosen],
    )
