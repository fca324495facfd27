"""Turns an image upright, and its values into 8-bit RGB."""

import re

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

_SENSOR_BITS = (8, 10, 12, 14, 16)
_OVERSHOOT = 0.25  # resampling leaves floats a little outside their range


def upright_size(image: Image.Image) -> tuple[int, int]:
    width, height = image.size
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow 11 began to turn its `size`
        width, height = (image.tag_v2[ExifTags.Base[t]] for t in ("ImageWidth", "ImageLength"))
    # The base method reads only the header; PNG's own would decode the pixels.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return (height, width) if orientation in (5, 6, 7, 8) else (width, height)


def _eight_bits(grey: np.ndarray) -> np.ndarray:
    """Files do not say how much of their range they use, so the brightest pixel tells."""
    low, high = grey.min(), grey.max()
    if grey.dtype.kind == "f":
        white = 1 if high < 16 else 255
        if low / white >= -_OVERSHOOT and high / white <= 1 + _OVERSHOOT:
            return (grey * (255 / white)).round().clip(0, 255).astype(np.uint8)
    elif low >= 0 and high < 2**16:
        bits = next(bits for bits in _SENSOR_BITS if high < 2**bits)
        return (grey >> (bits - 8)).astype(np.uint8)
    raise ValueError(
        f"its {grey.dtype.name} values run from {low:g} to {high:g}, so black and white are "
        "unknown; save it with 8 bits"
    )


def as_rgb(image: Image.Image) -> Image.Image:
    """`image` itself if it is upright RGB already: two copies take as long as decoding a JPEG."""
    # Of 16-bit colour, Pillow keeps only the upper byte.
    tiles = getattr(image, "tile", None) or ()
    is_deep = any(re.search(";16[BLN]", str(tile[3])) for tile in tiles)
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    elif is_deep and np.asarray(image.convert("RGB")).max() < 64:
        raise ValueError(
            "its 16-bit colours use at most 14 bits, and would be read as almost black; "
            "scale them to the full range, or save it with 8 bits"
        )
    return image if image.mode == "RGB" else image.convert("RGB")
