"""`crowdnms demo`."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from .._io.outputs import check_outputs
from .._options import METHODS
from ..evaluation import Detections, Labels, Setting, suppress_all
from ..evaluation.matching import FALSE, FOUND
from ..evaluation.metrics import Evaluation
from ..scenes import generate, render
from .common import add_command, add_overwrite, format_table, install_hint, natural

_OWN_PICTURE = Path("crowdnms-demo.png")
# Without the rescue NOH-NMS spares a neighbour's duplicates too, which suits AP but not a count.
_OPTIONS: dict[str, dict[str, Any]] = {"noh": {"rescue_weight": 0.6}}


def add_to(commands: Any) -> None:
    parser = add_command(commands, demo)
    parser.add_argument("--out", type=Path, default=_OWN_PICTURE, help="the picture")
    add_overwrite(parser)
    parser.add_argument("--seed", type=natural, default=0)
    parser.add_argument("--people", type=natural, default=60)
    parser.add_argument("--confidence", type=float, default=0.3, help="the score that counts")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))


def demo(arguments: argparse.Namespace) -> None:
    """Run the five methods on a simulated crowd, and draw the results."""
    check_outputs([arguments.out], [], arguments.overwrite or arguments.out == _OWN_PICTURE)
    scene = generate(arguments.seed, arguments.people)
    labels = Labels("scene", scene.people, sizes={"scene": scene.size})
    candidates = Detections.from_images({"scene": scene.candidates})
    rows, matchings = [], {}
    for name in arguments.methods:
        method, options = METHODS[name].title, _OPTIONS.get(name, {})
        setting = Setting(name, {"score_threshold": arguments.confidence, **options})
        runs = [suppress_all(candidates, setting, None) for _ in range(21)]
        matching = Evaluation(labels, runs[0][0], None, True).matching
        shown = [f"{option}={value}" for option, value in options.items()]
        matchings[", ".join([method, *shown])] = matching
        counts = (matching.status == FOUND).sum(), (matching.status == FALSE).sum()
        microseconds = np.median([seconds for _, seconds in runs]) * 1e6
        rows.append([method, *map(str, counts), f"{microseconds:.0f}", ", ".join(shown)])

    title = (
        f"Simulated scene and attributes: {len(labels)} people, {len(candidates):,} candidates, "
        f"confidence {arguments.confidence}"
    )
    header = ["method", "people found", "false boxes", "time (µs)", "options"]
    print(title, format_table(header, rows), sep="\n\n")
    if importlib.util.find_spec("matplotlib") is None:
        print(f"\nThe picture needs matplotlib; {install_hint('eval')}")
        return
    from ..evaluation.comparing.pictures import draw_side_by_side

    draw_side_by_side(arguments.out, matchings, title, np.asarray(render(scene)))
    print(f"\nSaved {arguments.out}")
