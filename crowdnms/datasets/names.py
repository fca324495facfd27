"""Decides which image an id or a file name means."""

import collections
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from .._io.files import IMAGE_SUFFIXES

_NAMED_SUFFIXES = IMAGE_SUFFIXES | {".dng", ".heic", ".heif"}
MOT_FRAMES = "img1"  # every MOTChallenge sequence has this folder, so it tells none apart
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio puts it before a file's name


def id_text(image_id: Any) -> str:
    """Ids are compared as text, so 7, 7.0 and "7" are one image."""
    if isinstance(image_id, float) and image_id.is_integer():
        return str(int(image_id))
    return image_id.decode() if isinstance(image_id, bytes) else str(image_id)


def ids_of_files(paths: Sequence[Path]) -> dict[str, Path]:
    """Each file under its stem or, if stems repeat, under its folders and its stem."""
    ids = [path.stem for path in paths]
    if len(set(ids)) < len(ids):
        folders = [path.absolute().parent for path in paths]
        root = os.path.commonpath(folders)
        ids = [
            "/".join([*_telling(folder.relative_to(root).parts), stem])
            for folder, stem in zip(folders, ids, strict=True)
        ]
    files: dict[str, Path] = {}
    for image, path in zip(ids, paths, strict=True):
        if files.setdefault(image, path) != path:
            raise ValueError(f"{files[image]} and {path} would share the id {image!r}")
    return files


def _telling(folders: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in folders if name not in ("", ".", "..", MOT_FRAMES))


class _Name(NamedTuple):
    folders: tuple[str, ...]  # the innermost first
    stem: str
    suffix: str
    is_foreign: bool  # an absolute path or a URL, whose folders may be those of another machine


def _parse(text: str) -> _Name:
    is_foreign = bool(re.match(r"[/\\]|[A-Za-z]:[/\\]|[A-Za-z][\w+.-]*://", text))
    if "://" in text or "?d=" in text:  # Label Studio serves local files as /data/...?d=PATH
        text = urllib.parse.unquote(text.partition("?d=")[2] or text.partition("?")[0])
    *folders, name = unicodedata.normalize("NFC", text).replace("\\", "/").split("/")
    stem, suffix = os.path.splitext(name)
    if suffix.lower() not in _NAMED_SUFFIXES:
        stem, suffix = name, ""
    return _Name(_telling(folders[::-1]), stem, suffix, is_foreign)


def _unpadded(text: str) -> str:
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _loose(name: _Name) -> str:
    return _unpadded(urllib.parse.unquote(name.stem)).casefold()


def _unprefixed(name: _Name) -> str:
    return _UPLOAD_PREFIX.sub("", name.stem)


def _as_frame(image: str) -> str:
    return re.sub(r"[/\\_-]0*(?=\d+$)", "/", image)


# How an asked file name and a known one can be alike, tried in order. A prefix comes off one side
# only: two different prefixes mean two different images.
_NAME_WAYS: dict[str, tuple[Callable[[_Name], Any], Callable[[_Name], Any]]] = {
    "the same path": (attrgetter("folders", "stem"), attrgetter("folders", "stem")),
    "the same stem": (attrgetter("stem"), attrgetter("stem")),
    "but for letter case, zeros and URL escapes": (_loose, _loose),
    "the asked one was uploaded": (_unprefixed, attrgetter("stem")),
    "the known one was uploaded": (attrgetter("stem"), _unprefixed),
}
_ID_WAYS: dict[str, Callable[[str], str]] = {
    "as written": str,
    "007 is 7": _unpadded,
    "MOT17-02_000007 is MOT17-02/7": _as_frame,
}
Fits = list[list[int]]  # for each asked name, the positions of the known ones that fit it best


def _grouped(keys: Iterator[Any]) -> dict[Any, list[int]]:
    groups = collections.defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return groups


def match_names(asked: Sequence[str], known: Sequence[str]) -> Fits:
    names = [_parse(text) for text in known]
    indexes = [(own, _grouped(map(theirs, names))) for own, theirs in _NAME_WAYS.values()]

    def best_fits(name: _Name) -> list[int]:
        similar = next((index[key(name)] for key, index in indexes if key(name) in index), [])
        fits = {}
        for at in similar:
            other = names[at]
            agree = [a == b for a, b in zip(name.folders, other.folders, strict=False)]
            if all(agree) or name.is_foreign or other.is_foreign:
                fits[at] = [*agree, False].index(False), name.suffix == other.suffix
        best = max(fits.values(), default=None)
        return [at for at, fit in fits.items() if fit == best]

    return [best_fits(_parse(text)) for text in asked]


def _match_ids(asked: Sequence[str], known: Sequence[str], spell: Callable[[str], str]) -> Fits:
    groups = _grouped(map(spell, known))
    return [groups.get(spell(image), []) for image in asked]


def _strays(fits: Fits) -> list[int]:
    """The entries that have no image to themselves."""
    takers = collections.Counter(fit[0] for fit in fits if len(fit) == 1)
    return [n for n, fit in enumerate(fits) if len(fit) != 1 or takers[fit[0]] > 1]


def _best(attempts: Iterable[Fits]) -> Fits:
    """The first that fits all, or else the nearest."""
    tried = []
    for fits in attempts:
        if not _strays(fits):
            return fits
        tried.append(fits)
    return min(tried, key=lambda fits: len(_strays(fits)))


def _ambiguous(image: str, by_id: str, by_name: str) -> ValueError:
    return ValueError(
        f"the ids fit the labels both as ids and as file names, but differently: "
        f"{image!r} is {by_id!r} or {by_name!r}. Give --match-by id or --match-by name"
    )


def _ends_in(file_name: str, number: str) -> bool:
    return bool(re.search(rf"(?<!\d)0*{_unpadded(number)}$", _parse(file_name).stem))


def find_known(
    ids: Sequence[str],
    known: Sequence[str],
    namings: Sequence[Sequence[str]],
    files: Mapping[str, str],
    match_by: str | None,
) -> list[int]:
    """The positions of those `ids` that the labels have, where they may lack any number."""

    def best(attempts: Iterable[Fits]) -> dict[int, list[int]]:
        return max(({n: fit for n, fit in enumerate(each) if fit} for each in attempts), key=len)

    by_id = best(_match_ids(ids, known, spell) for spell in _ID_WAYS.values())
    by_name = best(match_names([files.get(i, i) for i in ids], naming) for naming in namings)
    if match_by:
        return list(by_id if match_by == "id" else by_name)
    if list(namings[:1]) == [known]:  # the labels' ids are their names
        return list(by_name if len(by_name) >= len(by_id) else by_id)
    if not (files or by_name) and len(by_id) < len(ids):
        # Serial numbers fit any video's first frames, so a fit of some ids alone proves nothing.
        for n, fit in by_id.items():
            if ids[n].isdecimal() and not _ends_in(namings[0][fit[0]], ids[n]):
                raise ValueError(
                    f"image {ids[n]!r} has the id of the labels' {namings[0][fit[0]]!r}, but not "
                    "its name. If they are the same, give --match-by id. If not, name the labelled "
                    f"images as the results do, such as {ids[n]}.jpg, and give --match-by name"
                )
    if files or not by_id or not by_name or by_id == by_name:
        return list(by_name if files else by_name or by_id)
    n = next(n for n in (*by_id, *by_name) if by_id.get(n) != by_name.get(n))
    meanings = (namings[0][way[n][0]] if n in way else "no image" for way in (by_id, by_name))
    raise _ambiguous(ids[n], *meanings)


def find_positions(
    ids: Sequence[str],
    known: Sequence[str],
    namings: Sequence[Sequence[str]] = (),
    *,
    files: Mapping[str, str] | None = None,
    match_by: str | None = None,
    what: str = "a detection",
) -> list[int]:
    """Where each of `ids` is among the `known` ids, whose files go by one of the `namings`.

    `files` are the file names that came with `ids`. One way of naming must fit all the ids, since
    mixing two could join different images.
    """
    files = {} if match_by == "id" else files or {}
    asked, ids_are_names = [files.get(image, image) for image in ids], list(namings[:1]) == [known]
    by_id = _best(_match_ids(ids, known, spell) for spell in _ID_WAYS.values())
    ids_fit = not _strays(by_id)
    if match_by == "id" or (match_by is None and ids_fit and ids_are_names and not files):
        fits = by_id
    else:
        fits = _best(match_names(asked, naming) for naming in namings)
        if match_by is None and not files and ids_fit and not _strays(fits) and fits != by_id:
            n = next(n for n, (a, b) in enumerate(zip(fits, by_id, strict=True)) if a != b)
            raise _ambiguous(ids[n], namings[0][by_id[n][0]], namings[0][fits[n][0]])
        # File names on both sides have the last word, even where ids happen to fit.
        if match_by is None and (ids_are_names or not files):
            fits = _best([fits, by_id])
    if not _strays(fits):
        return [fit[0] for fit in fits]

    stray, shown = _strays(fits)[0], namings[0] if files else known
    subject = f"{what} is for image {asked[stray]!r}, which"
    if len(fits[stray]) > 1:
        first, second = (shown[at] for at in fits[stray][:2])
        raise ValueError(f"{subject} could be {first!r} or {second!r}")
    examples = ", ".join(map(repr, shown[:3]))
    hint = ". The ids do fit; to go by them, give --match-by id" if files and ids_fit else ""
    if what == "a detection" and not hint and any(fits):
        hint = ". To score only the images that have labels, give --labelled-only"
    raise ValueError(f"{subject} is not among the labelled images ({examples}, ...){hint}")
