"""Finds the boxes whose centre lies in a label, without trying every pair."""

import itertools
from collections.abc import Iterator

import numpy as np

from .._arrays import Array

_STRIP = 64  # centres
_AT_ONCE = 1 << 16  # pairs; more would leave the cache
_SLACK = 1e-9  # covers the rounding of a key


def spans(sizes: Array, limit: int) -> Iterator[slice]:
    """Cut a list into runs whose sizes add up to about `limit`, or to one item's."""
    batch = (np.cumsum(sizes) - sizes) // limit
    cuts = np.flatnonzero(np.diff(batch, prepend=-1)).tolist()
    return itertools.starmap(slice, itertools.pairwise([*cuts, len(sizes)]))


def _ranges(begin: Array, end: Array) -> Iterator[tuple[Array, Array]]:
    """Batches of (n, value) for every value in begin[n]..end[n]-1."""
    sizes = np.maximum(end - begin, 0)
    for span in spans(sizes, _AT_ONCE):
        own = sizes[span]
        owner = np.repeat(np.arange(span.start, span.stop), own)
        yield owner, np.arange(len(owner)) + np.repeat(begin[span] - np.cumsum(own) + own, own)


def _squeezed(coordinate: Array) -> Array:
    """Into (-0.5, 0.5), in the same order, so that adding a group's number gives one sort key."""
    return np.arcsinh(coordinate, dtype=float) / 100


def _between(keys: Array, group: Array, low: Array, high: Array) -> tuple[Array, Array]:
    return np.searchsorted(keys, group + low - _SLACK), np.searchsorted(keys, group + high + _SLACK)


def centres_inside(
    boxes: Array, box_image: Array, regions: Array, region_image: Array
) -> Iterator[tuple[Array, Array]]:
    """Batches of pairs (box, region) of one image: all with the centre inside, and a few more.

    The centres are sorted by image and y, cut into strips, and each strip is sorted by x.
    """
    x, y = (_squeezed((boxes[:, axis] + boxes[:, axis + 2]) / 2) for axis in (0, 1))
    left, top, right, bottom = _squeezed(regions).T
    by_y = np.argsort(keys := box_image + y)
    first, last = _between(keys[by_y], region_image, top, bottom)
    by_x = np.argsort(keys := np.arange(len(boxes)) // _STRIP + x[by_y])
    keys = keys[by_x]
    for region, strip in _ranges(first // _STRIP, -(-last // _STRIP)):
        for query, place in _ranges(*_between(keys, strip, left[region], right[region])):
            rank, owner = by_x[place], region[query]
            is_inside = (first[owner] <= rank) & (rank < last[owner])
            yield by_y[rank[is_inside]], owner[is_inside]
