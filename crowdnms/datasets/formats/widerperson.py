"""WiderPerson's labels: `NAME.jpg.txt` holds a count, then rows of class, x1, y1, x2, y2."""

from pathlib import Path

import numpy as np

from ..._io.files import IMAGE_SUFFIXES, naming, read_text
from ..labels import Labels
from ..names import ids_of_files
from .common import number_rows

_PEDESTRIAN = 1
_IGNORED = (2, 3, 4, 5)  # riders, the partly visible, fake people, crowds


def is_label_file(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and Path(path.stem).suffix.lower() in IMAGE_SUFFIXES


def _read_rows(path: Path) -> list[list[float]]:
    (_, count), *rows = list(number_rows(read_text(path))) or [(1, [0.0])]
    if count != [len(rows)]:
        raise ValueError(f"as WiderPerson's, it must begin with its number of rows, {len(rows)}")
    for number, values in rows:
        if len(values) != 5 or values[0] not in (_PEDESTRIAN, *_IGNORED):
            raise ValueError(f"line {number}: expected a class from 1 to 5 and x1, y1, x2, y2")
    return [values for _, values in rows]


def read_labels(source: Path, paths: list[Path]) -> Labels:
    """Read the files at `paths`, which lie below `source`."""
    names = ids_of_files([path.with_suffix("") for path in paths])
    image_ids, rows, sizes = [], [], {}
    for (image, name), path in zip(names.items(), paths, strict=True):
        with naming(path.relative_to(source)):
            own = _read_rows(path)
        rows += own
        image_ids += [image] * len(own)
        if (picture := path.absolute().parent.parent / "Images" / name.name).is_file():
            from ..._io.images import image_size

            sizes[image] = image_size(picture)
    table = np.reshape(rows, (-1, 5))
    ignore = table[:, 0] != _PEDESTRIAN
    return Labels(np.array(image_ids, object), table[:, 1:], ignore, images=names, sizes=sizes)
