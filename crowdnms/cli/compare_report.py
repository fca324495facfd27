"""The text that `crowdnms compare` prints."""

import math
from collections.abc import Mapping

from .._options import METHODS
from ..evaluation import Detections, Difference, Outcome, Setting
from ..evaluation.comparing.tuning import TUNED
from ..evaluation.comparing.verdict import figure, loss_of
from ..evaluation.resampling import FEWEST_BLOCKS
from .common import format_table
from .scoring import cell, heading

ALREADY_SUPPRESSED = (
    "No verdict: these boxes seem to have been through NMS already, since next to none has a "
    "duplicate. No method can bring back the people that it removed. Save the detector's boxes "
    "before its NMS, or with an IoU threshold of 1."
)


def accuracy_table(outcomes: Mapping[str, Outcome]) -> str:
    rows = [
        [
            name,
            *map(cell, each.metrics.values()),
            f"{each.seconds * 1e6:.0f}",
            f"{each.count_error:.2f}",
            f"{each.confidence:.3f}",
        ]
        for name, each in outcomes.items()
    ]
    metrics = map(heading, next(iter(outcomes.values())).metrics)
    return format_table(["method", *metrics, "NMS µs", "count error", "at confidence"], rows)


def difference_table(
    outcomes: Mapping[str, Outcome],
    gaps: Mapping[str, Difference],
    goal: str,
    confidence: float | None,
) -> str:
    """Best first. With no `confidence`, each row has its own."""
    rows: list[list[str]] = []
    for name in gaps or outcomes:
        matching = outcomes[name].evaluation.matching
        gap = gaps.get(name)
        lead = ["n/a", "n/a"]
        if gap:
            interval = "n/a" if math.isinf(gap.low) else f"{gap.low:+.2f} to {gap.high:+.2f}"
            lead = [f"{gap.value:+.2f}", interval] if rows else ["best", ""]
        own = outcomes[name].confidence if confidence is None else confidence
        rows.append([name, *lead, *(f"{n:,}" for n in matching.counts_above(own))])
    found = "people found" if matching.labels.classes is None else "objects found"
    header = ["method", f"{heading(goal)} against the best", "95% interval", found, "false boxes"]
    level = "each row's own confidence" if confidence is None else f"confidence {confidence:.3g}"
    return (
        f"{format_table(header, rows)}\nFound and false are at {level}, "
        f"with {matching.is_person.sum():,} to find."
    )


def cancelling_errors(name: str, outcome: Outcome) -> str:
    """A count can be right while its boxes are not."""
    matching = outcome.evaluation.matching
    (found, false), wanted = matching.counts_above(outcome.confidence), matching.is_person.sum()
    if false <= wanted / 10:
        return ""
    return (
        f"At the confidence where {name} counts best, {outcome.confidence:.3g}, its {false:,} "
        f"false boxes make up for {wanted - found:,} misses. To draw or track, take a higher one."
    )


def missing_attributes(
    outcomes: Mapping[str, Outcome], candidates: Detections, wants_ablation: bool
) -> str:
    absent = [name for name in METHODS if name not in outcomes]
    lines = [f"{name} needs {Setting(name).lacks(candidates)}." for name in absent]
    if "ma" in outcomes and outcomes["ma"].setting.zero_attributes:
        needs = Setting("ma").lacks(candidates)
        lines.append(f"ma ran with density=0, count=0; for more it needs each box's {needs}.")
    if wants_ablation and (needs := Setting("ma").lacks(candidates)):
        lines.append(f"--ablation needs {needs}, so its rows are left out.")
    return "\n".join(lines)


def calls_to_paste(
    outcomes: Mapping[str, Outcome], goal: str, candidates: Detections, cap: int | None
) -> str:
    """Each tuned setting, unless it did no better than the untuned one on the reported images."""
    lines = []
    for name, untuned in outcomes.items():
        if tuned := outcomes.get(name + TUNED):
            before, after = figure(untuned, goal), figure(tuned, goal)
            helped = loss_of(after, goal) < loss_of(before, goal)
            change = f"{heading(goal)} {cell(before)} to {cell(after)}"
            lines += [
                f"# {name}: tuning took {change}" + ("" if helped else ", so keep the defaults"),
                (tuned if helped else untuned).for_counting(cap).call(candidates),
            ]
    return "\n".join(lines)


def verdict(gaps: Mapping[str, Difference], goal: str) -> str:
    """A method wins if it is clearly ahead of every other method, tuned or not."""
    metric = heading(goal)
    if not gaps:
        return f"No verdict: the images have nobody to measure {metric} on."
    best = next(iter(gaps))
    method = best.removesuffix(TUNED)
    rivals = {name: gap for name, gap in gaps.items() if name.removesuffix(TUNED) != method}
    if not rivals:
        return f"No verdict: only {method} can run on these candidates."
    if math.isinf(gaps[best].low):
        return f"No verdict: on fewer than {FEWEST_BLOCKS} images, any difference may be noise."
    level = dict.fromkeys(name.removesuffix(TUNED) for name, gap in rivals.items() if gap.is_noise)
    if level:
        behind = sorted({name.removesuffix(TUNED) for name in rivals} - level.keys())
        tied = ", ".join([method, *level])
        lead = f"; {method} is ahead of {', '.join(behind)}" if behind else ""
        return f"No clear best by {metric}: the differences among {tied} are noise{lead}."
    second, gap = next(iter(rivals.items()))
    low, high = sorted((abs(gap.low), abs(gap.high)))
    return (
        f"Winner by {metric}: {best}; it leads {second} by {abs(gap.value):.2f} "
        f"(95% interval {low:.2f} to {high:.2f})."
    )
