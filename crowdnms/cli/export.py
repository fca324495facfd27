"""`crowdnms export`."""

import argparse
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays import Array
from .._io.files import noting_reads
from .._io.notices import notify, printable
from .._io.outputs import check_outputs, replacing
from .._methods import DEFAULTS
from .._options import BOX_FORMATS, DECAYS, METHODS, METRICS, Labelling
from .._postprocess import postprocess
from .._results import Detected
from .common import add_command, add_overwrite, natural

if TYPE_CHECKING:
    from ..exporting.heads import Head

_LAYOUTS = {"yolov8": "[B, 4 + C, N]", "yolov5": "[B, N, 5 + C]"}
_ATTRIBUTES = ("density", "count", "nearby")
_OWN_OPTIONS: dict[str, dict[str, Any]] = {
    "iou_threshold": {"type": float},
    **{name: {"type": float} for method in METHODS.values() for name in method.options},
    "metric": {"choices": METRICS},
    "decay": {"choices": DECAYS},
    "weak_suppression": {"action": argparse.BooleanOptionalAction},
}


def add_to(commands: Any) -> None:
    parser = add_command(commands, export)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="a detector that has no NMS yet")
    layouts = "; ".join(f"{name} is {shape}" for name, shape in _LAYOUTS.items())
    add("--layout", choices=_LAYOUTS, required=True, help=f"{layouts}, with objectness")
    add("--nms", choices=METHODS, required=True)
    add("--out", type=Path, required=True, metavar="FILE")
    add_overwrite(parser)
    add(
        "--score-threshold",
        type=_thresholds,
        default=0.25,
        metavar="SCORE[,...]",
        help="by default 0.25; or one for each class, where inf leaves a class out",
    )
    add("--max-detections", type=natural, metavar="K", help="gives the outputs a fixed width")
    add("--multi-label", action="store_true", help="every class above the threshold, not the best")
    add("--class-agnostic", action="store_true", help="different classes suppress each other")

    add = parser.add_argument_group("the model").add_argument
    add("--box-format", choices=BOX_FORMATS, default="cxcywh", help="the head's; by default cxcywh")
    add("--head", metavar="OUTPUT", help="by default the first output that is no attribute")
    add("--num-classes", type=natural, metavar="C", help="if masks or keypoints follow the classes")
    for name in ("density", "count"):
        add(f"--{name}", metavar="OUTPUT", help="an output's name, or a number for every box")
    add("--nearby", metavar="OUTPUT", help="an output's name")
    add(
        "--input-shape",
        type=_input_shape,
        action="append",
        default=[],
        metavar="NAME=1,3,H,W",
        help="for the trial run, if dynamic sizes cannot be 1,3,640,640",
    )

    add = parser.add_argument_group("the methods' options, as in Python").add_argument
    for name, parsing in _OWN_OPTIONS.items():
        takers = ", ".join(method for method in METHODS if name in DEFAULTS[method])
        add(_flag(name), **parsing, help=f"for {takers}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _thresholds(text: str) -> float | list[float]:
    try:
        return [float(each) for each in text.split(",")] if "," in text else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers and commas, got {text!r}") from None


def _input_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"expected NAME=1,3,H,W, got {text!r}")
    return name, tuple(map(int, sizes.split(",")))


def export(arguments: argparse.Namespace) -> None:
    """Append NMS to a detector's ONNX model, in standard operators."""
    from ..exporting import appending, trial

    options = _read_options(arguments)
    check_outputs([arguments.out], [arguments.model], arguments.overwrite)
    with noting_reads() as model_files:
        model = appending.read_model(arguments.model)
    check_outputs([arguments.out], model_files, arguments.overwrite)  # its external data too
    if tuple(each.name for each in model.graph.output[:4]) == Detected._fields:
        raise ValueError(f"{arguments.model} already ends in NMS; name the model it was made from")
    metadata = {each.key: each.value for each in model.metadata_props}
    _refuse_other_heads(arguments, metadata, appending.has_nms(model))
    inputs = appending.make_inputs(model, dict(arguments.input_shape))
    tried = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
    failure = f"{arguments.model} does not run in onnxruntime on {tried} (see --input-shape)"
    outputs = appending.run(model, inputs, failure)
    head = _find_head(arguments, outputs, options)
    trial.check_boxes(model, head, inputs, outputs)
    appending.append(model, head, inputs, outputs)
    with replacing(arguments.out) as file:
        file.write(model.SerializeToString())
    if metadata.get("author") == "Ultralytics":
        notify("run the new file in an ONNX runtime: ultralytics.YOLO would misread its outputs")
    classes = "1 class" if head.classes == 1 else f"{head.classes:,} classes"
    print(printable(f"Wrote {arguments.out}, with {METHODS[head.method].title} on {classes}"))
    for each in model.graph.output:
        sizes = ", ".join(str(size or "?") for size in appending.shape_of(each))
        print(printable(f"  {each.name} [{sizes}]"))


def _refuse_other_heads(
    arguments: argparse.Namespace, metadata: Mapping[str, str], has_nms: bool
) -> None:
    """A label, an angle or a keypoint can pass for a score. The keys are Ultralytics'."""
    path, task = arguments.model, metadata.get("task")
    if has_nms or metadata.get("end2end") == "True" or metadata.get("head") == "RTDETRDecoder":
        raise ValueError(
            f"{path} has NMS already, or a head that needs none. Export it with its raw head: "
            "for Ultralytics' YOLO, with neither nms=True nor nms=False"
        )
    if task == "obb":
        raise ValueError(f"{path} predicts rotated boxes, which the ONNX graph does not take")
    if metadata.get("author") == "Ultralytics" and arguments.layout == "yolov5":
        raise ValueError(f"{path} is from the ultralytics package, so it needs --layout yolov8")
    if task in ("pose", "segment") and arguments.num_classes is None:
        raise ValueError(f"{path} is a {task} model, so it needs --num-classes")


def _read_options(arguments: argparse.Namespace) -> dict[str, Any]:
    given, method = vars(arguments), arguments.nms
    wanted = METHODS[method].attributes
    for name in (*_ATTRIBUTES, *_OWN_OPTIONS):
        if given[name] is None and name in wanted:
            hint = "" if name == "nearby" else ", or 0 if the model has none"
            raise ValueError(f"--nms {method} needs {_flag(name)}: an output's name{hint}")
        if given[name] is not None and name not in (*wanted, *DEFAULTS[method]):
            raise ValueError(f"--nms {method} takes no {_flag(name)}")
    options = {name: given[name] for name in _OWN_OPTIONS if given[name] is not None}
    options |= {name: given[name] for name in ("score_threshold", "max_detections", "box_format")}
    nothing: dict[str, Any] = {name: [] for name in ("boxes", *wanted)}
    nothing["scores"] = np.zeros((0, np.size(arguments.score_threshold)))
    postprocess(method=method, **nothing, **options)  # a bad option raises before the work
    return options


def _find_head(
    arguments: argparse.Namespace, outputs: Mapping[str, Array], options: dict[str, Any]
) -> "Head":
    from ..exporting.heads import Head

    def described(name: str) -> str:
        return f"{name!r} {list(np.shape(outputs[name]))}"

    def output(flag: str, name: str) -> Array:
        if name not in outputs:
            found = ", ".join(map(described, outputs))
            raise ValueError(f"{flag} {name!r} is none of the model's outputs: {found}")
        if not isinstance(outputs[name], np.ndarray):
            raise ValueError(f"the model's output {name!r} is not a tensor")
        return outputs[name]

    attributes = {name: vars(arguments)[name] for name in METHODS[arguments.nms].attributes}
    name = arguments.head or min(outputs, key=lambda each: each in attributes.values())
    raw, is_v8 = output("--head", name), arguments.layout == "yolov8"
    wrong = f"--layout {arguments.layout} is {_LAYOUTS[arguments.layout]}, but the model's output"
    if raw.ndim != 3 or raw.dtype.kind != "f":
        others = "; choose another with --head" if len(outputs) > 1 else ""
        raise ValueError(f"{wrong} is {described(name)} of {raw.dtype}{others}")
    batch, anchors, channels = (raw.swapaxes(1, 2) if is_v8 else raw).shape
    spare = channels - (4 if is_v8 else 5)
    classes = spare if arguments.num_classes is None else arguments.num_classes
    if not 1 <= classes <= spare or 0 in raw.shape:
        raise ValueError(f"{wrong} is {described(name)}, with no room for {max(classes, 1)} scores")
    if channels > anchors and arguments.num_classes is None:
        raise ValueError(
            f"{wrong} is {described(name)}, with more channels than anchors. Try the other "
            "layout, or confirm this one with --num-classes"
        )

    for attribute, source in attributes.items():
        if source not in outputs and attribute != "nearby":
            with contextlib.suppress(ValueError):
                attributes[attribute] = float(source)
                continue
        width = 4 if attribute == "nearby" else 1
        shapes = [[batch, width, anchors] if is_v8 else [batch, anchors, width]]
        if width == 1:
            shapes.append([batch, anchors])
        if list(output(_flag(attribute), source).shape) not in shapes or source == name:
            wanted = " or ".join(map(str, shapes))
            raise ValueError(f"{_flag(attribute)} must be {wanted}, but is {described(source)}")

    labelling = Labelling(arguments.multi_label, arguments.class_agnostic)
    head = Head(name, is_v8, not is_v8, classes, arguments.nms, attributes, labelling, options)
    scores = head.by_anchor(raw)[..., 4 : head.class_channels.stop]
    if (outside := scores[(scores < -0.01) | (scores > 1.01)]).size:
        raise ValueError(
            f"{wrong} {described(name)} holds {outside[0]:.4g} where a score should be. If masks "
            "or keypoints follow the classes, give --num-classes; logits need a sigmoid"
        )
    return head
