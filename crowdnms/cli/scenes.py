"""`crowdnms scenes`."""

import argparse
from pathlib import Path
from typing import Any

from ..scenes import write_data_set
from .common import add_command, add_overwrite, natural


def add_to(commands: Any) -> None:
    parser = add_command(commands, scenes)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--images", type=natural, default=200)
    parser.add_argument("--seed", type=natural, default=0)
    add_overwrite(parser)


def scenes(arguments: argparse.Namespace) -> None:
    """Write a small simulated data set, to try the other commands on."""
    write_data_set(arguments.folder, arguments.images, arguments.seed, arguments.overwrite)
    print(f"Wrote {arguments.images} simulated images and their labels to {arguments.folder}")
