"""`crowdnms predict`."""

import argparse
from pathlib import Path
from typing import Any

from .._io.files import VIDEO_SUFFIXES
from .._options import METHODS, real_number
from .common import add_command, add_overwrite, natural
from .onnx_options import add_onnx_options


def add_to(commands: Any) -> None:
    parser = add_command(commands, predict)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an .onnx file, a checkpoint or its run's folder")
    add("images", type=Path, metavar="IMAGES", help="a folder, one image or one video")
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--nms", choices=METHODS, help="by default soft for an ONNX model, ma for a checkpoint")
    choice("--setting", type=Path, metavar="FILE.json", help="from `compare --save`")
    add("--confidence", type=float, help="the score to count and draw from: the setting's, or 0.3")
    add("--max-detections", type=natural, metavar="K", help="per image; by default no cap")
    add("--category", help="the class to count, by name or number; by default person")
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="COCO results if .json, else CrowdHuman results; for a video, MOT detections",
    )
    add("--counts", type=Path, metavar="FILE.csv", help="the people in each frame of a video")
    add("--candidates", type=Path, metavar="FILE.npz", help="the boxes before NMS, for `compare`")
    add("--draw", type=Path, metavar="FOLDER", help="a picture of each image, or a drawn video")
    add("--only", type=Path, metavar="LABELS", help="only the images that these labels name")
    add("--split", metavar="NAME", help="the subset of those labels, such as test")
    add("--proposals", type=natural, metavar="N", help="boxes that a checkpoint scores per image")
    add("--device", help="by default a GPU if there is one")
    add_overwrite(parser)
    add_onnx_options(parser)


def predict(arguments: argparse.Namespace) -> None:
    """Find people in images or a video, with an ONNX detector or one trained here."""
    if arguments.split and not arguments.only:
        raise ValueError("--split chooses among the images of --only, which is not given")
    if arguments.candidates and arguments.candidates.suffix.lower() != ".npz":
        raise ValueError(f"--candidates must name an .npz file, got {arguments.candidates}")
    if arguments.confidence is not None:
        real_number("--confidence", arguments.confidence, 0, 1)
    if arguments.images.suffix.lower() in VIDEO_SUFFIXES and not arguments.images.is_dir():
        from .predict_video import predict_video

        predict_video(arguments)
    else:
        from .predict_images import predict_images

        predict_images(arguments)
