"""Candidates: an .npz file with a row for each box."""

import io
from typing import Any

import numpy as np

from ..._arrays import NUMPY, Array
from ..._io.files import PathLike
from ..._io.notices import listing, notify
from ..._io.outputs import replacing
from ..detections import ATTRIBUTES, Detections
from ..names import id_text
from ..tables import Size

_CLASS_WORDS = {
    "label", "labels", "cls", "class", "class_id", "class_ids", "category", "categories",
    "category_id", "category_ids", "pred_classes",
}  # fmt: skip


def read_candidates(path: PathLike) -> Detections:
    required = ("image_id", "boxes", "scores")
    known = (*required, "width", "height", "classes", "file_name", *ATTRIBUTES)
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            columns: dict[str, Array] = {
                name: np.asarray(archive[name]) for name in known if name in archive
            }
        except Exception as error:  # damaged archives raise a dozen unrelated types
            raise ValueError(
                f"cannot be read as an .npz file of plain arrays, and may be cut off: {error}"
            ) from None
    if missing := [name for name in required if name not in columns]:
        raise ValueError(f"has no array named {missing[0]!r}, only {archive.files}")
    if unread := [name for name in archive.files if name not in known]:
        if "classes" not in columns and (names := _CLASS_WORDS.intersection(unread)):
            raise ValueError(f"has an array {min(names)!r}; to have it read, name it 'classes'")
        notify(f"arrays of {path} that are not read: {listing(unread)}")
    sides = [columns.pop(name) for name in ("width", "height") if name in columns]
    ids, files = columns["image_id"], columns.pop("file_name", None)
    return Detections(
        **columns,
        sizes=_sizes_by_id(ids, sides) if sides else None,
        file_names=None if files is None else _files_by_id(ids, files),
    )


def _by_id(image_id: Array, columns: list[Array], what: str) -> dict[str, Any]:
    """The values that all rows of an image share."""
    ids = image_id.reshape(-1)
    if len(ids) == 1:  # one id for all boxes
        ids = ids.repeat(max(column.size for column in columns))
    if any(column.size not in (1, ids.size) for column in columns):
        raise ValueError(f"{what} must be given once, or once for each box")
    columns = [np.broadcast_to(column.reshape(-1), ids.shape) for column in columns]
    changes = np.any([column[1:] != column[:-1] for column in (ids, *columns)], axis=0)
    values: dict[str, Any] = {}
    for row in np.flatnonzero(np.r_[True, changes][: len(ids)]):
        image, value = id_text(ids[row].item()), tuple(column[row].item() for column in columns)
        if values.setdefault(image, value) != value:
            raise ValueError(f"image {image!r} has two {what}, {values[image]} and {value}")
    return values


def _files_by_id(image_id: Array, files: Array) -> dict[str, str]:
    names = _by_id(image_id, [files], "file names")
    return {image: id_text(name) for image, (name,) in names.items()}


def _sizes_by_id(image_id: Array, sides: list[Array]) -> dict[str, Size]:
    if len(sides) != 2:
        raise ValueError("width and height must both be given")
    sides = [NUMPY.convert("width and height", side).astype(float) for side in sides]
    return _by_id(image_id, sides, "sizes")


def write_candidates(path: PathLike, detections: Detections) -> None:
    """Write every column to an .npz file, with image sizes if all are known."""
    detections.check_pixels()
    ids, image = detections.ids, detections.image
    names = ("boxes", "scores", "classes", *ATTRIBUTES)
    columns = {name: getattr(detections, name) for name in names}
    columns["image_id"] = np.array(ids, str)[image]
    if detections.classes is not None and detections.class_names:
        columns["classes"] = np.array(detections.class_titles(), str)
    if detections.sizes.keys() >= set(ids):
        sizes = np.reshape([detections.sizes[each] for each in ids], (-1, 2))
        columns["width"], columns["height"] = sizes[image].T
    if detections.file_names:
        columns["file_name"] = np.array([detections.file_names.get(i, i) for i in ids], str)[image]
    contents = io.BytesIO()
    np.savez_compressed(contents, **{k: v for k, v in columns.items() if v is not None})
    with replacing(path) as file:
        file.write(contents.getbuffer())
