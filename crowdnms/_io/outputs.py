"""Writes files safely."""

import contextlib
import errno
import io
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from .files import PathLike


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def _unwritable(path: Path, error: OSError) -> OSError:
    return OSError(error.errno, f"cannot be written: {error.strerror or error}", str(path))


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole."""
    if _is_stream(Path(path)):  # a pipe or a device must stay one
        with open(path, "wb") as file:
            yield file
        return
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".crowdnms-{zlib.crc32(os.fsencode(path.name)):08x}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        partial.unlink(missing_ok=True)


class _GrowingFile(io.FileIO):
    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            if self.seekable():  # half a row would read as a wrong one
                self.truncate(self.seek(len(rest) - len(data), os.SEEK_CUR))
            raise _unwritable(Path(self.name), error) from None
        return len(data)


def growing(path: Path) -> IO[bytes]:
    """Open a file that takes the place of `path` now. Each write reaches it whole, and at once."""
    if not _is_stream(path):
        with replacing(path):
            pass
    return _GrowingFile(path, "w")


def check_writable(path: Path) -> None:
    """Raise now what writing the file would raise later. Nothing is left behind."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file")
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    if _is_stream(path):
        return
    target = path.resolve()
    existing = next(folder for folder in target.parents if folder.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".crowdnms-", dir=existing) as scratch:
            trial = Path(scratch, target.relative_to(existing))
            trial.parent.mkdir(parents=True, exist_ok=True)
            trial.touch()
    except OSError as error:
        raise _unwritable(path, error) from None


def check_outputs(
    outputs: Iterable[Path | None], inputs: Iterable[Path | None], overwrite: bool
) -> None:
    """Refuse a path that cannot be written, that is an input, or that exists unless `overwrite`."""
    paths = [path for path in outputs if path]
    taken = {folder for path in paths for folder in path.resolve().parents}
    # By identity, since a link or another letter case may name the same file.
    read = {_identity(path) for path in inputs if path and path.is_file()}
    for path in paths:
        check_writable(path)
        if path.resolve() in taken or (path.is_file() and _identity(path) in read):
            raise ValueError(f"{path} is an input or another output, and would be overwritten")
        if path.is_file() and not overwrite:
            raise ValueError(
                f"{path} exists, and would be overwritten; give --overwrite to allow it"
            )
        taken.add(path.resolve())


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
