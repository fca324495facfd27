"""`crowdnms predict` on images."""

import argparse
import contextlib
from pathlib import Path

from .._io.files import (
    DRAWING_SUFFIX,
    list_images,
    name_within,
    notify_of_other_files,
    noting_reads,
)
from .._io.images import draw_people, open_readable
from .._io.notices import printable, progress_bar
from .._io.outputs import check_outputs, replacing
from ..datasets.image_files import find_images
from ..datasets.names import ids_of_files
from ..evaluation import Detections, read_labels, write_candidates, write_results
from ..evaluation.comparing.comparison import notify_of_cap
from .common import how_many
from .predict_models import is_onnx, open_model
from .predict_people import Finder


def predict_images(arguments: argparse.Namespace) -> None:
    if arguments.counts:
        raise ValueError(f"--counts is for a video, and {arguments.images} is not named as one")
    if arguments.out and arguments.out.suffix.lower() in (".npz", ".mat"):
        raise ValueError(
            f"--out writes JSON, not {arguments.out}; --candidates writes an .npz file"
        )
    with noting_reads() as inputs:
        paths, file_names, category = _list_images(arguments)
        drawings = {}
        if arguments.draw:  # under names of their own, so that they never replace a photograph
            names = {image: name_within(arguments.images, path) for image, path in paths.items()}
            drawings = {
                i: (arguments.draw / n).with_suffix(DRAWING_SUFFIX) for i, n in names.items()
            }
        outputs = arguments.out, arguments.candidates, *drawings.values()
        check_outputs(outputs, [arguments.model, *paths.values(), *inputs], arguments.overwrite)
        finder = Finder(open_model(arguments), arguments, keeps_weak=True)
    check_outputs(outputs, inputs, arguments.overwrite)

    faults: list[str] = []
    candidates, kept, sizes, total, capped = {}, {}, {}, 0, 0
    readable = (((name, image), image) for name, image in open_readable(paths, faults))
    with contextlib.closing(finder.find_in(readable)) as images:
        for (name, image), found in progress_bar("detecting", len(paths), True, iterable=images):
            sizes[name] = image.size
            kept[name] = {"boxes": found.boxes, "scores": found.scores}
            if arguments.candidates:
                candidates[name] = found.candidates
            is_sure = found.scores > finder.confidence
            total, capped = total + int(is_sure.sum()), capped + found.was_capped
            if drawings:
                draw_people(image, found.boxes[is_sure], found.scores[is_sure])
                with replacing(drawings[name]) as file:
                    image.save(file, "JPEG", quality=90)
    if not kept:
        raise ValueError("none of the images can be read")

    results = Detections.from_images(kept, sizes)
    results.file_names, results.capped_images = file_names, capped
    notify_of_cap({"" if finder.model.has_nms else finder.method: results})
    if arguments.candidates:
        before_nms = Detections.from_images(candidates, sizes)
        before_nms.file_names = file_names
        write_candidates(arguments.candidates, before_nms)
    if arguments.out:
        write_results(arguments.out, results, category)
    if not (arguments.out or arguments.candidates):
        for name, own in kept.items():
            print(f"{printable(name)}: {(own['scores'] > finder.confidence).sum()} {finder.noun}")
    if not total:
        finder.notify_of_nobody()
    if faults:
        raise ValueError(
            f"skipped {len(faults):,} of {len(paths):,} images, and did the rest. {faults[0]}"
        )
    print(f"{total:,} {finder.noun} {finder.counted} in {how_many(len(paths), 'image')}")


def _list_images(
    arguments: argparse.Namespace,
) -> tuple[dict[str, Path], dict[str, str], int | None]:
    """Their paths and file names by id, and the COCO category of the results."""
    folder, category, labelled_names = arguments.images, None, {}
    if arguments.only:
        wanted = arguments.category
        if is_onnx(arguments.model) and wanted and wanted.isdecimal():  # the model's own number
            wanted = None
        labels = read_labels(arguments.only, wanted, split=arguments.split, images=folder)
        paths = dict(zip(labels.ids, find_images(folder, labels), strict=True))
        category = labels.category
        labelled_names = dict(zip(labels.ids, labels.namings()[0], strict=True))
    else:
        paths = ids_of_files(list_images(folder))
        notify_of_other_files(folder)
    if not paths:
        raise ValueError(f"found no images in {arguments.only or folder}")
    names = {image: name_within(folder, path) for image, path in paths.items()}
    return paths, names | labelled_names, category  # an id alone could mean another image
