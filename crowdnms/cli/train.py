"""`crowdnms train`."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

from ..datasets.reading import LABEL_FORMATS, read_labels
from .common import add_command, add_label_choices, add_overwrite, natural


def add_to(commands: Any) -> None:
    parser = add_command(commands, train)
    add = parser.add_argument
    add("labels", type=Path, metavar="LABELS", help=LABEL_FORMATS)
    add("images", type=Path, metavar="IMAGES", help="a folder, searched at any depth")
    add("--preset", choices=("slim", "crowdhuman", "citypersons", "tiny"))
    add("--out", type=Path, required=True, metavar="FOLDER")
    add(
        "--val", type=Path, metavar="LABELS", help="held-out labels, whose images are in IMAGES too"
    )
    add("--val-every", type=natural, metavar="STEPS", help="by default only at the end")
    add(
        "--max-detections",
        type=natural,
        metavar="K",
        help="per validation image: no cap, but 100 in the crowdhuman and citypersons presets",
    )
    add("--resume", action="store_true", help="go on from the checkpoint in FOLDER")
    add("--steps", type=natural)
    add("--batch-size", type=natural, help="images per step, over all processes")
    add("--seed", type=natural)
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other setting",
    )
    add("--backbone-weights", type=Path, metavar="FILE", help="instead of a download from the hub")
    add("--checkpoint-every", type=natural, metavar="STEPS", help="by default every two minutes")
    add("--workers", type=natural, help="processes that load images: 4 on a GPU, else 0")
    add_label_choices(parser)
    add("--device", help="by default a GPU if there is one")
    add_overwrite(parser)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def train(arguments: argparse.Namespace) -> None:
    """Train the reference detector and its crowd heads."""
    from crowdnms import detector
    from crowdnms.detector.checkpoint import read_checkpoint

    if arguments.resume:
        config, _ = read_checkpoint(arguments.out / "checkpoint.pt")
        if arguments.preset not in (None, config.preset):
            raise ValueError(
                f"{arguments.out} has preset {config.preset!r}, not {arguments.preset!r}"
            )
    elif arguments.preset:
        config = detector.PRESETS[arguments.preset]
    else:
        raise ValueError("a new run needs --preset")
    named = {name: getattr(arguments, name) for name in ("steps", "batch_size", "seed")}
    changes = dict(arguments.set) | {k: v for k, v in named.items() if v is not None}
    read = functools.partial(read_labels, category=arguments.category, images=arguments.images)
    labels = read(arguments.labels, split=arguments.split, for_training=True)
    is_one_set = arguments.split and arguments.val and arguments.val.samefile(arguments.labels)
    validation = arguments.val and read(arguments.val, split="val" if is_one_set else None)
    detector.train(
        labels,
        arguments.images,
        arguments.out,
        config.changed(**changes),
        validation=validation,
        max_detections=arguments.max_detections,
        validate_every=arguments.val_every,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        backbone_weights=arguments.backbone_weights,
        device=arguments.device,
        workers=arguments.workers,
        checkpoint_every=arguments.checkpoint_every,
    )
