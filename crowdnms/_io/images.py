"""Opens and draws on images. Pixels and sizes are those of the upright image."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from PIL import Image, ImageDraw

from .._arrays import Array
from .files import PathLike, as_input
from .notices import notify
from .pixels import as_rgb, upright_size


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    try:
        with Image.open(as_input(path)) as image:
            yield image
    except MemoryError:
        raise
    except Exception as error:  # damaged files raise a dozen unrelated types
        raise ValueError(f"{path}: cannot be read as an image: {error}") from None


def open_image(path: PathLike) -> Image.Image:
    with _opened(path) as image:
        return as_rgb(image)


def image_size(path: PathLike) -> tuple[int, int]:
    with _opened(path) as image:
        return upright_size(image)


def open_readable(
    paths: Mapping[str, Path], faults: list[str]
) -> Iterator[tuple[str, Image.Image]]:
    """Each image under its id. An unreadable one is noted in `faults`, and skipped."""
    for image_id, path in paths.items():
        try:
            image = open_image(path)
        except ValueError as error:
            faults.append(str(error))
            notify(f"skipped {error}")
            continue
        yield image_id, image


def draw_people(image: Image.Image, boxes: Array, scores: Array) -> None:
    pen = ImageDraw.Draw(image)
    for box, score in zip(boxes.tolist(), scores.tolist(), strict=True):
        pen.rectangle(box, outline="#00d084", width=max(image.width // 600, 1))
        pen.text((box[0] + 2, box[1]), f"{score:.2f}", "white")
