"""Simulated crowds, for the demo, the tests and the benchmarks.

The defaults follow a real detector on a station crowd: 46 people in 960×540 pixels and about 1,150
candidates, most of them with scores near 0.001, in the raster order of a one-stage head.
"""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ._arrays import Array
from ._attributes import crowd_attributes, encode_nearby
from ._geometry import iou, to_xywh, to_xyxy

if TYPE_CHECKING:
    from PIL import Image


@dataclasses.dataclass(frozen=True)
class Scene:
    seed: int
    size: tuple[int, int]  # width, height
    people: Array  # [M, 4] xyxy labels, from back to front
    candidates: dict[str, Array]  # float32 boxes, scores, density, count, overlap and nearby


def _place_people(random: np.random.Generator, count: int, size: tuple[int, int]) -> Array:
    """Cxcywh boxes that grow towards the camera. About a third walk close beside someone."""
    depth = random.uniform(0, 1, count)
    height = (50 + 70 * depth) * random.uniform(0.9, 1.1, count)
    x = random.uniform(0.04, 0.96, count) * size[0]
    y = 40 + depth * (size[1] - 110)
    people = np.stack([x, y, height * random.uniform(0.36, 0.44, count), height], axis=1)
    for index in np.flatnonzero(random.random(count) < 0.3):
        friend = people[random.integers(count)]
        side = random.choice([-1, 1]) * random.uniform(0.16, 0.45)
        step = friend[2:] * [side, random.uniform(-0.08, 0.08)]
        people[index] = np.r_[friend[:2] + step, friend[2:] * random.uniform(0.94, 1.06)]
    return people[np.argsort(people[:, 1] + people[:, 3] / 2)]


def _jitter(random: np.random.Generator, boxes: Array, spread: Array) -> Array:
    noise = random.normal(size=boxes.shape) * np.reshape(spread, (-1, 1))
    return np.c_[boxes[:, :2] + boxes[:, 2:] * noise[:, :2], boxes[:, 2:] * np.exp(noise[:, 2:])]


def _noisy_attributes(random: np.random.Generator, boxes: Array, people: Array) -> dict[str, Array]:
    """What good heads would predict: the labels' own attributes, plus noise."""
    truth = label_attributes(boxes, people)
    noise = random.normal(size=(len(boxes), 7))
    return {
        "density": np.clip(truth["density"] + 0.03 * noise[:, 0], 0, 0.9),
        "count": np.maximum(np.round(truth["count"] + 0.25 * noise[:, 1]), 0),
        "overlap": np.clip(truth["overlap"] + 0.03 * noise[:, 2], 0, 0.9),
        "nearby": truth["nearby"] + 0.03 * noise[:, 3:],
    }


def label_attributes(boxes: Array, people: Array) -> dict[str, Array]:
    """The attributes that a perfect head would give `boxes`. They come from the labels, so any
    result that uses them is an upper bound.

    Density and count are those of the person that a box matches at IoU 0.5, else 0. Overlap and
    nearby describe its second-best person.
    """
    nobody = np.zeros((2, 4), people.dtype)
    people = np.concatenate([people, nobody])
    with np.errstate(invalid="ignore"):
        ious = np.nan_to_num(iou(boxes[:, None], people))
    best, second = np.argsort(-ious, axis=1, kind="stable")[:, :2].T
    rows = np.arange(len(boxes))
    density, count, _ = crowd_attributes(people)
    matched, overlap = ious[rows, best] >= 0.5, ious[rows, second]
    return {
        "density": density[best] * matched,
        "count": count[best] * matched,
        "overlap": overlap,
        "nearby": encode_nearby(boxes, people[second]) * (overlap > 0)[:, None],
    }


def generate(seed: int = 0, people: int = 46, size: tuple[int, int] = (960, 540)) -> Scene:
    """A crowd with its labels and about 25 candidates a person. The seed decides everything."""
    random = np.random.default_rng(seed)
    crowd = _place_people(random, people, size)
    labels = to_xyxy(crowd, "cxcywh")
    hidden = np.triu(iou(labels[:, None], labels), 1).max(axis=1, initial=0)  # by someone in front

    # Confident boxes lie close to a person, and doubtful ones scatter.
    owner = np.repeat(np.arange(people), 16)
    is_close = np.arange(len(owner)) % 16 < 6
    confident = random.uniform(0.6, 0.92, len(owner)) * (1 - 0.45 * hidden[owner])
    doubtful = 0.001 * 300 ** random.random(len(owner)) ** 1.5
    spread = np.where(is_close, 0.02, 0.04 - 0.02 * np.log(doubtful))
    # Clutter comes in small clumps, a fifth of them far larger than a person.
    clumps = _place_people(random, 2 * people, size)
    clumps[:, 2:] *= np.where(random.random((len(clumps), 1)) < 0.25, 5, 0.7)
    clutter = _jitter(random, clumps[random.integers(len(clumps) or 1, size=9 * people)], 0.17)
    boxes = np.concatenate([_jitter(random, crowd[owner], spread), clutter])
    scores = np.r_[
        np.where(is_close, confident, doubtful), 0.001 + random.exponential(0.002, len(clutter))
    ]

    order = np.lexsort((boxes[:, 0], boxes[:, 1] // 8, boxes[:, 3] > 100))
    corners = to_xyxy(boxes[order], "cxcywh")
    columns = {
        "boxes": corners,
        "scores": scores[order],
        **_noisy_attributes(random, corners, labels),
    }
    return Scene(seed, size, labels, {k: v.astype(np.float32) for k, v in columns.items()})


def render(scene: Scene) -> "Image.Image":
    """Paint the people as simple figures on a mottled floor."""
    from PIL import Image, ImageDraw

    random = np.random.default_rng([scene.seed, 1])
    floor = random.integers(95, 135, (9, 16, 3), dtype=np.uint8)
    image = Image.fromarray(floor).resize(scene.size, Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for x, y, w, h in to_xywh(scene.people):
        coat, trousers = (tuple(colour) for colour in random.integers(0, 256, (2, 3)).tolist())
        for left in (0.15, 0.55):
            pen.rectangle(
                (x + left * w, y + 0.55 * h, x + (left + 0.3) * w, y + h), trousers, "black"
            )
        pen.rounded_rectangle((x, y + 0.18 * h, x + w, y + 0.62 * h), 0.2 * w, coat, "black")
        pen.ellipse((x + 0.28 * w, y, x + 0.72 * w, y + 0.19 * h), (232, 196, 160), "black")
    return image


def write_data_set(folder: Path, images: int = 200, seed: int = 0, overwrite: bool = False) -> None:
    """Write small scenes as Images/, train.odgt, val.odgt and the latter's candidates.npz.

    It remakes a folder that it made, and needs `overwrite` for any other that holds files.
    """
    from .datasets import Detections
    from .datasets.formats.candidates import write_candidates

    notice = folder / "SIMULATED.txt"
    if folder.exists() and any(folder.iterdir()) and not (overwrite or notice.is_file()):
        raise ValueError(f"{folder} is not empty; name a new folder, or give --overwrite")
    scenes = {f"{n:05d}": generate(seed * images + n, 9, (256, 192)) for n in range(images)}
    lines = []
    for name, scene in scenes.items():
        picture = render(scene)  # first, so that without Pillow no folder is left behind
        (folder / "Images").mkdir(parents=True, exist_ok=True)
        picture.save(folder / "Images" / f"{name}.png")
        people = [{"tag": "person", "fbox": box} for box in to_xywh(scene.people).round(2).tolist()]
        width, height = scene.size
        lines.append(
            json.dumps({"ID": name, "width": width, "height": height, "gtboxes": people}) + "\n"
        )
    notice.write_text("Simulated by `crowdnms scenes`, which replaces these files if run again.\n")
    split = images * 4 // 5
    (folder / "train.odgt").write_text("".join(lines[:split]))
    (folder / "val.odgt").write_text("".join(lines[split:]))
    held_out = {name: scene.candidates for name, scene in list(scenes.items())[split:]}
    write_candidates(folder / "candidates.npz", Detections.from_images(held_out))
