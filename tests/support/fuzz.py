"""Feeds random and damaged input to the public functions or the file readers, for a set time.

Only ValueError and TypeError may come out, and results must be right. It stops at the first fault
and prints the seed that repeats it. Usage:
python tests/support/fuzz.py functions|readers [--seconds 600]
"""

import argparse
import contextlib
import faulthandler
import io
import itertools
import re
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from numpy.testing import assert_equal
from problems import DTYPES, SIZES, Problem, assert_right, random_problem
from samples import write_samples

import crowdnms
from crowdnms import _core
from crowdnms._options import METHODS
from crowdnms.cli import main as run_command

NUMBERS = [
    np.nan,
    np.inf,
    -np.inf,
    0,
    -0.0,
    -1,
    1,
    2,
    1e-45,
    1e-38,
    1e-310,
    1e19,
    3e38,
    -3e38,
    1e154,
    1.7e308,
]
OBJECTS = [
    None,
    "x",
    b"",
    [],
    [[]],
    {},
    (1, 2),
    True,
    1j,
    2**63,
    -(10**400),
    np.zeros((2, 2)),
    np.array("a"),
    object(),
]
TOKENS = b'null true [] [[]] {} "" "1" "\\ud800" -1 0 1.5 1e308 -1e308 1e999'.split()
TOKENS.append(b"9" * 23)


def pick(random, values):
    return values[random.integers(len(values))]


def damage_array(random, array):
    action = random.integers(12)
    if action == 0:
        return pick(random, OBJECTS + NUMBERS)
    if action == 1:
        return pick(
            random,
            [
                array[1:],
                array.T,
                array[None],
                array[..., None],
                array.ravel(),
                array.tolist(),
                array[::-1],
            ],
        )
    with np.errstate(all="ignore"):
        if action == 2:
            return array.astype(
                pick(random, ["f2", ">f4", "g", "i1", "i4", "u2", "u8", "?", "c8", "U3", "O"])
            )
        array = array.astype(float if array.dtype.kind == "i" else array.dtype)
        if action == 3:
            return array * array.dtype.type(pick(random, NUMBERS))
        array[random.random(array.shape) < 2 / (array.size + 1)] = pick(random, NUMBERS)
    return array


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except (ValueError, TypeError) as error:
        message = str(error)
    assert re.match(r"(method|[a-z_0-9]+\[?.* (is|must|has)) ", message), f"unworded: {message}"
    return None


def fuzz_functions(random, _):
    _core.use_instruction_set(pick(random, _core.instruction_sets()))
    sizes = SIZES if random.integers(50) else [2100]
    problem = random_problem(
        pick(random, list(METHODS)), pick(random, DTYPES), int(random.integers(2**32)), sizes
    )
    place, name = random.integers(len(problem.columns)), pick(random, list(problem.options))
    if random.integers(4):
        problem.columns[place] = damage_array(random, problem.columns[place])
    elif name == "classes":
        problem.options[name] = damage_array(random, problem.options[name])
    else:
        problem.options[name] = pick(random, OBJECTS + NUMBERS)
    result, expected = outcome(problem.run), outcome(problem.run, backend="reference")
    assert (result is None) == (expected is None), "the backends disagree on what is bad"
    if result is not None and result.indices.ndim == 1:
        cast, _ = problem.prepared()  # the reference takes arrays of one dtype
        columns = [column for column in cast[:5] if column is not None]
        options = problem.options | {"classes": cast.classes}
        assert_right(Problem(problem.method, columns, options), result)
    boxes, scores = problem.columns[:2]
    outcome(problem.run, check_values=False)
    outcome(crowdnms.nms, boxes, scores, 0.5)
    outcome(crowdnms.crowd_attributes, boxes, classes=problem.options.get("classes"))
    outcome(crowdnms.encode_nearby, boxes, boxes)
    fuzz_merging(random, problem)
    fuzz_postprocess(random, problem, place)


def fuzz_merging(random, problem):
    names = "iou_threshold", "metric", "score_threshold", "classes", "box_format"
    options = {name: value for name, value in problem.options.items() if name in names}
    columns, mode = problem.columns[:2], pick(random, ["average", "union"])
    merged = outcome(crowdnms.merge_boxes, *columns, mode=mode, **options)
    if merged is not None:
        assert_equal(
            (merged.indices, merged.scores),
            crowdnms.greedy_nms(*columns, backend="reference", **options),
        )
        assert_equal(merged.groups[merged.indices], np.arange(len(merged.indices)))
        assert not np.isnan(merged.boxes).any()


def fuzz_postprocess(random, problem, place):
    """Any column stands in for the scores, so they come as [N] and as [N, 4]."""
    boxes, scores, attributes = problem.columns[0], problem.columns[place], problem.columns[2:]
    if isinstance(boxes, np.ndarray) and boxes.ndim == 2 and random.integers(3) == 0:
        boxes = np.stack([boxes, boxes[::-1]] * 2, axis=1)[None]  # a box for each class
        scores, *attributes = ([each] for each in (scores, *attributes))
    options = {name: value for name, value in problem.options.items() if name != "classes"}
    options |= dict(zip(METHODS[problem.method].attributes, attributes, strict=True))
    options |= {"method": problem.method, "multi_label": bool(random.integers(2))}
    found, expected = (
        outcome(crowdnms.postprocess, boxes, scores, backend=backend, **options)
        for backend in ("cpp", "reference")
    )
    assert (found is None) == (expected is None), "the backends disagree on what is bad"
    if problem.method == "greedy":
        assert_equal(found, expected)


def damage_bytes(random, data):
    at, action = random.integers(len(data)), random.integers(8)
    values = list(re.finditer(rb'"[^"]*"|-?[\d.]+|\[[^\[\]]*\]', data))
    if action > 3 and values:
        value = pick(random, values)
        return (
            data[: value.start()]
            + pick(random, [*TOKENS, pick(random, values)[0]])
            + data[value.end() :]
        )
    return [
        data[: at + 1],
        data[:at] + data[at // 2 :],
        data[:at] + random.bytes(1) + data[at + 1 :],
    ][action % 3]


# Each part of a data set that can be damaged, and the labels that it belongs to.
LABEL_PARTS = [(name, name) for name in ("labels.odgt", "coco.json", "city.json")] + [
    ("mot/gt/gt.txt", "mot"),
    ("mot/seqinfo.ini", "mot"),
    ("voc/001.xml", "voc"),
    ("yolo/data.yaml", "yolo/data.yaml"),
    ("yolo/labels/val/001.txt", "yolo/labels/val"),
]
READER_FLAGS = ["", "--no-clip", "--json", "--protocol citypersons", "--protocol coco"]


def damage_file(random, source):
    if source.suffix == ".npz" and random.integers(3):
        columns = dict(np.load(source)) | {
            "density": np.zeros(3),
            "count": np.ones(3),
            "nearby": np.zeros((3, 4)),
            "classes": np.ones(3, int),
        }
        name = pick(random, list(columns))
        np.savez(source, **columns | {name: damage_array(random, np.atleast_1d(columns[name]))})
    else:
        data = source.read_bytes()
        for _ in range(random.integers(1, 4)):
            data = damage_bytes(random, data)
        source.write_bytes(data)


def fuzz_readers(random, folder):
    part, labels = pick(random, LABEL_PARTS * 8 + [("city.mat", "city.mat")])
    results = pick(random, ["results.jsonl", "results.json", "candidates.npz"])
    source = folder / pick(random, [part, results])
    command = [pick(random, ["evaluate", "compare"]), str(folder / labels), str(folder / results)]
    whole, errors = source.read_bytes(), io.StringIO()
    damage_file(random, source)
    with contextlib.redirect_stderr(errors), contextlib.redirect_stdout(io.StringIO()):
        status = run_command(command + pick(random, READER_FLAGS).split())
    source.write_bytes(whole)
    if status:
        lines = [line for line in errors.getvalue().splitlines() if not line.startswith("note: ")]
        assert len(lines) == 1, errors.getvalue()
        assert str(folder) in lines[0], f"no file is named: {lines[0]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["functions", "readers"])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    arguments = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("error", RuntimeWarning)
    deadline, seed = time.monotonic() + arguments.seconds, arguments.seed
    with tempfile.TemporaryDirectory() as folder:
        write_samples(Path(folder))
        try:
            for seed in itertools.count(arguments.seed):
                globals()[f"fuzz_{arguments.target}"](np.random.default_rng(seed), Path(folder))
                if time.monotonic() > deadline:
                    break
        finally:
            print(f"the last seed was {seed}")


if __name__ == "__main__":
    main()
