"""Turns images and labels into the model's input."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor
from torchvision.transforms.functional import normalize, pil_to_tensor

from crowdnms._arrays import Array
from crowdnms._geometry import area, intersection, sides
from crowdnms._io.images import open_image
from crowdnms._io.notices import notify
from crowdnms.datasets import Labels

from .config import Config
from .pasting import paste_people
from .sampling import Target

_CROPS_ON_PEOPLE = 0.85  # the rest fall anywhere, so that all of the background is seen
_LEAST_IN_CROP = 0.4  # of a person's visible part; with less, the person is an ignore region


def resize(
    image: Image.Image, config: Config, zoom: float = 1.0, stretch: float = 1.0
) -> tuple[Image.Image, Array]:
    """The image at the model's scale, and the four factors that take a box there."""
    scale = config.scale
    if config.short_side is not None:
        scale *= min(config.short_side / min(image.size), config.long_side / max(image.size))
    width, height = (
        max(round(side * scale * zoom), 1) for side in (image.width * stretch, image.height)
    )
    factors = np.array([width / image.width, height / image.height] * 2)
    return image.resize((width, height), Image.Resampling.BILINEAR), factors


def to_tensor(image: Image.Image, config: Config) -> Tensor:
    config = config.with_statistics()
    mean, std = (255 * np.array([config.pixel_mean, config.pixel_std])).tolist()
    return normalize(pil_to_tensor(image).float(), mean, std)


def pad(images: Sequence[Tensor], config: Config) -> Tensor:
    """Stack images on a canvas that every level's stride divides, so that anchors line up."""
    stride = max(config.strides) << (len(config.anchor_sizes) - len(config.strides))
    height, width = (-(-max(i.shape[axis] for i in images) // stride) * stride for axis in (1, 2))
    batch = torch.zeros(len(images), 3, height, width)
    for canvas, image in zip(batch, images, strict=True):
        canvas[:, : image.shape[1], : image.shape[2]] = image
    return batch


class Sample(NamedTuple):
    image: Tensor
    target: Target
    faults: list[str]  # of the files that were passed over on the way


def collate(samples: list[Sample], config: Config) -> tuple[Tensor, list[Target], list[str]]:
    images, targets, faults = zip(*samples, strict=True)
    return pad(images, config), list(targets), list(itertools.chain(*faults))


def _most_faults(images: int) -> int:
    """A few unreadable images are slips; more are a broken copy of the data."""
    return min(max(images // 20, 3), images // 2)


def _too_many(fault: str, images: int) -> ValueError:
    return ValueError(f"{fault}. Over {_most_faults(images):,} of {images:,} images are unreadable")


class Faults:
    """Names each unreadable image once, and stops the run when there are many."""

    def __init__(self, images: int) -> None:
        self._images = images
        self._seen: set[str] = set()

    def add(self, fault: str) -> None:
        if fault not in self._seen:
            self._seen.add(fault)
            if len(self._seen) > _most_faults(self._images):
                raise _too_many(fault, self._images)
            notify(f"skipped {fault}")


class Samples(torch.utils.data.Dataset[Sample]):
    """The endless stream of augmented images. A sample depends only on the seed and its number,
    so a resumed run, or one with more processes, sees the same stream."""

    def __init__(self, labels: Labels, paths: list[Path], config: Config) -> None:
        self.labels, self.config = labels, config
        peopled = np.unique(labels.image[~labels.ignore]).tolist()
        self._positions = peopled if config.skip_empty_images else range(len(paths))  # in `labels`
        self.paths = [paths[position] for position in self._positions]

    def __getitem__(self, number: int) -> Sample:
        config = self.config
        epoch, place = divmod(number, len(self.paths))
        position = _shuffled(config.seed, epoch, len(self.paths))[place]
        random = np.random.default_rng([config.seed, 1, number])
        faults: list[str] = []
        image, people, ignore = self._augmented(position, config.crop, random, faults)
        donor, partner = random.integers(len(self.paths), size=2).tolist()
        if config.pastes:
            source = self._augmented(donor, None, random, faults)[:2]
            image, people = paste_people(image, people, *source, config.pastes, random)
        if random.random() < config.blend:
            other, more_people, more_ignore = self._augmented(partner, config.crop, random, faults)
            if other.size == image.size:
                image = Image.blend(image, other, random.uniform(0.4, 0.6))
                people, ignore = np.r_[people, more_people], np.r_[ignore, more_ignore]
        if config.recolour:  # last, so that pasted people do not stand out
            image = _recoloured(image, config.recolour, random)
        target = Target.of(*(torch.tensor(b, dtype=torch.float32) for b in (people, ignore)))
        return Sample(to_tensor(image, config), target, faults)

    def _readable(self, position: int, faults: list[str]) -> tuple[int, Image.Image]:
        """The image at `position`, or else the next one that can be read."""
        for step in range(_most_faults(len(self.paths)) + 1):
            place = (position + step) % len(self.paths)
            try:
                return place, open_image(self.paths[place])
            except ValueError as error:
                faults.append(str(error))
        raise _too_many(faults[-1], len(self.paths))

    def _augmented(
        self,
        position: int,
        crop: tuple[int, int] | None,
        random: np.random.Generator,
        faults: list[str],
    ) -> tuple[Image.Image, Array, Array]:
        config = self.config
        zoom = config.zoom ** random.uniform(-1, 1)
        stretch = config.stretch ** random.uniform(-1, 1) if config.stretch > 1 else 1.0
        position, image = self._readable(position, faults)
        image, factors = resize(image, config, zoom, stretch)
        people, ignore = (b * factors for b in self.labels.in_image(self._positions[position]))
        frame = np.array([0, 0, *image.size])
        if config.clip:
            people = people.clip(0, np.tile(frame[2:], 2))
        people = people[(np.minimum(*sides(people)) >= 1) & (intersection(people, frame) > 0)]
        if crop is not None:
            image, people, ignore = _crop(image, people, ignore, crop, random)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            people, ignore = (
                b[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [image.width, 0, image.width, 0]
                for b in (people, ignore)
            )
        if config.colour_jitter:
            for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                image = enhancer(image).enhance(1 + config.colour_jitter * random.uniform(-1, 1))
        return image, people, ignore


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, size: int) -> Array:
    return np.random.default_rng([seed, 0, epoch]).permutation(size)


def _recoloured(image: Image.Image, chance: float, random: np.random.Generator) -> Image.Image:
    """In a small data set, the model would know each person by their clothes."""
    if random.random() < chance:
        image = Image.merge("RGB", [image.getchannel(c) for c in random.permutation(3).tolist()])
    if random.random() < chance:
        gamma = 1.8 ** random.uniform(-1, 0.6)
        image = image.point(lambda level: round(255 * (level / 255) ** gamma))
    return image


def _crop(
    image: Image.Image,
    people: Array,
    ignore: Array,
    size: tuple[int, int],
    random: np.random.Generator,
) -> tuple[Image.Image, Array, Array]:
    extent = np.minimum(size, image.size)
    room = image.size - extent
    corner = random.uniform(0, room)
    if len(people) and random.random() < _CROPS_ON_PEOPLE:
        centre = people[random.integers(len(people))].reshape(2, 2).mean(axis=0)
        corner = (centre - extent * random.uniform(0.2, 0.8, 2)).clip(0, room)
    window = np.r_[corner.round(), corner.round() + extent]
    visible = area(people.clip(0, np.tile(image.size, 2)))
    stays = intersection(people, window) >= _LEAST_IN_CROP * visible
    ignore = np.concatenate([ignore, people[~stays]])
    ignore = ignore[intersection(ignore, window) > 0]
    shift = np.tile(window[:2], 2)
    return image.crop(tuple(window)), people[stays] - shift, ignore - shift
