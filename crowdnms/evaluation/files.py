"""Reads and writes label, result and candidate files. An error names the file and the place."""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._arrays import NUMPY
from .._geometry import to_xywh, to_xyxy
from .data import ATTRIBUTES, Detections, Labels, Size, id_text

PathLike = str | os.PathLike[str]
_SWAPPED = "holds {}, not {}. Are the arguments swapped? Labels come first"


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put the file's name before a complaint about its contents."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device must stay one
        with open(path, "wb") as file:
            yield file
        return
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _layout(path: PathLike, hoped_for: str) -> tuple[str, str]:
    """The file's layout, named by its suffix or by the key that marks it, and its text if any."""
    suffix = Path(path).suffix.lower()
    if suffix in (".mat", ".npz"):
        return suffix, ""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8; save the file as UTF-8 JSON") from None
    if re.match(r"\s*\[", text):
        return "list", text
    if f'"{hoped_for}"' in text:  # one file may hold both labels and results
        return hoped_for, text
    if marker := re.search(r'"(gtboxes|dtboxes|annotations|images)"\s*:', text):
        return marker[1], text
    if not text.strip():
        raise ValueError("the file is empty")
    raise ValueError("found no 'gtboxes', 'dtboxes' or 'annotations' key and no list of results")


def read_labels(path: PathLike, category: str | int | None = None) -> Labels:
    """Read CrowdHuman (.odgt), CityPersons (.mat or JSON) or COCO labels.

    `category` is the name or id of a COCO category. By default it is the only one, else "person".
    """
    from . import json_formats

    with naming(path):
        layout, text = _layout(path, "gtboxes")
        if layout in ("annotations", "images"):
            return json_formats.coco_labels(text, category)
        if layout not in (".mat", "gtboxes"):
            raise ValueError(_SWAPPED.format("detections", "labels"))
        return _mat_labels(path) if layout == ".mat" else json_formats.crowdhuman_labels(text)


def read_detections(path: PathLike, category: int | None = None) -> Detections:
    """Read CrowdHuman or COCO results, or .npz candidates. `category` filters COCO results."""
    from . import json_formats

    with naming(path):
        layout, text = _layout(path, "dtboxes")
        if layout == "list":
            return json_formats.coco_results(text, category)
        if layout not in (".npz", "dtboxes"):
            raise ValueError(_SWAPPED.format("labels", "detections"))
        return _candidates(path) if layout == ".npz" else json_formats.crowdhuman_results(text)


_MAT_TO_JSON = """
import json, sys, scipy.io
contents = scipy.io.loadmat(sys.stdin.buffer, simplify_cells=True)
cells = contents.get("anno_val_aligned", contents.get("anno_train_aligned"))
json.dump(cells, sys.stdout, default=lambda array: array.tolist())
"""


def _mat_labels(path: PathLike) -> Labels:
    import scipy  # noqa: F401  its absence is not the file's fault

    # In a process of its own, because a damaged file can crash SciPy's reader.
    with open(path, "rb") as file:
        reader = subprocess.run(
            [sys.executable, "-Pc", _MAT_TO_JSON], stdin=file, capture_output=True
        )
    if reader.returncode:
        cause = reader.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"cannot be read as a MATLAB file, and may be cut off. {cause}")
    cells = json.loads(reader.stdout)
    if cells is None:
        raise ValueError("found neither anno_val_aligned nor anno_train_aligned")
    tables, file_names = [np.zeros((0, 10))], {}
    for number, cell in enumerate([cells] if isinstance(cells, dict) else cells, 1):
        if not isinstance(cell, dict) or not {"cityname", "im_name", "bbs"} <= cell.keys():
            raise ValueError(f"image {number} lacks cityname, im_name or bbs")
        table = np.asarray(cell["bbs"], np.float64)
        if table.size and table.shape[-1:] != (10,):
            raise ValueError(f"image {number}: bbs must have 10 columns, got {list(table.shape)}")
        tables.append(table.reshape(-1, 10))
        file_names[number] = f"{cell['cityname']}/{cell['im_name']}"
    rows = np.concatenate(tables)
    return Labels(
        np.repeat(np.arange(len(tables)), [len(table) for table in tables]),
        to_xyxy(rows[:, 1:5], "xywh"),
        ignore=rows[:, 0] != 1,
        visibility=rows[:, 8] * rows[:, 9] / np.maximum(rows[:, 3] * rows[:, 4], 1e-12),
        images=file_names,
        file_names=file_names,
        protocol="citypersons",
        category=1,
    )


def _candidates(path: PathLike) -> Detections:
    required = ("image_id", "boxes", "scores")
    known = (*required, "width", "height", *ATTRIBUTES)
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            columns = {name: np.asarray(archive[name]) for name in known if name in archive}
        except Exception as error:  # damaged archives raise a dozen unrelated types
            raise ValueError(
                f"cannot be read as an .npz file of plain arrays, and may be cut off: {error}"
            ) from None
    if missing := [name for name in required if name not in columns]:
        raise ValueError(f"has no array named {missing[0]!r}, only {archive.files}")
    sides = [columns.pop(name) for name in ("width", "height") if name in columns]
    return Detections(**columns, sizes=_sizes_by_id(columns["image_id"], sides) if sides else None)


def _sizes_by_id(image_id: Any, sides: list[Any]) -> dict[Any, Size]:
    ids = image_id.reshape(-1)
    if len(ids) == 1:  # one id for all boxes
        ids = ids.repeat(sides[0].size)
    sides = [NUMPY.convert("width and height", side) for side in sides]
    if len(sides) != 2 or any(side.size not in (1, ids.size) for side in sides):
        raise ValueError("width and height must both be given, as one number or one for each box")
    width, height = (np.broadcast_to(side.reshape(-1), ids.shape).astype(float) for side in sides)
    changes = (ids[1:] != ids[:-1]) | (width[1:] != width[:-1]) | (height[1:] != height[:-1])
    sizes: dict[Any, Size] = {}
    for row in np.flatnonzero(np.r_[True, changes][: len(ids)]):
        image, size = id_text(ids[row].item()), (float(width[row]), float(height[row]))
        if sizes.setdefault(image, size) != size:
            raise ValueError(f"image {image!r} has two sizes, {sizes[image]} and {size}")
    return sizes


def write_candidates(path: PathLike, detections: Detections) -> None:
    """Write every column to an .npz file, with image sizes if all are known."""
    columns = {name: getattr(detections, name) for name in ("boxes", "scores", *ATTRIBUTES)}
    columns["image_id"] = np.array(detections.ids, str)[detections.image]
    if detections.sizes.keys() >= set(detections.ids):
        sizes = np.reshape([detections.sizes[image] for image in detections.ids], (-1, 2))
        columns["width"], columns["height"] = sizes[detections.image].T
    with replacing(path) as file:
        np.savez_compressed(file, **{k: v for k, v in columns.items() if v is not None})


def write_results(path: PathLike, detections: Detections, category: int | None = None) -> None:
    """Write a COCO result list to a .json path, and CrowdHuman result lines to any other."""
    boxes = to_xywh(detections.boxes.astype(float)).round(4).tolist()
    scores = detections.scores.tolist()
    images = zip(detections.ids, detections.rows_by_image(), strict=True)

    def size_of(image: str) -> dict[str, float]:
        return dict(zip(("width", "height"), detections.sizes.get(image, ()), strict=False))

    if Path(path).suffix.lower() == ".json":
        records = []
        for image, rows in images:
            is_number = re.fullmatch("0|[1-9][0-9]{0,17}", image)
            shared = {"image_id": int(image) if is_number else image}
            shared |= {} if category is None else {"category_id": category}
            records += [shared | {"bbox": boxes[row], "score": scores[row]} for row in rows]
        lines = [json.dumps(records)]
    else:
        lines = []
        for image, rows in images:
            found = [{"box": boxes[row], "score": scores[row]} for row in rows]
            lines.append(json.dumps({"ID": image, **size_of(image), "dtboxes": found}))
    with replacing(path) as file:
        file.write("".join(line + "\n" for line in lines).encode())
