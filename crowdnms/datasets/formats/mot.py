"""MOTChallenge's labels: a `gt.txt` for each sequence, with a row for each object in a frame."""

import configparser
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._arrays import Array
from ..._io.files import IMAGE_SUFFIXES, list_files, naming, read_text
from ..._io.notices import notify
from ..labels import Labels
from ..names import MOT_FRAMES
from ..tables import Size
from .common import corners, number_rows

_PEDESTRIAN = (1, -1)  # tools that know no classes write -1
_OTHER_PEOPLE = (2, 7, 8, 12, 13)  # on a vehicle, static, distractor, reflection, crowd
_THINGS = (3, 4, 5, 6, 9, 10, 11)  # vehicles and occluders
_MOST_FRAMES = 10**6


class _Sequence(NamedTuple):
    folder: Path | None
    files: list[str]  # of frames 1..N, from the sequence's folder
    size: Size | None
    table: Array  # frame, id, x, y, w, h, flag, class, visibility


def _read_table(path: Path) -> Array:
    rows: list[list[float]] = []
    width = 0
    for number, values in number_rows(read_text(path)):
        width = width or len(values)
        if len(values) != width or not 6 <= width <= 10:
            expected = (
                f"{width}, as on the first" if rows else "6 to 10 (frame, id, x, y, w, h, ...)"
            )
            raise ValueError(f"line {number}: has {len(values)} values, not {expected}")
        given = values[:7] if width == 10 else values  # MOT15 ends in world coordinates
        rows.append(given + [1, 1, np.nan][len(given) - 6 :])
        frame, flag, kind = rows[-1][0], *rows[-1][6:8]
        if not (frame.is_integer() and 1 <= frame <= _MOST_FRAMES):
            raise ValueError(f"line {number}: frames count from 1, but this is frame {frame:g}")
        if flag not in (0, 1):
            raise ValueError(
                f"line {number}: the flag is {flag:g}, not 0 or 1. Are these detections?"
            )
        if kind not in _PEDESTRIAN + _OTHER_PEOPLE + _THINGS:
            raise ValueError(f"line {number}: MOTChallenge has no class {kind:g}")
    return np.reshape(rows, (-1, 9))


def _read_info(path: Path) -> tuple[str, str, int | None, Size | None]:
    """The frames' folder, suffix, number and size, as far as `seqinfo.ini` gives them."""
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    with naming(path.name):
        try:
            lines = read_text(path).split("\n") if path.is_file() else []
            parser.read_string("\n".join(line.strip() for line in lines), path.name)
        except configparser.Error as error:
            raise ValueError(" ".join(str(error).split())) from None
        info = {k: v.strip("\"'") for part in parser.values() for k, v in part.items()}
        numbers = {}
        for key in ("seqLength", "imWidth", "imHeight"):
            if text := info.get(key.lower()):
                if not (text.isdecimal() and 1 <= int(text) <= _MOST_FRAMES):
                    raise ValueError(f"{key} must be a whole number above 0, got {text!r}")
                numbers[key] = int(text)
    has_size = {"imWidth", "imHeight"} <= numbers.keys()
    size = (numbers["imWidth"], numbers["imHeight"]) if has_size else None
    return info.get("imdir", MOT_FRAMES), info.get("imext", ".jpg"), numbers.get("seqLength"), size


def _read_sequence(path: Path) -> _Sequence:
    table, home = _read_table(path), path.absolute().parent
    folder = home.parent if home.name == "gt" else home
    frames, suffix, length, size = _read_info(folder / "seqinfo.ini")
    last = int(table[:, 0].max(initial=0))
    if length and last > length:
        raise ValueError(f"has frame {last}, but seqinfo.ini gives {length} frames")
    images = [each for each in list_files(folder / frames) if each.suffix.lower() in IMAGE_SUFFIXES]
    present = {int(each.stem): each.name for each in images if each.stem.isdecimal()}
    last = length or max(last, min(max(present, default=0), len(present)))
    if (labelled := len(np.unique(table[:, 0]))) < 0.9 * last:
        notify(f"{path} labels {labelled:,} of {last:,} frames; the others count as empty")
    files = [f"{frames}/{present.get(n, f'{n:06d}{suffix}')}" for n in range(1, last + 1)]
    return _Sequence(folder if home.name == "gt" or size else None, files, size, table)


def read_labels(source: Path, paths: list[Path]) -> Labels:
    """Read the `gt.txt` files at `paths`, which are `source` or lie below it."""
    image_ids, tables, ids = [], [], []
    sizes: dict[str, Size] = {}
    file_names: dict[str, str] = {}
    for path in paths:
        if path == source:
            sequence = _read_sequence(path)
        else:
            with naming(path.relative_to(source)):
                sequence = _read_sequence(path)
        name = (sequence.folder or path.parent).resolve().name
        prefix = f"{name}/" if len(paths) > 1 else ""
        own = [prefix + Path(file).stem for file in sequence.files]
        ids += own
        sizes |= dict.fromkeys(own, sequence.size) if sequence.size else {}
        if sequence.folder:
            file_names |= {i: f"{name}/{file}" for i, file in zip(own, sequence.files, strict=True)}
        tables.append(sequence.table[~np.isin(sequence.table[:, 7], _THINGS)])
        image_ids.append(np.array(own, object)[tables[-1][:, 0].astype(int) - 1])
    table = np.concatenate(tables)
    return Labels(
        np.concatenate(image_ids),
        corners(table[:, 2:6] - [1, 1, 0, 0]),
        ignore=(table[:, 6] == 0) | ~np.isin(table[:, 7], _PEDESTRIAN),
        visibility=np.where(table[:, 8] < 0, np.nan, table[:, 8]),
        images=ids,
        sizes=sizes,
        file_names=file_names,
    )
