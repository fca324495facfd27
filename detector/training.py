"""The training loop, for one process or for several under torchrun."""

import contextlib
import dataclasses
import datetime
import functools
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from crowdnms.evaluation import Labels, compare
from crowdnms.evaluation.files import PathLike, replacing
from crowdnms.evaluation.images import find_images, image_size

from .checkpoint import read_checkpoint, write_checkpoint
from .config import Config
from .data import Samples, collate
from .inference import Detector, choose_device
from .model import CrowdRCNN
from .sampling import Target

_SECONDS_BETWEEN_CHECKPOINTS = 120


def learning_rate(config: Config, step: int) -> float:
    """The rate of the update that follows `step` finished ones."""
    if config.milestones is None:
        decay = (1 + math.cos(math.pi * step / config.steps)) / 2
    else:
        decay = 0.1 ** sum(step >= milestone for milestone in config.milestones)
    return config.learning_rate * decay * min((step + 1) / max(config.warmup_steps, 1), 1)


@contextlib.contextmanager
def _processes(device_name: str | None) -> Iterator[tuple[torch.device, int, int]]:
    """Join the other processes that torchrun started. Gives (device, rank, their number)."""
    device, world = choose_device(device_name), int(os.environ.get("WORLD_SIZE", 1))
    if world == 1:
        yield device, 0, 1
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # The others wait while the first one validates.
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=datetime.timedelta(hours=2)
    )
    try:
        yield device, dist.get_rank(), world
    finally:
        dist.destroy_process_group()


class Trainer:
    """The model, its optimiser, and the number of updates made."""

    def __init__(self, model: CrowdRCNN, device: torch.device, world: int) -> None:
        self.model, self.config, self.device, self.world = (
            model.to(device),
            model.config,
            device,
            world,
        )
        self.parallel: Any = DistributedDataParallel(model) if world > 1 else model
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        optimizer: Any = {
            "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
            "adamw": functools.partial(torch.optim.AdamW, fused=True),
        }[self.config.optimizer]
        self.optimizer = optimizer(self.parameters, lr=0.0, weight_decay=self.config.weight_decay)
        self.mixed = device.type == "cuda"
        has_bfloat16 = not self.mixed or torch.cuda.is_bf16_supported(including_emulation=False)
        self.half = torch.bfloat16 if has_bfloat16 else torch.float16
        self.scaler = torch.amp.GradScaler(device.type, enabled=not has_bfloat16)
        self.step = 0

    def state(self) -> dict[str, Any]:
        parts = {
            name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scaler")
        }
        return parts | {"step": self.step}

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # empty if the run so far needed none
            self.scaler.load_state_dict(state["scaler"])
        self.step = state["step"]

    def find_gradients(self, passes: list[tuple[Tensor, list[Target]]]) -> dict[str, float]:
        """Accumulate one step's gradients, and return the losses averaged over all processes."""
        self.parallel.train()
        self.optimizer.zero_grad()
        totals = torch.zeros((), device=self.device)
        for number, (images, targets) in enumerate(passes, 1):
            share = len(images) * self.world / self.config.batch_size
            targets = [Target(*(boxes.to(self.device) for boxes in target)) for target in targets]
            holds_back = self.world > 1 and number < len(passes)
            with self.parallel.no_sync() if holds_back else contextlib.nullcontext():
                with torch.autocast(self.device.type, self.half, enabled=self.mixed):
                    named = self.parallel(images.to(self.device, non_blocking=True), targets)
                losses = share * torch.stack(list(named.values()))
                self.scaler.scale(losses.sum()).backward()
            totals = totals + losses.detach() / self.world
        if self.world > 1:
            dist.all_reduce(totals)
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.config.max_gradient_norm)
        # With float16 an overflow is routine, and the scaler skips that update.
        if not totals.isfinite().all() or not (norm.isfinite() or self.scaler.is_enabled()):
            raise FloatingPointError(
                f"the loss is not finite at step {self.step + 1}. The last good checkpoint is "
                "kept; try a new run with a lower learning_rate"
            )
        return dict(zip(named, totals.tolist(), strict=True))

    def update(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.config, self.step)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.step += 1


def _steps(
    samples: Samples, first_step: int, rank: int, world: int, workers: int, pin: bool
) -> Iterator[list[tuple[Tensor, list[Target]]]]:
    """This process's passes, for each remaining step."""
    config = samples.config
    own = range(rank, config.batch_size, world)
    groups = [
        own[at : at + config.images_per_pass] for at in range(0, len(own), config.images_per_pass)
    ]
    steps = range(first_step, config.steps)
    numbers = ([step * config.batch_size + n for n in group] for step in steps for group in groups)
    join = functools.partial(collate, config=config)
    loader = iter(
        torch.utils.data.DataLoader(
            samples, batch_sampler=numbers, collate_fn=join, num_workers=workers, pin_memory=pin
        )
    )
    return ([next(loader) for _ in groups] for _ in steps)


def _checked_paths(images: PathLike, labels: Labels) -> list[Path]:
    """Fail now, and not hours in, on an image that is missing or does not fit its labels."""
    paths = find_images(images, labels)
    for image_id, path in zip(labels.ids, paths, strict=True):
        size = image_size(path)
        if tuple(labels.sizes.get(image_id, size)) != size:
            raise ValueError(f"{path} has size {size}, but its labels say {labels.sizes[image_id]}")
    return paths


def _starting_point(
    checkpoint: Path, config: Config | None, resume: bool
) -> tuple[Config, dict[str, Any] | None]:
    if not resume:
        if checkpoint.exists():
            raise ValueError(
                f"{checkpoint.parent} holds an earlier run; give --resume or a new folder"
            )
        if config is None:
            raise ValueError("a new run needs a preset")
        return config.changed(), None
    saved, state = read_checkpoint(checkpoint)
    for name, value in dataclasses.asdict((config or saved).changed()).items():
        if value != getattr(saved, name) and name not in ("steps", "images_per_pass"):
            raise ValueError(f"{checkpoint} has {name}={getattr(saved, name)!r}, not {value!r}")
    return config or saved, state


def _new_model(config: Config, weights: PathLike | None) -> CrowdRCNN:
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


def _open_log(path: Path, step: int) -> Any:
    """Drop what a killed run logged after its last checkpoint."""
    lines = path.read_text().split("\n")[:-1] if step and path.exists() else []
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines if json.loads(line)["step"] <= step)
    return path.open("a", buffering=1)


def train(
    labels: Labels,
    images: PathLike,
    out: PathLike,
    config: Config | None,
    *,
    validation: Labels | None = None,
    validate_every: int | None = None,
    resume: bool = False,
    backbone_weights: PathLike | None = None,
    device: str | None = None,
    workers: int | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Detector:
    """Train, and write `checkpoint.pt` and `log.jsonl` to the folder `out`.

    Checkpoints are written every two minutes, or every `checkpoint_every` steps. With `resume`,
    `config` is None, or differs from the checkpoint's only in `steps` and `images_per_pass`.
    """
    checkpoint = Path(out, "checkpoint.pt")
    config, state = _starting_point(checkpoint, config, resume)
    if labels.ignore.all():
        raise ValueError("the training labels hold no people")
    samples = Samples(labels, _checked_paths(images, labels), config)
    held_out = (
        dict(zip(validation.ids, _checked_paths(images, validation), strict=True))
        if validation
        else {}
    )

    with _processes(device) as (chosen, rank, world), contextlib.ExitStack() as stack:
        if config.batch_size % world:
            raise ValueError(
                f"batch_size {config.batch_size} must be a multiple of the {world} processes"
            )
        trainer = Trainer(
            CrowdRCNN(config) if state else _new_model(config, backbone_weights), chosen, world
        )
        if state:
            trainer.restore(state)
        detector, leads = Detector(trainer.model), rank == 0
        log = (
            stack.enter_context(_open_log(Path(out, "log.jsonl"), trainer.step)) if leads else None
        )
        bar = stack.enter_context(
            tqdm(
                desc="training",
                initial=trainer.step,
                total=config.steps,
                disable=not (progress and leads),
            )
        )

        def validate() -> None:
            if validation and log:
                outcomes = compare(validation, detector.candidates_of_files(held_out))
                results = {name: outcome.metrics for name, outcome in outcomes.items()}
                log.write(json.dumps({"step": trainer.step, "validation": results}) + "\n")
                for name, metrics in results.items() if progress else ():
                    bar.write(
                        f"step {trainer.step} {name:9}"
                        + "".join(f"  {k} {v:.2f}" for k, v in metrics.items())
                    )

        workers = (4 if trainer.mixed else 0) if workers is None else workers
        saved_at = -math.inf
        for passes in _steps(samples, trainer.step, rank, world, workers, trainer.mixed):
            torch.manual_seed(hash((config.seed, trainer.step, rank)))
            losses = trainer.find_gradients(passes)
            # Saved here because these weights have just given a finite loss.
            is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            if leads and (trainer.step % checkpoint_every == 0 if checkpoint_every else is_due):
                write_checkpoint(checkpoint, config, **trainer.state())
                saved_at = time.monotonic()
            trainer.update()
            loss = sum(losses.values())
            if log:
                rate = trainer.optimizer.param_groups[0]["lr"]
                log.write(
                    json.dumps({"step": trainer.step, "lr": rate, "loss": loss, **losses}) + "\n"
                )
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if (
                validate_every
                and trainer.step % validate_every == 0
                and trainer.step < config.steps
            ):
                validate()
        if leads:
            write_checkpoint(checkpoint, config, **trainer.state())
        validate()
    return detector
