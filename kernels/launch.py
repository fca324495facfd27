"""The host side: chooses a regime, allocates, launches, and waits at most once."""

import contextlib
import dataclasses
from typing import Any

import torch
import triton
from torch import Tensor

from crowdnms._inputs import Columns
from crowdnms._options import HARD, MA, NOH, Rule

from .finish import Replay, prepare_replay, run_replay, write_result
from .neighbours import describe_tiles
from .resident import suppress_resident
from .rounds import Progress, keep_winners, rescore_open
from .tiles import RULE_NUMBERS, Tiles, gather_tiles, group_tiles, place_rows

INTERPRETED = triton.knobs.runtime.interpret
_EXACT = {"enable_fp_fusion": False}  # a fused multiply-add would move an IoU across a gate


@dataclasses.dataclass(frozen=True)
class Tuning:
    """These change speed, never results. They are reasoned guesses, not yet timed on a GPU."""

    resident_blocks: tuple[int, ...] = (
        256,
        1024,
        2048,
        4096,
    )  # few, so that a new N seldom compiles
    resident_bytes: int = 16384  # of one column; more, or half for NOH and MA, would spill
    tile: int = 32  # at most 64, for `_next_hitters`' tags to fit 32 bits
    scan: int = 128
    most_picks_without_rounds: int = 64
    rounds: int | None = None

    def resident_block(self, rule: Rule, size: int, itemsize: int) -> int | None:
        """The smallest block that holds an image in registers, if one does."""
        most = self.resident_bytes // itemsize // (2 if rule.kind in (NOH, MA) else 1)
        return next((block for block in self.resident_blocks if size <= block <= most), None)

    def rounds_for(self, rule: Rule, size: int, limit: int) -> int:
        """A spare round costs two empty launches. Too few leave more to one slow program."""
        if self.rounds is not None:
            return self.rounds
        if limit <= self.most_picks_without_rounds:
            return 0
        usual = (8 if rule.kind == HARD else 14) + 2 * (size // 16384).bit_length()
        return usual * (4 if rule.gate < 0.2 else 2 if rule.gate < 0.4 else 1)


tuning = Tuning()


def _on_device(tensor: Tensor) -> Any:
    """Triton launches on the current device, in its current stream."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def _batch_shape(boxes: Tensor) -> tuple[int, int]:
    return (len(boxes) if boxes.ndim == 3 else 1), boxes.shape[-2]


def suppress(cast: Columns, rule: Rule, max_detections: int | None) -> tuple[Tensor, Tensor] | None:
    """The kept indices and scores, or None if a value is bad."""
    boxes, (images, size) = cast.boxes, _batch_shape(cast.boxes)
    is_batch = boxes.ndim == 3
    width = (
        size
        if max_detections is None
        else max_detections
        if is_batch
        else min(max_detections, size)
    )
    shape = (images, width) if is_batch else (width,)
    rows, scores = boxes.new_empty(shape, dtype=torch.int64), boxes.new_empty(shape)
    if images * size == 0:
        return rows.fill_(-1), scores.zero_()

    block = tuning.resident_block(rule, size, boxes.itemsize)
    with _on_device(boxes):
        if block:
            status = boxes.new_empty((images, 2), dtype=torch.int64)
            warps = min(max(block * boxes.itemsize // 512, 1), 16)
            suppress_resident[(images,)](
                *cast, rows, scores, status, size, width, *map(float, rule[1:]),
                KIND=rule.kind, BLOCK=block, num_warps=warps, **_EXACT,
            )  # fmt: skip
        else:
            status = _suppress_tiled(cast, rule, rows, scores)

    if is_batch and not rule.check_values:
        return rows, scores
    report = status.tolist()  # the one wait
    if rule.check_values and any(is_bad for _, is_bad in report):
        return None
    return (rows, scores) if is_batch else (rows[: report[0][0]], scores[: report[0][0]])


def _build_tiles(cast: Columns, rule: Rule) -> tuple[Tiles, Tensor, int]:
    """The tiles, the status [B, 2] with its bad-value flags set, and the tiles per image."""
    new, (images, size) = cast.boxes.new_empty, _batch_shape(cast.boxes)
    per_image = triton.cdiv(size, tuning.tile)
    count, slots = images * per_image, images * per_image * tuning.tile
    groups = triton.cdiv(count, tuning.scan)
    tiles = Tiles(
        rule=new(RULE_NUMBERS.value),
        boxes=new((slots, 4)),
        rows=new(slots, dtype=torch.int32),
        classes=new(slots, dtype=torch.int64),
        density=new(slots),
        scores=new(slots),
        hulls=new((count, 4)),
        class_ranges=new((count, 2), dtype=torch.int64),
        best=new(count),
        group_hulls=new((groups, 4)),
        group_class_ranges=new((groups, 2), dtype=torch.int64),
    )
    status = cast.boxes.new_zeros((images, 2), dtype=torch.int64)
    open_scores, keys = new((images, size)), new((images, size), dtype=torch.int64)
    shared = {"size": size, "per_image": per_image, "TILE": tuning.tile, "num_warps": 1, **_EXACT}
    numbers = dict(zip(Rule._fields[1:], map(float, rule[1:]), strict=True))
    place_rows[(count,)](
        *cast[:4], tiles.rule, open_scores, keys, status, KIND=rule.kind, **numbers, **shared
    )
    order = keys.argsort(dim=1)
    if cast.classes is not None:
        by_class = cast.classes.view(images, size).gather(1, order).argsort(dim=1, stable=True)
        order = order.gather(1, by_class)
    gather_tiles[(count,)](
        cast.boxes, open_scores, cast.density, cast.classes, order, tiles, **shared
    )
    group_tiles[(groups,)](tiles, count, SCAN=tuning.scan)
    return tiles, status, per_image


def _tile_sizes(per_image: int) -> dict[str, Any]:
    return {"per_image": per_image, "TILE": tuning.tile, "SCAN": tuning.scan, **_EXACT}


def _suppress_tiled(cast: Columns, rule: Rule, rows: Tensor, scores: Tensor) -> Tensor:
    (images, size), width = _batch_shape(cast.boxes), rows.shape[-1]
    tiles, status, per_image = _build_tiles(cast, rule)
    if width == 0:
        return status
    each_tile, sizes, limit = (len(tiles.best),), _tile_sizes(per_image), min(width, size)
    ruled = {"extra": cast.extra, "size": size, "KIND": rule.kind, **sizes}
    progress = Progress(
        scores=tiles.scores.clone(),
        states=torch.zeros_like(tiles.scores),
        kept_in=torch.zeros_like(tiles.rows),
        best_open=tiles.best.clone(),
        last_kept_in=torch.zeros_like(tiles.best, dtype=torch.int32),
    )
    for this_round in range(1, tuning.rounds_for(rule, size, limit) + 1):
        keep_winners[each_tile](tiles, progress, this_round=this_round, **sizes)
        rescore_open[each_tile](tiles, progress, this_round=this_round, **ruled)

    replay = Replay(
        scores=torch.empty_like(tiles.scores),
        best=torch.empty_like(tiles.best),
        best_row=torch.empty_like(progress.last_kept_in),
        final=scores.new_full((images, size), -torch.inf),
    )
    prepare_replay[each_tile](tiles, progress, replay, **ruled)
    run_replay[(images,)](tiles, progress, replay, limit=limit, **ruled)

    ranking = replay.final.sort(dim=1, descending=True, stable=True)
    blocks = triton.cdiv(width, tuning.scan)
    write_result[(images * blocks,)](
        *ranking, rows, scores, status, size, width, blocks, BLOCK=tuning.scan
    )
    return status


def describe(cast: Columns, rule: Rule) -> tuple[Tensor, Tensor, Tensor] | None:
    """Each box's (density, count, partner), or None if a value is bad."""
    zeros = cast.boxes.new_zeros(cast.boxes.shape[:-1])
    result = (
        torch.empty_like(zeros),
        torch.empty_like(zeros),
        torch.empty_like(zeros, dtype=torch.int64),
    )
    if zeros.numel() == 0:
        return result
    with _on_device(zeros):
        # Density counts any overlap, however small, so the cores are whole boxes.
        tiles, status, per_image = _build_tiles(
            cast._replace(scores=zeros), rule._replace(shrink=0.0)
        )
        describe_tiles[(len(tiles.best),)](
            tiles, *result, zeros.shape[-1], **_tile_sizes(per_image)
        )
    return None if status.any() else result
