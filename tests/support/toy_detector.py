"""An ONNX detector of coloured squares, and footage of them. Its classes: red, green and blue."""

from pathlib import Path

import av
import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

WIDTH, HEIGHT, SIDE = 256, 192, 32  # of its input, and of every box
ULTRALYTICS = {
    "author": "Ultralytics",
    "task": "detect",
    "names": "{0: 'person', 1: 'tree', 2: 'car'}",
    "imgsz": f"[{HEIGHT}, {WIDTH}]",
}
# What undoes each normalisation: a gain and an offset for each channel.
TO_UNIT = {
    "unit": ([1, 1, 1], [0, 0, 0]),
    "none": ([1 / 255] * 3, [0, 0, 0]),
    "imagenet": ([0.229, 0.224, 0.225], [0.485, 0.456, 0.406]),
}


def write_detector(
    path, layout="yolov8", normalize="unit", facts=None, shares=False, free=False, copies=1
):
    """An anchor's score is how far its box is filled with that colour, and with no other.

    With `shares` its boxes are in 0..1, and with `free` its input has no fixed size. Each anchor
    comes in so many `copies`, as a real detector's boxes lie in tight piles.
    """
    rows, columns = np.indices((HEIGHT // 8, WIDTH // 8)).reshape(2, -1)
    boxes = np.stack([columns * 8, rows * 8, *np.full((2, len(rows)), SIDE)]).astype(float)
    if shares:
        boxes /= [[WIDTH], [HEIGHT]] * 2
    spare = 0
    if layout == "yolox":  # the anchors of strides 16 and 32 find nothing
        spare = len(rows) // 4 + len(rows) // 16
        boxes = np.tile([[0], [0], [np.log(SIDE / 8)], [np.log(SIDE / 8)]], len(rows) + spare)
    if layout != "yolov8":
        boxes = np.r_[boxes, np.full((1, boxes.shape[1]), 0.5)]  # the objectness
    mixing = 2 * np.eye(3) - 1
    mixing = mixing[:, ::-1] if normalize == "none" else mixing
    gain, offset = TO_UNIT[normalize]
    weights = {
        "gain": np.reshape(gain, (3, 1, 1)),
        "offset": np.reshape(offset, (3, 1, 1)),
        "kernel": np.tile(mixing[..., None, None], (SIDE, SIDE)) / SIDE**2,
        "zero": 0,
        "one": 1,
        "anchors": boxes[None],
    }
    tensors = [numpy_helper.from_array(np.float32(v), name) for name, v in weights.items()]
    integers = {"flat": [1, 3, -1], "padding": [0, 0, 0, 0, 0, spare]}
    tensors += [numpy_helper.from_array(np.int64(v), name) for name, v in integers.items()]
    node, order = helper.make_node, [0, 1, 2] if layout == "yolov8" else [0, 2, 1]
    nodes = [
        node("Mul", ["images", "gain"], ["scaled"]),
        node("Add", ["scaled", "offset"], ["unit"]),
        node("Conv", ["unit", "kernel"], ["filled"], strides=[8, 8], pads=[16, 16, 8, 8]),
        node("Clip", ["filled", "zero", "one"], ["clipped"]),
        node("Reshape", ["clipped", "flat"], ["by_anchor"]),
        node("Pad", ["by_anchor", "padding"], ["by_class"]),
        node("Concat", ["anchors", "by_class"], ["joined"], axis=1),
        node("Concat", ["joined"] * copies, ["piled"], axis=2),
        node("Transpose", ["piled"], ["head"], perm=order),
    ]
    shape = [1, 3, "height", "width"] if free else [1, 3, HEIGHT, WIDTH]
    inputs = [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info("head", onnx.TensorProto.FLOAT, [1, None, None])]
    graph = helper.make_graph(nodes, "squares", inputs, outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, facts or {})
    onnx.save(model, path)


def picture(people, cars=(), size=(2 * WIDTH, 256)):
    """Red and blue squares on black, at these corners. The detector sees them at half size."""
    image = Image.new("RGB", size)
    for colour, corners in (("red", people), ("blue", cars)):
        for x, y in corners:
            image.paste(colour, (x, y, x + 2 * SIDE, y + 2 * SIDE))
    return image


def write_footage(video, labels, frames=40, labelled=range(2, 41, 3)):
    """One to three people a frame, and MOTChallenge labels of some frames. Returns the counts."""
    counts, rows = [1 + number % 5 % 3 for number in range(1, frames + 1)], []
    with av.open(str(video), "w") as container:
        stream = container.add_stream("libx264", 25)
        stream.codec_context.width, stream.codec_context.height = picture([]).size
        for number, count in enumerate(counts, 1):
            people = [(32 + 160 * n, 32 + 16 * (number % 6)) for n in range(count)]
            container.mux(stream.encode(av.VideoFrame.from_image(picture(people))))
            if number in labelled:
                rows += [f"{number},1,{x + 1},{y + 1},64,64,1,1,1\n" for x, y in people]
        container.mux(stream.encode(None))
    Path(labels).write_text("".join(rows))
    return counts
