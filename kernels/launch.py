"""The host side: allocates, launches and waits.

Every size takes the same kernels, so that the first call compiles all that later ones need. Only
images of more than `Tuning.most_unsorted` boxes may need others.
"""

import dataclasses
import math
from typing import Any

import torch
import triton
from torch import Tensor

from crowdnms._inputs import Columns, check_count
from crowdnms._options import DECAY, Labelling, Rule

from . import work
from .links import link, locate
from .reading import pick_candidates
from .results import write_attributes, write_result
from .sweeps import sweep
from .tuning import Tuning

INTERPRETED = triton.knobs.runtime.interpret
if not INTERPRETED:
    # Each launch would check that no global has changed, for half of its time. None does.
    for _kernel in (pick_candidates, link, sweep, write_result):
        _ = _kernel.cache_key  # fills the list
        _kernel.used_global_vals = {}
_MOST_IMAGES = 65535  # on a grid's second axis
_WARPS = 4  # of a program that does not sweep
tuning = Tuning()
Outputs = tuple[Any, ...]


class CompileError(RuntimeError):
    """Triton could not build one of the kernels."""


@dataclasses.dataclass(slots=True)
class Job:
    columns: Columns
    rule: Rule
    dtype: torch.dtype
    is_batch: bool
    images: int
    size: int  # slots in an image
    likely: int  # a guess at the slots in use, where only the GPU knows
    picks: Tensor | None = None  # [B, 1 + size]: their number, then each slot's row
    class_bits: int = 0
    label_mask: int = 0

    @property
    def is_rotated(self) -> bool:
        return self.columns.angles is not None

    @property
    def is_rotated_double(self) -> bool:
        """Such a call takes half as many boxes at a time, or it would run out of registers."""
        return self.dtype is torch.float64 and self.columns.angles is not None


def _launch(kernel: Any, size: int, block: int, images: int, warps: int, arguments: Any) -> None:
    """One program for each `block` of each image, and at least one."""
    grid = -(-size // block) or 1, images
    try:  # a fused multiply-add would move an IoU across a gate
        kernel[grid](*arguments, num_warps=warps, enable_fp_fusion=False)
    except Exception as error:
        # The compiler's errors are of any type. It is at fault if it fails without a launch too.
        try:
            built = kernel.warmup(*arguments, grid=grid, num_warps=warps, enable_fp_fusion=False)
            if not INTERPRETED:
                _ = built[(*grid, 1)]  # compiles the launcher, and loads the kernel
        except Exception as again:
            if "out of memory" not in str(again):
                cause = f"{type(error).__name__}: {error}"
                raise CompileError(
                    f"Triton {triton.__version__} cannot compile {kernel.__name__} ({cause})"
                ) from error
        raise


def _strides(column: Tensor | None, is_batch: bool) -> tuple[int, ...]:
    """By image, row and last axis."""
    if column is None:
        return 0, 0, 0
    strides = column.stride()
    return (strides[0], strides[1], strides[-1]) if is_batch else (0, strides[0], strides[-1])


def _link(job: Job, max_neighbours: int, hulls: Tensor | None = None) -> Tensor:
    """Returns the scratch memory."""
    boxes, scores, density, count, nearby, classes, angles, thresholds = job.columns
    extra, is_batch, size = count if nearby is None else nearby, job.is_batch, job.size
    box_image, box_row, box_side = _strides(boxes, is_batch)
    box_class = boxes.stride(2) if boxes.ndim == 4 else 0
    score_image, score_row, score_class = _strides(scores, is_batch)
    density_image, density_row, _ = _strides(density, is_batch)
    extra_image, extra_row, extra_side = _strides(extra, is_batch)
    class_image, class_row, _ = _strides(classes, is_batch)
    angle_image, angle_row, _ = _strides(angles, is_batch)
    words = work.words_for(job.images, size, max_neighbours, job.dtype)
    memory = boxes.new_empty(words, dtype=torch.int32)
    rows = tuning.rows // 2 if job.is_rotated_double else tuning.rows
    arguments = (
        boxes, box_image, box_row, box_side, box_class, scores, score_image, score_row, score_class,
        density, density_image, density_row, extra, extra_image, extra_row, extra_side,
        classes, class_image, class_row, angles, angle_image, angle_row, thresholds,
        job.picks, job.class_bits, job.label_mask, hulls, memory,
        size, max_neighbours, job.dtype is torch.float64, rows, tuning.scan, tuning.fan,
    )  # fmt: skip
    _launch(link, size, rows, job.images, _WARPS, arguments + job.rule)
    return memory


def _link_by_place(job: Job, max_neighbours: int) -> Tensor:
    """The same, with the slots sorted so that boxes that can hit each other lie close."""
    images, size, scan, fan = job.images, job.size, tuning.scan, tuning.fan
    unsorted = _link(job, 0)
    keys = unsorted.new_empty((images, size), dtype=torch.int64)
    cores = unsorted.new_empty((images, size, 4), dtype=torch.float32)
    arguments = unsorted, size, keys, cores, job.is_rotated, job.dtype is torch.float64, scan
    _launch(locate, size, scan, images, _WARPS, arguments)
    order = keys.argsort(dim=1, stable=True)  # unused slots stay last
    cores = cores.gather(1, order[..., None].expand(-1, -1, 4))
    cores = torch.nn.functional.pad(cores, (0, 0, 0, -size % (scan * fan)), value=math.inf)
    runs = cores.view(images, -1, scan, 4).amin(2)
    hulls = torch.cat([runs, runs.view(images, -1, fan, 4).amin(2)], 1)
    if job.picks is None:
        picks = torch.nn.functional.pad(order.int(), (1, 0), value=size)
    else:
        picks = torch.cat([job.picks[:, :1], job.picks[:, 1:].gather(1, order)], 1)
    return _link(dataclasses.replace(job, picks=picks), max_neighbours, hulls)


def _suppress_part(job: Job, max_neighbours: int, outputs: Outputs) -> Tensor:
    """Fills (indices, scores, labels, boxes). Returns the scratch memory."""
    rule, images, size, is_double = job.rule, job.images, job.size, job.dtype is torch.float64
    is_sorted = tuning.sorts(job.columns.boxes, images, job.likely)
    memory = (_link_by_place if is_sorted else _link)(job, max_neighbours)
    indices, scores, labels, boxes = outputs
    width = indices.shape[-1]
    limit = min(width, size)
    sweeps, budget = tuning.sweeps_for(rule, images, job.likely, limit)
    chunk = tuning.chunk // 2 if is_double else tuning.chunk  # or it would run out of registers
    is_rotated = job.is_rotated
    if job.is_rotated_double:
        chunk = max(chunk // 2, 1)
    arguments: tuple[Any, ...]
    for number in range(sweeps):
        arguments = (
            memory, size, max_neighbours, number % 2, budget if number == sweeps - 1 else -1, limit,
            rule.kind, is_rotated, is_double, tuning.tile, chunk,
        )  # fmt: skip
        _launch(sweep, size, tuning.tile, images, tuning.warps, arguments)
    ranking, block = None, tuning.rows
    if is_sorted:
        rows, finals = work.rows_and_finals(memory, images, size, job.dtype)
        ranking, block = rows.argsort(dim=1), tuning.scan
        finals = finals.gather(1, ranking) + 0.0  # a radix sort would part 0.0 from -0.0
        ranking = ranking.gather(1, finals.argsort(dim=1, descending=True, stable=True))
    arguments = (
        memory, size, max_neighbours, ranking, width, job.class_bits,
        indices, scores, labels, boxes, is_double, block, tuning.scan,
    )  # fmt: skip
    _launch(write_result, max(size, width), block, images, _WARPS, arguments)
    return memory


def _cut(tensors: Any, part: slice) -> list[Any]:
    return [None if each is None else each[part] for each in tensors]


def _in_parts(run: Any, job: Job, outputs: Outputs, *more: Any) -> Tensor:
    """Calls `run`, which is like `_suppress_part`, on as many images at a time as bounded memory
    allows. Returns what `work.read_status` reads."""
    max_neighbours = tuning.max_neighbours_for(job.rule, job.size)
    if job.images == 1:
        return run(job, max_neighbours, outputs, *more)
    own_bytes = 4 * work.words_for(1, job.size, max_neighbours, job.dtype)
    step = min(max(tuning.most_bytes // own_bytes, 1), _MOST_IMAGES)
    if step >= job.images:
        return run(job, max_neighbours, outputs, *more)
    counters = []
    for first in range(0, job.images, step):
        part, images = slice(first, first + step), min(step, job.images - first)
        columns = Columns._make(_cut(job.columns, part))._replace(thresholds=job.columns.thresholds)
        picks = _cut([job.picks], part)[0]
        own_job = dataclasses.replace(job, columns=columns, picks=picks, images=images)
        memory = run(own_job, max_neighbours, _cut(outputs, part), *more)
        counters.append(memory[: images * work.STATUS_WORDS].clone())
        del memory
    return torch.cat(counters)


def suppress(columns: Columns, rule: Rule, dtype: torch.dtype, cap: int | None) -> Outputs | None:
    """The kept indices and scores, or None if a value is bad."""
    *batch, size = columns.scores.shape
    images = batch[0] if batch else 1
    width = size if cap is None else cap if batch else min(cap, size)
    indices = columns.boxes.new_empty(*batch, width, dtype=torch.int64)
    scores = torch.empty_like(indices, dtype=dtype)
    if images == 0:
        return indices, scores
    job = Job(columns, rule, dtype, bool(batch), images, size, size)
    memory = _in_parts(_suppress_part, job, (indices, scores, None, None))
    if batch and not rule.check_values:
        return indices, scores
    kept, is_bad, _ = work.read_status(memory, images)
    if rule.check_values and is_bad:
        return None
    return (indices, scores) if batch else (indices[:kept], scores[:kept])


def _pick(columns: Columns, room: int, rule: Rule, dtype: torch.dtype, labelling: Labelling) -> Job:
    """The job of postprocess's candidates, of which the first `room` are listed."""
    scores = columns.scores
    *batch, anchors, classes = scores.shape
    images, bits = math.prod(batch), (classes - 1).bit_length()
    strides = _strides(scores, bool(batch))
    picks = scores.new_zeros((images, 1 + room), dtype=torch.int32)
    adjacent = 1 if strides[1] == 1 else 2 if strides[2] == 1 else 0
    for first in range(0, images, _MOST_IMAGES):
        own_scores, own_picks = (scores[first:], picks[first:]) if first else (scores, picks)
        arguments = (
            own_scores, *strides, anchors, classes, bits, rule.score_floor, columns.thresholds,
            own_picks, room, dtype is torch.float64, labelling.multi_label, adjacent,
            tuning.tile, tuning.chunk,
        )  # fmt: skip
        own_images = min(images - first, _MOST_IMAGES)
        _launch(pick_candidates, anchors, tuning.tile, own_images, _WARPS, arguments)
    label_mask = 0 if labelling.class_agnostic else (1 << bits) - 1
    return Job(columns, rule, dtype, bool(batch), images, room, room, picks, bits, label_mask)


def detect(
    columns: Columns, rule: Rule, dtype: torch.dtype, cap: int | None, labelling: Labelling
) -> Outputs | None:
    """postprocess's boxes, scores, labels and anchors, or None if a value is bad."""
    *batch, anchors, classes = columns.scores.shape
    if anchors << (classes - 1).bit_length() > 2**30:  # an anchor and a class share one int32
        raise ValueError(
            f"scores has {anchors:,} × {classes:,} values an image, too many for a GPU"
        )
    if columns.thresholds is not None:
        columns = columns._replace(thresholds=columns.thresholds.contiguous())
    has_fixed_width = bool(batch) and cap is not None
    never_waits = has_fixed_width and not rule.check_values
    most = anchors * classes if labelling.multi_label else anchors
    # Room for all would cost time and memory, but without a wait there is no second try.
    room = most if never_waits else min(most, tuning.room_for(most, labelling.multi_label))
    while True:  # twice if more pass than there is room for
        width = room if cap is None else cap if batch else min(cap, room)
        indices = columns.boxes.new_empty(*batch, width, dtype=torch.int64)
        scores, labels = torch.empty_like(indices, dtype=dtype), torch.empty_like(indices)
        boxes = scores.new_empty(*batch, width, 4)
        if batch == [0]:
            kept = 0
            break
        job = _pick(columns, room, rule, dtype, labelling)
        if never_waits:
            job.likely = room // 4
        memory = _in_parts(_suppress_part, job, (indices, scores, labels, boxes))
        if never_waits:
            break
        kept, is_bad, found = work.read_status(memory, job.images)
        check_count(found)
        if rule.check_values and is_bad:
            return None
        if found <= room:
            break
        room = found
    outputs = boxes, scores, labels, indices
    if has_fixed_width:
        return outputs
    return tuple(each.narrow(len(batch), 0, kept).contiguous() for each in outputs)


def _describe_part(job: Job, max_neighbours: int, outputs: Outputs, gate: float) -> Tensor:
    is_sorted = tuning.sorts(job.columns.boxes, job.images, job.size)
    memory = (_link_by_place if is_sorted else _link)(job, max_neighbours)
    arguments = (
        memory, job.size, max_neighbours, gate, *outputs, job.is_rotated,
        job.dtype is torch.float64, tuning.tile, tuning.chunk,
    )  # fmt: skip
    _launch(write_attributes, job.size, tuning.tile, job.images, tuning.warps, arguments)
    return memory


def describe(columns: Columns, rule: Rule) -> Outputs | None:
    """Each box's (density, count, partner), or None if a value is bad."""
    *batch, size = rows = columns.boxes.shape[:-1]
    images, dtype = math.prod(batch), columns.boxes.dtype
    outputs = tuple(columns.boxes.new_empty(rows, dtype=k) for k in (dtype, dtype, torch.int64))
    if images == 0:
        return outputs
    # Density counts any overlap, however small.
    touching = rule._replace(kind=DECAY, gate=0.0, shrink=0.0, score_floor=0.0)
    columns = columns._replace(scores=torch.ones_like(outputs[0]))
    job = Job(columns, touching, dtype, bool(batch), images, size, size)
    memory = _in_parts(_describe_part, job, outputs, rule.gate)
    _, is_bad, _ = work.read_status(memory, images)
    return None if is_bad else outputs
