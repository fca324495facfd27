"""Everything that decides a model and its training. A checkpoint carries a copy."""

import dataclasses
import itertools
from typing import Annotated, Any, Literal

import msgspec
import timm

Count = Annotated[int, msgspec.Meta(ge=1)]
Whole = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Weight = Annotated[float, msgspec.Meta(ge=0)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


def check_backbone(name: str) -> None:
    if ":" in name or not timm.is_model(name):  # timm would fetch a name like "hf-hub:..."
        raise ValueError(f"timm has no backbone {name!r}")


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are the MA-NMS paper's CrowdHuman recipe."""

    preset: str = "crowdhuman"  # the one that these settings began as

    # Model
    backbone: str = "resnet50.tv_in1k"  # a timm name; its `a1` weights do not suit SGD
    pretrained: bool = True  # start from ImageNet weights, with frozen batch norm
    frozen_stride: Whole = 4  # pretrained layers up to this stride do not train
    strides: tuple[Count, ...] = (4, 8, 16, 32)  # of the FPN's levels
    channels: Count = 256
    head_width: Count = 1024
    pool_size: Count = 7
    pool_samples: Count = 2  # RoIAlign's sampling ratio
    pool_aligned: bool = True  # without it, RoIAlign reads half a cell off
    context_dilation: Count = 2
    crowd_channels: Count | None = 16  # ATTB reads the maps narrowed to these; None is all
    crowd_width: Count | None = 256  # of the FC layers that read them; None is `head_width`
    # Both heads read a crop of the final box, this many times as wide, with its context.
    # None follows the papers: the proposal, and no context for the NOH head.
    crowd_crop: Annotated[float, msgspec.Meta(ge=1, le=8)] | None = None
    crowd_dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    crowd_margin: Share | None = None  # see `AttributeHead.decode`
    # Square roots of anchor areas, for each level. One more entry adds a level for the RPN alone.
    anchor_sizes: tuple[tuple[Positive, ...], ...] = ((32,), (64,), (128,), (256,), (512,))
    anchor_ratios: tuple[Positive, ...] = (1, 2, 3)  # height over width

    # Input
    short_side: Count | None = 800  # None scales every image by `scale`
    long_side: Count = 1400
    scale: Positive = 1.0
    clip: bool = False  # clip labels and outputs to the image
    # For RGB from 0 to 1. None is the backbone's own, which a run then records.
    pixel_mean: tuple[float, float, float] | None = None
    pixel_std: tuple[Positive, Positive, Positive] | None = None
    skip_empty_images: bool = True  # train only on images with a person

    # Proposals
    anchors_per_level: Count = 2000  # that go into the proposals' NMS
    proposal_iou: Share = 0.7
    proposals: Count = 1000
    foreground_iou: Share = 0.5
    background_iou: Share = 0.5
    sampled_anchors: Count = 256
    sampled_proposals: Count = 512

    # Losses
    quality_scores: bool = False  # a person's score is trained towards how well the box fits, not 1
    density_weight: Weight = 2.0
    density_quantile: Share = 0.5  # above 0.5, too low a density costs more than too high a one
    count_weight: Weight = 0.5
    nearby_weight: Weight = 1.0

    # Schedule
    optimizer: Literal["sgd", "adamw"] = "sgd"
    learning_rate: Positive = 0.04
    weight_decay: Weight = 1e-4
    max_gradient_norm: Positive = 35.0
    steps: Count = 39_979
    warmup_steps: Whole = 800
    milestones: tuple[Count, ...] | None = (18_750, 28_125)  # None is a cosine decay
    batch_size: Count = 16  # images per step, over all processes
    images_per_pass: Count = 2  # in one process at a time; gradients accumulate to the batch
    seed: Whole = 0

    # Augmentation, beyond flips
    crop: tuple[Count, Count] | None = None  # width, height
    zoom: Annotated[float, msgspec.Meta(ge=1)] = 1.0  # scales vary from 1 / zoom to zoom
    stretch: Annotated[float, msgspec.Meta(ge=1)] = 1.0  # likewise, the width alone
    colour_jitter: Share = 0.0
    recolour: Share = 0.0  # the chance of shuffled channels, and that of another gamma
    pastes: Whole = 0  # the most people to paste in from another image
    blend: Share = 0.0  # the share of samples that are two images laid over each other

    def __post_init__(self) -> None:
        extra_levels = len(self.anchor_sizes) - len(self.strides)
        if not self.strides or extra_levels not in (0, 1):
            raise ValueError("anchor_sizes needs an entry for each stride, and may have one more")
        if any(b != 2 * a for a, b in itertools.pairwise(self.strides)):
            raise ValueError("each stride must be twice the one before")
        counts = {len(sizes) for sizes in self.anchor_sizes}
        if len(counts) != 1 or 0 in counts or not self.anchor_ratios:
            raise ValueError("every level needs the same number of anchor sizes, and a ratio")
        if self.background_iou > self.foreground_iou:
            raise ValueError("background_iou must not be above foreground_iou")

    @property
    def validation_cap(self) -> int | None:
        """The paper's recipes are scored as it scores them, on 100 detections an image."""
        return 100 if self.preset in ("crowdhuman", "citypersons") else None

    def with_statistics(self) -> "Config":
        """A copy in which `pixel_mean` and `pixel_std` are numbers."""
        if self.pixel_mean and self.pixel_std:
            return self
        check_backbone(self.backbone)
        try:
            own = timm.models.get_pretrained_cfg(self.backbone)
        except RuntimeError:
            raise ValueError(f"timm has no weights named {self.backbone!r}") from None
        own = own or timm.models.PretrainedCfg()  # ImageNet's, for a backbone with no weights
        return self.changed(
            pixel_mean=self.pixel_mean or own.mean, pixel_std=self.pixel_std or own.std
        )

    def changed(self, **changes: Any) -> "Config":
        """A copy with some fields replaced. Names, types and ranges are checked."""
        fields = dataclasses.asdict(self)
        if unknown := sorted(changes.keys() - fields.keys()):
            raise ValueError(f"there is no setting {unknown[0]!r}; there are {', '.join(fields)}")
        try:
            return msgspec.convert(fields | changes, Config)
        except msgspec.ValidationError as error:
            raise ValueError(f"bad setting: {error}") from None


_SLIM = Config(
    preset="slim",
    backbone="resnet18.a1_in1k",
    strides=(8, 16),
    channels=64,
    head_width=256,
    pool_samples=1,
    pool_aligned=False,
    crowd_channels=12,
    crowd_width=96,
    crowd_crop=2.0,
    crowd_dropout=0.3,
    crowd_margin=0.05,
    anchor_sizes=((32, 45, 64), (90, 140, 220)),
    anchor_ratios=(2.4,),
    short_side=540,
    long_side=960,
    skip_empty_images=False,
    anchors_per_level=1500,
    proposal_iou=0.8,
    proposals=1000,
    sampled_proposals=256,
    quality_scores=True,
    density_weight=4.0,
    density_quantile=0.65,
    count_weight=1.0,
    optimizer="adamw",
    learning_rate=1e-3,
    weight_decay=0.05,
    max_gradient_norm=5.0,
    steps=9000,
    warmup_steps=100,
    milestones=None,
    batch_size=2,
    crop=(320, 256),
    zoom=1.3,
    stretch=1.2,
    colour_jitter=0.3,
    recolour=0.5,
    pastes=6,
    blend=0.2,
)

PRESETS = {
    "crowdhuman": Config(),
    "citypersons": Config(
        preset="citypersons",
        anchor_ratios=(2.44,),
        short_side=None,
        scale=1.3,
        clip=True,
        foreground_iou=0.7,
        learning_rate=0.02,
        steps=5_580,
        milestones=(3_720, 4_650),
        images_per_pass=1,
    ),
    "slim": _SLIM,
    # For generated scenes: it downloads nothing.
    "tiny": dataclasses.replace(
        _SLIM,
        preset="tiny",
        backbone="resnet10t",
        pretrained=False,
        strides=(8,),
        channels=32,
        head_width=128,
        crowd_dropout=0.0,
        anchor_sizes=((36, 54, 76),),
        short_side=None,
        anchors_per_level=400,
        proposals=200,
        sampled_proposals=96,
        quality_scores=False,
        density_quantile=0.5,
        learning_rate=3e-3,
        steps=900,
        warmup_steps=20,
        crop=None,
        zoom=1.0,
        stretch=1.0,
        colour_jitter=0.0,
        recolour=0.0,
        pastes=0,
        blend=0.0,
    ),
}
