"""Finds and opens image files. Pixels and sizes are those of the upright, EXIF-rotated image."""

import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import ExifTags, Image, ImageOps

from .data import Labels
from .files import PathLike

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
DRAWING_SUFFIX = ".people.jpg"  # of the pictures that `crowdnms predict --draw` writes


def list_images(source: PathLike) -> list[Path]:
    """The file itself, or the images at any depth in a folder, but for hidden ones and drawings."""
    if not Path(source).is_dir():
        Path(source).stat()  # names what is missing
        return [Path(source)]
    found = []
    for folder, subfolders, names in os.walk(source, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    images = (path for path in found if path.suffix.lower() in SUFFIXES)
    return sorted(path for path in images if not path.name.endswith(DRAWING_SUFFIX))


def _in_folders(path: Path, source: Path, named: tuple[str, ...]) -> bool:
    """Whether the folders below `source` agree with those that a label names, as far as both go."""
    own = path.relative_to(source).parts[:-1]
    return all(a == b for a, b in zip(own[::-1], named[::-1], strict=False))


def find_images(source: PathLike, labels: Labels, ids: Sequence[str] | None = None) -> list[Path]:
    """The file of each labelled image, or of those in `ids`. All that are missing are counted."""
    by_stem = collections.defaultdict(list)
    for path in list_images(source):
        by_stem[path.stem].append(path)
    owners: dict[Path, str] = {}
    missing = []
    for image in labels.ids if ids is None else ids:
        name = PurePosixPath(labels.file_names.get(image, image).replace("\\", "/"))
        stem = name.stem if name.suffix.lower() in SUFFIXES else name.name
        found = [path for path in by_stem[stem] if _in_folders(path, Path(source), name.parts[:-1])]
        if len(found) > 1:
            found = [path for path in found if path.name == name.name] or found
        if len(found) > 1:
            raise ValueError(f"image {image!r} could be {found[0]} or {found[1]}")
        if not found:
            missing.append(str(name))
        elif owners.setdefault(found[0], image) != image:
            raise ValueError(f"images {owners[found[0]]!r} and {image!r} would both be {found[0]}")
    if missing:
        examples = ", ".join(map(repr, missing[:5]))
        raise ValueError(
            f"{source} lacks {len(missing)} of the labelled images, such as {examples}"
        )
    return list(owners)


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path}: cannot be read as an image: {error}") from None


def as_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def open_image(path: PathLike) -> Image.Image:
    with _opened(path) as image:
        return as_rgb(image)


def image_size(path: PathLike) -> tuple[int, int]:
    with _opened(path) as image:
        # The base method reads only the header; PNG's own would decode the pixels.
        is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_turned else image.size
