"""Opens the model of `crowdnms predict`: a checkpoint or an ONNX file."""

import argparse
import dataclasses
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._arrays import Array
from .._io.files import as_input
from .._io.notices import notify
from .._options import one_of
from ..yolo.heads import LAYOUTS, NORMALIZATIONS
from .onnx_options import ONNX_OPTIONS

_NEITHER = "is neither a crowdnms checkpoint nor an ONNX model, or is cut off"


@dataclasses.dataclass(frozen=True)
class Model:
    # From a PIL image, the lowest score that matters, and the method whose attributes are
    # wanted, or None for all. The columns are as in `Detections`.
    candidates: Callable[[Any, float, str | None], dict[str, Array]]
    images_at_once: int = 1
    has_attributes: bool = False
    has_nms: bool = False  # its candidates are final
    class_name: str | None = None
    normalize: str | None = None  # for an ONNX model


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def open_model(arguments: argparse.Namespace) -> Model:
    return (_open_onnx if is_onnx(arguments.model) else _open_checkpoint)(arguments)


def _is_checkpoint(path: Path) -> bool:
    """Told without torch, which a user with some other file may not have."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return any(b"format_version" in archive.read(name) for name in pickles)
    except zipfile.BadZipFile:
        return False


def _open_checkpoint(arguments: argparse.Namespace) -> Model:
    given = arguments.model
    path = as_input(given / "checkpoint.pt" if given.is_dir() else given)
    if not _is_checkpoint(path):
        raise ValueError(f"{path} {_NEITHER}. Export another library's model to an .onnx file")
    for name in ONNX_OPTIONS:
        if getattr(arguments, name) is not None:
            flag = f"--{name.replace('_', '-')}"
            raise ValueError(f"{flag} is for an ONNX model, and {path} is a checkpoint")
    from crowdnms.detector.inference import HEADS, load

    detector = load(path, arguments.device, proposals=arguments.proposals)

    def candidates(image: Any, _: float, method: str | None) -> dict[str, Array]:
        return detector.candidates(image, HEADS[method]) if method else detector.candidates(image)

    return Model(candidates, has_attributes=True)


def _open_onnx(arguments: argparse.Namespace) -> Model:
    from ..yolo import models, running, trial

    path, layout, normalize = arguments.model, arguments.layout, arguments.normalize
    if arguments.proposals is not None:
        raise ValueError(f"--proposals is for a checkpoint, and {path} is an ONNX model")
    model = models.read_model(path, _NEITHER)
    has_nms, metadata = models.is_exported(model), models.metadata_of(model)
    if has_nms:  # the first exports have no such keys, and were all of centred layouts
        layout = one_of("layout", layout or metadata.get("crowdnms_layout", "yolov8"), LAYOUTS)
        if normalize := normalize or metadata.get("crowdnms_normalize"):
            one_of("normalize", normalize, NORMALIZATIONS)
    else:
        layout = trial.choose_layout(path, model, layout, arguments.num_classes)
    providers = running.choose_providers(arguments.device)
    tried = trial.Trial(path, model, dict(arguments.input_shape or ()), providers)
    if providers and providers[0][0] not in tried.session.providers:
        notify(f"onnxruntime cannot start its {providers[0][0]}, so the model runs on the CPU")
    head = None
    if not has_nms:
        box_format = arguments.box_format or "cxcywh"
        head = tried.find_head(layout, box_format, arguments.head, arguments.num_classes)
    detector = running.OnnxDetector(path, tried, head, layout, normalize, arguments.category)
    if layout == "yolox" and not normalize:  # both kinds are common, and the file does not tell
        notify(
            "taking --normalize none, as for a stock YOLOX; ByteTrack's models find false people "
            "unless they get --normalize imagenet"
        )
    return Model(
        lambda image, floor, _: detector.candidates(image, floor),
        images_at_once=models.RUNS_AT_ONCE,
        has_nms=has_nms,
        class_name=detector.class_name,
        normalize=detector.normalize,
    )
