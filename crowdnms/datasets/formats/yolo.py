"""YOLO's labels: a text file for each image, with boxes as shares of the image's size."""

import math
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml

from ..._io.files import list_files, list_images, naming, read_text
from ..._io.images import image_size
from ..._io.notices import notify
from ..labels import Labels
from ..names import ids_of_files
from .common import Request, choose_classes, classed_labels, corners, number_rows

_NAME_LISTS = ("classes.txt", "obj.names")
_LARGEST_SHARE = 4  # a full-body box can be larger than the image, but values in pixels are larger


class DataFile(msgspec.Struct):
    path: str | None = None
    train: str | list[str] | None = None
    val: str | list[str] | None = None
    names: list[str] | dict[int, str] = []
    kpt_shape: list[int] = []

    def class_names(self) -> dict[int, str]:
        return dict(enumerate(self.names)) if isinstance(self.names, list) else self.names


def _read_data_file(path: Path) -> DataFile:
    try:
        # This loader builds only text, so a class named "no" or a folder named "007" stays so.
        contents: Any = yaml.load(read_text(path), yaml.BaseLoader)
        return msgspec.convert(contents, DataFile, strict=False)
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
    # Roboflow writes ../valid/images for a folder beside the data file.
    places = [root / each for each in (entry, entry.removeprefix("../")) for root in roots]
    for place in places:
        if place.exists():
            return _absolute(place)
    raise ValueError(f"names {entry!r}, but there is no {places[0]}")


def _split_images(path: Path, data: DataFile, split: str) -> list[Path]:
    entries = getattr(data, split)
    if not entries:
        raise ValueError(f"has no {split!r} entry that names the images")
    root = Path((data.path or "").replace("\\", "/"))
    # A set that was moved keeps its old `path`, so the file's own folder comes last.
    roots = [path.parent / root, *([root] if root.parts else []), path.parent]
    images = []
    for entry in [entries] if isinstance(entries, str) else entries:
        place = _locate(entry, roots)
        if place.is_dir():
            images += list_images(place)
        else:
            with naming(entry):
                lines = filter(None, map(str.strip, read_text(place).split("\n")))
                images += [_locate(line, [place.parent, *roots]) for line in lines]
    return list(dict.fromkeys(images))


def _label_file(image: Path) -> Path:
    usual = _swap_folder(image.parent, "images", "labels") / f"{image.stem}.txt"
    return usual if usual.exists() else image.with_suffix(".txt")


def _read_rows(path: Path, data: DataFile) -> list[list[float]]:
    """Class, then xyxy as shares of the image."""
    rows = []
    for number, (kind, *values) in number_rows(read_text(path)):
        if data.kpt_shape and len(values) == 4 + math.prod(data.kpt_shape):
            values = values[:4]
        if not math.isfinite(sum(values)):
            values = [math.nan] * 4
        if len(values) == 4:
            box = corners(values, "cxcywh")[0].tolist()
        elif len(values) >= 6 and len(values) % 2 == 0:  # an outline
            box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
        else:
            raise ValueError(
                f"line {number}: has {len(values) + 1} values, not a class and a box "
                "(cx, cy, w, h) or an outline"
            )
        if not (kind.is_integer() and 0 <= kind < 2**31):
            raise ValueError(f"line {number}: the class must be a whole number, got {kind:g}")
        if (largest := max(map(abs, values))) > _LARGEST_SHARE:
            raise ValueError(f"line {number}: {largest:g} is not normalised by the image's size")
        rows.append([kind, *box])
    return rows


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
    tables = []
    for image, path in images.items():
        file = label_files[path]
        with naming(file):
            table = np.reshape(_read_rows(file, data) if file.is_file() else [], (-1, 5))
        tables.append(table * [1, *sizes[image], *sizes[image]])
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
    images = _split_images(path, data, request.split)
    return _read_set({image: _label_file(image) for image in images}, data, request)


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
    label_files = {path: (folder / path.relative_to(place)).with_suffix(".txt") for path in images}
    labels = _read_set(label_files, _data_near(folder), request)
    texts = {file for file in list_files(folder) if file.suffix == ".txt"}
    if strays := sorted(f for f in texts - set(label_files.values()) if f.name not in _NAME_LISTS):
        notify(f"label files left out for want of an image: {len(strays):,}, such as {strays[0]}")
    return labels
