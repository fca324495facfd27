"""Small inputs with known results: faults seen in other NMS libraries, and every option.

No result in cases.json comes from this library; `working` shows the arithmetic.
"""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import crowdnms
from crowdnms import _dispatch, reference
from crowdnms._inputs import Columns
from crowdnms._methods import FUNCTIONS
from crowdnms._options import METHODS

CASES = json.loads((Path(__file__).parents[1] / "support" / "cases.json").read_text())


def drop_in_on(backend):
    """`nms` has torchvision's signature, in which there is no `backend`."""

    def nms(boxes, scores, iou_threshold):
        setting = "drop_in", iou_threshold, None, None, "xyxy", backend, True
        return _dispatch.run(setting, boxes, scores, None, None, None, None).indices

    return nms


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::DeprecationWarning")
@pytest.mark.parametrize("path", ["cpp", "reference", "tensors", "triton"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, path):
    arguments = [np.array(each, case["dtype"]) for each in case["args"]]
    function, options = getattr(crowdnms, case["call"]), dict(case["options"])
    if path in ("tensors", "triton"):
        torch = pytest.importorskip("torch")
        on_gpu = path == "triton" and pytest.importorskip("triton") and torch.cuda.is_available()
        arguments = [torch.tensor(each, device="cuda" if on_gpu else "cpu") for each in arguments]
    if case["call"] != "nms" and path != "tensors":
        options["backend"] = path
    elif path in ("reference", "triton"):
        function = drop_in_on(path)
    if "raises" in case:
        with pytest.raises(ValueError, match=r"^(boxes|scores)\[\d\] is "):
            function(*arguments, **options)
    elif "scores" in case:
        indices, scores = function(*arguments, **options)
        assert indices.tolist() == case["indices"]
        assert_allclose(scores.tolist(), case["scores"], atol=1e-5)
    else:
        assert function(*arguments, **options).tolist() == case["indices"]


def test_every_option_decides_some_case():
    """The shared keywords need one case in all, and the others one for each method."""
    decisive = set()
    for case in (case for case in CASES if "scores" in case):
        arguments = [np.array(each, case["dtype"]) for each in case["args"]]
        for name in case["options"]:
            others = {key: value for key, value in case["options"].items() if key != name}
            try:
                scores = getattr(crowdnms, case["call"])(*arguments, **others).scores.tolist()
            except ValueError:
                scores = None
            if scores != pytest.approx(case["scores"], abs=1e-4):
                decisive |= {name, (case["call"], name)}
    names = {f.__name__: set(inspect.signature(f).parameters) for f in FUNCTIONS.values()}
    shared = set.intersection(*names.values()) - {"iou_threshold"}
    own = {(call, name) for call in names for name in names[call] - shared - set(Columns._fields)}
    assert (own | shared) - decisive == {"boxes", "scores", "backend"}


@pytest.mark.parametrize("method", METHODS)
def test_backend_decides_what_runs(method, monkeypatch):
    """Were it dropped on the way, the cases above would all pass on C++."""
    attributes = [[[0] * 4] if name == "nearby" else [0] for name in METHODS[method].attributes]
    arguments = [[0, 0, 1, 1]], [1], *attributes
    monkeypatch.setattr(reference, "suppress", lambda *_, **__: ("from the", "reference"))
    assert FUNCTIONS[method](*arguments, backend="reference").scores == "reference"
    with pytest.raises(ValueError, match="backend='triton' needs"):
        FUNCTIONS[method](*arguments, backend="triton")
