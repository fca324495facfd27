"""Tells from a trial run whether a head's first four channels are boxes."""

import numpy as np
from onnx import ModelProto

from .._arrays import Array
from .._geometry import to_xyxy
from .heads import Head
from .models import Arrays

_LAYOUT_OPERATORS = ("Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten")
_ONLY_SCORES = "It seems to hold only scores; name the output with both boxes and scores in --head"


def _last_operator(model: ModelProto, name: str) -> str | None:
    """Of those that change the output's values."""
    makers = {output: node for node in model.graph.node for output in node.output}
    while name in makers and makers[name].op_type in _LAYOUT_OPERATORS:
        name = makers[name].input[0]
    return makers[name].op_type if name in makers else None


def _are_shares(values: Array) -> bool:
    low, high = np.percentile(values, [5, 95], axis=0)
    return bool(low.min() >= -0.25 and high.max() <= 1.5)


def _is_decoded(values: Array) -> bool:
    """An offset stays near its cell, and the log of a side is small."""
    return bool(np.median(abs(values[:, :2])) > 8 or np.median(values[:, 2:4]) > 8)


def _cause(values: Array, box_format: str, side: int) -> str | None:
    """Why these [N, 4] values are no boxes of an image whose shorter side is `side`."""
    boxes = to_xyxy(values, box_format)
    if ((boxes[:, 2:] > boxes[:, :2]).mean(axis=0) < 1 / 3).any():
        is_flat = abs(values).max() <= 1 and box_format != "xyxy"
        hint = _ONLY_SCORES if is_flat else "Is it in another --box-format, or not yet decoded?"
        return f"as {box_format}, most have no area. {hint}"
    # A detector has boxes all over its input, whatever that shows.
    farthest = np.percentile((boxes[:, :2] + boxes[:, 2:]) / 2, 95, axis=0).min()
    fills_the_image = np.median(boxes[:, 2:] - boxes[:, :2]) > 0.8  # as the logs of sizes would
    if _are_shares(values) and not fills_the_image:
        return None if farthest >= 1 / 4 else f"most lie within {farthest:.2g} of 0. {_ONLY_SCORES}"
    if farthest >= side / 4:
        return None
    return (
        f"their centres reach only {farthest:.3g} of {side} pixels. They seem to be offsets that "
        "are not yet decoded, as in a stock YOLOX, which needs --layout yolox"
    )


def check_boxes(model: ModelProto, head: Head, inputs: Arrays, outputs: Arrays) -> bool:
    """Whether they are in 0..1. Raises unless they are that, or in the input's pixels."""
    values = head.decode(outputs[head.name])[0].reshape(-1, 4).astype(float)
    values = values[np.isfinite(values).all(axis=1)]
    sides = [sorted(image.shape)[-2] for image in inputs.values() if image.ndim == 4]
    if (operator := _last_operator(model, head.name)) in ("Sigmoid", "Softmax"):
        cause: str | None = f"it comes straight from a {operator}. {_ONLY_SCORES}"
    elif head.grid is not None and _is_decoded(head.by_anchor(outputs[head.name])[0]):
        cause = "they are decoded already. Use --layout yolov5"
    elif not len(values):
        cause = "none is finite"
    else:
        cause = _cause(values, head.box_format, max(sides, default=32))
    if cause:
        raise ValueError(
            f"the model's output {head.name!r} does not begin with boxes in the input's pixels or "
            f"in 0..1: {cause}"
        )
    return _are_shares(values)
