"""The heads that predict crowd attributes. They take pooled features, so they fit any detector.

R is the number of proposals, C the channels of a feature map and P the side of a pooled patch.
Boxes are xyxy.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss
from torchvision.ops import box_iou

from crowdnms import crowd_attributes, encode_nearby
from crowdnms._geometry import iou

from .deltas import decode, encode

MAX_DENSITY = 0.9  # at 1 the rules would spare exact duplicates
NEARBY_OVERLAP = 0.3  # NOH-NMS reads `nearby` from this overlap on, so it is trained from there


def mean(losses: Tensor) -> Tensor:
    """Zero for no losses, and still part of the graph, which DDP needs."""
    return losses.sum() / max(len(losses), 1)


def initialise(module: nn.Module) -> None:
    """Kaiming initialisation for every convolution and linear layer in `module`."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, a=1)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def two_layers(features: int, width: int, outputs: int) -> nn.Sequential:
    """Two hidden FC layers, and an output layer that starts near zero."""
    output = nn.Linear(width, outputs)
    hidden = nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    layers = nn.Sequential(nn.Flatten(), *hidden, output)
    initialise(layers)
    nn.init.normal_(output.weight, std=0.001)
    return layers


class ContextModule(nn.Sequential):
    """ATTB's context: a 5×5 dilated convolution and a 1×1, shared by all feature maps."""

    def __init__(self, channels: int, dilation: int = 2) -> None:
        dilated = nn.Conv2d(channels, channels, 5, padding=2 * dilation, dilation=dilation)
        super().__init__(dilated, nn.ReLU(), nn.Conv2d(channels, channels, 1))
        initialise(self)

    def forward(self, features: Tensor) -> Tensor:
        # On a CPU, oneDNN's gradient of a large dilated convolution takes minutes in channels-last.
        return super().forward(features.contiguous() if features.is_cpu else features)


class AttributeHead(nn.Module):
    """MA-NMS's attribute branch, ATTB. `features` is C·P·P."""

    def __init__(self, features: int, width: int = 1024) -> None:
        super().__init__()
        self.layers = two_layers(2 * features, width, 2)

    def forward(self, pooled: Tensor, pooled_context: Tensor | None = None) -> Tensor:
        """[R, C, P, P] from the feature maps and from their context, to raw [R, 2].

        The two may come already joined, as [R, 2·C, P, P].
        """
        joined = pooled if pooled_context is None else torch.cat([pooled, pooled_context], dim=1)
        return self.layers(joined).float()

    @staticmethod
    def targets(people: Tensor, matched: Tensor) -> Tensor:
        """[R, 2]: the density and count of the person that each proposal is matched to."""
        density, count, _ = crowd_attributes(people)
        return torch.stack([density, count], dim=1)[matched]

    @staticmethod
    def losses(outputs: Tensor, targets: Tensor, quantile: float = 0.5) -> tuple[Tensor, Tensor]:
        """The density and count losses of foreground proposals.

        The rules use only the part of a density above their threshold, which an unsure head seldom
        reaches. A `quantile` above 0.5 makes it lean high.
        """
        density = smooth_l1_loss(outputs[:, 0], targets[:, 0], beta=0.1, reduction="none")
        density = density * 2 * torch.where(outputs[:, 0] < targets[:, 0], quantile, 1 - quantile)
        # Quadratic up to a whole person: L1 would learn the median count, which is 0.
        count = smooth_l1_loss(outputs[:, 1], targets[:, 1], beta=1.0, reduction="none")
        return mean(density), mean(count)

    @staticmethod
    def decode(outputs: Tensor, margin: float | None = None) -> tuple[Tensor, Tensor]:
        """Density and count for `ma_nms`. The count is rounded, since the rule reads 0.97 as 0.

        A `margin` is added to the density, to allow for loose boxes, and taken from an unrounded
        count. A box then gets one mild hit for each neighbour that it may have, and no spare one.
        """
        density, count = outputs[:, 0] + (margin or 0), outputs[:, 1].clamp(min=0)
        return density.clamp(0, MAX_DENSITY), count.round() if margin is None else count - margin


class NearbyHead(nn.Module):
    """NOH-NMS's head: how much a proposal overlaps a second person, and where that person is."""

    def __init__(self, features: int, width: int = 1024) -> None:
        super().__init__()
        self.layers = two_layers(features, width, 5)

    def forward(self, pooled: Tensor) -> Tensor:
        """[R, C, P, P] to [R, 5]: the overlap, and four deltas from the proposal."""
        outputs = self.layers(pooled).float()
        return torch.cat([outputs[:, :1].sigmoid(), outputs[:, 1:]], dim=1)

    @staticmethod
    def targets(people: Tensor, proposals: Tensor) -> Tensor:
        """[R, 5]: each proposal's IoU with, and deltas to, its second-best person; else zeros."""
        if len(people) < 2:
            return proposals.new_zeros(len(proposals), 5)
        ious, ranking = box_iou(proposals, people).sort(dim=1, descending=True, stable=True)
        overlap, deltas = ious[:, 1:2], encode(people[ranking[:, 1]], proposals)
        return torch.cat([overlap, deltas * (overlap > 0)], dim=1)

    @staticmethod
    def losses(outputs: Tensor, targets: Tensor, sampled: int) -> tuple[Tensor, Tensor]:
        """The overlap and delta losses of foreground proposals, out of `sampled` in all."""
        overlap = smooth_l1_loss(outputs[:, 0], targets[:, 0], beta=0.02, reduction="none")
        deltas = smooth_l1_loss(outputs[:, 1:], targets[:, 1:], reduction="none")
        deltas = deltas.where(targets[:, :1] > NEARBY_OVERLAP, 0).sum()
        return mean(overlap), deltas / max(sampled, 1)

    @staticmethod
    def decode(outputs: Tensor, proposals: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Overlap and nearby for `noh_nms`, which measures from the final `boxes`.

        When the head cannot tell on which side the neighbour stands, its deltas average out to the
        box itself, and NOH-NMS would spare duplicates. The overlap has no such fault. So where the
        deltas imply more overlap than was predicted, the neighbour is moved out until it fits.
        """
        overlap, others = outputs[:, 0], decode(outputs[:, 1:], proposals)
        too_close = iou(proposals, others, torch) > overlap + 1e-3
        step = ((others - boxes)[:, :2] + (others - boxes)[:, 2:]).repeat(1, 2) / 2
        stretches = 1.1 ** torch.arange(48, device=boxes.device) - 1
        tried = others + stretches[:, None, None] * step
        misfits = (iou(boxes, tried, torch) > overlap)[:-1].cumprod(dim=0).sum(dim=0)
        moved = others + (stretches[misfits] * too_close)[:, None] * step
        return overlap, encode_nearby(boxes, moved)
