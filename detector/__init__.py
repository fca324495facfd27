"""The reference detector: Faster R-CNN with heads that predict the attributes for crowd NMS."""

from .config import PRESETS, Config
from .heads import AttributeHead, ContextModule, NearbyHead
from .inference import Detector, load
from .training import train

__all__ = [
    "PRESETS",
    "AttributeHead",
    "Config",
    "ContextModule",
    "Detector",
    "NearbyHead",
    "load",
    "train",
]
