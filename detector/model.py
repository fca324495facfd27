"""Faster R-CNN with an FPN, ATTB and the NOH head. Boxes are xyxy, in the pixels of its input."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, dropout, smooth_l1_loss
from torchvision.ops import FeaturePyramidNetwork, clip_boxes_to_image
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from crowdnms._geometry import area, iou

from .config import Config, check_backbone
from .deltas import decode, encode
from .heads import AttributeHead, ContextModule, NearbyHead, initialise, mean, two_layers
from .pooling import pool
from .proposals import ProposalNetwork
from .sampling import UNUSED, Target, assign, sample, true_rows


class _Sample(NamedTuple):
    """The proposals that carry a loss. From `foreground` on, fields cover only the foreground."""

    boxes: Tensor
    is_foreground: Tensor
    foreground: Tensor
    people: Tensor
    attributes: Tensor


def _widened(boxes: Tensor, times: float) -> Tensor:
    left, top, right, bottom = boxes.unbind(dim=1)
    margin = (right - left) * (times - 1) / 2
    return torch.stack([left - margin, top, right + margin, bottom], dim=1)


def _flat(name: str) -> str:
    """timm sometimes flattens a name such as "stages.0" to "stages_0"."""
    return name.replace(".", "_")


def _check_names(backbone: str, weights: str, needed: Mapping[str, Any]) -> None:
    """For a feature extractor, timm loads whatever fits and leaves the other layers random."""
    given = timm.models.load_state_dict(weights)
    present = set(map(_flat, given))
    if missing := [n for n in needed if _flat(n) not in present and "num_batches" not in n]:
        raise ValueError(
            f"{weights} is not a timm state dict of {backbone}: it lacks {len(missing):,} "
            f"tensors, such as {missing[0]!r}, and begins with {next(iter(given), None)!r}"
        )


def _backbone(config: Config, weights: str | None) -> Any:
    """`weights` is "hub", a file, or None for random ones."""
    check_backbone(config.backbone)
    with torch.device("meta"):
        outline: Any = timm.create_model(config.backbone, features_only=True)
    available = outline.feature_info.reduction()
    if not set(config.strides) <= set(available):
        raise ValueError(f"{config.backbone} has strides {available}, not {list(config.strides)}")
    if weights is not None and weights != "hub":
        _check_names(config.backbone, weights, outline.state_dict())
    return timm.create_model(
        config.backbone,
        features_only=True,
        out_indices=[available.index(stride) for stride in config.strides],
        pretrained=weights is not None,
        pretrained_cfg_overlay=None if weights in (None, "hub") else {"file": weights},
    )


class CrowdRCNN(nn.Module):
    def __init__(self, config: Config, backbone_weights: str | None = None) -> None:
        super().__init__()
        self.config = config
        self.backbone = _backbone(config, backbone_weights)
        extra_level = LastLevelMaxPool() if len(config.anchor_sizes) > len(config.strides) else None
        self.fpn = FeaturePyramidNetwork(
            self.backbone.feature_info.channels(), config.channels, extra_level
        )
        initialise(self.fpn)
        self.rpn = ProposalNetwork(config)
        self.levels = [str(stride) for stride in config.strides]
        features = config.channels * config.pool_size**2
        self.box_head = two_layers(features, config.head_width, 5)  # a logit and four deltas
        narrow = config.crowd_channels or config.channels
        self.narrow = (
            nn.Conv2d(config.channels, narrow, 1) if config.crowd_channels else nn.Identity()
        )
        initialise(self.narrow)
        self.context = ContextModule(narrow, config.context_dilation)
        patch, width = narrow * config.pool_size**2, config.crowd_width or config.head_width
        self.attribute_head = AttributeHead(patch, width)
        self.nearby_head = (
            NearbyHead(2 * patch, width)
            if config.crowd_crop
            else NearbyHead(features, config.head_width)
        )
        if config.pretrained:
            self._freeze_early_layers()
        self.train()

    def _freeze_early_layers(self) -> None:
        """Freeze what runs before the end of the last stage within `frozen_stride`."""
        stages = self.backbone.feature_info.info
        early = [
            stage["module"] for stage in stages if stage["reduction"] <= self.config.frozen_stride
        ]
        if not early:
            return
        for name, module in self.backbone.named_modules():
            if _flat(name) == _flat(early[-1]):
                module.requires_grad_(False)
                return
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> "CrowdRCNN":
        super().train(mode)
        for module in self.backbone.modules():
            if self.config.pretrained and isinstance(module, nn.BatchNorm2d):
                module.eval().requires_grad_(False)
        return self

    def _propose(
        self, images: Tensor, targets: list[Target] | None
    ) -> tuple[list[Tensor], Tensor, dict[str, Tensor]]:
        stages = self.backbone(images.contiguous(memory_format=torch.channels_last))
        maps = list(self.fpn(dict(zip(self.levels, stages, strict=True))).values())
        proposals, losses = self.rpn(images, maps, targets)
        return maps[: len(self.levels)], proposals, losses

    def _crowd_boxes(self, deltas: Tensor, proposals: Tensor) -> Tensor:
        """The boxes that the crowd heads look at."""
        if not self.config.crowd_crop:
            return proposals
        boxes = decode(deltas.detach(), proposals)
        # A diverging run gives NaN, at which RoIAlign would read outside the map.
        return boxes.where((boxes[:, 2:] - boxes[:, :2] >= 1).all(dim=1, keepdim=True), proposals)

    def _with_context(self, level: Tensor) -> Tensor:
        narrowed = self.narrow(level)
        return torch.cat([narrowed, self.context(narrowed)], dim=1)

    def _crowd_features(self, maps: list[Tensor], boxes: list[Tensor]) -> Tensor:
        """[R, 2·C, P, P]: each box's narrowed features, and then its context."""
        if self.config.crowd_crop:
            boxes = [_widened(own, self.config.crowd_crop) for own in boxes]
        features = pool(maps, boxes, self.config, self._with_context)
        return dropout(features, self.config.crowd_dropout, self.training)

    def _sample(self, proposals: Tensor, targets: list[Target]) -> list[_Sample]:
        config, offered, matches, samples = self.config, [], [], []
        for own, target in zip(proposals, targets, strict=True):
            boxes = torch.cat([own, target.people])
            matched = assign(boxes, target, config.foreground_iou, config.background_iou)
            offered.append(boxes)
            matches.append(matched.where(area(boxes) > 0, UNUSED))  # not the padding
        chosen = sample(matches, config.sampled_proposals)
        for boxes, target, matched, (foreground, background) in zip(
            offered, targets, matches, chosen, strict=True
        ):
            rows, person = torch.cat([foreground, background]), matched[foreground]
            samples.append(
                _Sample(
                    boxes=boxes[rows],
                    is_foreground=matched[rows] >= 0,
                    foreground=boxes[foreground],
                    people=target.people[person],
                    attributes=target.attributes[person],
                )
            )
        return samples

    def _box_losses(self, outputs: Tensor, batch: _Sample, foreground: Tensor) -> dict[str, Tensor]:
        deltas, wanted = outputs[foreground, 1:], batch.is_foreground.float()
        if self.config.quality_scores:  # 0.2 at an IoU of 0.5, and 1 from 0.9
            fit = iou(decode(deltas.detach(), batch.foreground), batch.people, torch)
            wanted[foreground] = ((fit - 0.4) / 0.5).clamp(0, 1)
        score = binary_cross_entropy_with_logits(outputs[:, 0], wanted, reduction="none")
        truth = encode(batch.people, batch.foreground)
        box = smooth_l1_loss(deltas, truth, beta=1 / 9, reduction="sum")
        return {"score": mean(score), "box": box / max(len(outputs), 1)}

    def forward(self, images: Tensor, targets: list[Target]) -> dict[str, Tensor]:
        """The weighted losses of a padded batch, [B, 3, H, W]."""
        maps, proposals, losses = self._propose(images, targets)
        samples = self._sample(proposals, targets)
        batch = _Sample(*map(torch.cat, zip(*samples, strict=True)))
        pooled = pool(maps, [each.boxes for each in samples], self.config)
        rows = true_rows(batch.is_foreground, torch.arange(len(batch.people), device=pooled.device))
        outputs = self.box_head(pooled).float()
        losses |= self._box_losses(outputs, batch, rows)

        read = self._crowd_boxes(outputs[rows, 1:], batch.foreground)
        boxes = list(read.split([len(each.people) for each in samples]))
        features = self._crowd_features(maps, boxes)
        density, count = AttributeHead.losses(
            self.attribute_head(features),
            batch.attributes,
            self.config.density_quantile,
        )
        neighbours = [
            NearbyHead.targets(target.people, own)
            for target, own in zip(targets, boxes, strict=True)
        ]
        overlap, nearby = NearbyHead.losses(
            self.nearby_head(features if self.config.crowd_crop else pooled[rows]),
            torch.cat(neighbours),
            len(batch.boxes),
        )
        return losses | {
            "density": self.config.density_weight * density,
            "count": self.config.count_weight * count,
            "overlap": self.config.nearby_weight * overlap,
            "nearby": self.config.nearby_weight * nearby,
        }

    def candidates(
        self, image: Tensor, size: tuple[int, int], min_score: float, heads: tuple[str, ...]
    ) -> dict[str, Tensor]:
        """Boxes before NMS, with the outputs of `heads` ("attb", "noh"), for one padded image
        [1, 3, H, W] whose real (width, height) is `size`."""
        maps, (padded,), _ = self._propose(image, None)
        proposals = padded[area(padded) > 0]
        pooled = pool(maps, [proposals], self.config)
        outputs = self.box_head(pooled).float()
        rows = (outputs[:, 0].sigmoid() > min_score).nonzero()[:, 0]
        outputs = outputs[rows]
        boxes = decode(outputs[:, 1:], proposals[rows])
        boxes = clip_boxes_to_image(boxes, size[::-1]) if self.config.clip else boxes
        found = {"boxes": boxes, "scores": outputs[:, 0].sigmoid()}
        if not heads:
            return found
        read = self._crowd_boxes(outputs[:, 1:], proposals[rows])
        return found | self.attributes(maps, pooled, rows, read, boxes, heads)

    def attributes(
        self,
        maps: list[Tensor],
        pooled: Tensor,
        rows: Tensor,
        read: Tensor,
        boxes: Tensor,
        heads: tuple[str, ...],
    ) -> dict[str, Tensor]:
        """What `heads` say of the final `boxes`, which are `rows` of the `pooled` proposals."""
        found, crops, margin = {}, self.config.crowd_crop, self.config.crowd_margin
        if "attb" in heads or crops:
            features = self._crowd_features(maps, [read])
        if "attb" in heads:
            predicted = self.attribute_head(features)
            found["density"], found["count"] = AttributeHead.decode(predicted, margin)
        if "noh" in heads:
            predicted = self.nearby_head(features if crops else pooled[rows])
            found["overlap"], found["nearby"] = NearbyHead.decode(predicted, read, boxes)
        return found
