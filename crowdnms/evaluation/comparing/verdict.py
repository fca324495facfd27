"""Tells which differences between methods are more than noise."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..._arrays import Array
from ..metrics import HIGHER_IS_BETTER, METRICS
from ..resampling import Resamples
from .comparison import Outcome


class Difference(NamedTuple):
    """A method's figure minus the best one's, with a 95% interval; endless on too few images."""

    value: float
    low: float
    high: float

    @property
    def is_noise(self) -> bool:
        return self.low <= 0 <= self.high


def figure(outcome: Outcome, metric: str) -> float:
    return outcome.count_error if metric == "count" else outcome.metrics[metric]


def loss_of(value: float, metric: str) -> float:
    """Lower is better."""
    return -value if metric in HIGHER_IS_BETTER else value


def _resampled(outcome: Outcome, metric: str, resamples: Resamples) -> Array:
    if metric != "count":
        return outcome.evaluation.resampled(metric, resamples)
    errors = outcome.evaluation.counting_errors(outcome.confidence)
    return resamples.total(errors) / resamples.images


def differences(
    outcomes: Mapping[str, Outcome], metric: str | None = None
) -> dict[str, Difference]:
    """Each outcome's difference from the best, which comes first. All must be of the same images.

    `metric` is one of the protocol's (by default the first), or "count". The result is empty if
    that has no value.
    """
    evaluation = next(iter(outcomes.values())).evaluation
    metric = metric or METRICS[evaluation.protocol][0]
    values = {name: figure(outcome, metric) for name, outcome in outcomes.items()}
    if any(map(math.isnan, values.values())):
        return {}
    ranked = sorted(values, key=lambda name: loss_of(values[name], metric))
    resamples = Resamples(len(evaluation.labels.ids))
    resampled = {name: _resampled(outcomes[name], metric, resamples) for name in ranked}
    result = {}
    for name in ranked:
        gap = values[name] - values[ranked[0]]
        margin = resamples.margin(resampled[name] - resampled[ranked[0]])
        result[name] = Difference(gap, gap - margin, gap + margin)
    return result
