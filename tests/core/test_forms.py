"""Each form of input gives the result of its contiguous copy, whether C++ or Python reads it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from problems import make_problem

import crowdnms
from crowdnms import _host

pytestmark = pytest.mark.filterwarnings("error")


def misaligned(array):
    copy = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    copy[...] = array
    return copy


def in_records(array):
    """Strides that are no multiple of the item's size."""
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


class OnlyDlpack:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):  # NumPy 1 looks for it on the type
        return self.array.__dlpack__(**options)


def tensor(array, dtype=None):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(array.copy()).to(dtype and getattr(torch, dtype))


def inside_wider_rows(array):
    return np.concatenate([array + 1, array, array + 1], -1)[..., array.shape[-1] :][
        ..., : array.shape[-1]
    ]


# Python's conversions would be several times slower than these, which C++ must read by itself.
READ_BY_CPP = {
    "fortran": np.asfortranarray,
    "misaligned": misaligned,
    "records": in_records,
    "slice of columns": inside_wider_rows,
    "every other": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "negative strides": lambda array: np.flip(np.flip(array).copy()),
    "reversed rows": lambda array: array[::-1].copy()[::-1],
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    **{name: lambda array, name=name: array.astype(name) for name in ("f2", "f8")},
    "strided f2": lambda array: np.asfortranarray(array, "f2"),
    "tensor": tensor,
    "tensor with a gradient": lambda array: tensor(array).requires_grad_(),
    "strided tensor": lambda array: tensor(np.stack([array + 1, array], -1))[..., 1],
    **{name: lambda a, name=name: tensor(a, name) for name in ("half", "bfloat16", "double")},
}
READ_BY_PYTHON = {
    "swapped bytes": lambda array: array.astype(array.dtype.newbyteorder()),
    "longdouble": lambda array: array.astype(np.longdouble),
    "DLPack": OnlyDlpack,
    "negated view": lambda array: tensor(-array)._neg_view(),
    "parameter": lambda array: pytest.importorskip("torch").nn.Parameter(tensor(array)),
    "float8": lambda array: tensor(array, "float8_e4m3fn"),
}
FORMS = READ_BY_CPP | READ_BY_PYTHON | {"list": np.ndarray.tolist}


def plain(column):
    """The same numbers as a contiguous float64 array, and whether they were of 8 bytes or more."""
    column = np.from_dlpack(column) if isinstance(column, OnlyDlpack) else column
    is_list = isinstance(column, list)
    return np.array(column if is_list else column.tolist(), float), is_list or column.itemsize >= 8


def assert_same(result, expected):
    for own, wanted in zip(map(np.asarray, result), expected, strict=True):
        assert_array_equal(own, wanted, strict=True)


@pytest.fixture
def forbid_conversion(monkeypatch):
    def forbid(first):
        if hasattr(first, "is_cpu") and not hasattr(first, "__dlpack_c_exchange_api__"):
            return  # an older torch
        monkeypatch.setattr(_host, "suppress", None)

    return forbid


@pytest.mark.parametrize("shape", [(42,), (3, 14)])
@pytest.mark.parametrize("method", ["noh", "ma"])
@pytest.mark.parametrize("form", FORMS)
def test_a_form_equals_its_copy_and_is_left_alone(form, method, shape, forbid_conversion):
    problem = make_problem(method, np.float32, "crowd", 42, 1, (0, 1), box_format="cxcywh")
    problem.options["classes"] = problem.options["classes"].astype(np.float32)
    problem = problem.take(np.arange(42).reshape(shape))
    columns = [*problem.columns, problem.options.pop("classes")]

    def run(columns):
        function = getattr(crowdnms, f"{method}_nms")
        return function(*columns[:-1], classes=columns[-1], **problem.options)

    given = [FORMS[form](column) for column in columns]
    before, are_wide = zip(*map(plain, given), strict=True)
    expected = run([column.astype("f8" if are_wide[0] else "f4") for column in before])
    assert_same(run(given), expected)  # the first tensor of a process goes by way of Python
    if form in READ_BY_CPP or (form == "list" and len(shape) == 1):
        forbid_conversion(given[0])
    result = run(given)
    assert_same(result, expected)
    assert hasattr(result.indices, "is_cpu") == hasattr(given[0], "is_cpu")
    assert_same([plain(column)[0] for column in given], before)


@pytest.mark.parametrize("wrap", [np.asarray, np.asfortranarray, tensor, np.ndarray.tolist])
@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_integers_to_the_ends_of_their_range(dtype, wrap):
    """A sign read wrongly would invert these boxes, or reorder these scores."""
    low, high = max(np.iinfo(dtype).min, -(2**40)), min(np.iinfo(dtype).max, 2**40)
    boxes = np.array([[low, low, high, high], [low + 9, low, high, high]] * 2, dtype)
    scores, classes = np.array([low, 1, high, 2], dtype), np.array([low, low, high, high], dtype)
    for _ in range(2):
        kept = crowdnms.greedy_nms(wrap(boxes), wrap(scores), classes=wrap(classes))
        assert_same(kept, (np.array([2, 1]), np.array([high, 1.0])))


@pytest.mark.parametrize("name", ["half", "bfloat16"])
def test_every_16_bit_float_is_read_exactly(name):
    bits = np.arange(2**16, dtype=np.uint16)
    if name == "half":
        scores = bits.view(np.float16)
        exact = scores.astype(np.float32)
    else:
        scores = tensor(bits.view(np.int16)).view(pytest.importorskip("torch").bfloat16)
        exact = (bits.astype(np.uint32) << 16).view(np.float32)
    boxes = np.float32(bits[:, None] + np.array([0, 0, 0.5, 1]))
    kept = crowdnms.greedy_nms(boxes, scores, check_values=False)
    assert_array_equal(np.sort(kept.indices), np.flatnonzero(np.isfinite(exact)))
    assert_array_equal(kept.scores, exact[kept.indices])


@pytest.mark.parametrize(
    "classes",
    [
        [2**53, 2**53 + 1],
        [2**63 - 1, 2**63 - 2],
        [0, True],
        [1, 2.0],
        np.uint64([2**63, 2**63 + 1]),
    ],
)
def test_labels_that_a_careless_reading_would_join(classes):
    assert len(crowdnms.greedy_nms([(0, 0, 1, 1)] * 2, [1, 1], classes=classes).indices) == 2


def test_repeated_and_upright_columns():
    boxes, scores = make_problem("greedy", np.float32, "crowd", 20, 2).columns
    expected = crowdnms.ma_nms(np.tile(boxes, (2, 1, 1)), [scores] * 2, np.full((2, 20), 0.7), 1)
    repeated = np.broadcast_to(boxes, (2, 20, 4)), np.broadcast_to(scores[:, None], (2, 20, 1))
    for density in (0.7, np.array(0.7), np.broadcast_to(0.7, (2, 20))):
        assert_same(crowdnms.ma_nms(*repeated, density, 1), expected)


@pytest.mark.parametrize(
    ("boxes", "scores"),
    [
        ([[0, 0, 1, 1], [0, 0, 1, 1, 1]], [1, 1]),
        ([[0, 0, 1, 1], 1], [1, 1]),
        ([[0, 0, 1, "1"]], [1]),
        ([[0, 0, 1, 1]] * 2, [1, [1, 1, 1, 1]]),
        ([[0, 0, 1, 1]], [None]),
        ([[0, 0, 1, 1]], [[1, 1, 1, 1]]),
        (np.zeros((2, 3, 4)), np.zeros((3, 2))),
        (np.zeros((2, 3, 4)), np.zeros((1, 3))),
        (np.zeros((1, 3, 4)), np.zeros(3)),
        (np.zeros((3, 4)), np.zeros((3, 1, 1))),
        (np.zeros((3, 4), bool), np.zeros(3)),
        (np.zeros((3, 4)), np.zeros(3, "m8[s]")),
    ],
)
def test_a_ragged_or_mismatched_form_is_refused(boxes, scores):
    with pytest.raises((ValueError, TypeError), match=r"^(boxes|scores) (must|is not)"):
        crowdnms.greedy_nms(boxes, scores)
