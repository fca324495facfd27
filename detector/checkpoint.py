"""Checkpoints: tensors and plain values only, so that loading one runs no code."""

import dataclasses
import io
from typing import Any

import torch

from crowdnms._io.files import PathLike, naming
from crowdnms._io.outputs import replacing

from .config import Config

FORMAT_VERSION = 3
_BEFORE_3 = {
    "crowd_channels": None,
    "crowd_width": None,
    "crowd_crop": None,
    "crowd_dropout": 0.0,
    "crowd_margin": None,
    "stretch": 1.0,
    "recolour": 0.0,
}
# For each version that can be read: what it did, where it had no setting.
_IMPLIED: dict[int, dict[str, Any]] = {
    1: {
        **_BEFORE_3,
        "pool_aligned": False,
        "pixel_mean": (0.485, 0.456, 0.406),
        "pixel_std": (0.229, 0.224, 0.225),
        "skip_empty_images": False,
    },
    2: _BEFORE_3,
    3: {},
}


def write_checkpoint(path: PathLike, config: Config, **state: Any) -> None:
    contents = {"format_version": FORMAT_VERSION, "config": dataclasses.asdict(config), **state}
    buffer = io.BytesIO()  # torch would turn a full disk into a RuntimeError that does not say so
    torch.save(contents, buffer)
    with replacing(path) as file:
        file.write(buffer.getbuffer())


def read_checkpoint(path: PathLike) -> tuple[Config, dict[str, Any]]:
    with open(path, "rb") as file, naming(path):
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # torch raises many types, and its message advises the unsafe loader
            raise ValueError("is cut off, or is not a crowdnms checkpoint") from None
        if (
            not isinstance(contents, dict)
            or not {"format_version", "config", "model"} <= contents.keys()
        ):
            raise ValueError("is not a crowdnms checkpoint")
        version = contents["format_version"]
        if not isinstance(version, int) or version not in _IMPLIED:
            raise ValueError(
                f"has format version {version}, and this crowdnms reads up to "
                f"{FORMAT_VERSION}; upgrade crowdnms"
            )
        return Config().changed(**_IMPLIED[version] | contents["config"]), contents
