"""`crowdnms predict` on videos that the tests encode themselves."""

import contextlib
import os
import resource
import shutil
import signal
import struct
import wave
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from commands import run, run_with_notes
from numpy.testing import assert_allclose
from PIL import Image

from crowdnms.evaluation import read_detections
from crowdnms.scenes import write_data_set

av = pytest.importorskip("av")

from crowdnms._io.video import Video  # noqa: E402
from crowdnms.cli import predict_video  # noqa: E402
from crowdnms.cli.predict_models import Model  # noqa: E402

OUTPUTS = "--out det.txt --counts counts.csv --draw drawn"
WIDTH, HEIGHT = 96, 64


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class WhiteFinder:
    """In place of a trained model: its one person is the white part of the picture."""

    def __init__(self):
        self.sizes = []

    def __call__(self, image, *_, **__):
        self.sizes.append(image.size)
        box = image.convert("L").point(lambda grey: 255 * (grey > 160)).getbbox()
        return {"boxes": np.reshape(box or [], (-1, 4)), "scores": np.array([0.9] if box else [])}


@pytest.fixture
def finder(monkeypatch):
    finder = WhiteFinder()
    monkeypatch.setattr(predict_video, "open_model", lambda _: Model(finder))
    return finder


def walk(count, size=(WIDTH, HEIGHT)):
    """In frame n, from 0, a white 10×30 box has its corner at (n, 4)."""
    for n in range(count):
        image = Image.new("RGB", size, (160, 30, 30))
        image.paste("white", (n, 4, n + 10, 34))
        yield image


def encode(path, images, codec="libx264", pixels="yuv420p", ticks=None, shape=1, **options):
    images = list(images)
    with av.open(str(Path(path).absolute()), "w", container_options=options) as container:
        stream = container.add_stream(codec, 25, options={"g": "10"})
        coder = stream.codec_context
        (coder.width, coder.height), coder.pix_fmt = images[0].size, pixels
        coder.sample_aspect_ratio = Fraction(shape)
        for tick, image in zip(ticks or range(len(images)), images, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def set_matrix(path, a, b, c, d):
    """Write the display matrix of an MP4's track header, as a phone does."""
    data = bytearray(Path(path).read_bytes())
    values = [round(65536 * each) for each in (a, b, 0, c, d, 0, 0, 0, 16384)]
    struct.pack_into(">9i", data, data.index(b"tkhd") + 44, *values)
    Path(path).write_bytes(data)


def frames(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def place_of_packet(path, number):
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux()][number]


def table(path, **options):
    return np.loadtxt(path, delimiter=",", ndmin=2, **options)


def counts():
    return table("counts.csv", skiprows=1)


@pytest.mark.filterwarnings("ignore:the model.s 200 proposals")
def test_a_video_gives_the_boxes_of_its_frames_as_images():
    pytest.importorskip("timm")
    write_data_set(Path("set"), 5)
    run("train set/train.odgt set --preset tiny --steps 1 --out run")
    encode("a.mov", map(Image.open, sorted(Path("set/Images").iterdir())), "png", "rgb24")
    for method in ("noh", "ma"):
        run(f"predict run set --nms {method} --out found.jsonl --overwrite")
        run(f"predict run a.mov --nms {method} {OUTPUTS} --overwrite")
        found, rows = read_detections("found.jsonl"), table("det.txt")
        found = found.take(found.scores > 0.3)
        assert len(found) > 20
        assert rows[:, 0].tolist() == (found.image + 1).tolist()
        corner = rows[:, 2:4] - 1
        assert_allclose(np.c_[corner, corner + rows[:, 4:6]], found.boxes, atol=0.02)
        assert_allclose(rows[:, 6], found.scores, atol=1e-4)
        assert (rows[:, [1, 7, 8, 9]] == -1).all()
        assert counts()[:, 2].tolist() == np.bincount(found.image).tolist()
    printed, notes = run_with_notes("predict run a.mov --max-detections 2")
    assert printed.splitlines()[4:] == [
        "frame 5: 2 people",
        "2.0 people a frame above 0.3, and at most 2, in 5 frames",
    ]
    assert "cut boxes" in notes


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"a.{suffix}", "libx264") for suffix in ("MP4", "mkv", "ts", "flv", "h264", "avi")),
        ("a:b.mp4", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.webm", "libvpx"),
        ("a.mpg", "mpeg2video"),
        ("a.wmv", "wmv2"),
    ],
)
def test_containers(finder, name, codec):
    encode(name, walk(40), codec)
    assert run_with_notes(f"predict run {name} {OUTPUTS}")[1] == ""
    assert_allclose(counts(), [[n + 1, n / 25, 1] for n in range(40)], atol=1e-3)
    assert_allclose(table("det.txt")[:, 2:6], [[n + 1, 5, 10, 30] for n in range(40)], atol=1)


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red_share", "blue_share"),
    [(1, 0.2126, 0.0722), (2, 0.299, 0.114), (6, 0.299, 0.114), (9, 0.2627, 0.0593)],
    ids=["BT.709", "unstated", "BT.601", "BT.2020"],
)
def test_colours_follow_the_videos_matrix_and_range(matrix, red_share, blue_share, is_full_range):
    red, _, blue = colour = np.array([40, 200, 60])
    luma = colour @ [red_share, 1 - red_share - blue_share, blue_share]
    yuv = np.array([luma, (blue - luma) / (2 - 2 * blue_share), (red - luma) / (2 - 2 * red_share)])
    scale, black = (255, 0) if is_full_range else (np.array([219, 224, 224]), 16)
    yuv = yuv * scale / 255 + np.array([black, 128, 128])
    planes = np.tile(yuv.round().astype(np.uint8)[:, None, None], (1, HEIGHT, WIDTH))
    frame = av.VideoFrame.from_ndarray(planes, format="yuv444p")
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=WIDTH, height=HEIGHT, pix_fmt="yuv444p")
        for tagged in (stream.codec_context, frame):
            tagged.colorspace, tagged.color_range = matrix, 1 + is_full_range
        container.mux(stream.encode(frame) + stream.encode(None))
    with contextlib.closing(Video(Path("a.mkv"))) as video:
        assert_allclose(next(iter(video)).image.getpixel((9, 9)), colour, atol=2)


def test_the_drawing_keeps_times_colours_and_odd_sizes(finder):
    images = [*walk(3, (97, 65)), Image.new("RGB", (97, 65))]
    encode("a.mkv", images, "ffv1", "yuv444p10le", ticks=[5, 6, 16, 50])
    run(f"predict run a.mkv {OUTPUTS}")
    assert counts().tolist() == [[1, 0, 1], [2, 0.04, 1], [3, 0.44, 1], [4, 1.8, 0]]
    assert Path("det.txt").read_text().split()[2] == "3,-1,3.00,5.00,10.00,30.00,0.9000,-1,-1,-1"
    drawn = frames("drawn/a.people.mp4")
    assert_allclose([frame.time for frame in drawn], counts()[:, 1])
    pixels = drawn[0].to_ndarray(format="rgb24").astype(int)
    assert pixels.shape == (66, 98, 3)
    assert_allclose(pixels[50, 60], [160, 30, 30], atol=6)
    assert pixels[25, 10, 1] > 110  # the box's green edge


@pytest.mark.parametrize(
    ("matrix", "box"),
    [
        ((0, 1, -1, 0), [30, 0, 30, 10]),  # a phone held upright: a quarter turn clockwise
        ((0, -1, 1, 0), [4, 86, 30, 10]),
        ((-1, 0, 0, -1), [86, 30, 10, 30]),
        ((-1, 0, 0, 1), [86, 4, 10, 30]),
        ((1, 0, 0, -1), [0, 30, 10, 30]),
        ((0, 1, 1, 0), [4, 0, 30, 10]),
        ((0, -1, -1, 0), [30, 86, 30, 10]),
    ],
)
def test_turned_and_mirrored_videos_are_read_upright(finder, matrix, box):
    encode("a.mp4", [*walk(1)] * 2)
    set_matrix("a.mp4", *matrix)
    run("predict run a.mp4 --out det.txt --draw b.mp4")
    assert (table("det.txt")[:, 2:6] - [1, 1, 0, 0]).tolist() == [box] * 2
    drawn = frames("b.mp4")[0]
    size = (WIDTH, HEIGHT) if matrix[0] else (HEIGHT, WIDTH)
    assert (drawn.width, drawn.height, drawn.rotation) == (*size, 0)


def test_wide_pixels_are_made_square_for_the_detector_alone(finder):
    encode("a.mp4", walk(1), shape=2)
    run(f"predict run a.mp4 {OUTPUTS}")
    assert finder.sizes == [(2 * WIDTH, HEIGHT)]
    assert_allclose(table("det.txt")[0, 2:6], [1, 5, 10, 30], atol=0.5)
    with contextlib.closing(Video(Path("drawn/a.people.mp4"))) as drawn:
        assert (drawn.size, drawn.pixel_shape) == ((WIDTH, HEIGHT), 2)


def test_joined_recordings_of_two_sizes(finder):
    encode("a.ts", walk(5))
    encode("b.ts", (image.resize((2 * WIDTH, 2 * HEIGHT)) for image in walk(5)))
    Path("both.h264").write_bytes(b"")
    for name in ("a.ts", "b.ts"):
        with av.open(name) as container, open("both.h264", "ab") as file:
            file.writelines(map(bytes, container.demux()))
    assert "changes size" in run_with_notes(f"predict run both.h264 {OUTPUTS}")[1]
    assert_allclose(table("det.txt")[5:, 2:6], table("det.txt")[:5, 2:6], atol=1)
    assert_allclose(counts()[:, 1], np.arange(10) / 25)


def test_sound_that_outlasts_the_pictures_is_no_damage(finder):
    with av.open("a.mkv", "w") as container:
        sound, film = container.add_stream("pcm_s16le", 8000), container.add_stream("mpeg4", 25)
        container.metadata["title"] = "cafe"
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.int16), layout="mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux([*sound.encode(silence), *sound.encode(None)])
        container.mux([*film.encode(av.VideoFrame.from_image(*walk(1))), *film.encode(None)])
    Path("a.mkv").write_bytes(Path("a.mkv").read_bytes().replace(b"cafe", b"caf\xe9"))  # Latin-1
    assert run("predict run a.mkv").endswith("in 1 frame\n")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_cut_off_video_is_done_as_far_as_it_goes(finder, name):
    encode(name, walk(80), "mpeg4", **({"movflags": "faststart"} if name == "a.mp4" else {}))
    os.truncate(name, sum(place_of_packet(name, 40)) - 4)
    message = run(f"predict run {name} {OUTPUTS}", 1)
    assert ("damaged frames" if name == "a.avi" else "of 3.2 seconds") in message
    assert message.endswith(f"Did {len(counts())} frames")
    assert 10 < len(counts()) == len(frames("drawn/a.people.mp4")) < 50


def test_damage_in_the_middle_is_passed_and_told(finder):
    encode("a.mp4", walk(40))
    start, size = place_of_packet("a.mp4", 15)
    with open("a.mp4", "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * size)
    assert "a.mp4: damaged frames" in run(f"predict run a.mp4 {OUTPUTS}", 1)
    assert_allclose([*counts()[-1, :2], table("det.txt")[-1, 2]], [39, 39 / 25, 40])


def test_what_cannot_be_read_is_refused_and_earlier_outputs_stay(finder):
    encode("a.mp4", walk(3))
    run(f"predict run a.mp4 {OUTPUTS}")
    before = Path("det.txt").read_bytes()
    Path("empty.mp4").touch()
    Path("junk.avi").write_text("not a video")
    Path("unfinished.mp4").write_bytes(Path("a.mp4").read_bytes().partition(b"moov")[0])
    Path("codec.mp4").write_bytes(Path("a.mp4").read_bytes().replace(b"avc1", b"zzzz"))
    with wave.open("sound.mkv", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    set_matrix(shutil.copy("a.mp4", "tilted.mp4"), 0.7071, -0.7071, 0.7071, 0.7071)
    for name, cause in {
        "absent.mp4": "No such file",
        **dict.fromkeys(("empty.mp4", "junk.avi", "unfinished.mp4"), "is cut off, or is no video"),
        **dict.fromkeys(("sound.mkv", "codec.mp4"), "no pictures in a known codec"),
        "tilted.mp4": "turned by 45°",
    }.items():
        message = run(f"predict run {name} {OUTPUTS} --overwrite", 1)
        assert (name in message, cause in message) == (True, True), message
    for words, cause in {
        "a.mp4 --only a.odgt": "is for images",
        "a.mp4 --out a.json": "MOT rows",
        "a.mp4 --draw b.avi": "a folder or an .mp4 file",
        ". --counts b.csv": "is for a video",
    }.items():
        assert cause in run(f"predict run {words}", 1)
    assert "give a video by its own name" in run_with_notes("predict run .", 1)[1]
    assert Path("det.txt").read_bytes() == before


def test_outputs_are_replaced_only_when_asked_and_inputs_never(finder):
    for camera, count in (("cam1", 3), ("cam2", 4)):
        Path(camera).mkdir()
        encode(f"{camera}/a.mp4", walk(count))
    run(f"predict run cam1/a.mp4 {OUTPUTS}")
    Path("counts.csv").write_text(Path("counts.csv").read_text() + "4,0.12,1,checked\n")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    for output in ("--out det.txt", "--counts counts.csv", "--draw drawn"):
        assert "give --overwrite" in run(f"predict run cam2/a.mp4 {output}", 1)
    for output in ("--draw cam2/a.mp4", "--counts cam2/a.mp4", "--out a.txt --counts a.txt"):
        assert "is an input or another" in run(f"predict run cam2/a.mp4 {output} --overwrite", 1)
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before
    run(f"predict run cam2/a.mp4 {OUTPUTS} --overwrite")
    assert len(counts()) == len(table("det.txt")) == len(frames("drawn/a.people.mp4")) == 4


def test_an_interrupted_run_keeps_what_it_has_done(finder, monkeypatch):
    encode("a.mp4", walk(80))
    killed = Path(f"../{Path.cwd().name}-killed")  # the files as a kill would have left them
    mot_rows = predict_video._mot_rows

    def before_writing(number, *found):
        if number == 40:
            shutil.copytree(".", killed)
        if number == 50:
            signal.raise_signal(signal.SIGINT)
        return mot_rows(number, *found)

    monkeypatch.setattr(predict_video, "_mot_rows", before_writing)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        assert "stopped after frame 50" in run(f"predict run a.mp4 {OUTPUTS}", 130)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert len(counts()) == len(table("det.txt")) == len(frames("drawn/a.people.mp4")) == 50
    assert len(table(killed / "det.txt")) == len(table(killed / "counts.csv", skiprows=1)) == 39
    assert len(frames(killed / "drawn/a.people.mp4")) == 30
    monkeypatch.setattr(predict_video, "_mot_rows", mot_rows)
    run(f"predict run a.mp4 --out {killed}/det.txt --draw {killed}/drawn --overwrite")


@pytest.mark.parametrize(("option", "name"), [("--out", "det.txt"), ("--draw", "b.mp4")])
def test_a_full_disk_is_one_line_and_leaves_whole_rows(finder, option, name):
    encode("a.mp4", walk(80))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        message = run(f"predict run a.mp4 --counts counts.csv {option} {name}", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.endswith(f"{name}: cannot be written: File too large")
    assert option == "--draw" or len(table(name)) == len(counts()) > 20
