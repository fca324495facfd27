"""Finds the files of labelled images."""

from collections.abc import Sequence
from pathlib import Path

from .._io.files import PathLike, list_images, name_within
from .labels import Labels
from .names import match_names


def find_images(source: PathLike, labels: Labels, ids: Sequence[str] | None = None) -> list[Path]:
    """The file of each labelled image, or of those in `ids`. All that are missing are counted."""
    paths, ids = list_images(source), labels.ids if ids is None else ids
    known = [name_within(source, path) for path in paths]
    attempts = []
    for naming in labels.namings():
        name_of = dict(zip(labels.ids, naming, strict=True))
        names = [name_of[image] for image in ids]
        attempts.append((names, match_names(names, known)))
    names, fits = min(attempts, key=lambda attempt: attempt[1].count([]))
    owners: dict[Path, str] = {}
    for image, fit in zip(ids, fits, strict=True):
        found = [paths[at] for at in fit]
        if len(found) > 1:
            raise ValueError(f"image {image!r} could be {found[0]} or {found[1]}")
        if found and owners.setdefault(found[0], image) != image:
            raise ValueError(f"images {owners[found[0]]!r} and {image!r} would both be {found[0]}")
    if missing := [name for name, fit in zip(names, fits, strict=True) if not fit]:
        examples = ", ".join(map(repr, missing[:5]))
        raise ValueError(
            f"{source} lacks {len(missing)} of the labelled images, such as {examples}"
        )
    return list(owners)
