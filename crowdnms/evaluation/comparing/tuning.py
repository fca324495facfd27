"""Searches each method's options on the first images, and scores the winners on the rest."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from ..._io.notices import progress_bar
from ..._options import one_of, real_number
from ...datasets.detections import Detections
from ...datasets.labels import Labels
from ..metrics import METRICS, Evaluation
from .comparison import Outcome, Setting, compare, default_settings, suppress_all
from .verdict import loss_of

_THRESHOLDS = {"iou_threshold": (0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8)}
# Each value is a set of options, since sigma means nothing without its decay.
_DECAYS: list[dict[str, Any]] = [{"decay": "hard"}, {"decay": "linear"}]
_DECAYS += [{"decay": "gaussian", "sigma": sigma} for sigma in (0.1, 0.2, 0.3, 0.5, 0.8)]
_GRIDS: dict[str, dict[str, Any]] = {
    "greedy": _THRESHOLDS,
    "soft": {"decay": _DECAYS[1:], "iou_threshold": (0, 0.2, *_THRESHOLDS["iou_threshold"])},
    "adaptive": {**_THRESHOLDS, "decay": _DECAYS},
    "noh": {
        **_THRESHOLDS,
        "nearby_sigma": (0.1, 0.15, 0.2, 0.3, 0.4),
        "density_threshold": (0.1, 0.2, 0.3, 0.4, 0.5),
        "rescue_weight": (None, 0.2, 0.4, 0.6, 0.8),
        "decay": _DECAYS,
    },
    "ma": {
        "count_shift": (-1, -0.5, 0, 0.5, 1),
        **_THRESHOLDS,
        "c1": (1, 2, 4, 6, 8, 12),
        "c2": (1, 2, 3, 6, 12),
        "c3": (1, 2, 4, 8),
        "weak_suppression": (True, False),
    },
}
_SWEEPS = 2
TUNED = ", tuned"  # ends the name of a tuned setting, where the untuned one stands beside it


def _changed(setting: Setting, name: str, value: Any) -> Setting:
    if name == "count_shift":
        return dataclasses.replace(setting, count_shift=value)
    options = {k: v for k, v in setting.options.items() if (name, k) != ("decay", "sigma")}
    return dataclasses.replace(
        setting, options=options | (value if name == "decay" else {name: value})
    )


def _keeps(trial: Setting, start: Setting) -> bool:
    same_shift = start.count_shift in (0, trial.count_shift)
    return same_shift and start.options.items() <= trial.options.items()


def _search(start: Setting, loss: Callable[[Setting], float], tick: Callable[[], Any]) -> Setting:
    """Coordinate descent. A change must be strictly better, so ties keep the defaults."""
    best, least = start, loss(start)
    tried = [start]
    for _ in range(_SWEEPS):
        for name, values in _GRIDS[start.method].items():
            for value in values:
                trial = _changed(best, name, value)
                if trial not in tried and _keeps(trial, start):
                    tried.append(trial)
                    if (trial_loss := loss(trial)) < least:
                        best, least = trial, trial_loss
                tick()
    return best


def tuning_split(labels: Labels, fraction: float) -> int:
    """How many images, from the first, are for tuning. Neighbouring video frames are near copies,
    so a random split would flatter the result."""
    if len(labels.ids) < 2:
        raise ValueError("tuning needs at least 2 images: some to tune on and some to report on")
    if real_number("fraction", fraction, 0, 1) in (0, 1):
        raise ValueError(f"the share of images to tune on must be between 0 and 1, got {fraction}")
    return min(max(int(fraction * len(labels.ids)), 1), len(labels.ids) - 1)


def goal_of(metric: str | None, protocol: str, candidates: Detections) -> str:
    """The metric to go by: the one asked for, else the protocol's first."""
    names = METRICS[one_of("protocol", protocol, METRICS)]
    if metric == "ji" and not candidates.has_probabilities:
        raise ValueError("JI needs scores that are probabilities; choose another metric")
    return one_of("metric", metric or names[0], (*names, "count"))


def tune(
    labels: Labels,
    candidates: Detections,
    settings: Mapping[str, Setting] | None = None,
    protocol: str | None = None,
    *,
    metric: str | None = None,
    fraction: float = 0.5,
    clip: bool = True,
    max_detections: int | None = None,
    progress: bool = False,
    with_untuned: bool = False,
    shifts_counts: bool = True,
) -> dict[str, Outcome]:
    """Tune on the first `fraction` of the images, and return the winners' outcomes on the rest.

    `metric` is one of the protocol's (by default the first), or "count" for the counting error,
    which also tunes `score_threshold`. Options that a setting already names stay fixed. With
    `with_untuned`, each setting is reported as given too, and its winner as "NAME, tuned". The
    confidence of every outcome is fitted on the first images. Without `shifts_counts`, MA's
    predicted counts stay as they are, so that every winner has `keywords()`.
    """
    goal = goal_of(metric, protocol or labels.protocol, candidates)
    candidates = candidates.aligned(labels)
    given = default_settings(candidates) if settings is None else settings
    split, end = tuning_split(labels, fraction), len(labels.ids)
    early_labels, early_candidates = labels.part(0, split), candidates.part(0, split)

    def evaluate_early(setting: Setting) -> Evaluation:
        kept, _ = suppress_all(early_candidates, setting, max_detections)
        return Evaluation(early_labels, kept, protocol, clip)

    def loss(setting: Setting) -> float:
        if setting.lacks(candidates) and setting not in given.values():  # a decay, on logits
            return math.inf
        is_shifted = setting.count_shift and not setting.zero_attributes
        if is_shifted and not shifts_counts and setting not in given.values():
            return math.inf
        evaluation = evaluate_early(setting)
        value = evaluation.counting_error()[0] if goal == "count" else evaluation.metric(goal)
        if math.isnan(value):
            raise ValueError(f"the first {split} images have nobody to measure {goal!r} on")
        return loss_of(value, goal)

    grids = [_GRIDS[setting.method] for setting in given.values()]
    trials = _SWEEPS * sum(len(values) for grid in grids for values in grid.values())
    reported = {}
    with progress_bar(f"tuning for {goal}", trials, progress) as bar:
        for name, setting in given.items():
            reported[name] = setting
            reported[name + TUNED if with_untuned else name] = _search(setting, loss, bar.update)
    confidences = {}
    for name, setting in reported.items():
        if setting.options.get("score_threshold") is None:
            confidences[name] = float(f"{evaluate_early(setting).counting_error()[1]:.6g}")
            if goal == "count":
                options = {**setting.options, "score_threshold": confidences[name]}
                reported[name] = dataclasses.replace(setting, options=options)
    late = labels.part(split, end), candidates.part(split, end)
    return compare(
        *late, reported, protocol, clip=clip, max_detections=max_detections, confidences=confidences
    )
