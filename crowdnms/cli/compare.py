"""`crowdnms compare`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .. import evaluation
from .._io.files import naming, noting_reads
from .._io.notices import printable
from .._io.outputs import check_outputs
from ..evaluation import Detections, Labels, Outcome
from ..evaluation.comparing.comparison import default_settings, is_suppressed
from ..evaluation.comparing.tuning import TUNED, goal_of, tuning_split
from ..evaluation.metrics import METRICS, Evaluation
from . import compare_report as report
from .common import add_command, add_overwrite
from .scoring import add_options, json_ready, read_files
from .settings import write_setting

_CONFIDENCE = 0.3


def add_to(commands: Any) -> None:
    parser = add_command(commands, compare)
    add_options(parser, "CANDIDATES")
    add = parser.add_argument
    add("--ablation", action="store_true", help="add the rows of the MA-NMS paper's ablation")
    add("--tune", action="store_true", help="tune on the first images and report on the rest")
    add(
        "--metric",
        choices=[*sum(METRICS.values(), ()), "count"],
        help="what names the winner, and what --tune improves",
    )
    add("--save", type=Path, metavar="FILE.json", help="write the best setting, for --setting")
    add("--tune-fraction", type=float, default=0.5, metavar="F", help="of the images (0.5)")
    add("--plot", type=Path, metavar="FILE", help="draw precision-recall and miss rate curves")
    add("--picture", type=Path, metavar="FILE", help="draw one image under each method")
    add("--picture-id", metavar="ID", help="its id; by default the image with the most people")
    add("--confidence", type=float, help="the score from which to show boxes, and the one to save")
    add_overwrite(parser)


def compare(arguments: argparse.Namespace) -> None:
    """Run every NMS method on a detector's raw candidates, and say which is best."""
    figures = [path for path in (arguments.plot, arguments.picture) if path]
    outputs = *figures, arguments.save
    check_outputs(outputs, [arguments.labels, arguments.detections], arguments.overwrite)
    for path in figures:
        from ..evaluation.comparing.pictures import figure_format

        figure_format(path)
    with noting_reads() as inputs:
        labels, candidates = read_files(arguments)
        if arguments.picture:
            with naming(arguments.labels):
                pictured = _pictured_image(labels, arguments.picture_id)
            background = _background(arguments, labels, pictured)
    check_outputs(outputs, inputs, arguments.overwrite)
    goal = goal_of(arguments.metric, labels.protocol, candidates)

    title, outcomes = _run(arguments, labels, candidates, goal)
    # With --tune, the tuned settings stand for their methods.
    final = {name.removesuffix(TUNED): outcome for name, outcome in outcomes.items()}
    confidence = arguments.confidence
    shows_own = arguments.tune or arguments.save or goal == "count"
    if confidence is None and not shows_own:  # on another scale, 0.3 means nothing
        confidence = _CONFIDENCE if candidates.has_probabilities else final["greedy"].confidence
    gaps = evaluation.differences(outcomes, goal)
    best = next(iter(gaps), None)
    tables = [
        title,
        report.accuracy_table(outcomes),
        report.difference_table(outcomes, gaps, goal, confidence),
    ]
    remarks = [
        report.missing_attributes(final, candidates, arguments.ablation),
        report.calls_to_paste(outcomes, goal, candidates, arguments.max_detections),
        report.cancelling_errors(best, outcomes[best]) if best and confidence is None else "",
        report.verdict(gaps, goal),
    ]
    if is_suppressed(candidates):
        remarks, best = [report.ALREADY_SUPPRESSED], None
    refusal = _why_not_to_save(outcomes[best] if best else None) if arguments.save else ""
    if arguments.save and best and not refusal:
        remarks.insert(-1, _save(arguments, best, outcomes[best], candidates))
    if arguments.json:
        print(json.dumps({name: json_ready(each.metrics) for name, each in final.items()}))
        print(*filter(None, remarks), sep="\n\n", file=sys.stderr)
    else:
        print(*tables, *filter(None, remarks), sep="\n\n")

    if arguments.plot:
        from ..evaluation.comparing.pictures import draw_curves

        draw_curves(arguments.plot, {k: each.evaluation.matching for k, each in final.items()})
    if arguments.picture:
        image = labels.part(pictured, pictured + 1), candidates.part(pictured, pictured + 1)
        _draw_image(arguments, *image, final, confidence, background)
    if refusal:
        raise ValueError(f"{refusal}, so {arguments.save} was not written")


def _why_not_to_save(best: Outcome | None) -> str:
    if best is None:
        return "there is no verdict"
    matching = best.evaluation.matching
    found, wanted = matching.counts_above(best.confidence)[0], matching.is_person.sum()
    if found < wanted / 10:
        return f"the boxes do not fit the labels: the best row finds {found:,} of {wanted:,}"
    return ""


def _save(arguments: argparse.Namespace, name: str, best: Outcome, candidates: Detections) -> str:
    """Returns a remark."""
    setting = best.for_counting(arguments.max_detections)
    confidence = best.confidence if arguments.confidence is None else arguments.confidence
    write_setting(arguments.save, setting.keywords() | {"score_threshold": confidence})
    remark = printable(f"Saved {name} to {arguments.save}, at confidence {confidence:.3g}.")
    needs = " and ".join(setting.columns(candidates))
    return f"{remark} It needs each box's {needs} from the detector." if needs else remark


def _run(
    arguments: argparse.Namespace, labels: Labels, candidates: Detections, goal: str
) -> tuple[str, dict[str, Outcome]]:
    """A line that says what was scored, and the outcomes."""
    settings, cap = default_settings(candidates, arguments.ablation), arguments.max_detections
    options = {"clip": not arguments.no_clip, "max_detections": cap}
    images, limit = len(labels.ids), "" if cap is None else f"; at most {cap} detections each"
    if not arguments.tune:
        with naming(arguments.labels):
            outcomes = evaluation.compare(labels, candidates, settings, **options)
        return f"{images:,} images{limit}.", outcomes
    split = tuning_split(labels, arguments.tune_fraction)
    options |= {"metric": goal, "fraction": arguments.tune_fraction, "with_untuned": True}
    options["shifts_counts"] = not arguments.save
    with naming(arguments.labels):
        outcomes = evaluation.tune(labels, candidates, settings, progress=True, **options)
    title = f"Tuned on the first {split:,} images, reported on the other {images - split:,}"
    return f"{title}{limit}.", outcomes


def _pictured_image(labels: Labels, image_id: str | None) -> int:
    if image_id is None:
        return int(np.bincount(labels.image[~labels.ignore]).argmax())
    if image_id in labels.ids:
        return labels.ids.index(image_id)
    return int(labels.positions([image_id], what="--picture-id")[0])


def _background(arguments: argparse.Namespace, labels: Labels, at: int) -> np.ndarray | None:
    if not arguments.images:
        return None
    from .._io.images import open_image
    from ..datasets.image_files import find_images

    return np.asarray(open_image(find_images(arguments.images, labels, [labels.ids[at]])[0]))


def _draw_image(
    arguments: argparse.Namespace,
    labels: Labels,
    candidates: Detections,
    outcomes: dict[str, Outcome],
    confidence: float | None,
    background: np.ndarray | None,
) -> None:
    from ..evaluation.comparing.pictures import draw_side_by_side

    matchings = {}
    for name, outcome in outcomes.items():
        kept, _ = evaluation.suppress_all(candidates, outcome.setting, arguments.max_detections)
        kept = kept.take(kept.scores > (outcome.confidence if confidence is None else confidence))
        matchings[name] = Evaluation(labels, kept, None, not arguments.no_clip).matching
    level = "each one's own confidence" if confidence is None else f"confidence {confidence:.3g}"
    draw_side_by_side(arguments.picture, matchings, f"Image {labels.ids[0]} at {level}", background)
