"""Tells a file's format, and has it read. An error names the file and the place."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from .._io.files import PathLike, list_files, name_within, naming, read_text, with_suffix
from .._options import one_of
from .categories import NO_CLASS
from .detections import Detections
from .formats import candidates, citypersons, mot, voc, widerperson
from .formats.common import Request, check_sizes, read_lines
from .labels import PROTOCOLS, Labels

LABEL_FORMATS = (
    "CrowdHuman (.odgt), CityPersons (.mat or JSON), COCO (JSON), MOTChallenge (gt.txt or a folder "
    "of sequences), YOLO (data.yaml or a labels folder), Pascal VOC or WiderPerson (a folder, or "
    "a list of its images)"
)
RESULT_FORMATS = (
    "COCO results (JSON), CrowdHuman results (JSON lines), MOTChallenge results (.txt or a "
    "folder), YOLO results (a folder) or candidates (.npz)"
)
_SOUGHT = (
    "is in no known format: it has no data.yaml (YOLO), gt.txt (MOTChallenge), XML files (Pascal "
    "VOC), NAME.jpg.txt (WiderPerson), or text files with rows of class, cx, cy, w, h (YOLO)"
)
_UNKNOWN = "is in no known format. {} can be {}"
_SWAPPED = "holds {}, not {}. Are the arguments swapped? Labels come first"


def _has_key(text: str, key: str) -> bool:
    return bool(re.search(rf'"{key}"\s*:', text))


def read_labels(
    path: PathLike,
    category: str | int | None = None,
    protocol: str | None = None,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    for_training: bool = False,
) -> Labels:
    """Read CrowdHuman, CityPersons, COCO, MOTChallenge, YOLO, Pascal VOC or WiderPerson labels.

    Args:
        category: The name or id of the class to keep. By default the only one, else "person".
        protocol: What the labels are for. "coco" keeps every class, unless `category` names one.
        split: The subset to read. By default all, but "val" for a YOLO data file and WiderPerson.
        images: Where a YOLO labels folder has its images, if not in the usual place.
        for_training: Makes "train" that default.
    """
    one_of("protocol", protocol, (None, *PROTOCOLS))
    usual_split, folder = "train" if for_training else "val", Path(images) if images else None
    request = Request(category, protocol == "coco", split, usual_split, folder)
    with naming(path):
        labels = _labels(Path(path), request)
        check_sizes(labels, tolerated=0.1)  # a tracked person may have left the frame
        if category is not None:  # also for the formats that hold only people
            labels.categories.choose(category, ())
    labels.protocol = protocol or labels.protocol
    return labels


def _labels(path: Path, request: Request) -> Labels:
    if (path / "data.yaml").is_file():
        with naming("data.yaml"):
            return _labels(path / "data.yaml", request)
    if path.suffix.lower() in (".yaml", ".yml"):
        from .formats import yolo

        return yolo.read_data_file(path, request)
    path.stat()  # names what is missing
    is_widerperson = any(map(widerperson.is_label_file, path.glob("Annotations/*")))
    if request.split or (is_widerperson and any(path.glob("*.txt"))):
        subset = request.subset(_subsets(path))
        with naming(subset.relative_to(path)):
            return _labels(subset, dataclasses.replace(request, split=None))
    if path.is_dir():
        return _folder_labels(path, list_files(path), request)
    return _file_labels(path, request)


def _subsets(folder: Path) -> dict[str, Path]:
    """The lists of a set that has `Annotations`, or else the folders, by name."""
    if (folder / "Annotations").is_dir():
        lists = [*folder.glob("*"), *folder.glob("ImageSets/*"), *folder.glob("ImageSets/Main/*")]
        if lists := with_suffix(sorted(lists), ".txt"):
            return {path.stem: path for path in lists}
    home = next(filter(Path.is_dir, (folder / "Annotations", folder / "labels")), folder)
    folders = [path for path in sorted(home.glob("*")) if path.is_dir()]
    return {re.sub(r"^obj_(.+)_data$", r"\1", path.name): path for path in folders}  # Darknet's


def _folder_labels(folder: Path, files: list[Path], request: Request) -> Labels:
    if sequences := [path for path in files if path.name.lower() == "gt.txt"]:
        return mot.read_labels(folder, sequences, request)
    if annotations := with_suffix(files, ".xml"):
        return voc.read_labels(folder, annotations, request)
    if annotations := list(filter(widerperson.is_label_file, files)):
        return widerperson.read_labels(folder, annotations)
    if any(map(_may_be_yolo, with_suffix(files, ".txt"))):
        from .formats import yolo

        return yolo.read_folder(folder, request)
    others = [path for path in files if path.suffix.lower() in (".json", ".odgt", ".mat")]
    raise ValueError(_SOUGHT + (f". If {others[0]} holds the labels, name it" if others else ""))


def _may_be_yolo(path: Path) -> bool:
    """By a row, or by its folder, so that YOLO's reader can say what is wrong with the rows."""
    row = rb"(?m)^\W*\d+(\.0*)?([ \t]+[-+.,\de]+){4}"
    return "labels" in path.absolute().parts[-3:] or bool(re.search(row, path.read_bytes()))


def _listed_labels(path: Path, folder: Path, request: Request) -> Labels:
    """The images of Pascal VOC or WiderPerson that a list names. Their labels are in `folder`."""
    files = {
        re.sub(r"(\.\w+\.txt|\.xml)$", "", name_within(folder, file), flags=re.IGNORECASE): file
        for file in list_files(folder)
    }
    # VOC's list for a class says after each name whether the image shows it.
    names = [
        line if line in files else re.sub(r"\s+-?[01]$", "", line) for line in read_lines(path)
    ]
    if missing := [name for name in names if name not in files]:
        raise ValueError(f"lists {missing[0]!r}, which has no label file in {folder}")
    return _folder_labels(folder, [files[name] for name in dict.fromkeys(names)], request)


def _file_labels(path: Path, request: Request) -> Labels:
    from .formats import coco, crowdhuman

    suffix = path.suffix.lower()
    if suffix == ".mat":
        return citypersons.read_labels(path)
    if suffix == ".xml":
        return voc.read_labels(path, [path], request)
    if suffix == ".npz":
        raise ValueError(_SWAPPED.format("detections", "labels"))
    text = _text_or_unknown(path, "Labels", LABEL_FORMATS)
    if _has_key(text, "gtboxes"):  # one file may hold both labels and results
        return crowdhuman.read_labels(text)
    if re.match(r"\s*\{", text) and (_has_key(text, "images") or _has_key(text, "annotations")):
        return coco.read_labels(text, request)
    if _has_key(text, "dtboxes") or (_has_key(text, "bbox") and _has_key(text, "score")):
        raise ValueError(_SWAPPED.format("detections", "labels"))
    if path.name.lower() == "gt.txt" or mot.has_rows(text):
        return mot.read_labels(path, [path], request)
    if widerperson.is_label_file(path):
        return widerperson.read_labels(path.parent, [path])
    for home in path.absolute().parents[:3] if suffix == ".txt" else ():
        if (home / "Annotations").is_dir():
            return _listed_labels(path, home / "Annotations", request)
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
    """Read CrowdHuman, COCO, MOTChallenge or YOLO results, or .npz candidates.

    `category` keeps one class number. YOLO's boxes get their pixels once they meet the labels.
    """
    with naming(path):
        found = (_folder_detections if Path(path).is_dir() else _file_detections)(Path(path))
        if category is None or found.classes is None:
            return found
        chosen = found.take(np.isin(found.classes, (category, NO_CLASS)))
        if len(found) and not len(chosen):
            present = list(dict.fromkeys(found.class_titles()))
            raise ValueError(f"has no result with category_id {category}, only {present[:20]}")
        chosen.classes = None
        return chosen


def _folder_detections(folder: Path) -> Detections:
    texts = with_suffix(list_files(folder), ".txt")
    if sequences := [path for path in texts if path.name.lower() == "det.txt"]:
        return mot.read_results(folder, sequences)
    if any(path.name.lower() == "gt.txt" for path in texts):
        raise ValueError(_SWAPPED.format("labels", "detections"))
    if not texts:
        raise ValueError(_UNKNOWN.format("Detections", RESULT_FORMATS))
    first = next(filter(None, (path.read_bytes().strip() for path in texts)), b"")
    row = first.partition(b"\n")[0]
    if b"," in row or len(row.split()) in (9, 10):  # YOLO has six values, with spaces between
        return mot.read_results(folder, texts)
    from .formats import yolo

    return yolo.read_results(folder, texts)


def _file_detections(path: Path) -> Detections:
    from .formats import coco, crowdhuman

    suffix = path.suffix.lower()
    if suffix == ".npz":
        return candidates.read_candidates(path)
    if suffix in (".mat", ".xml", ".yaml", ".yml") or path.name.lower() == "gt.txt":
        raise ValueError(_SWAPPED.format("labels", "detections"))
    if suffix == ".txt" and not path.stat().st_size:  # as `predict` leaves it, if it finds nobody
        return mot.read_results(path, [path])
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
    if mot.has_rows(text):
        return mot.read_results(path, [path])
    raise ValueError(_UNKNOWN.format("Detections", RESULT_FORMATS))
