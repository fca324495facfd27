"""Tells a file's format, and has it read. An error names the file and the place."""

import re
from pathlib import Path

import numpy as np

from .._io.files import PathLike, list_files, naming, read_text
from .._options import one_of
from .categories import NO_CLASS
from .detections import Detections
from .formats import candidates, citypersons, mot, voc
from .formats.common import Request
from .labels import PROTOCOLS, Labels

LABEL_FORMATS = (
    "CrowdHuman (.odgt), CityPersons (.mat or JSON), COCO (JSON), MOTChallenge (gt.txt or a folder "
    "of sequences), YOLO (data.yaml or a labels folder) or Pascal VOC (a folder of XML files)"
)
RESULT_FORMATS = "COCO results (JSON), CrowdHuman results (JSON lines) or candidates (.npz)"
_UNKNOWN = "is in no known format. {} can be {}"
_SWAPPED = "holds {}, not {}. Are the arguments swapped? Labels come first"


def _has_key(text: str, key: str) -> bool:
    return bool(re.search(rf'"{key}"\s*:', text))


def read_labels(
    path: PathLike,
    category: str | int | None = None,
    protocol: str | None = None,
    *,
    split: str = "val",
    images: PathLike | None = None,
) -> Labels:
    """Read CrowdHuman, CityPersons, COCO, MOTChallenge, YOLO or Pascal VOC labels.

    Args:
        category: The name or id of the class to keep. By default the only one, else "person".
        protocol: What the labels are for. "coco" keeps every class, unless `category` names one.
        split: The entry of a YOLO data file, "val" or "train".
        images: Where a YOLO labels folder has its images, if not in the usual place.
    """
    one_of("protocol", protocol, (None, *PROTOCOLS))
    one_of("split", split, ("val", "train"))
    request = Request(category, protocol == "coco", split, Path(images) if images else None)
    with naming(path):
        labels = (_folder_labels if Path(path).is_dir() else _file_labels)(Path(path), request)
        if category is not None:  # also for the formats that hold only people
            labels.categories.choose(category, ())
    labels.protocol = protocol or labels.protocol
    return labels


def _folder_labels(folder: Path, request: Request) -> Labels:
    if (folder / "data.yaml").is_file():
        with naming("data.yaml"):
            return _file_labels(folder / "data.yaml", request)
    files = list_files(folder)
    if sequences := [path for path in files if path.name == "gt.txt"]:
        return mot.read_labels(folder, sequences)
    if annotations := [path for path in files if path.suffix.lower() == ".xml"]:
        return voc.read_labels(folder, annotations, request)
    if any(path.suffix == ".txt" for path in files):
        from .formats import yolo

        return yolo.read_folder(folder, request)
    raise ValueError(_UNKNOWN.format("Labels", LABEL_FORMATS))


def _file_labels(path: Path, request: Request) -> Labels:
    from .formats import coco, crowdhuman

    suffix = path.suffix.lower()
    if suffix == ".mat":
        return citypersons.read_labels(path)
    if suffix == ".xml":
        return voc.read_labels(path, [path], request)
    if suffix in (".yaml", ".yml"):
        from .formats import yolo

        return yolo.read_data_file(path, request)
    if suffix == ".npz":
        raise ValueError(_SWAPPED.format("detections", "labels"))
    text = _text_or_unknown(path, "Labels", LABEL_FORMATS)
    if _has_key(text, "gtboxes"):  # one file may hold both labels and results
        return crowdhuman.read_labels(text)
    if re.match(r"\s*\{", text) and (_has_key(text, "images") or _has_key(text, "annotations")):
        return coco.read_labels(text, request)
    if _has_key(text, "dtboxes") or (_has_key(text, "bbox") and _has_key(text, "score")):
        raise ValueError(_SWAPPED.format("detections", "labels"))
    if path.name == "gt.txt" or re.match(r'\s*("?[-+.\de]+"?[,; \t]+){5}"?[-\d]', text):
        return mot.read_labels(path, [path])
    raise ValueError(_UNKNOWN.format("Labels", LABEL_FORMATS))


def _text_or_unknown(path: Path, what: str, formats: str) -> str:
    try:
        text = read_text(path)
    except ValueError as error:
        raise ValueError(f"{error}, or in a known format. {what} can be {formats}") from None
    if not text.strip():
        raise ValueError("the file is empty")
    return text


def read_detections(path: PathLike, category: int | None = None) -> Detections:
    """Read CrowdHuman or COCO results, or .npz candidates. `category` keeps one class number."""
    with naming(path):
        found = _file_detections(Path(path))
        if category is None or found.classes is None:
            return found
        chosen = found.take(np.isin(found.classes, (category, NO_CLASS)))
        if len(found) and not len(chosen):
            present = list(dict.fromkeys(found.class_titles()))
            raise ValueError(f"has no result with category_id {category}, only {present[:20]}")
        chosen.classes = None
        return chosen


def _file_detections(path: Path) -> Detections:
    from .formats import coco, crowdhuman

    suffix = path.suffix.lower()
    if suffix == ".npz":
        return candidates.read_candidates(path)
    if suffix in (".mat", ".xml", ".yaml", ".yml"):
        raise ValueError(_SWAPPED.format("labels", "detections"))
    if not path.is_dir():
        text = _text_or_unknown(path, "Detections", RESULT_FORMATS)
        if _has_key(text, "dtboxes"):
            return crowdhuman.read_results(text)
        is_data_set = _has_key(text, "annotations")
        is_unscored = is_data_set and _has_key(text, "bbox") and not _has_key(text, "score")
        if is_unscored or _has_key(text, "gtboxes"):
            raise ValueError(_SWAPPED.format("labels", "detections"))
        if is_data_set or (
            re.match(r"\s*\[", text) and (_has_key(text, "image_id") or "{" not in text)
        ):
            return coco.read_results(text)
    raise ValueError(_UNKNOWN.format("Detections", RESULT_FORMATS))
