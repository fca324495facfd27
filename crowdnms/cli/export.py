"""`crowdnms export`."""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._io.files import noting_reads
from .._io.notices import notify, printable
from .._io.outputs import check_outputs, replacing
from .._methods import DEFAULTS
from .._options import DECAYS, METHODS, METRICS, Labelling
from ..yolo.heads import Head
from .common import add_command, add_overwrite, natural
from .onnx_options import add_onnx_options
from .settings import check_keywords, read_setting

if TYPE_CHECKING:
    from ..yolo.trial import Trial

_ATTRIBUTES = ("density", "count", "nearby")
_SHARED_OPTIONS = ("score_threshold", "max_detections", "box_format", *Labelling._fields)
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
    choice = parser.add_mutually_exclusive_group(required=True).add_argument
    choice("--nms", choices=METHODS)
    choice("--setting", type=Path, metavar="FILE.json", help="from `compare --save`")
    add("--out", type=Path, required=True, metavar="FILE")
    add_overwrite(parser)
    add(
        "--score-threshold",
        type=_thresholds,
        metavar="SCORE[,...]",
        help="by default 0.25; or one for each class, where inf leaves a class out",
    )
    add("--max-detections", type=natural, metavar="K", help="gives the outputs a fixed width")
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("--multi-label", **switch, help="every class above the threshold, not the best")
    add("--class-agnostic", **switch, help="different classes suppress each other")

    add = add_onnx_options(parser).add_argument
    for name in ("density", "count"):
        add(f"--{name}", metavar="OUTPUT", help="an output's name, or a number for every box")
    add("--nearby", metavar="OUTPUT", help="an output's name")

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


def export(arguments: argparse.Namespace) -> None:
    """Append NMS to a detector's ONNX model, in standard operators."""
    from ..yolo import appending, models, tails, trial

    path, (options, sources) = arguments.model, _read_keywords(arguments)
    check_outputs([arguments.out], [path, arguments.setting], arguments.overwrite)
    with noting_reads() as model_files:
        advice = "" if path.suffix.lower() == ".onnx" else ", so export it to one first"
        model = models.read_model(path, f"cannot be read as an ONNX model{advice}")
    check_outputs([arguments.out], model_files, arguments.overwrite)  # its external data too
    if models.is_exported(model):
        raise ValueError(f"{path} already ends in NMS; name the model it was made from")
    layout = trial.choose_layout(path, model, arguments.layout, arguments.num_classes)
    tried = trial.Trial(path, model, dict(arguments.input_shape or ()))
    method, box_format = options.pop("method"), options.pop("box_format")
    labelling = Labelling(*(options.pop(name, False) for name in Labelling._fields))
    head = tried.find_head(
        layout, box_format, arguments.head, arguments.num_classes, sources.values()
    )
    attributes = {name: _attribute(tried, head, name, each) for name, each in sources.items()}
    tail = tails.Tail(head, method, attributes, labelling, options)
    appending.append(model, tail, tried.inputs, tried.outputs)

    facts = {"layout": layout, "normalize": arguments.normalize, "classes": head.classes}
    for name, value in facts.items():  # for `crowdnms predict`
        if value:
            model.metadata_props.add(key=f"crowdnms_{name}", value=str(value))
    with replacing(arguments.out) as file:
        file.write(model.SerializeToString())
    if models.metadata_of(model).get("author") == "Ultralytics":
        notify("run the new file in an ONNX runtime: ultralytics.YOLO would misread its outputs")
    classes = "1 class" if head.classes == 1 else f"{head.classes:,} classes"
    print(printable(f"Wrote {arguments.out}, with {METHODS[method].title} on {classes}"))
    for each in model.graph.output:
        sizes = ", ".join(str(size or "?") for size in models.shape_of(each))
        print(printable(f"  {each.name} [{sizes}]"))


def _read_keywords(arguments: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of postprocess, and apart from them the attributes. An option overrides the setting."""
    keywords = {"score_threshold": 0.25, "max_detections": None, "box_format": "cxcywh"}
    keywords |= read_setting(arguments.setting) if arguments.setting else {"method": arguments.nms}
    method = str(keywords["method"])
    wanted = METHODS[method].attributes
    subject = f"the setting's method, {method}," if arguments.setting else f"--nms {method}"
    for name in (*_SHARED_OPTIONS, *_ATTRIBUTES, *_OWN_OPTIONS):
        if (value := getattr(arguments, name)) is not None:
            if name not in (*_SHARED_OPTIONS, *wanted, *DEFAULTS[method]):
                raise ValueError(f"{subject} takes no {_flag(name)}")
            keywords[name] = value
        elif name in wanted and name not in keywords:
            hint = "" if name == "nearby" else ", or 0 if the model has none"
            raise ValueError(f"{subject} needs {_flag(name)}: an output's name{hint}")
    sources = {name: keywords.pop(name) for name in wanted}
    check_keywords(keywords)
    return keywords, sources


def _attribute(tried: "Trial", head: Head, name: str, source: Any) -> str | float:
    """The name of an output of the right shape, or a number."""
    if source not in tried.outputs and name != "nearby":
        with contextlib.suppress(ValueError):
            return float(source)
    batch, anchors, _ = head.by_anchor(tried.outputs[head.name]).shape
    width = 4 if name == "nearby" else 1
    shapes = [[batch, width, anchors] if head.layout.channels_first else [batch, anchors, width]]
    if width == 1:
        shapes.append([batch, anchors])
    if list(tried.output(_flag(name), source).shape) not in shapes or source == head.name:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{_flag(name)} must be {wanted}, but is {tried.described(source)}")
    return source
