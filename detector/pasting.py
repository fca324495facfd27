"""Makes new overlaps by pasting people from one image beside those of another.

A small data set has few distinct pairs of people, and the crowd heads would learn them by heart.
"""

import numpy as np
from PIL import Image

from crowdnms import crowd_attributes
from crowdnms._arrays import Array

_MOST_DENSITY = 0.2  # of a person to be copied; with more, a neighbour would come along


def _cut_out(patch: Image.Image) -> Image.Image:
    """A rough mask: a body's outline, less what has the colour of the left or right edge."""
    pixels = np.asarray(patch, np.float32)
    height, width = pixels.shape[:2]
    y, x = np.linspace(0, 1, height)[:, None], np.linspace(-1, 1, width)
    half_width = np.interp(y, [0, 0.12, 0.22, 0.6, 1], [0.35, 0.45, 0.85, 0.9, 0.8])
    outline = ((half_width - abs(x)) / 0.15 + 0.5).clip(0, 1)
    contrast = np.minimum(*(abs(pixels - pixels[:, [edge]]).max(axis=2) for edge in (0, -1)))
    trunk = ((0.45 * half_width - abs(x)) / 0.15).clip(0, 1) * (y < 0.65)
    mask = outline * np.maximum(((contrast - 6) / 16).clip(0, 1), trunk)
    return Image.fromarray((255 * mask).astype(np.uint8))


def paste_people(
    image: Image.Image,
    people: Array,
    donor: Image.Image,
    donor_people: Array,
    most: int,
    random: np.random.Generator,
) -> tuple[Image.Image, Array]:
    """Paste up to `most` people, each in front of someone and at their scale."""
    is_whole = ((donor_people[:, :2] > 0) & (donor_people[:, 2:] < donor.size)).all(axis=1)
    sources = donor_people[is_whole & (crowd_attributes(donor_people)[0] < _MOST_DENSITY)]
    if not len(sources) or not len(people):
        return image, people
    image = image.copy()
    for _ in range(random.integers(most + 1)):
        source = sources[random.integers(len(sources))]
        x1, y1, x2, y2 = people[random.integers(len(people))]
        height = min(y2 - y1, image.height) * random.uniform(0.95, 1.15)
        sides = source[2:] - source[:2]
        size = np.maximum(sides * height / sides[1], 2).astype(int)
        is_alone = random.random() < 0.25  # so that being pasted does not give a neighbour away
        sideways = random.choice([-1, 1]) * (
            random.uniform(1, 3) if is_alone else random.uniform(0.1, 0.5)
        )
        feet = (x1 + x2) / 2 + sideways * (x2 - x1), y2 + random.uniform(0, 0.2) * height
        corner = (feet - size * [0.5, 1]).astype(int)
        centre = corner + size / 2
        if (centre > 0).all() and (centre < image.size).all():
            patch = donor.resize(tuple(size), Image.Resampling.BILINEAR, tuple(source))
            image.paste(patch, tuple(corner), _cut_out(patch))
            people = np.r_[people, [np.r_[corner, corner + size]]]
    return image, people
