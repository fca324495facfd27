"""RoIAlign over an FPN. Unlike torchvision's, it can be aligned, and waits for a GPU only once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import roi_align
from torchvision.ops.poolers import LevelMapper

from .config import Config


def pool(
    maps: list[Tensor],
    boxes: list[Tensor],
    config: Config,
    prepare: Callable[[Tensor], Tensor] = lambda level: level,
) -> Tensor:
    """[R, C, P, P]: each image's boxes in turn, each from the level that suits its size.

    A map goes through `prepare` first, but only if a box reads it.
    """
    regions = torch.cat(
        [torch.nn.functional.pad(own, (1, 0), value=image) for image, own in enumerate(boxes)]
    )
    exponents = [stride.bit_length() - 1 for stride in config.strides]
    levels = LevelMapper(exponents[0], exponents[-1])(boxes)
    counts = torch.stack([(levels == level).sum() for level in range(len(exponents))]).tolist()
    order = levels.argsort(stable=True)
    shares = list(zip(maps, regions[order].split(counts), config.strides, strict=True))
    # With no boxes the smallest map stands in, since DDP needs a gradient for every weight.
    read = [share for share, count in zip(shares, counts, strict=True) if count] or shares[-1:]
    size, samples, aligned = config.pool_size, config.pool_samples, config.pool_aligned
    parts = [
        roi_align(prepare(each), own, size, 1 / stride, samples, aligned)
        for each, own, stride in read
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts).index_select(0, order.argsort())
