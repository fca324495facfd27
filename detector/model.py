"""Faster R-CNN with an FPN, ATTB and the NOH head. Boxes are xyxy, in the pixels of its input."""

import itertools
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign, clip_boxes_to_image
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from .config import Config
from .heads import BOX_CODER, AttributeHead, ContextModule, NearbyHead, decode, initialise, mean, two_layers
from .proposals import ProposalNetwork
from .sampling import Target, assign, sample


def _backbone(config: Config, weights: str | None) -> Any:
    """`weights` is "hub", a file, or None for random ones."""
    if not timm.is_model(config.backbone):  # timm would fetch a name like "hf-hub:..."
        raise ValueError(f"timm has no backbone {config.backbone!r}")
    with torch.device("meta"):
        available = timm.create_model(config.backbone, features_only=True).feature_info.reduction()
    if not set(config.strides) <= set(available):
        raise ValueError(f"{config.backbone} has strides {available}, not {list(config.strides)}")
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
        self.fpn = FeaturePyramidNetwork(self.backbone.feature_info.channels(), config.channels, extra_level)
        initialise(self.fpn)
        self.rpn = ProposalNetwork(config)
        self.levels = [str(stride) for stride in config.strides]
        self.pool = MultiScaleRoIAlign(self.levels, config.pool_size, config.pool_samples)
        features = config.channels * config.pool_size**2
        self.box_head = two_layers(features, config.head_width, 5)  # a logit and four deltas
        self.context = ContextModule(config.channels, config.context_dilation)
        self.attribute_head = AttributeHead(features, config.head_width)
        self.nearby_head = NearbyHead(features, config.head_width)
        if config.pretrained:
            self._freeze_backbone()

    def _frozen_norms(self) -> list[nn.Module]:
        norms = [each for each in self.backbone.modules() if isinstance(each, nn.BatchNorm2d)]
        return [*norms] if self.config.pretrained else []

    def _freeze_backbone(self) -> None:
        stages = self.backbone.feature_info.info
        early = [s["module"] for s in stages if s["reduction"] <= self.config.frozen_stride]
        frozen, names = self._frozen_norms(), [name for name, _ in self.backbone.named_modules()]
        if early:
            last = next(name for name in names if name.replace(".", "_") == early[-1].replace(".", "_"))
            frozen.append(self.backbone.get_submodule(last))
            before = itertools.takewhile(last.__ne__, names)
            frozen += [self.backbone.get_submodule(n) for n in before if n and not last.startswith(n + ".")]
        for module in frozen:
            module.requires_grad_(False)

    def train(self, mode: bool = True) -> "CrowdRCNN":
        super().train(mode)
        for norm in self._frozen_norms():
            norm.eval()
        return self

    def _propose(
        self, images: Tensor, targets: list[Target] | None
    ) -> tuple[dict[str, Tensor], list[Tensor], dict[str, Tensor]]:
        stages = self.backbone(images.contiguous(memory_format=torch.channels_last))
        maps = self.fpn(dict(zip(self.levels, stages, strict=True)))
        return maps, *self.rpn(images, list(maps.values()), targets)

    def _pooled(self, maps: dict[str, Tensor], boxes: list[Tensor], images: Tensor) -> Tensor:
        return self.pool(maps, boxes, [tuple(images.shape[2:])])

    def _pooled_context(self, maps: dict[str, Tensor], boxes: list[Tensor], images: Tensor) -> Tensor:
        return self._pooled({level: self.context(maps[level]) for level in self.levels}, boxes, images)

    def forward(self, images: Tensor, targets: list[Target]) -> dict[str, Tensor]:
        """The weighted losses of a padded batch, [B, 3, H, W]."""
        config = self.config
        maps, proposals, losses = self._propose(images, targets)
        sampled, foregrounds, is_person, deltas, attributes, neighbours = [], [], [], [], [], []
        for boxes, target in zip(proposals, targets, strict=True):
            boxes = torch.cat([boxes, target.people])
            matched = assign(boxes, target, config.foreground_iou, config.background_iou)
            foreground, background = sample(matched, config.sampled_proposals)
            rows = torch.cat([foreground, background])
            sampled.append(boxes[rows])
            is_person.append(matched[rows] >= 0)
            boxes, person = boxes[foreground], matched[foreground]
            foregrounds.append(boxes)
            deltas.append(BOX_CODER.encode_single(target.people[person], boxes))
            attributes.append(AttributeHead.targets(target.people, person))
            neighbours.append(NearbyHead.targets(target.people, boxes))

        pooled, positive = self._pooled(maps, sampled, images), torch.cat(is_person)
        outputs = self.box_head(pooled).float()
        score = binary_cross_entropy_with_logits(outputs[:, 0], positive.float(), reduction="none")
        box = smooth_l1_loss(outputs[positive, 1:], torch.cat(deltas), beta=1 / 9, reduction="sum")
        pooled = pooled[positive]
        predicted = self.attribute_head(pooled, self._pooled_context(maps, foregrounds, images))
        density, count = AttributeHead.losses(predicted, torch.cat(attributes))
        overlap, nearby = NearbyHead.losses(self.nearby_head(pooled), torch.cat(neighbours), len(positive))
        return losses | {
            "score": mean(score),
            "box": box / max(len(positive), 1),
            "density": config.density_weight * density,
            "count": config.count_weight * count,
            "overlap": config.nearby_weight * overlap,
            "nearby": config.nearby_weight * nearby,
        }

    def candidates(
        self, image: Tensor, size: tuple[int, int], min_score: float, heads: tuple[str, ...]
    ) -> dict[str, Tensor]:
        """Boxes before NMS, with the outputs of `heads` ("attb", "noh"), for one padded image
        [1, 3, H, W] whose real (width, height) is `size`."""
        maps, proposals, _ = self._propose(image, None)
        pooled = self._pooled(maps, proposals, image)
        outputs = self.box_head(pooled).float()
        rows = (outputs[:, 0].sigmoid() > min_score).nonzero()[:, 0]
        pooled, outputs, anchors = pooled[rows], outputs[rows], proposals[0][rows]
        boxes = decode(outputs[:, 1:], anchors)
        boxes = clip_boxes_to_image(boxes, size[::-1]) if self.config.clip else boxes
        found = {"boxes": boxes, "scores": outputs[:, 0].sigmoid()}
        if "attb" in heads:
            predicted = self.attribute_head(pooled, self._pooled_context(maps, [anchors], image))
            found["density"], found["count"] = AttributeHead.decode(predicted)
        if "noh" in heads:
            found["overlap"], found["nearby"] = NearbyHead.decode(self.nearby_head(pooled), anchors, boxes)
        return found
