"""The options that describe an ONNX model, for `crowdnms predict` and `crowdnms export`."""

import argparse
from typing import Any

from .._options import BOX_FORMATS
from ..yolo.heads import LAYOUTS, NORMALIZATIONS
from .common import natural

ONNX_OPTIONS = ("layout", "normalize", "box_format", "head", "num_classes", "input_shape")


def add_onnx_options(parser: argparse.ArgumentParser) -> Any:
    """Returns their group."""
    group = parser.add_argument_group("an ONNX model")
    add = group.add_argument
    layouts = "; ".join(f"{name} is {layout.shape}" for name, layout in LAYOUTS.items())
    add("--layout", choices=LAYOUTS, help=f"{layouts}. Ultralytics' models need none")
    add(
        "--normalize",
        choices=NORMALIZATIONS,
        help="its input: unit is RGB from 0 to 1, and the default but for yolox; none is BGR from "
        "0 to 255; imagenet is RGB with ImageNet's mean and std, as ByteTrack's models need",
    )
    add("--box-format", choices=BOX_FORMATS, help="the head's; by default cxcywh")
    add("--head", metavar="OUTPUT", help="by default the first output that is no attribute")
    add("--num-classes", type=natural, metavar="C", help="if masks or keypoints follow the classes")
    add(
        "--input-shape",
        type=_input_shape,
        action="append",
        metavar="NAME=1,3,H,W",
        help="for an input of dynamic size; by default as in its metadata, or 640 × 640",
    )
    return group


def _input_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"expected NAME=1,3,H,W, got {text!r}")
    return name, tuple(map(int, sizes.split(",")))
