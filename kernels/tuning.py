"""The sizes that the host chooses. They change speed, never results."""

import dataclasses
import functools

import torch
from torch import Tensor

from crowdnms._options import HARD, Rule


@functools.cache
def count_sms(device: torch.device) -> int:
    """The card's multiprocessors. Without a card, an H100's."""
    is_card = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_card else 132


@dataclasses.dataclass(frozen=True)
class Tuning:
    """They come from a model of a GPU, and have not yet been timed on one."""

    most_unsorted: int = 5000  # boxes in an image, however large the batch
    pairs_per_sm: int = 2_500_000  # in a call that tries all pairs; with more, sorting pays
    room: int = 2048  # for the candidates of postprocess, at the first try
    most_bytes: int = 2**28  # of scratch memory, past which a batch runs in parts
    rows: int = 8  # that one program links or ranks
    scan: int = 128  # slots that it compares them with at a time
    fan: int = 32  # at most 32, the bits of a word
    tile: int = 64  # slots that one program sweeps
    warps: int = 8  # of that program
    chunk: int = 16  # entries of a list that it reads at a time
    # Tests set these.
    max_neighbours: int | None = None
    sweeps: int | None = None
    sweep_budget: int | None = None

    def sorts(self, boxes: Tensor, images: int, size: int) -> bool:
        if size <= self.most_unsorted:
            return False
        return images * size**2 > self.pairs_per_sm * count_sms(boxes.device)

    def room_for(self, scores: int, multi_label: bool) -> int:
        """With `multi_label` it takes less memory than the scores do."""
        return self.room // 8 + scores // 512 + 1 if multi_label else self.room

    def max_neighbours_for(self, rule: Rule, size: int) -> int:
        """The room for a box's list, a multiple of `chunk`. A longer list is searched afresh."""
        usual = 128 if rule.gate >= 0.4 else 256 if rule.gate >= 0.2 else 512
        return self.max_neighbours or max(64, min(usual, 2**26 >> size.bit_length()))

    def sweeps_for(self, rule: Rule, images: int, size: int, limit: int) -> tuple[int, int]:
        """The sweeps by the whole GPU, and how many chunks one program may then read before it
        turns to the sequential loop. A spare sweep costs a launch."""
        doublings = (size // 4096).bit_length()
        budget = min(64 + min(limit, size // 4) * (1 + size // 512) // 2, 2**29)
        if rule.kind == HARD:
            sweeps = 1 + 2 * doublings + (images * size > 65536)
        elif rule.gate < 0.05 and size <= 4096:
            sweeps, budget = 1, 0  # all overlapping boxes depend on each other
        else:
            sweeps = 1 if size <= 256 else 4 + doublings
        return self.sweeps or sweeps, budget if self.sweep_budget is None else self.sweep_budget
