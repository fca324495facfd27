"""Awkward inputs for every backend, and the check that replays a result through the reference."""

import dataclasses
import inspect

import numpy as np
from numpy.testing import assert_equal

from crowdnms import reference
from crowdnms._arrays import NUMPY
from crowdnms._geometry import area, encode, intersection
from crowdnms._inputs import Columns, cast_columns, shape_columns
from crowdnms._methods import FUNCTIONS
from crowdnms._options import METHODS, check_options

DTYPES = [np.float32, np.float64]
LAYOUTS = ["grid", "grid", "crowd", "crowd", "chain", "pile", "mixed", "far", "minute"]
# Around a vector, a leaf, the first sort, and one flat level of the tree.
SIZES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 127, 128, 129, 300]
# Ratios that boxes on a small integer grid reach exactly.
GATES = [0, 0.2, 0.25, 0.3, 1 / 3, 0.5, 0.5, 0.6, 2 / 3, 0.75, 1]
TOLERANCE = 1e-4
_BY_ROW = "classes", "angles"
ROTATED_METHODS = ["greedy", "soft", "adaptive", "ma"]


@dataclasses.dataclass
class Problem:
    method: str
    columns: list  # boxes, scores and the method's attributes
    options: dict

    def run(self, convert=lambda array: array, **changes):
        options = self.options | changes
        options |= {n: convert(options[n]) for n in _BY_ROW if options.get(n) is not None}
        return FUNCTIONS[self.method](*map(convert, self.columns), **options)

    def take(self, rows):
        own = {n: self.options[n][rows] for n in _BY_ROW if self.options.get(n) is not None}
        options = self.options | own
        return Problem(self.method, [column[rows] for column in self.columns], options)

    def named(self):
        """Every argument by name, defaults too."""
        bound = inspect.signature(FUNCTIONS[self.method]).bind(*self.columns, **self.options)
        bound.apply_defaults()
        return bound.arguments

    def prepared(self):
        """The columns and the options as a fast backend receives them."""
        given = self.named()
        columns = Columns(*(given.pop(name, None) for name in Columns._fields))
        options = check_options(self.method, **given)
        return cast_columns(NUMPY, shape_columns(NUMPY, columns, options)), options


def make_boxes(random, layout, size):
    """xywh boxes."""
    if layout == "grid":  # exact ties, IoUs on a gate, and zero areas
        corner = random.integers(-3, 3 + int(size**0.5), (size, 2))
        return np.c_[corner, random.integers(0, 7, (size, 2))].astype(float)
    if layout == "chain":
        return np.c_[np.arange(size) * 2.0, np.zeros(size), np.full((size, 2), 10)]
    people = random.uniform(0, 1 if layout == "pile" else 12 * size**0.5, (size // 5 + 1, 2))
    corner = people[random.integers(len(people), size=size)] + random.normal(0, 3, (size, 2))
    boxes = np.c_[corner, [30, 70] * np.exp(random.normal(0, 0.1, (size, 2)))]
    if layout == "mixed":  # giants, slivers and outliers
        boxes[:, 2:] *= random.choice([1, 1, 1, 1, 0.01, 40], (size, 2))
        boxes[:, :2] *= random.choice([1] * 20 + [1e4, -1e9], (size, 2))
    if layout == "far":  # few bits are left for the sizes
        boxes[:, :2] += 3e7
    return boxes * 1e-23 if layout == "minute" else boxes  # areas underflow in float32


def make_problem(method, dtype, layout, size, seed, labels=None, **options):
    random = np.random.default_rng(seed)
    xywh = make_boxes(random, layout, size)
    corners = np.c_[xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]
    centred = np.c_[xywh[:, :2] + xywh[:, 2:] / 2, xywh[:, 2:]]
    boxes = {"xyxy": corners, "xywh": xywh, "cxcywh": centred}[options.get("box_format", "xyxy")]
    scores = np.linspace(1, 0.5, size) if layout == "chain" else random.random(size)
    if seed % 3 == 0:
        scores = np.round(scores * 4) / 4
    is_hard = method == "greedy" or (
        method == "adaptive" and options.get("decay", "hard") == "hard"
    )
    if is_hard and seed % 2:
        scores = (scores - 0.5) * random.choice([-1, 1], size)  # logits, with both zeros
    if seed % 5 == 0:
        scores[random.random(size) < 0.2] = -np.inf
    with np.errstate(all="ignore"):  # each box expects one that it really overlaps
        choice = intersection(corners[:, None], corners[:400]) > 0.4 * area(corners)[:, None]
        friend = (choice * random.random(choice.shape)).argmax(axis=1) if size else []
        nearby = encode(corners, corners[friend]) + random.normal(0, 0.05, (size, 4))
    attributes = {
        "density": random.choice([-0.5, *GATES, 0.7, 0.9], size),
        "count": random.choice([-1, -0.5, 0, 0, 0.97, 1, 2, 5], size),
        "nearby": nearby,
    }
    columns = [boxes, scores, *(attributes[name] for name in METHODS[method].attributes)]
    if labels is not None:
        options["classes"] = random.choice(np.array(labels, np.int64), size)
    return Problem(method, [column.astype(dtype) for column in columns], options)


_SHARED = {
    "iou_threshold": GATES,
    "score_threshold": [None, 0, 0.001, 0.001, 0.05, 0.25, 0.5],
    "max_detections": [None] * 8 + [0, 1, 5, 1000],
    "box_format": ["xyxy", "xyxy", "xywh", "cxcywh"],
    "labels": [None] * 4 + [(7,), (0, 1), (-(2**63), -1, 2**24, 2**24 + 1, 2**63 - 1), range(90)],
}
_DECAY = {"decay": ["hard", "linear", "gaussian"], "sigma": [0.05, 0.5, 3]}
_METRIC = {"metric": ["iou", "iou", "ios"]}
_OWN = {
    "greedy": _METRIC,
    "soft": _DECAY | _METRIC,
    "adaptive": _DECAY,
    "noh": _DECAY
    | {
        "density_threshold": [0, 0.3, 0.5, 1],
        "nearby_sigma": [0.1, 0.2, 1],
        "rescue_weight": [None, 0, 0.3, 0.6, 1],
    },
    "ma": {
        "c1": [0.3, 1, 4, 7.5],
        "c2": [1, 2.5, 3, 20],
        "c3": [1, 1.5, 4],
        "weak_suppression": [True, True, False],
    },
}


def random_problem(method, dtype, seed, sizes=SIZES):
    """The seed decides the layout, the size and every option, so a failure repeats from it."""
    random = np.random.default_rng([seed, *method.encode(), np.dtype(dtype).itemsize])
    choices = {"layout": LAYOUTS, "size": sizes} | _SHARED | _OWN[method]
    chosen = {name: values[random.integers(len(values))] for name, values in choices.items()}
    if chosen.get("decay") != "gaussian":
        chosen.pop("sigma", None)
    return make_problem(method, dtype, seed=int(random.integers(2**32)), **chosen)


def rotated_problem(method, dtype, seed, sizes=SIZES):
    """Backends may part where u is on a gate, so no gate is a round number."""
    problem = random_problem(method, dtype, seed, sizes)
    random, (boxes, *_) = np.random.default_rng(seed), problem.columns
    if abs(boxes).max(initial=0) < 1e-10:  # u is not defined where areas underflow
        boxes *= 1e20
    if boxes.dtype == np.float32:  # a weight of 1 - u needs more digits where u is near 1
        problem.options["score_threshold"] = 0.1
    spread = random.choice([0, 0.1, 3])
    angles = random.uniform(-3, 3) + random.uniform(-spread, spread, len(boxes))
    gate = problem.options["iou_threshold"] * 0.9713 + 0.0017
    problem.options |= {"angles": angles.astype(dtype), "iou_threshold": gate}
    if METHODS[method].attributes:
        problem.columns[2] *= 0.9713
    return problem


def _replay(loop, limit, indices, scores):
    """Take the backend's picks one by one: each must be a best open box, at the right score."""
    underflow = 1e4 * np.finfo(loop.scores.dtype).tiny
    touched = np.zeros(len(loop.scores), bool)
    for step, (row, score) in enumerate(zip(indices.tolist(), scores.tolist(), strict=True)):
        best, own = loop.scores.max(), loop.scores[row]
        assert score > loop.floor, f"pick {step} is below the threshold"
        assert abs(score - own) <= TOLERANCE * score + underflow, f"pick {step} has a wrong score"
        assert own >= best * (1 - 2 * TOLERANCE) - underflow, f"pick {step} is not the best"
        if not touched[row]:  # a tie between boxes that nothing has hit is exact
            assert not ((loop.scores[:row] == own) & ~touched[:row]).any(), "a wrong tie"
        touched |= loop.keep(row)
    if len(indices) < limit:
        left = loop.scores > loop.floor
        is_close = touched & (loop.scores <= loop.floor * (1 + TOLERANCE) + underflow)
        assert not (left & ~is_close).any(), "it stopped early"


def assert_right(problem, result):
    """Against the reference, which is handed the caller's own options."""
    indices, scores = (np.asarray(each.cpu() if hasattr(each, "cpu") else each) for each in result)
    given = problem.named()
    cap, _, _ = (given.pop(name) for name in ("max_detections", "backend", "check_values"))
    limit, rescue = len(given["boxes"]) if cap is None else cap, given.get("rescue_weight")
    assert (indices.dtype, scores.dtype) == (np.int64, given["boxes"].dtype)
    assert len(indices) <= limit
    # A weight within the tolerance of `rescue_weight` may fall on either side.
    for slack in (0, TOLERANCE, -TOLERANCE):
        nudged = {"rescue_weight": rescue * (1 + slack)} if rescue else {}
        try:
            with np.errstate(all="ignore"):
                loop = reference.Suppression(problem.method, **given | nudged)
                if not loop.removes:
                    return _replay(loop, limit, indices, scores)
            expected = reference.suppress(problem.method, max_detections=cap, **given)
            return assert_equal((indices, scores), expected)
        except AssertionError:
            if slack < 0 or not rescue:
                raise


def attributes_by_brute_force(boxes, threshold, classes=None):
    with np.errstate(all="ignore"):
        inter = intersection(boxes[:, None], boxes)
        touches = (inter > 0) & ~np.eye(len(boxes), dtype=bool)
        touches &= True if classes is None else classes[:, None] == classes
        iou = np.where(touches, inter / ((area(boxes)[:, None] + area(boxes)) - inter), 0)
        density = iou.max(axis=1, initial=0)
        nearby = encode(boxes, boxes[iou.argmax(axis=1)]) if len(boxes) else boxes
    count = (touches & (iou >= boxes.dtype.type(threshold))).sum(axis=1)
    return density, count, np.where(density[:, None] > 0, nearby, 0)


def hits_on_the_gate(dtype, offset, copies):
    """Copies of a box fill leaves of their own, so only the tree's test can join the two boxes."""
    random, scores = np.random.default_rng(1), np.ones(2 * copies, dtype)
    for _ in range(60):
        width, shift, other = random.uniform(1, 50), random.uniform(0, 0.9), random.choice([0, 1])
        first = np.array([0, 0, width, 7]) + offset
        second = first + np.array([shift * width, 0, other * shift * width, 0])
        pair = np.array([first, second], dtype)
        if gate := float(attributes_by_brute_force(pair, 0)[0][0]):
            columns = [np.repeat(pair, copies, axis=0), scores]
            yield Problem("greedy", columns, {"iou_threshold": gate})
