"""Image files with odd metadata or more than 8 bits."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from crowdnms._io.images import image_size, open_image

GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)
PICTURE = Image.fromarray(GREY).convert("RGB")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


def exif_block(*entries):
    """An entry is (tag, type, count, up to four bytes)."""
    body = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + body + bytes(4)


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_once(tmp_path, suffix, orientation):
    picture, path = PICTURE.copy(), tmp_path / f"a.{suffix}"
    picture.getexif()[274] = orientation
    picture.save(path, exif=picture.getexif(), lossless=True)
    expected = ImageOps.exif_transpose(picture)
    np.testing.assert_equal(np.asarray(open_image(path)), np.asarray(expected))
    assert image_size(path) == expected.size


@pytest.mark.parametrize("mistyped", [(282, 2, 3, b"72"), (271, 11, 1, b"abcd"), (296, 2, 2, b"x")])
def test_an_image_with_a_mistyped_tag_is_upright_or_named(tmp_path, mistyped):
    PICTURE.save(tmp_path / "a.jpg", exif=exif_block((274, 3, 1, b"\6"), mistyped))
    try:
        outcome = open_image(tmp_path / "a.jpg").size, image_size(tmp_path / "a.jpg")
    except ValueError as error:
        outcome = str(error)
    assert outcome == ((8, 32), (8, 32)) or "a.jpg: cannot be read as an image" in outcome


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((f"{n}.png", GREY.astype(np.uint16) << (n - 8)) for n in (8, 10, 12, 14, 16)),
        ("12.pgm", GREY.astype(np.int32) << 4),
        ("12.tiff", GREY.astype(np.int32) << 4),
        ("shares.tiff", GREY.astype(np.float32) / 255),
        ("levels.tiff", GREY.astype(np.float32)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deep_grey_reads_like_eight_bits(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_equal(np.asarray(open_image(tmp_path / name)), np.asarray(PICTURE))


@pytest.mark.parametrize("values", [GREY / 50, GREY * 16.0, GREY - 128.0, GREY * np.nan])
def test_floats_of_an_unknown_range_are_refused(tmp_path, values):
    Image.fromarray(values.astype(np.float32)).save(tmp_path / "a.tiff")
    with pytest.raises(ValueError, match=r"a\.tiff: .* float32 values run from"):
        open_image(tmp_path / "a.tiff")


def test_deep_colour_must_use_its_range(tmp_path):
    def write(shift):  # Pillow cannot write 16-bit colour
        rows = (np.asarray(PICTURE).astype(np.uint16) << shift).astype(">u2")
        chunks = [
            b"IHDR" + struct.pack(">IIBBBBB", 32, 8, 16, 2, 0, 0, 0),
            b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
            b"IEND",
        ]
        framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
        return tmp_path / "a.png"

    np.testing.assert_equal(np.asarray(open_image(write(8))), np.asarray(PICTURE))
    with pytest.raises(ValueError, match="use at most 14 bits"):
        open_image(write(4))
