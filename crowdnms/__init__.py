"""Fast, exact non-maximum suppression for crowds."""

try:
    import crowdnms._core as _core  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"crowdnms in {__path__[0]} has no compiled extension. Python probably found the source "
        "folder before the installed package: leave the checkout, or run `pip install -e .` in it."
    ) from error

from ._attributes import crowd_attributes, encode_nearby
from ._merging import merge_boxes
from ._methods import adaptive_nms, batched_nms, greedy_nms, ma_nms, nms, noh_nms, soft_nms
from ._postprocess import postprocess
from ._results import Detected, Merged, NMSResult
from ._shapes import mask_nms, overlap_nms, pose_nms
from ._threads import get_num_threads, set_num_threads

__version__ = "0.2.0"
__all__ = [
    "Detected",
    "Merged",
    "NMSResult",
    "adaptive_nms",
    "batched_nms",
    "crowd_attributes",
    "encode_nearby",
    "get_num_threads",
    "greedy_nms",
    "ma_nms",
    "mask_nms",
    "merge_boxes",
    "nms",
    "noh_nms",
    "overlap_nms",
    "pose_nms",
    "postprocess",
    "set_num_threads",
    "soft_nms",
]
