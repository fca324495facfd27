"""CityPersons' labels as a MATLAB file."""

import json
import subprocess
import sys

import numpy as np

from ..._io.files import PathLike
from ..categories import Categories
from ..labels import Labels
from .common import corners

_MAT_TO_JSON = """
import sys
sys.path = [folder for folder in sys.path if folder]  # not the working folder
import json, scipy.io
contents = scipy.io.loadmat(sys.stdin.buffer, simplify_cells=True)
cells = contents.get("anno_val_aligned", contents.get("anno_train_aligned"))
json.dump(cells, sys.stdout, default=lambda array: array.tolist())
"""


def read_labels(path: PathLike) -> Labels:
    import scipy  # noqa: F401  its absence is not the file's fault

    # In a process of its own, because a damaged file can crash SciPy's reader.
    with open(path, "rb") as file:
        reader = subprocess.run(
            [sys.executable, "-c", _MAT_TO_JSON], stdin=file, capture_output=True
        )
    if reader.returncode:
        cause = reader.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"cannot be read as a MATLAB file, and may be cut off. {cause}")
    cells = json.loads(reader.stdout)
    if cells is None:
        raise ValueError("found neither anno_val_aligned nor anno_train_aligned")
    tables, file_names = [np.zeros((0, 10))], {}
    for number, cell in enumerate([cells] if isinstance(cells, dict) else cells, 1):
        if not isinstance(cell, dict) or not {"cityname", "im_name", "bbs"} <= cell.keys():
            raise ValueError(f"image {number} lacks cityname, im_name or bbs")
        table = np.asarray(cell["bbs"], np.float64)
        if table.size and table.shape[-1:] != (10,):
            raise ValueError(f"image {number}: bbs must have 10 columns, got {list(table.shape)}")
        tables.append(table.reshape(-1, 10))
        file_names[number] = f"{cell['cityname']}/{cell['im_name']}"
    rows = np.concatenate(tables)
    labels = Labels(
        np.repeat(np.arange(len(tables)), [len(table) for table in tables]),
        corners(rows[:, 1:5]),
        ignore=rows[:, 0] != 1,
        visibility=rows[:, 8] * rows[:, 9] / np.maximum(rows[:, 3] * rows[:, 4], 1e-12),
        images=file_names,
        file_names=file_names,
        protocol="citypersons",
    )
    labels.categories = Categories({1: "pedestrian"}, 1)
    return labels
