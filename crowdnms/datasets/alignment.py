"""Brings detections to the labels' images and classes, and refuses those that cannot be meant."""

import collections
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from .._arrays import Array
from .._io.notices import notify
from .._options import one_of
from .categories import NO_CLASS, Categories, means_people, plain
from .labels import Labels
from .tables import ScoredTable
from .units import check_units, hits

ClassMap = Mapping[Any, Any] | str | None
Found = TypeVar("Found", bound=ScoredTable)
_VOTES_TO_DOUBT = 2  # on one label, a detector may simply have got the class wrong


def align(found: Found, labels: Labels, match_by: str | None, class_map: ClassMap) -> Found:
    one_of("match_by", match_by, (None, "id", "name"))
    if found.is_aligned and found.ids == labels.ids:
        result = found.grouped()
        if result.classes is None and labels.classes is None:
            return result
        return _with_label_classes(result, labels, class_map or "same")
    positions = labels.positions(found.ids, files=found.file_names, match_by=match_by)
    result = found.take(slice(None))
    result.ids, result.image = labels.ids, positions[found.image]
    pairs = zip(found.ids, positions, strict=True)
    result.sizes = {labels.ids[at]: found.sizes[key] for key, at in pairs if key in found.sizes}
    result.file_names, result.is_aligned = labels.file_names, True
    result = result.grouped()
    if result.are_shares:
        result.boxes, result.are_shares = _in_pixels(result, labels), False
    check_units(result, labels)
    return _with_label_classes(result, labels, class_map)


def _in_pixels(found: ScoredTable, labels: Labels) -> Array:
    sizes = np.reshape([labels.sizes.get(image, (0, 0)) for image in labels.ids], (-1, 2))
    if (unknown := sizes[found.image, 0] == 0).any():
        raise ValueError(
            "YOLO results are shares of an image's size, and the labels give none for "
            f"{labels.ids[found.image[unknown.argmax()]]!r}; give --images FOLDER"
        )
    return found.boxes * np.tile(sizes, 2)[found.image]


def _with_label_classes(found: Found, labels: Labels, class_map: ClassMap) -> Found:
    categories = labels.categories
    unclassed = np.ones(len(found), bool) if found.classes is None else found.classes == NO_CLASS
    if categories.chosen is None and unclassed.any() and len(np.unique(labels.classes)) > 1:
        raise ValueError(
            "some boxes have no class, and the labels have several; give each box one, or score "
            "one class with --category"
        )
    only = categories.chosen if labels.classes is None else labels.classes.max(initial=0)
    classes = np.full(len(found), only)
    if not unclassed.all():
        present, which = np.unique(found.classes[~unclassed], return_inverse=True)
        mapping = _pair_classes(found, labels, present.tolist(), class_map)
        paired = [NO_CLASS if mapping.get(n) is None else mapping[n] for n in present.tolist()]
        classes[~unclassed] = np.array(paired)[which]
    is_scored = classes != NO_CLASS if categories.chosen is None else classes == only
    result = found.take(slice(None) if is_scored.all() else is_scored)
    result.classes = None if labels.classes is None else classes[is_scored]
    result.class_names = {}
    if len(result) < len(found):
        kept = "" if categories.chosen is None else f" than {categories.title(categories.chosen)!r}"
        notify(f"boxes left out for being of other classes{kept}: {len(found) - len(result):,}")
    return result


def _pair_classes(
    found: ScoredTable, labels: Labels, present: list[int], class_map: ClassMap
) -> Mapping[int, int | None]:
    """The labels' class for each class `present` in the detections."""
    categories, names = labels.categories, found.class_names
    mapping: Mapping[int, int | None]
    if isinstance(class_map, str):
        one_of("class_map", class_map, ("same",))
        mapping = {n: n for n in present if n in categories.names}
    elif class_map:
        mapping = _given_map(class_map, categories, {n: names.get(n, str(n)) for n in present})
    elif all(names.get(n) for n in present) and any(categories.names.values()):
        mapping = {n: categories.find(names[n]) for n in present}
        chosen = categories.chosen
        if chosen not in (None, *mapping.values()) and means_people(categories.names[chosen or 0]):
            mapping = {n: chosen for n in present if means_people(names[n])}
    elif len(present) == len(categories.names) == 1:
        mapping = dict(zip(present, categories.names, strict=True))
    elif len(present) == 1 and not categories.are_numbered and categories.chosen is not None:
        mapping = {present[0]: categories.chosen}
    else:
        mapping = _pair_numbers(found, labels, present)
    scored = categories.names if categories.chosen is None else [categories.chosen]
    if not set(scored) & {mapping.get(n) for n in present}:
        wanted = f"of the categories {categories.listed()}"
        if categories.chosen is not None:
            number = f"with category_id {categories.chosen}, " if categories.are_numbered else ""
            wanted = f"{number}of category {categories.title(categories.chosen)!r}"
        raise ValueError(
            f"has no result {wanted}, only {[names.get(n) or n for n in present[:20]]}; "
            "if that is another numbering, give --class-map NUMBER=CATEGORY"
        )
    return mapping


def _given_map(
    class_map: Mapping[object, object], categories: Categories, present: Mapping[int, str]
) -> dict[int, int | None]:
    mapping: dict[int, int | None] = {}
    for own, wanted in class_map.items():
        if (target := categories.find(wanted)) is None:
            raise ValueError(
                f"--class-map names {wanted!r}, but the labels have only {categories.listed()}"
            )
        mapping |= {n: target for n in present if plain(own) in (str(n), plain(present[n]))}
    return mapping


def _pair_numbers(found: ScoredTable, labels: Labels, present: list[int]) -> Mapping[int, int]:
    """Tools count classes from 0, from 1 or by the labels' ids. Where the boxes lie shows which."""
    categories, votes = labels.categories, _votes(found, labels)
    ordered = sorted(categories.names)
    counted = [dict(enumerate(ordered, first)) for first in (0, 1)]
    usual = {n: n for n in ordered} if categories.are_numbered else counted[0 not in present]

    def support(mapping: Mapping[int, int]) -> int:
        return sum(votes[pair] for pair in mapping.items())

    likeliest: dict[int, int] = {}
    for (own, labelled), _ in votes.most_common():
        if own not in likeliest and labelled not in likeliest.values():
            likeliest[own] = labelled
    most = support(likeliest)
    if not categories.are_numbered:
        if support(usual) >= 0.8 * most:
            return usual
    elif 2 * support(usual) >= most:
        return usual
    elif set(present) <= usual.keys():
        if most < _VOTES_TO_DOUBT:
            return usual
    elif support(other := max(counted, key=support)) >= 0.8 * most:
        notify(f"the results number the labels' classes in order from {min(other)}; read so")
        return other
    pairs = ",".join(f"{own}={categories.title(n)}" for own, n in sorted(likeliest.items()))
    hint = "--class-map same to keep the numbers"
    raise ValueError(
        "the boxes lie mostly on labels of other classes, so they seem to be numbered another way; "
        f"give --class-map {pairs!r} if that is right, or "
        + (hint if categories.are_numbered else "--category the number to score")
    )


def _votes(found: ScoredTable, labels: Labels) -> collections.Counter[tuple[int, int]]:
    """For (class in `found`, class in `labels`), the labels on which the first is a top guess."""
    rows, people = hits(found, labels)
    scores = found.scores[rows].astype(float)
    strength = scores if found.score_range[0] < 0 else np.log(np.maximum(scores, 1e-30))
    top = np.full(len(labels), -np.inf)
    np.maximum.at(top, people, strength)
    is_strong = (strength >= top[people] - np.log(2)) & (found.classes[rows] != NO_CLASS)
    own, people = np.unique([found.classes[rows[is_strong]], people[is_strong]], axis=1)
    classes = labels.classes
    labelled = (
        np.full(len(people), labels.categories.chosen) if classes is None else classes[people]
    )
    return collections.Counter(zip(own.tolist(), labelled.tolist(), strict=True))
