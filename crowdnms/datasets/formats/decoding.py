"""JSON into typed records. Unknown keys are passed over, and numbers may be in quotes."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from ..._arrays import Array
from ..tables import Size
from .common import corners

Box = tuple[float, float, float, float]  # xywh
LabelBox = tuple[float | None, ...] | None  # one that is not four numbers costs only its label
Id = int | float | str
Flag = bool | float | None
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*"|(NaN|-?Infinity)')


class Record(msgspec.Struct, gc=False, kw_only=True):
    pass


class Image(Record, kw_only=True):
    width: float | None = None
    height: float | None = None
    file_name: str | None = None


def decode(text: str, layout: Any, line: int | None = None) -> Any:
    if "NaN" in text or "Infinity" in text:  # Python writes them, though JSON has neither
        text = _STRING_OR_CONSTANT.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], text)
    try:
        return msgspec.json.decode(text, type=layout, strict=False)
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


def is_list(text: str) -> bool:
    return bool(re.match(r"\s*\[", text))


def corners_of(boxes: Sequence[Box]) -> Array:
    return corners(np.fromiter(itertools.chain.from_iterable(boxes), np.float64, 4 * len(boxes)))


def xywh_of(boxes: Sequence[LabelBox]) -> Array:
    """NaN for what is no box."""
    whole = (box if box and len(box) == 4 else (None,) * 4 for box in boxes)
    values = np.fromiter(itertools.chain.from_iterable(whole), np.float64, 4 * len(boxes))
    return values.reshape(-1, 4)


def sizes_of(ids: Iterable[Id], images: Iterable[Any]) -> dict[Id, Size]:
    sizes = ((image.width, image.height) for image in images)
    return {key: size for key, size in zip(ids, sizes, strict=True) if None not in size}


def files_of(ids: Iterable[Id], names: Iterable[str | None]) -> dict[Id, str]:
    files: dict[Id, str] = {}
    for image, name in zip(ids, names, strict=True):
        if name and files.setdefault(image, name) != name:
            raise ValueError(f"image {image!r} has two file names, {files[image]!r} and {name!r}")
    return files


def classes_of(values: list[Any]) -> Array:
    return None if values.count(None) == len(values) else np.array(values, object)
