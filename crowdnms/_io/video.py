"""Reads and writes video a frame at a time. Pixels and sizes are those of the upright picture."""

import contextlib
import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import av
import numpy as np
from PIL import Image

from .notices import notify

# By the signs of a display matrix's (a, b, c, d), which takes (x, y) to (ax + cy, bx + dy).
_TURNS = {
    (1, 0, 0, 1): None,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
# Before PyAV 19, a title that is not UTF-8 is an error by default.
_ANY_TAGS: Any = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
_SECONDS_OF_SLACK = 1  # whole files also end a little before their stated length
_TICK = Fraction(1, 90_000)
_BT709, _BT601 = 1, 6  # FFmpeg's numbers for colour matrices; it converts RGB with the second


class Frame(NamedTuple):
    number: int  # from 1
    seconds: float  # from the first frame
    image: Image.Image


def _to_rgb(frame: Any, width: int, height: int) -> Image.Image:
    # Before PyAV 17, a frame's own matrix and range are used only if the target's differ from them.
    other_matrix = _BT601 if frame.colorspace == _BT709 else _BT709
    colours = {"dst_colorspace": other_matrix, "src_color_range": frame.color_range}
    return Image.fromarray(frame.to_ndarray(width=width, height=height, format="rgb24", **colours))


class Video:
    """A file's main video stream, to be iterated once. `faults` then names any damage."""

    def __init__(self, path: Path) -> None:
        path.stat()  # names what is missing
        self.path, self._damaged, self._ending = path, 0, ""
        try:
            # FFmpeg would read a relative name with a colon as a protocol.
            self._container = av.open(str(path.absolute()), **_ANY_TAGS)
        except av.FFmpegError as error:
            raise self._unreadable(f"it is cut off, or is no video ({error.strerror})") from None
        try:
            self._read_first_frame()
        except BaseException:
            self.close()
            raise

    def _unreadable(self, cause: str) -> ValueError:
        return ValueError(f"{self.path}: cannot be read as a video: {cause}")

    def _read_first_frame(self) -> None:
        self._stream: Any = self._container.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            raise self._unreadable("it has no pictures in a known codec")
        self.rate = Fraction(self._stream.guessed_rate or 25)
        self.stated_frames: int | None = self._stream.frames or None
        self._decoded = self._decode()
        first = next(self._decoded, None)
        if first is None:
            raise self._unreadable("no frame can be decoded")
        self._first, matrix = first, first.side_data.get("DISPLAYMATRIX")
        signs = (1, 0, 0, 1)
        if matrix is not None:
            signs = tuple(np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist())
        if signs not in _TURNS:
            raise self._unreadable(f"it is turned by {first.rotation}°, which is no right angle")
        self._turn, self.size = _TURNS[signs], (first.width, first.height)
        self.pixel_shape = Fraction(self._stream.sample_aspect_ratio or 1)  # width over height
        if not signs[0]:
            self.size, self.pixel_shape = self.size[::-1], 1 / self.pixel_shape

    def close(self) -> None:
        self._container.close()

    @property
    def faults(self) -> list[str]:
        damage = f"damaged frames, which were patched or left out: {self._damaged:,}"
        return [fault for fault in (damage if self._damaged else "", self._ending) if fault]

    def _packets(self) -> Iterator[Any]:
        """The stream's packets, then None, which drains the decoder."""
        end, stated = None, (self._container.duration or 0) / av.time_base
        try:
            for packet in self._container.demux():  # the sound may be what sets the length
                if packet.pts is not None:
                    end = max(end or 0, (packet.pts + (packet.duration or 0)) * packet.time_base)
                if packet.size and packet.stream.index == self._stream.index:
                    yield packet
        except av.FFmpegError as error:
            self._ending = f"cannot be read to its end: {error.strerror}"
        if end is not None and end < stated - _SECONDS_OF_SLACK:
            self._ending = f"is cut off at {float(end):.1f} of {stated:.1f} seconds"
        yield None

    def _decode(self) -> Iterator[Any]:
        for packet in self._packets():
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._damaged += 1
                continue
            is_cut = packet is not None and packet.is_corrupt
            self._damaged += sum(frame.is_corrupt for frame in frames) or is_cut
            yield from frames

    def __iter__(self) -> Iterator[Frame]:
        width, height = self._first.width, self._first.height
        seconds, last = Fraction(0), None
        for number, frame in enumerate(itertools.chain([self._first], self._decoded), 1):
            # AVI stores only the order of decoding, and FFmpeg's guess from it is shuffled.
            tick = frame.dts if self._container.format.name == "avi" else frame.pts
            if tick is not None and last is not None and tick > last:
                seconds += (tick - last) * self._stream.time_base
            elif number > 1:  # a bare stream has no times, and joined ones start again
                seconds += 1 / self.rate
            last = tick
            if (frame.width, frame.height) != (width, height):
                notify(f"{self.path} changes size; all frames are scaled to that of the first")
            image = _to_rgb(frame, width, height)
            upright = image if self._turn is None else image.transpose(self._turn)
            yield Frame(number, float(seconds), upright)


class VideoWriter:
    """H.264 in MP4 fragments of 30 frames, so that the file plays even if it is never closed."""

    def __init__(self, file: IO[bytes], like: Video) -> None:
        options = {"movflags": "frag_keyframe+empty_moov+default_base_moof", "flush_packets": "1"}
        self._container = av.open(file, "w", format="mp4", container_options=options)
        # With "zerolatency" the encoder holds no frames back.
        options = {"preset": "superfast", "tune": "zerolatency", "crf": "21", "g": "30"}
        self._stream: Any = self._container.add_stream("libx264", like.rate, options=options)
        codec = self._stream.codec_context
        width, height = (side + side % 2 for side in like.size)  # as players need
        codec.width, codec.height, self._canvas = width, height, (0, 0, width, height)
        codec.pix_fmt, codec.colorspace, codec.time_base = "yuv420p", _BT601, _TICK
        codec.sample_aspect_ratio = like.pixel_shape
        self._last_tick = -1

    def write(self, image: Image.Image, seconds: float) -> None:
        padded = image.crop(self._canvas)
        frame = av.VideoFrame.from_ndarray(np.asarray(padded), format="rgb24")
        self._last_tick = max(round(seconds / _TICK), self._last_tick + 1)
        frame.pts, frame.time_base = self._last_tick, _TICK
        self._container.mux(self._stream.encode(frame))

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        # After a failed write, closing fails too, and would hide the cause.
        with contextlib.suppress(av.FFmpegError) if failure else contextlib.nullcontext():
            self._container.mux(self._stream.encode(None))
            self._container.close()
