"""`crowdnms predict`."""

import argparse
from pathlib import Path
from typing import Any

from .._io.notices import printable
from .._io.outputs import check_outputs, replacing
from .._options import METHODS
from ..datasets.names import ids_of_files
from ..evaluation import (
    Detections,
    Setting,
    read_labels,
    suppress_all,
    write_candidates,
    write_results,
)
from ..evaluation.comparing.comparison import notify_of_cap
from .common import add_command, add_label_choices, add_overwrite, natural


def add_to(commands: Any) -> None:
    parser = add_command(commands, predict)
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint, or its run's folder")
    add("images", type=Path, metavar="IMAGES", help="a folder, one image or one video")
    add("--only", type=Path, metavar="LABELS", help="only the images that these labels name")
    add("--nms", choices=METHODS, default="ma")
    add("--max-detections", type=natural, metavar="K", help="per image; by default no cap")
    add("--proposals", type=natural, metavar="N", help="boxes to score per image; more for crowds")
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="COCO results if .json, else CrowdHuman results; for a video, MOT detections",
    )
    add("--counts", type=Path, metavar="FILE.csv", help="the people in each frame of a video")
    add("--candidates", type=Path, metavar="FILE.npz", help="boxes and attributes before NMS")
    add("--draw", type=Path, metavar="FOLDER", help="a picture of each image, or a drawn video")
    add("--confidence", type=float, default=0.3, help="the score to count and draw from (0.3)")
    add_label_choices(parser)
    add("--device", help="by default a GPU if there is one")
    add_overwrite(parser)


def predict(arguments: argparse.Namespace) -> None:
    """Find people in images or a video with a trained detector."""
    from crowdnms.detector import load

    from .._io.files import (
        DRAWING_SUFFIX,
        VIDEO_SUFFIXES,
        list_images,
        name_within,
        notify_of_other_files,
        noting_reads,
    )
    from ..datasets.image_files import find_images

    if arguments.split and not arguments.only:
        raise ValueError("--split chooses among the images of --only, which is not given")
    if arguments.images.suffix.lower() in VIDEO_SUFFIXES and not arguments.images.is_dir():
        from .predict_video import predict_video

        predict_video(arguments)
        return
    if arguments.counts:
        raise ValueError(f"--counts is for a video, and {arguments.images} is not named as one")
    category, labelled_names, label_files = None, {}, []
    if arguments.only:
        with noting_reads() as label_files:
            labels = read_labels(
                arguments.only, arguments.category, split=arguments.split, images=arguments.images
            )
        paths = dict(zip(labels.ids, find_images(arguments.images, labels), strict=True))
        category = labels.category
        labelled_names = dict(zip(labels.ids, labels.namings()[0], strict=True))
    else:
        paths = ids_of_files(list_images(arguments.images))
        notify_of_other_files(arguments.images)
    names = {image: name_within(arguments.images, path) for image, path in paths.items()}
    if not paths:
        raise ValueError(f"found no images in {arguments.only or arguments.images}")
    if arguments.candidates and arguments.candidates.suffix.lower() != ".npz":
        raise ValueError(f"--candidates must name an .npz file, got {arguments.candidates}")
    if arguments.out and arguments.out.suffix.lower() in (".npz", ".mat"):
        raise ValueError(
            f"--out writes JSON, not {arguments.out}; --candidates writes an .npz file"
        )
    drawings = {}
    if arguments.draw:
        # Under names of their own, so that they never replace a photograph.
        drawings = {
            image: (arguments.draw / name).with_suffix(DRAWING_SUFFIX)
            for image, name in names.items()
        }
    checkpoints = arguments.checkpoint, arguments.checkpoint / "checkpoint.pt"
    outputs = arguments.out, arguments.candidates, *drawings.values()
    inputs = *checkpoints, arguments.only, *label_files, *paths.values()
    check_outputs(outputs, inputs, arguments.overwrite)

    faults: list[str] = []
    detector = load(arguments.checkpoint, arguments.device, proposals=arguments.proposals)
    candidates = detector.candidates_of_files(paths, progress=True, faults=faults)
    candidates.file_names = names | labelled_names  # an id alone could mean another image
    kept, _ = suppress_all(candidates, Setting(arguments.nms), arguments.max_detections)
    notify_of_cap({arguments.nms: kept})
    if arguments.candidates:
        write_candidates(arguments.candidates, candidates)
    if arguments.out:
        write_results(arguments.out, kept, category)
    confident = kept.take(kept.scores > arguments.confidence)
    for image, rows in zip(confident.ids, confident.rows_by_image(), strict=True):
        if drawings:
            _draw(paths[image], confident.take(rows), drawings[image])
        if not (arguments.out or arguments.candidates):
            print(f"{printable(image)}: {len(rows)} people")
    if faults:
        raise ValueError(
            f"skipped {len(faults):,} of {len(paths):,} images, and did the rest. {faults[0]}"
        )
    print(f"{len(confident):,} people above {arguments.confidence} in {len(paths):,} images")


def _draw(source: Path, people: Detections, destination: Path) -> None:
    from .._io.images import draw_people, open_image

    image = open_image(source)
    draw_people(image, people.boxes, people.scores)
    with replacing(destination) as file:
        image.save(file, "JPEG", quality=90)
