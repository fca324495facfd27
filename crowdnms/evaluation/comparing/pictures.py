"""Curves, and one image under each method."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from ..._arrays import Array
from ..._geometry import to_xywh
from ..._io.files import PathLike
from ..._io.notices import printable
from ..._io.outputs import replacing
from ..._options import one_of
from ..matching import DROPPED, FALSE, FOUND, Matching

# Told apart by line style too, for readers who cannot tell the colours.
_STYLES = {
    "found": ("#00d084", "-", 1.0),
    "missed": ("#ff3b30", "--", 2.0),
    "false": ("#ffcc00", ":", 2.2),
    "ignored": ("#8e8e93", "-", 0.6),
}
_FORMATS = ("png", "jpg", "jpeg", "pdf", "svg", "webp")


def figure_format(path: PathLike) -> str:
    return one_of(f"the type of {path}", Path(path).suffix[1:].lower() or "png", _FORMATS)


def save_figure(figure: Figure, path: PathLike) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=figure_format(path), dpi=110)


def draw_curves(path: PathLike, matchings: Mapping[str, Matching]) -> None:
    """Precision against recall, and miss rate against false positives per image."""
    figure = Figure(figsize=(12, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, matching in matchings.items():
        recall, precision, fppi = matching.curve
        left.plot(recall, precision, label=name)
        right.plot(fppi, 1 - recall)
    left.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    right.set(
        xlabel="false positives per image", ylabel="miss rate", xlim=(0.005, 50), ylim=(0.02, 1)
    )
    right.set(xscale="log", yscale="log")
    ticks = (0.05, 0.1, 0.2, 0.3, 0.5, 0.8)
    right.set_yticks(ticks, [str(tick) for tick in ticks])
    right.axvspan(0.01, 1, color="0.93", zorder=0)  # the range that MR⁻² averages over
    left.grid(alpha=0.3)
    right.grid(alpha=0.3)
    left.legend(loc="lower left")
    save_figure(figure, path)


def draw_side_by_side(
    path: PathLike, matchings: Mapping[str, Matching], title: str, background: Array = None
) -> None:
    """Each matching, of the same single image, in a panel of its own."""
    first = next(iter(matchings.values()))
    corners = np.concatenate([first.labels.boxes, first.detections.boxes, [[0, 0, 1, 1]]])
    width, height = corners[:, 2:].max(axis=0) if background is None else background.shape[1::-1]
    columns = 2 if len(matchings) > 1 else 1
    rows = math.ceil(len(matchings) / columns)
    panel_height = 8 * min(height / width, 2) + 0.4
    figure = Figure(figsize=(8 * columns, rows * panel_height + 0.9), layout="constrained")
    for number, (name, matching) in enumerate(matchings.items(), 1):
        axes = figure.add_subplot(rows, columns, number, facecolor="0.15")
        if background is not None:
            axes.imshow(background, extent=(0, width, height, 0), alpha=0.75)
        found = matching.detections.boxes
        groups = {
            "ignored": found[matching.status == DROPPED],
            "found": found[matching.status == FOUND],
            "false": found[matching.status == FALSE],
            "missed": matching.labels.boxes[matching.missed],
        }
        for kind, boxes in groups.items():
            colour, dashes, thickness = _STYLES[kind]
            for x, y, w, h in to_xywh(boxes):
                axes.add_patch(
                    Rectangle((x, y), w, h, fill=False, ec=colour, ls=dashes, lw=thickness)
                )
        counts = ", ".join(f"{len(groups[kind])} {kind}" for kind in ("found", "missed", "false"))
        axes.set_title(f"{name}: {counts}", parse_math=False)
        axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], aspect="equal")
    keys = [
        Line2D([], [], color=c, ls=d, lw=2.5, label=kind) for kind, (c, d, _) in _STYLES.items()
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), fontsize=12)
    figure.suptitle(printable(title), parse_math=False, fontsize=14)
    save_figure(figure, path)
