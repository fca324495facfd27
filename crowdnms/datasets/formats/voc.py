"""Pascal VOC's labels: an XML file for each image."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ..._io.files import as_input, naming
from ..categories import plain
from ..labels import Labels
from ..names import ids_of_files
from ..tables import number_classes
from .common import Request, check_sizes, choose_classes, classed_labels

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext("/".join(f"{{*}}{tag}" for tag in path.split("/"))) or "").strip()


def _number(element: ElementTree.Element, path: str) -> float:
    """NaN where there is none, as in an object that has only an outline."""
    text = _text(element, path)
    try:
        return float(text or "nan")
    except ValueError:
        raise ValueError(f"{path} must be a number, got {text!r}") from None


def _parse(path: Path) -> ElementTree.Element:
    data = as_input(path).read_bytes().lstrip()
    declared = re.match(rb"<\?xml[^>]*encoding=.([\w-]+)", data)  # the parser knows few encodings
    try:
        root = ElementTree.fromstring(data.decode(declared[1].decode()) if declared else data)
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"cannot be read as XML: {error}") from None
    if root.tag.rpartition("}")[2] != "annotation":
        raise ValueError(f"is not Pascal VOC, which begins with <annotation>, not <{root.tag}>")
    return root


def _read_object(element: ElementTree.Element) -> tuple[str, list[float], bool]:
    name, difficult = _text(element, "name"), plain(_text(element, "difficult"))
    if not name:
        raise ValueError("has no name")
    if difficult not in _FLAGS:
        raise ValueError(f"difficult must be 0 or 1, got {difficult!r}")
    box = [_number(element, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
    return name, box, _FLAGS[difficult]


def read_labels(source: Path, paths: list[Path], request: Request) -> Labels:
    """Read the XML files at `paths`, which are `source` or lie below it."""
    files = ids_of_files(paths)
    image_ids, objects, sizes, file_names = [], [], {}, {}
    for image, path in files.items():
        with naming(path.name if path == source else path.relative_to(source)):
            root = _parse(path)
            size = _number(root, "size/width"), _number(root, "size/height")
            if all(side > 0 for side in size):  # labelImg writes 0 where it could not tell
                sizes[image] = size
            if name := _text(root, "filename"):
                file_names[image] = image[: image.rfind("/") + 1] + name
            for number, element in enumerate(root.iterfind("{*}object"), 1):
                with naming(f"object {number}"):
                    objects.append(_read_object(element))
                image_ids.append(image)
    classes, names = number_classes(np.array([name for name, _, _ in objects], object))
    categories, is_scored = choose_classes(names, classes, request, are_numbered=not names)
    labels = classed_labels(
        categories,
        classes,
        is_scored,
        np.array(image_ids, object),
        np.reshape([box for _, box, _ in objects], (-1, 4)),
        [difficult for _, _, difficult in objects],
        images=files,
        sizes=sizes,
        file_names=file_names,
    )
    labels.ids_are_names = True  # <filename> goes stale when a pair of files is renamed
    check_sizes(labels, tolerated=0)
    return labels
