"""`crowdnms evaluate`."""

import argparse
import json
from typing import Any

import numpy as np

from .. import evaluation
from .._io.files import naming
from ..evaluation.comparing.comparison import notify_of_cap
from .common import add_command, format_table
from .scoring import add_options, cell, heading, json_ready, read_files


def add_to(commands: Any) -> None:
    add_options(add_command(commands, evaluate), "DETECTIONS")


def evaluate(arguments: argparse.Namespace) -> None:
    """Score final detections by the CrowdHuman, CityPersons or COCO protocol."""
    labels, detections = read_files(arguments)
    if arguments.max_detections is not None:
        detections = detections.best(arguments.max_detections)
        notify_of_cap({"": detections})
    with naming(arguments.labels):
        metrics = evaluation.evaluate(labels, detections, clip=not arguments.no_clip)
    if arguments.json:
        print(json.dumps(json_ready(metrics)))
        return
    empty = len(labels.ids) - np.count_nonzero(np.bincount(detections.image))
    print(
        f"{len(labels.ids):,} images ({empty:,} with no detections), "
        f"{len(detections):,} detections\n"
    )
    header = ["subset", "MR⁻² %"] if labels.protocol == "citypersons" else ["metric", "%"]
    print(format_table(header, ([heading(k), cell(v)] for k, v in metrics.items())))
