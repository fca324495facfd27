"""From images to boxes."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from crowdnms import greedy_nms
from crowdnms._arrays import Array
from crowdnms._io.files import PathLike
from crowdnms._io.images import open_image, open_readable
from crowdnms._io.notices import notify
from crowdnms._io.pixels import as_rgb
from crowdnms._methods import FUNCTIONS
from crowdnms._options import METHODS, one_of
from crowdnms.datasets import Detections

from .checkpoint import read_checkpoint
from .data import pad, resize, to_tensor
from .model import CrowdRCNN

MIN_SCORE = 0.001
_SURE = 0.3
HEADS = {"greedy": (), "soft": (), "adaptive": ("attb",), "noh": ("noh",), "ma": ("attb",)}
Picture = PathLike | Image.Image | np.ndarray


class People(NamedTuple):
    boxes: Array  # [K, 4] xyxy, in the pixels of the upright image
    scores: Array  # [K], best first


def choose_device(device: str | None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {device!r}: {str(error).splitlines()[0]}") from None
    return chosen


def _as_image(picture: Picture) -> Image.Image:
    if isinstance(picture, str | os.PathLike):
        return open_image(picture)
    if isinstance(picture, Image.Image):
        return as_rgb(picture)
    if not isinstance(picture, np.ndarray) or picture.dtype != np.uint8:
        found = getattr(picture, "dtype", type(picture).__name__)
        raise TypeError(f"an image must be a path, a PIL image or a uint8 array, got {found}")
    if picture.ndim < 2 or picture.shape[2:] not in ((), (3,), (4,)) or not picture.size:
        raise ValueError(
            f"an image array must be [H, W] or [H, W, 3 or 4], got {list(picture.shape)}"
        )
    return as_rgb(Image.fromarray(picture))


def _ran_out(boxes: Array, scores: Array, proposals: int) -> bool:
    """Whether the last proposals, which should be background or repeats, still find new people."""
    count = len(scores)
    if count <= proposals / 2 or (scores[count * 9 // 10 :] > _SURE).mean() <= 1 / 3:
        return False
    people = greedy_nms(boxes, scores, score_threshold=_SURE, check_values=False).indices
    return bool(np.count_nonzero(people > count * 3 / 4) >= 5)


class Detector:
    """A trained model. An image is a path, a PIL image or a uint8 RGB array [H, W, 3]."""

    def __init__(self, model: CrowdRCNN) -> None:
        self.model = model

    def __call__(
        self,
        images: Picture | Sequence[Picture],
        nms: str = "ma",
        score_threshold: float = 0.3,
        **options: Any,
    ) -> Any:
        """The `People` in an image, or a list of them for a list. `options` go to the NMS."""
        if isinstance(images, list | tuple):
            return [self(image, nms, score_threshold, **options) for image in images]
        method = METHODS[one_of("nms", nms, METHODS)]
        found = self.candidates(images, HEADS[nms])  # type: ignore[arg-type]
        found["density"] = found.get("overlap", found.get("density"))
        columns = [found[name] for name in ("boxes", "scores", *method.attributes)]
        indices, scores = FUNCTIONS[nms](*columns, score_threshold=score_threshold, **options)
        return People(found["boxes"][indices], scores)

    @torch.inference_mode()
    def candidates(
        self, image: Picture, heads: tuple[str, ...] = ("attb", "noh")
    ) -> dict[str, Array]:
        """One image's boxes before NMS: `boxes scores density count overlap nearby`."""
        config, device = self.model.config, next(self.model.parameters()).device
        resized, factors = resize(_as_image(image), config)
        batch = pad([to_tensor(resized, config)], config).to(device)
        found = self.model.eval().candidates(batch, resized.size, MIN_SCORE, heads)
        arrays = {name: column.numpy(force=True) for name, column in found.items()}
        if _ran_out(arrays["boxes"], arrays["scores"], config.proposals):
            notify(
                f"the model's {config.proposals:,} proposals ran out in some images, so people may "
                "be missed; predict with a larger --proposals"
            )
        # The attributes are ratios, which resizing leaves as they are.
        return arrays | {"boxes": (arrays["boxes"] / factors).astype(np.float32)}

    def candidates_of_files(self, paths: Mapping[str, Path], faults: list[str]) -> Detections:
        """The candidates of many files, given by image id, ready for `evaluation.compare`.

        An unreadable file is noted in `faults`, and skipped.
        """
        images, sizes = {}, {}
        for image_id, image in open_readable(paths, faults):
            images[image_id], sizes[image_id] = self.candidates(image), image.size
        if paths and not images:
            raise ValueError("none of the images can be read")
        return Detections.from_images(images, sizes)


def load(
    checkpoint: PathLike, device: str | None = None, *, proposals: int | None = None
) -> Detector:
    """Load a checkpoint file, or the one in a run's folder; by default on a GPU if there is one.

    `proposals` is how many boxes the model scores in an image; by default, as in its training.
    """
    path = Path(checkpoint)
    config, contents = read_checkpoint(path / "checkpoint.pt" if path.is_dir() else path)
    if proposals is not None:
        anchors = math.ceil(config.anchors_per_level * proposals / config.proposals)
        config = config.changed(proposals=proposals, anchors_per_level=max(anchors, 1))
    model = CrowdRCNN(config)
    model.load_state_dict(contents["model"])
    return Detector(model.to(choose_device(device)).eval())
