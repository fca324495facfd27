"""Lists files and reads text."""

import contextlib
import contextvars
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .notices import listing, notify

PathLike = str | os.PathLike[str]
IMAGE_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm",
    ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
}  # fmt: skip
DRAWING_SUFFIX = ".people.jpg"  # of the pictures that `crowdnms predict --draw` writes
VIDEO_SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".dav", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg"),
    *(".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
    *(".264", ".265", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg", ".y4m"),  # bare streams
}
_DATA_SUFFIXES = {".ini", ".json", ".jsonl", ".mat", ".npz", ".odgt", ".txt", ".xml", ".yaml"}


_reads: contextvars.ContextVar[list[Path]] = contextvars.ContextVar("reads")


@contextlib.contextmanager
def noting_reads() -> Iterator[list[Path]]:
    """Lists the files that are read meanwhile, so that no output replaces one."""
    token = _reads.set([])
    try:
        yield _reads.get()
    finally:
        _reads.reset(token)


def as_input(path: PathLike) -> Path:
    _reads.get([]).append(Path(path))
    return Path(path)


@contextlib.contextmanager
def naming(place: PathLike) -> Iterator[None]:
    """Put the file's name before a complaint about its contents."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{place}: {error}") from None


def read_text(path: PathLike) -> str:
    try:
        return as_input(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None


def list_files(folder: PathLike) -> list[Path]:
    """The files at any depth, but for hidden ones."""
    found = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def with_suffix(paths: Iterable[Path], suffix: str) -> list[Path]:
    return [path for path in paths if path.suffix.lower() == suffix]


def list_images(source: PathLike) -> list[Path]:
    """The file itself, or the images at any depth in a folder, but for hidden ones and drawings."""
    if not Path(source).is_dir():
        Path(source).stat()  # names what is missing
        return [Path(source)]
    images = (path for path in list_files(source) if path.suffix.lower() in IMAGE_SUFFIXES)
    return [path for path in images if not path.name.endswith(DRAWING_SUFFIX)]


def notify_of_other_files(source: PathLike) -> None:
    """Say what `list_images` passes over, but for the usual files of a data set."""
    suffixes = (path.suffix.lower() for path in list_files(source))
    if others := [each for each in suffixes if each not in IMAGE_SUFFIXES | _DATA_SUFFIXES]:
        hint = "; give a video by its own name" if VIDEO_SUFFIXES.intersection(others) else ""
        notify(f"files passed over for their type ({listing(set(others))}): {len(others):,}{hint}")


def name_within(source: PathLike, path: Path) -> str:
    """The name of one of `list_images(source)`, with its folders below `source`."""
    return path.name if path == Path(source) else path.relative_to(source).as_posix()
