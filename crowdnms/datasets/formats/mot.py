"""MOTChallenge's labels and results: a text file for each sequence, with a row for each box."""

import configparser
import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..._arrays import Array
from ..._io.files import IMAGE_SUFFIXES, list_files, naming, read_text
from ..._io.notices import notify
from ..categories import NO_CLASS, plain
from ..detections import Detections
from ..labels import Labels
from ..names import MOT_FRAMES
from ..tables import Size
from .common import Request, choose_classes, classed_labels, corners, number_rows, read_lines

_PEDESTRIAN = (1, -1)  # tools that know no classes write -1
_OTHER_PEOPLE = {
    2: "person on vehicle", 7: "static person", 8: "distractor", 12: "reflection", 13: "crowd",
}  # fmt: skip
_THINGS = (3, 4, 5, 6, 9, 10, 11)  # vehicles and occluders
_MOST_FRAMES = 10**6
# Only names that say that the columns are in the usual order.
_HEADER = re.compile(
    r"""\A\W* frame\w* \W+ \w*id \W+ (bb(ox)?_?)? (left|x|x1|xmin) \W+ (bb(ox)?_?)? (top|y|y1|ymin)
    \W+ (bb(ox)?_?)? w(idth)? \W+ (bb(ox)?_?)? h(eight)?
    ([^\w\n]+ (conf|score|flag|mark)\w* ([^\w\n]+ (class\w*|cls|label|x)\b .*)? )? [^\w\n]* $""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)


class _Sequence(NamedTuple):
    folder: Path | None
    files: list[str]  # of frames 1..N, from the sequence's folder
    size: Size | None
    table: Array  # frame, id, x, y, w, h, flag, class, visibility
    names: list[str]  # of classes 1..N, where they are not MOTChallenge's


def has_rows(text: str) -> bool:
    """Only the frame need be a number, so that the reader can name a bad value."""
    first_row = r'\s*"?[-+]?\d[-+.\deE]*"?([,; \t]+[^\s,;]+){5}'
    return bool(_HEADER.match(text) or re.match(first_row, text))


def _read_rows(path: Path, least: int) -> tuple[Array, Array]:
    """Each row's line number, and its `least` to ten values."""
    text = _HEADER.sub(lambda header: "\n" * header[0].count("\n"), read_text(path))
    rows = dict(number_rows(text))
    width = len(next(iter(rows.values()), range(least)))
    for number, values in rows.items():
        if not least <= width <= 10:
            expected = f"{least} to 10 (frame, id, x, y, w, h, ...)"
            raise ValueError(f"line {number}: has {width} values, not {expected}")
        if len(values) != width:
            raise ValueError(
                f"line {number}: has {len(values)} values, not {width}, as on the first"
            )
        if not ((frame := values[0]).is_integer() and 1 <= frame <= _MOST_FRAMES):
            raise ValueError(f"line {number}: frames count from 1, but this is frame {frame:g}")
    return np.array(list(rows)), np.reshape(list(rows.values()), (-1, width))


def _may_have_classes(table: Array) -> bool:
    """In the eighth column. MOT15 has a place in the world from there on, or -1."""
    rest = table[:, 7:]
    return bool((rest == np.floor(rest)).all() and (rest[:, :1] >= 0).any())


def _boxes(table: Array) -> Array:
    return corners(table[:, 2:6] - [1, 1, 0, 0])  # pixels count from 1


def _read_table(path: Path) -> tuple[Array, list[str]]:
    """Nine columns, and the names of classes 1..N if they are not MOTChallenge's."""
    lines, given = _read_rows(path, least=6)
    listed = path.with_name("labels.txt")
    has_names = _may_have_classes(given[:, :8]) and listed.is_file() and listed != path
    names = [plain(name) for name in read_lines(listed)] if has_names else []
    if given.shape[1] == 10:
        is_constant = np.ptp(given[:, 7]) == 0 and given[0, 7] <= 1  # a filler
        if _may_have_classes(given) and not is_constant and not names:
            raise ValueError(
                "has ten columns, like MOT15, but the eighth looks like a class, as in VisDrone. "
                "Name classes 1, 2, ... in a labels.txt beside it, one on each line"
            )
        given = given[:, : 8 if names else 7]
    table = np.tile([0, 0, 0, 0, 0, 0, 1, 1, np.nan], (len(given), 1))
    table[:, : given.shape[1]] = given
    flags, kinds = table[:, 6], table[:, 7]
    if (bad := ~np.isin(flags, (0, 1))).any():
        found = f"line {lines[bad][0]}: the flag is {flags[bad][0]:g}"
        raise ValueError(f"{found}, not 0 or 1. Are these detections?")
    is_known = np.isin(kinds, (*_PEDESTRIAN, *_OTHER_PEOPLE, *_THINGS))
    if names:  # VisDrone's ignore regions have flag and class 0
        is_known = np.isin(kinds, range(1, len(names) + 1)) | ((flags == 0) & (kinds == 0))
    if (bad := ~is_known).any():
        owner = "labels.txt" if names else "MOTChallenge"
        raise ValueError(f"line {lines[bad][0]}: {owner} has no class {kinds[bad][0]:g}")
    return table, names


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
    (table, names), home = _read_table(path), path.absolute().parent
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
    return _Sequence(folder if home.name == "gt" or size else None, files, size, table, names)


def _naming_within(source: Path, path: Path) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if path == source else naming(path.relative_to(source))


def _classify(sequence: _Sequence, numbers: dict[str, int]) -> tuple[Array, Array, Array]:
    """The rows that matter, their classes, and which are ignore regions. Adds to `numbers`."""
    table = sequence.table
    if not sequence.names:
        table = table[~np.isin(table[:, 7], _THINGS)]
        is_other = ~np.isin(table[:, 7], _PEDESTRIAN)
        return table, np.full(len(table), NO_CLASS), is_other | (table[:, 6] == 0)
    own = [
        NO_CLASS
        if name.replace("_", " ") in _OTHER_PEOPLE.values()
        else numbers.setdefault(name, len(numbers) + 1)
        for name in sequence.names
    ]
    classes = np.array([NO_CLASS, *own])[table[:, 7].astype(int)]
    return table, classes, (classes == NO_CLASS) | (table[:, 6] == 0)


def read_labels(source: Path, paths: list[Path], request: Request) -> Labels:
    """Read the `gt.txt` files at `paths`, which are `source` or lie below it."""
    parts, ids = [], []
    numbers: dict[str, int] = {}
    sizes: dict[str, Size] = {}
    file_names: dict[str, str] = {}
    for path in paths:
        with _naming_within(source, path):
            sequence = _read_sequence(path)
        name = (sequence.folder or path.parent).resolve().name
        prefix = f"{name}/" if len(paths) > 1 else ""
        own = [prefix + Path(file).stem for file in sequence.files]
        ids += own
        sizes |= dict.fromkeys(own, sequence.size) if sequence.size else {}
        if sequence.folder:
            file_names |= {i: f"{name}/{file}" for i, file in zip(own, sequence.files, strict=True)}
        table, classes, ignore = _classify(sequence, numbers)
        parts.append((np.array(own, object)[table[:, 0].astype(int) - 1], table, classes, ignore))
    image_ids, table, classes, ignore = map(np.concatenate, zip(*parts, strict=True))
    names = {number: name for name, number in numbers.items()}
    usual = "pedestrian" if "pedestrian" in numbers and "person" not in numbers else "person"
    categories, is_scored = choose_classes(names, classes, request, usual=usual)
    visibility = np.where(table[:, 8] < 0, np.nan, table[:, 8])
    columns = image_ids, _boxes(table), ignore, visibility
    return classed_labels(
        categories, classes, is_scored, *columns, images=ids, sizes=sizes, file_names=file_names
    )


def read_results(source: Path, paths: list[Path]) -> Detections:
    """Read `det.txt` or a tracker's files at `paths`, which are `source` or lie below it."""
    image_ids, tables, classes = [], [], []
    for path in paths:
        with _naming_within(source, path):
            _, table = _read_rows(path, least=7)
        name = path.absolute().parent.parent.name if path.parent.name == "det" else path.stem
        prefix = f"{name}/" if len(paths) > 1 else ""
        image_ids += [f"{prefix}{frame:06.0f}" for frame in table[:, 0]]
        tables.append(table[:, :7])
        classes.append(table[:, 7] if _may_have_classes(table) else np.full(len(table), -1))
    table, kinds = np.concatenate(tables), np.concatenate(classes)
    labels = np.where(kinds < 0, NO_CLASS, kinds.astype(int)) if (kinds >= 0).any() else None
    return Detections(np.array(image_ids, object), _boxes(table), table[:, 6], classes=labels)
