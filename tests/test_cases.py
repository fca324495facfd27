"""Small inputs with known results, most of them faults seen in other NMS libraries."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import crowdnms

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())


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
    if "raises" in case:
        with pytest.raises(ValueError, match=r"^(boxes|scores)\[\d\] is "):
            function(*arguments, **options)
    elif "scores" in case:
        indices, scores = function(*arguments, **options)
        assert indices.tolist() == case["indices"]
        assert_allclose(scores.tolist(), case["scores"], atol=1e-5)
    else:
        assert function(*arguments, **options).tolist() == case["indices"]
