"""YOLO's labels and results: a text file for each image, with boxes as shares of its size."""

import collections
import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml

from ..._io.files import (
    IMAGE_SUFFIXES,
    list_files,
    list_images,
    name_within,
    naming,
    read_text,
    with_suffix,
)
from ..._io.images import image_size
from ..._io.notices import notify
from ..detections import Detections
from ..labels import Labels
from ..names import ids_of_files, match_names
from .common import (
    Request,
    choose_classes,
    classed_labels,
    corners,
    number_rows,
    read_lines,
    whole_class,
)

_NAME_LISTS = ("classes.txt", "obj.names")
_OTHER_KEYS = ("path", "names", "nc", "channels", "kpt_shape", "flip_idx", "download", "task")
_NO_SCORES = "Labels come first, and Ultralytics writes scores only with save_conf=True"
_ROTATED_BOX = 9  # values in its row: a class and four corners
_LARGEST_SHARE = 4  # a full-body box can be larger than the image, but values in pixels are larger


class DataFile(msgspec.Struct):
    path: str | None = None
    names: list[str] | dict[int, str] = []
    kpt_shape: list[int] = []
    task: str = ""
    subsets: dict[str, str | list[str]] = {}

    def class_names(self) -> dict[int, str]:
        return dict(enumerate(self.names)) if isinstance(self.names, list) else self.names


def _is_paths(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(each, str) for each in items)


def _read_data_file(path: Path) -> DataFile:
    try:
        # This loader builds only text, so a class named "no" or a folder named "007" stays so.
        contents: Any = yaml.load(read_text(path), yaml.BaseLoader)
        data = msgspec.convert(contents, DataFile, strict=False)
        data.subsets = {k: v for k, v in contents.items() if k not in _OTHER_KEYS and _is_paths(v)}
        return data
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        cause = " ".join(str(error).replace(' in "<unicode string>",', " at").split())
        raise ValueError(f"cannot be read as a YOLO data file: {cause}") from None


def _swap_folder(path: Path, old: str, new: str) -> Path:
    """`path` with its last folder called `old` renamed, if it has one."""
    parts = list(path.parts)
    if old in parts:
        parts[len(parts) - 1 - parts[::-1].index(old)] = new
    return Path(*parts)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # links stay, since labels lie beside the link


def _locate(entry: str, roots: list[Path]) -> Path:
    entry = entry.replace("\\", "/")
    # For what lies beside the data file, Roboflow writes ../ first, and CVAT data/.
    spellings = entry, entry.removeprefix("../"), entry.removeprefix("data/")
    places = [root / each for each in spellings for root in roots]
    for place in places:
        if place.exists():
            return _absolute(place)
    raise ValueError(f"names {entry!r}, but there is no {places[0]}")


def _split_images(path: Path, data: DataFile, request: Request) -> list[Path]:
    entries = request.subset(data.subsets)
    root = Path((data.path or "").replace("\\", "/"))
    # A set that was moved keeps its old `path`, so the file's own folder comes last.
    roots = [path.parent / root, *([root] if root.parts else []), path.parent]
    images = []
    for entry in [entries] if isinstance(entries, str) else entries:
        place = _locate(entry, roots)
        if place.is_dir() or place.suffix.lower() in IMAGE_SUFFIXES:
            images += list_images(place)
        else:
            with naming(entry):
                images += [_locate(line, [place.parent, *roots]) for line in read_lines(place)]
    return list(dict.fromkeys(images))


def _label_files(folders: Mapping[Path, tuple[Path, ...]]) -> dict[Path, Path]:
    """Each image's text file, from the first of its folders that has one. It may not exist."""

    @functools.cache
    def texts_in(folder: Path) -> dict[str, Path]:
        return {file.stem: file for file in with_suffix(sorted(folder.glob("*")), ".txt")}

    files = {}
    for image, own in folders.items():
        found = (texts_in(folder).get(image.stem) for folder in own)
        files[image] = next(filter(None, found), own[0] / f"{image.stem}.txt")
    return files


def _check_shares(number: int, values: list[float]) -> None:
    if (largest := max(map(abs, values))) > _LARGEST_SHARE:
        raise ValueError(f"line {number}: {largest:g} is not normalised by the image's size")


def _read_label(number: int, row: list[float], data: DataFile) -> list[float]:
    """Class, then xyxy as shares of the image."""
    kind, *values = row
    has = f"line {number}: has {len(row)} values"
    if data.kpt_shape:
        if len(values) not in (4, 4 + math.prod(data.kpt_shape)):
            raise ValueError(f"{has}, not a class, a box and a kpt_shape of {data.kpt_shape}")
        values = values[:4]
    if not math.isfinite(sum(values)):
        values = [math.nan] * 4
    has_visibilities = len(values) % 3 == 1 and 2 in values[6::3]
    if len(values) == 4:
        box = corners(values, "cxcywh")[0].tolist()
    elif len(values) >= 6 and len(values) % 2 == 0 and not has_visibilities:
        box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        hint = "Are these detections?" if len(values) == 5 else "Poses need kpt_shape in data.yaml"
        raise ValueError(f"{has}, not a class and a box (cx, cy, w, h) or an outline. {hint}")
    kind = whole_class(number, kind)
    _check_shares(number, values)
    return [kind, *box]


def _sizes(images: dict[str, Path]) -> dict[str, tuple[int, int]]:
    """Of the images that can be read."""
    sizes, faults = {}, []
    for image, path in images.items():
        try:
            sizes[image] = image_size(path)
        except ValueError as error:
            faults.append(str(error))
    if len(faults) > len(sizes):
        raise ValueError(f"{faults[0]}. Most of the images are unreadable")
    for fault in faults:
        notify(f"left out with its labels: {fault}")
    return sizes


def _read_set(label_files: dict[Path, Path], data: DataFile, request: Request) -> Labels:
    """Read each image's label file."""
    if not any(file.is_file() for file in label_files.values()):
        example = f", such as {next(iter(label_files.values()))}" if label_files else ""
        raise ValueError(f"found {len(label_files)} images, but no label file for any{example}")
    images = ids_of_files(list(label_files))
    sizes = _sizes(images)
    images = {image: images[image] for image in sizes}
    tables, lengths = [], collections.Counter[int]()
    for image, path in images.items():
        file = label_files[path]
        with naming(file):
            rows = list(number_rows(read_text(file))) if file.is_file() else []
            table = np.reshape([_read_label(*row, data) for row in rows], (-1, 5))
        lengths.update(len(values) for _, values in rows if len(values) > 5)
        tables.append(table * [1, *sizes[image], *sizes[image]])
    # Poses all have one length, which outlines seldom do.
    are_alike = len(lengths) == 1 and lengths.total() > 1 and _ROTATED_BOX not in lengths
    if are_alike and not data.kpt_shape and data.task != "segment":
        raise ValueError(
            f"rows of {min(lengths)} values may be poses or outlines. In a data.yaml beside the "
            "labels, give kpt_shape for poses, or 'task: segment' for outlines"
        )
    table = np.concatenate(tables)
    classes = table[:, 0].astype(np.int64)
    categories, is_scored = choose_classes(data.class_names(), classes, request)
    # Two folders up tells train/images from valid/images, and images/train from images/val.
    root = Path(os.path.commonpath([path.parent for path in label_files]))
    root = root.parent.parent if "images" in root.parts[-2:] else root.parent
    return classed_labels(
        categories,
        classes,
        is_scored,
        np.repeat(np.array(list(images), object), [len(each) for each in tables]),
        table[:, 1:],
        images=images,
        sizes=sizes,
        file_names={image: path.relative_to(root).as_posix() for image, path in images.items()},
    )


def read_data_file(path: Path, request: Request) -> Labels:
    data = _read_data_file(path)
    images = _split_images(path, data, request)
    folders = {
        image: (_swap_folder(image.parent, "images", "labels"), image.parent) for image in images
    }
    return _read_set(_label_files(folders), data, request)


def _data_near(folder: Path) -> DataFile:
    """The class names of a labels folder, from a file in it or just above."""
    for place in (folder, *folder.parents[:2]):
        for file in (place / name for name in (*_NAME_LISTS, "data.yaml", "dataset.yaml")):
            if file.is_file():
                with naming(file):
                    if file.suffix == ".yaml":
                        return _read_data_file(file)
                    return DataFile(names=[n.strip() for n in read_text(file).strip().split("\n")])
    return DataFile()


def read_folder(folder: Path, request: Request) -> Labels:
    folder = _absolute(folder)
    if (folder / "labels").is_dir():
        folder /= "labels"
    places = [_swap_folder(folder, "labels", "images"), folder, request.images]
    for place in (_absolute(each) for each in places if each and each.is_dir()):
        if images := list_images(place):
            break
    else:
        raise ValueError(
            "YOLO labels take their sizes from the images, and none lie beside them or in a "
            "matching 'images' folder; give --images FOLDER"
        )
    texts = [f for f in with_suffix(list_files(folder), ".txt") if f.name not in _NAME_LISTS]
    label_files = _label_files(
        {path: (folder / path.parent.relative_to(place),) for path in images}
    )
    if set(label_files.values()).isdisjoint(texts):  # laid out otherwise, so go by the stems
        stem, times = collections.Counter(path.stem for path in images).most_common(1)[0]
        if times > 1:
            raise ValueError(f"{place} is not laid out like the labels, and has {stem!r} twice")
        names = [name_within(folder, file.with_suffix("")) for file in texts]
        for path, fits in zip(images, match_names([p.name for p in images], names), strict=True):
            if len(fits) > 1:
                raise ValueError(f"{path} could have {texts[fits[0]]} or {texts[fits[1]]}")
            label_files[path] = texts[fits[0]] if fits else label_files[path]
    labels = _read_set(label_files, _data_near(folder), request)
    if strays := sorted(set(texts) - set(label_files.values())):
        notify(f"label files left out for want of an image: {len(strays):,}, such as {strays[0]}")
    return labels


def read_results(folder: Path, paths: list[Path]) -> Detections:
    """Rows of class, cx, cy, w, h and score. Only the labels know the sizes of the images."""
    image_ids, rows = [], []
    for image, path in ids_of_files([p for p in paths if p.name not in _NAME_LISTS]).items():
        with naming(path.relative_to(folder)):
            for number, values in number_rows(read_text(path)):
                if len(values) != 6:
                    hint = _NO_SCORES if len(values) == 5 else "Only plain boxes are read"
                    raise ValueError(
                        f"line {number}: has {len(values)} values, not class, cx, cy, w, h and "
                        f"score. {hint}"
                    )
                if not 0 <= values[5] <= 1:
                    raise ValueError(f"line {number}: {values[5]:g} is no score. {_NO_SCORES}")
                whole_class(number, values[0])
                _check_shares(number, values[1:5])
                rows.append(values)
                image_ids.append(image)
    table = np.reshape(rows, (-1, 6))
    boxes = corners(table[:, 1:5], "cxcywh")
    found = Detections(np.array(image_ids, object), boxes, table[:, 5], classes=table[:, 0])
    found.are_shares = True
    return found
