"""A training run: its checks, loop, log and checkpoints."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor
from tqdm import tqdm

from crowdnms._io.files import PathLike
from crowdnms._io.images import image_size
from crowdnms._io.interruption import Interruption, leave_to_parent
from crowdnms._io.notices import notify, progress_bar
from crowdnms._io.outputs import check_outputs, replacing
from crowdnms.datasets import Labels
from crowdnms.datasets.image_files import find_images
from crowdnms.evaluation import compare

from .checkpoint import read_checkpoint, write_checkpoint
from .config import Config
from .data import Faults, Samples, collate
from .inference import Detector
from .model import CrowdRCNN
from .sampling import Target
from .trainer import Trainer, processes

_SECONDS_BETWEEN_CHECKPOINTS = 120


def _steps(
    samples: Samples, faults: Faults, trainer: Trainer, rank: int, workers: int
) -> Iterator[list[tuple[Tensor, list[Target]]]]:
    """This process's passes, for each remaining step."""
    config = samples.config
    own = range(rank, config.batch_size, trainer.world)
    groups = [
        own[at : at + config.images_per_pass] for at in range(0, len(own), config.images_per_pass)
    ]
    steps = range(trainer.step, config.steps)
    numbers = ([step * config.batch_size + n for n in group] for step in steps for group in groups)
    join = functools.partial(collate, config=config)
    loader = torch.utils.data.DataLoader(
        samples,
        batch_sampler=numbers,
        collate_fn=join,
        num_workers=workers,
        # A whole step is taken at once, so a whole one must load while it runs.
        prefetch_factor=max(math.ceil(len(groups) / workers), 2) if workers else None,
        pin_memory=trainer.mixed,
        worker_init_fn=leave_to_parent,
    )
    passes = []
    try:
        for images, targets, unreadable in loader:
            for fault in unreadable:
                faults.add(fault)
            passes.append((images, targets))
            if len(passes) == len(groups):
                yield passes
                passes = []
    except ValueError as error:  # a worker puts its whole traceback in the message
        raise ValueError(str(error).strip().rpartition("ValueError: ")[2]) from None


def _checked_paths(images: PathLike, labels: Labels, faults: Faults) -> dict[str, Path]:
    """Fail now, and not hours in, on an image that is missing or does not fit its labels."""
    paths = dict(zip(labels.ids, find_images(images, labels), strict=True))
    for image_id, path in paths.items():
        try:
            size = image_size(path)
        except ValueError as error:
            faults.add(str(error))
            continue
        if tuple(labels.sizes.get(image_id, size)) != size:
            raise ValueError(f"{path} has size {size}, but its labels say {labels.sizes[image_id]}")
    return paths


def _fingerprint(labels: Labels) -> str:
    columns = labels.image, labels.boxes, labels.ignore
    return hashlib.sha256(b"".join(column.tobytes() for column in columns)).hexdigest()


def _starting_point(
    checkpoint: Path, config: Config | None, labels: Labels, resume: bool
) -> tuple[Config, dict[str, Any] | None]:
    if not resume:
        if config is None:
            raise ValueError("a new run needs a preset")
        return config.changed().with_statistics(), None
    saved, state = read_checkpoint(checkpoint)
    config = (config or saved).changed()
    config = config.changed(
        pixel_mean=config.pixel_mean or saved.pixel_mean,
        pixel_std=config.pixel_std or saved.pixel_std,
    )
    for name, value in dataclasses.asdict(config).items():
        if value != getattr(saved, name) and name not in ("steps", "images_per_pass"):
            raise ValueError(f"{checkpoint} has {name}={getattr(saved, name)!r}, not {value!r}")
    if state["labels"] != _fingerprint(labels):
        raise ValueError(f"{checkpoint} was trained on other labels")
    if config.steps < state["step"]:
        raise ValueError(f"{checkpoint} is already at step {state['step']}, past {config.steps}")
    return config, state


def _new_model(config: Config, weights: PathLike | None) -> CrowdRCNN:
    if weights:
        Path(weights).stat()  # names what is missing
    torch.manual_seed(config.seed)
    source = str(weights) if weights else "hub" if config.pretrained else None
    try:
        return CrowdRCNN(config, source)
    except ValueError:
        raise
    except Exception as error:  # timm, the hub client and the weight formats each have their own
        origin = weights or "the hub (try --backbone-weights FILE)"
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"cannot load {config.backbone} from {origin}: {cause}") from error


def _open_log(path: Path, step: int) -> TextIO:
    """Drop what a killed run logged after its last checkpoint."""
    lines = path.read_text().split("\n")[:-1] if step and path.exists() else []
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines if json.loads(line)["step"] <= step)
    return path.open("a", buffering=1)


def _validate(
    detector: Detector, labels: Labels, paths: dict[str, Path], cap: int | None, progress: bool
) -> dict[str, Any]:
    faults: list[str] = []
    candidates = detector.candidates_of_files(paths, faults=faults).aligned(labels, match_by="id")
    if faults:
        notify(f"unreadable validation images, whose people count as missed: {len(faults):,}")
    outcomes = compare(labels, candidates, max_detections=cap)
    for name, outcome in outcomes.items() if progress else ():
        tqdm.write(f"{name:9}" + "".join(f"  {k} {v:.2f}" for k, v in outcome.metrics.items()))
    return {name: outcome.metrics for name, outcome in outcomes.items()}


def train(
    labels: Labels,
    images: PathLike,
    out: PathLike,
    config: Config | None,
    *,
    validation: Labels | None = None,
    validate_every: int | None = None,
    max_detections: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    backbone_weights: PathLike | None = None,
    device: str | None = None,
    workers: int | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Detector:
    """Train, and write `checkpoint.pt` and `log.jsonl` to the folder `out`.

    Checkpoints are written every two minutes, or every `checkpoint_every` steps. With `resume`,
    `config` is None, or differs from the checkpoint's only in `steps` and `images_per_pass`.
    `overwrite` lets a new run replace an earlier one.
    Validation keeps `max_detections` boxes an image: by default all, or the paper's 100.
    Ctrl-C saves the run before it raises `KeyboardInterrupt`.
    """
    checkpoint = Path(out, "checkpoint.pt")
    if checkpoint.exists() and not (resume or overwrite):
        raise ValueError(f"{out} holds an earlier run; give --resume, --overwrite or a new folder")
    config, state = _starting_point(checkpoint, config, labels, resume)
    inputs = [Path(backbone_weights)] if backbone_weights else []
    check_outputs([checkpoint, Path(out, "log.jsonl")], inputs, resume or overwrite)
    cap = config.validation_cap if max_detections is None else max_detections
    if labels.ignore.all():
        raise ValueError("the training labels hold no people")
    if validation is not None and validation.ignore.all():
        raise ValueError("the validation labels hold no people")
    faults, held_out = Faults(len(labels.ids)), {}
    samples = Samples(labels, list(_checked_paths(images, labels, faults).values()), config)
    if empty := len(labels.ids) - len(samples.paths):
        notify(f"images with no people, left out by skip_empty_images: {empty:,}")
    if validation:
        held_out = _checked_paths(images, validation, Faults(len(validation.ids)))

    with processes(device) as (chosen, rank, world), contextlib.ExitStack() as stack:
        if config.batch_size % world:
            raise ValueError(
                f"batch_size {config.batch_size} must be a multiple of the {world} processes"
            )
        model = CrowdRCNN(config) if state else _new_model(config, backbone_weights)
        trainer, detector, leads = Trainer(model, chosen, world), Detector(model), rank == 0
        if state:
            trainer.restore(state)
        if leads:
            log = stack.enter_context(_open_log(Path(out, "log.jsonl"), trainer.step))
        bar = progress_bar(
            "training", config.steps, progress and leads, initial=trainer.step, leave=True
        )
        stack.enter_context(bar)
        interruption = stack.enter_context(Interruption())

        def record(**entry: Any) -> None:
            if leads:
                log.write(json.dumps({"step": trainer.step, **entry}) + "\n")

        def save() -> None:
            """Called only for weights that have just given a finite loss."""
            if leads:
                write_checkpoint(checkpoint, config, labels=_fingerprint(labels), **trainer.state())

        def validate() -> None:
            if leads and validation and not interruption.is_asked:
                with interruption.cancelling():
                    record(validation=_validate(detector, validation, held_out, cap, progress))

        def stopped() -> KeyboardInterrupt:
            return KeyboardInterrupt(f"saved step {trainer.step:,} in {out}; go on with --resume")

        workers = (4 if trainer.mixed else 0) if workers is None else workers
        saved_at = -math.inf
        for passes in _steps(samples, faults, trainer, rank, workers):
            torch.manual_seed(hash((config.seed, trainer.step, rank)))
            try:
                losses = trainer.find_gradients(passes)
            except torch.OutOfMemoryError:
                raise MemoryError("out of GPU memory; try --set images_per_pass=1") from None
            if trainer.holds_anywhere(interruption.is_asked):
                save()
                raise stopped()
            is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            if trainer.step % checkpoint_every == 0 if checkpoint_every else is_due:
                save()
                saved_at = time.monotonic()
            trainer.update()
            loss = sum(losses.values())
            record(lr=trainer.optimizer.param_groups[0]["lr"], loss=loss, **losses)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if trainer.step == config.steps:
                trainer.find_gradients(passes)
                save()
                model.load_state_dict(trainer.state()["model"])  # without that pass's statistics
            elif validate_every and trainer.step % validate_every == 0:
                validate()
        validate()
        if interruption.is_asked:
            raise stopped()
    return detector
