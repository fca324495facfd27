"""The matchings of greatest total IoU, on which the Jaccard index rests."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csgraph

from .._arrays import Array
from ..datasets.neighbours import spans

_EDGES_AT_ONCE = 400
_LARGEST_MATRIX = 1 << 22


def _solve(rows: Array, people: Array, iou: Array) -> Array:
    own_rows, j = np.unique(rows, return_inverse=True)
    own_people, i = np.unique(people, return_inverse=True)
    shape = len(own_people), len(own_rows)
    if shape[0] * shape[1] <= _LARGEST_MATRIX:
        weights = np.zeros(shape)
        weights[i, j] = iou
        i, j = linear_sum_assignment(weights, maximize=True)
        is_pair = weights[i, j] > 0
    else:  # this solver must match everyone, so each person gets a column that stands for none
        costs = sparse.csr_matrix((np.round((2 - iou) * 2**24), (i, j)), shape)
        costs = sparse.hstack([costs, sparse.identity(shape[0]) * 2**25], "csr")
        i, j = csgraph.min_weight_full_bipartite_matching(costs)
        is_pair = j < shape[1]
    return np.array([own_rows[j[is_pair]], own_people[i[is_pair]]])


def assignments(
    rows: Array, people: Array, iou: Array, scores: Array, thresholds: Array
) -> Iterator[Array]:
    """For each rising score threshold, the [rows, people] of a best matching on the given edges."""
    offset = people.max(initial=0) + 1
    nodes = offset + len(scores)
    graph = sparse.coo_matrix((np.ones(len(rows), bool), (people, rows + offset)), (nodes, nodes))
    groups, group = csgraph.connected_components(graph, directed=False)
    order = np.lexsort((-iou, people, group[people]))
    rows, people, iou = rows[order], people[order], iou[order]
    pairs: list[Array] = []
    for threshold in thresholds:
        stays = scores[rows] > threshold
        if pairs and stays.all():
            yield np.concatenate(pairs, axis=1)
            continue
        rows, people, iou = rows[stays], people[stays], iou[stays]
        # Where all of a group's people like different boxes best, there is nothing to solve.
        best = np.flatnonzero(np.diff(people, prepend=-1))
        is_contested = np.zeros(groups, bool)
        is_contested[group[people[best[np.bincount(rows[best])[rows[best]] > 1]]]] = True
        best = best[~is_contested[group[people[best]]]]
        pairs = [np.array([rows[best], people[best]])]
        edges = np.flatnonzero(is_contested[group[people]])
        starts = np.r_[np.flatnonzero(np.diff(group[people[edges]], prepend=-1)), len(edges)]
        for span in spans(np.diff(starts), _EDGES_AT_ONCE):
            own = edges[starts[span.start] : starts[span.stop]]
            pairs.append(_solve(rows[own], people[own], iou[own]))
        yield np.concatenate(pairs, axis=1)
