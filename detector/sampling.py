"""Chooses the anchors and proposals that carry a loss."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from crowdnms._geometry import area, intersection

BACKGROUND, UNUSED = -1, -2
_PAIRS_AT_ONCE = 1 << 24  # half a million anchors by hundreds of people would not fit a GPU


class Target(NamedTuple):
    people: Tensor  # [M, 4] xyxy
    ignore: Tensor  # [I, 4]


def _inside_any(boxes: Tensor, regions: Tensor) -> Tensor:
    return (intersection(boxes[:, None], regions, torch) >= 0.5 * area(boxes)[:, None]).any(dim=1)


def assign(
    boxes: Tensor, target: Target, foreground: float, background: float, keep_best: bool = False
) -> Tensor:
    """Each box's person, or BACKGROUND, or UNUSED: between the thresholds or in an ignore region.

    With `keep_best`, the box that a person overlaps most is foreground even below the threshold.
    """
    people = torch.cat([target.people, boxes.new_zeros(1, 4)])  # so that a maximum always exists
    step = max(_PAIRS_AT_ONCE // (len(people) + len(target.ignore)), 1)
    parts, best_ious, best_boxes = [], [], []
    for number, chunk in enumerate(boxes.split(step)):
        ious = box_iou(chunk, people)
        iou, person = ious.max(dim=1)
        is_background = (iou < background) & ~_inside_any(chunk, target.ignore)
        rest = torch.where(is_background, BACKGROUND, UNUSED)
        parts.append(torch.where((iou >= foreground) & (iou > 0), person, rest))
        if keep_best:
            iou, box = ious.max(dim=0)
            best_ious.append(iou)
            best_boxes.append(box + number * step)
    matched = torch.cat(parts)
    if keep_best:
        iou, chunk_of = torch.stack(best_ious).max(dim=0, keepdim=True)
        box = torch.stack(best_boxes).gather(0, chunk_of)[0]
        needy = ((iou[0] > 0) & (matched[box] < 0)).nonzero()[:, 0]
        matched[box[needy]] = needy
    return matched


def sample(matched: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Random foreground and background rows: `size` in all, at most half of them foreground."""

    def draw(mask: Tensor, count: int) -> Tensor:
        rows = mask.nonzero()[:, 0]
        return rows[torch.randperm(len(rows), device=rows.device)[:count]]

    foreground = draw(matched >= 0, size // 2)
    return foreground, draw(matched == BACKGROUND, size - len(foreground))
