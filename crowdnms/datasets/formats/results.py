"""Writes final detections in COCO's or CrowdHuman's layout."""

import json
import re
from pathlib import Path
from typing import Any

from ..._geometry import to_xywh
from ..._io.files import PathLike
from ..._io.outputs import replacing
from ..detections import Detections


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def write_results(path: PathLike, detections: Detections, category: int | None = None) -> None:
    """Write a COCO result list to a .json path, and CrowdHuman result lines to any other.

    `category` is the COCO category of detections that have no classes.
    """
    detections.check_pixels()
    boxes = to_xywh(detections.boxes.astype(float)).round(4).tolist()
    scores, classes = detections.scores.tolist(), detections.class_titles()
    is_coco, records = Path(path).suffix.lower() == ".json", []
    for image, rows in zip(detections.ids, detections.rows_by_image(), strict=True):
        file_name = detections.file_names.get(image)
        if is_coco:
            image_id = int(image) if re.fullmatch("0|[1-9][0-9]{0,17}", image) else image
            records += [
                _given(
                    image_id=image_id,
                    file_name=file_name,
                    category_id=category if classes[row] is None else classes[row],
                    bbox=boxes[row],
                    score=scores[row],
                )
                for row in rows
            ]
        else:
            width, height = detections.sizes.get(image, (None, None))
            found = [_given(box=boxes[row], score=scores[row], tag=classes[row]) for row in rows]
            records.append(
                _given(ID=image, file_name=file_name, width=width, height=height, dtboxes=found)
            )
    with replacing(path) as file:
        file.writelines(
            f"{json.dumps(line)}\n".encode() for line in ([records] if is_coco else records)
        )
