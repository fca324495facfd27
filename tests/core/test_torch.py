"""Tensors, and the operators under torch.compile and torch.export; on a GPU too if there is one."""

import collections
import contextlib
import functools
import io
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from problems import make_problem

import crowdnms
from crowdnms._methods import FUNCTIONS
from crowdnms._options import METHODS

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu"] + ["cuda"] * torch.cuda.is_available())
def device(request):
    torch.compiler.reset()
    return request.param


def tensors(device, method="ma", size=60):
    problem = make_problem(method, np.float32, "crowd", size, 1)
    return [torch.tensor(column, device=device) for column in problem.columns]


class FilterThenNms(torch.nn.Module):
    def forward(self, boxes, scores, density, count):
        confident = scores > 0.5
        return crowdnms.ma_nms(boxes[confident], scores[confident], density[confident], 0)


class BatchNms(torch.nn.Module):
    def forward(self, boxes, scores, density, count):
        columns = boxes, scores, density, count
        return crowdnms.ma_nms(*(c[None] for c in columns), max_detections=9, check_values=False)


class Postprocess(torch.nn.Module):
    def forward(self, boxes, scores, density, count):
        columns = scores, density, count
        return crowdnms.postprocess(boxes[None], torch.stack(columns, -1)[None], method="soft")


class FilterThenPostprocess(torch.nn.Module):
    def forward(self, boxes, scores, density, count):
        return crowdnms.postprocess(boxes[scores > 0.5], scores[scores > 0.5][:, None])


class Rotated(torch.nn.Module):
    def forward(self, boxes, scores, density, count):
        return crowdnms.ma_nms(boxes, scores, density, count, angles=density)


class RotatedByClass(torch.nn.Module):
    def forward(self, boxes, scores, density, count):
        options = {"angles": density, "score_threshold": [0.2, 0.7], "method": "soft"}
        return crowdnms.postprocess(boxes, torch.stack([scores, 1 - scores], -1), **options)


@pytest.mark.parametrize("method", METHODS)
def test_tensors_give_the_arrays_result(method):
    problem = make_problem(method, np.float32, "crowd", 200, 1, (0, 1))
    for result, expected in zip(problem.run(torch.from_numpy), problem.run(), strict=True):
        assert isinstance(result, torch.Tensor)
        assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_gradients_strides_and_half_precision(device, dtype):
    columns = [column.to(dtype) for column in tensors(device)]
    expected = crowdnms.ma_nms(*(column.float() for column in columns))
    columns[0] = columns[0].T.contiguous().T
    result = crowdnms.ma_nms(*(column.requires_grad_() for column in columns))
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert not result.scores.requires_grad


def test_the_boxes_decide_the_kind_of_result():
    boxes, scores = tensors("cpu", "greedy")
    assert isinstance(crowdnms.greedy_nms(boxes, scores.tolist()).indices, torch.Tensor)
    assert isinstance(crowdnms.greedy_nms(boxes.numpy(), scores).indices, np.ndarray)
    for own, expected in zip(
        crowdnms.crowd_attributes(boxes), crowdnms.crowd_attributes(boxes.numpy()), strict=True
    ):
        torch.testing.assert_close(own, torch.from_numpy(expected))
    with pytest.raises(ValueError, match="scores is on meta, but boxes is on cpu"):
        crowdnms.greedy_nms(boxes, scores.to("meta"))
    with pytest.raises(TypeError, match="scores must be a dense tensor"):
        crowdnms.greedy_nms(boxes, scores.to_sparse())


def test_a_threshold_tensor_is_read_on_every_call():
    boxes, scores = tensors("cpu", "greedy")
    threshold = torch.tensor(0.1)
    assert len(crowdnms.nms(boxes, scores, threshold)) < 60
    assert len(crowdnms.nms(boxes, scores, threshold.fill_(1))) == 60


class OnGpu(torch.Tensor):
    is_cuda, is_cpu = True, False


@pytest.fixture
def gpu_module(monkeypatch):
    """`_gpu`, for which every tensor is on a card of sm_80."""
    from crowdnms import _gpu

    pytest.importorskip("triton", minversion="3.5")
    obstacle = _gpu.obstacle.__wrapped__
    monkeypatch.setattr(_gpu, "obstacle", lambda _: obstacle(torch.device("cuda", 0)))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr("crowdnms.kernels.probe.do_nothing", {(1,): lambda: None})
    monkeypatch.setattr(_gpu, "_uncompilable", set())
    _gpu._warn_once.cache_clear()
    return _gpu


def fail_to_build():
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("cause", "target", "value"),
    [
        ("Triton is not installed", None, None),
        ("Triton 3.4.0 is older", "triton.__version__", "3.4.0"),
        ("cuda:0 is sm_61", "torch.cuda.get_device_capability", lambda _: (6, 1)),
        ("C compiler", "crowdnms.kernels.probe.do_nothing", {(1,): fail_to_build}),
    ],
)
def test_a_gpu_that_triton_cannot_serve_takes_the_cpp_path_with_one_warning(
    gpu_module, monkeypatch, cause, target, value
):
    monkeypatch.setattr(target, value) if target else monkeypatch.setitem(
        sys.modules, "triton", None
    )
    columns = tensors("cpu")
    boxes, scores, *attributes = (each.as_subclass(OnGpu) for each in columns)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kept = crowdnms.ma_nms(boxes, scores, *attributes)
        found = crowdnms.postprocess(boxes, scores)
    assert [cause in str(each.message) for each in caught] == [True]
    torch.testing.assert_close(kept, crowdnms.ma_nms(*columns))
    torch.testing.assert_close(found, crowdnms.postprocess(*columns[:2]))
    with pytest.raises(ImportError, match=cause):
        crowdnms.greedy_nms(boxes, scores, backend="triton")


class BrokenKernel:
    __name__ = "link"

    def __init__(self, compiles):
        self.compiles, self.launches = compiles, 0

    def __getitem__(self, grid):
        self.launches += 1
        raise RuntimeError("illegal memory access" if self.compiles else "PassManager::run failed")

    def warmup(self, *arguments, **options):
        if not self.compiles:
            raise RuntimeError("PassManager::run failed")
        return collections.defaultdict(object)  # of launchers, by grid


def on_gpu(method="greedy"):
    return [each.as_subclass(OnGpu) for each in tensors("cpu", method)]


def test_a_kernel_that_does_not_compile_gives_way_to_cpp(gpu_module, monkeypatch):
    monkeypatch.setattr("crowdnms.kernels.launch.link", link := BrokenKernel(compiles=False))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            kept = crowdnms.nms(*on_gpu(), 0.5)
            found = crowdnms.postprocess(*on_gpu())
    ours = [str(each.message) for each in caught if each.category is UserWarning]
    assert ["cannot compile link (RuntimeError: PassManager" in each for each in ours] == [True]
    assert link.launches == 2  # it does not try the same form again
    torch.testing.assert_close(kept, crowdnms.nms(*tensors("cpu", "greedy"), 0.5))
    torch.testing.assert_close(found, crowdnms.postprocess(*tensors("cpu", "greedy")))
    with pytest.raises(RuntimeError, match="PassManager"):
        crowdnms.greedy_nms(*on_gpu(), backend="triton")


@pytest.mark.parametrize(
    ("cause", "is_compile_error"), [("Failed to find C compiler", True), ("out of memory", False)]
)
def test_building_a_launcher_counts_as_compiling(gpu_module, monkeypatch, cause, is_compile_error):
    from crowdnms.kernels import launch

    class Kernel(BrokenKernel):
        def __getitem__(self, grid):
            raise RuntimeError(cause)

        def warmup(self, *arguments, **options):
            return self

    monkeypatch.setattr(launch, "link", Kernel(compiles=True))
    monkeypatch.setattr(launch, "INTERPRETED", False)
    with pytest.raises(RuntimeError, match=cause) as caught:
        crowdnms.greedy_nms(*on_gpu(), backend="triton")
    assert isinstance(caught.value, launch.CompileError) == is_compile_error


def test_a_fault_at_run_time_raises(gpu_module, monkeypatch):
    monkeypatch.setattr("crowdnms.kernels.launch.link", BrokenKernel(compiles=True))
    with pytest.raises(RuntimeError, match=r"^illegal memory access"):
        crowdnms.greedy_nms(*on_gpu())


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("sys.modules['triton'] = types.ModuleType('triton')", "AttributeError"),  # a stray folder
        ("import triton; inspect.getsourcelines = lambda _: open('/no/source')", "Error"),  # frozen
    ],
)
def test_any_failure_to_import_the_kernels_gives_way_to_cpp(setup, cause):
    pytest.importorskip("triton", minversion="3.5")
    script = f"""
import inspect, os, sys, types, torch, crowdnms
os.environ["TRITON_INTERPRET"] = "0"
{setup}
class OnGpu(torch.Tensor):
    is_cuda = True
print(crowdnms.nms(torch.ones(1, 4).as_subclass(OnGpu), torch.ones(1), 0.5).tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[0]\n", done.stderr
    assert re.search(rf"cannot be imported \(\w*{cause}", done.stderr)


def test_one_image_with_a_low_threshold_goes_through_the_host(gpu_module, monkeypatch):
    monkeypatch.setattr("crowdnms.kernels.launch.link", BrokenKernel(compiles=True))
    boxes, scores = on_gpu("soft")
    options = {"decay": "gaussian", "iou_threshold": 0}
    for function in (crowdnms.soft_nms, functools.partial(crowdnms.postprocess, method="soft")):
        batch = boxes[None], scores[None, :, None]
        for given in ((boxes, scores), batch):
            expected = function(*(each.as_subclass(torch.Tensor) for each in given), **options)
            torch.testing.assert_close(function(*given, **options), expected, rtol=0, atol=0)
        # The caller asks for the kernels, must not wait, or has a batch for them to share.
        for given, more in (
            (batch, {"backend": "triton"}),
            (batch, {"check_values": False, "max_detections": 5}),
            ([torch.cat([each, each]) for each in batch], {}),
        ):
            with pytest.raises(RuntimeError, match="illegal memory access"):
                function(*given, **options, **more)


@pytest.mark.parametrize("size", [0, 1, 7])
def test_the_host_gets_one_copy_and_returns_one(size):
    boxes, scores, density, count = (each[:size] for each in tensors("cpu"))
    table = torch.stack([scores, density], 1).requires_grad_()
    columns = boxes.bfloat16(), table[:, 0], table[:, 1].double(), count.to(torch.int8)
    moves = []

    class CountMoves(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_read = function is torch.Tensor.numpy and args[0].data_ptr() in sources
            if is_read or function in (torch.Tensor.to, torch.Tensor.cpu):
                moves.append(function)
            return function(*args, **kwargs or {})

    sources = {each.data_ptr() for each in columns} - {0}
    with CountMoves():
        found = crowdnms.ma_nms(*(each.as_subclass(OnGpu) for each in columns), backend="cpp")
    assert len(moves) == 2
    torch.testing.assert_close(found, crowdnms.ma_nms(*columns), rtol=0, atol=0)
    torch.save(tuple(found), io.BytesIO())  # it refuses memory that two dtypes share


@pytest.mark.parametrize(("images", "cap"), [((), None), ((3,), None), ((3,), 7)])
def test_opcheck_of_postprocess(device, images, cap):
    import crowdnms.ops  # noqa: F401

    boxes, scores = tensors(device, "greedy")
    head = boxes.view(*images, -1, 4), torch.stack([scores, 1 - scores], -1).view(*images, -1, 2)
    options = "soft", 0.5, 0.25, cap, "xyxy", None, True, "linear", [0.5, 1.0]
    report = torch.library.opcheck(
        torch.ops.crowdnms.detect.default, (*head, None, None, True, False, *options)
    )
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("method", "decay", "parameters", "options"),
    [
        ("greedy", "hard", [], {}),
        ("soft", "linear", [0.1], {}),
        ("soft", "gaussian", [0.1], {"decay": "gaussian", "sigma": 0.1}),
        ("adaptive", "linear", [0.5], {"decay": "linear"}),
        ("noh", "hard", [0.5, 0.6, 0.9], {"density_threshold": 0.6, "nearby_sigma": 0.9}),
        ("noh", "hard", [0.5, 0.3, 0.2, 0.1], {"rescue_weight": 0.1}),
        (
            "ma",
            "hard",
            [2.0, 1.0, 5.0, 0.0],
            {"c1": 2, "c2": 1, "c3": 5, "weak_suppression": False},
        ),
    ],
)
def test_the_calls_that_the_first_exports_hold(method, decay, parameters, options):
    import crowdnms.ops  # noqa: F401

    columns = tensors("cpu", method)
    columns[1].abs_()
    shared = method, 0.4, 0.01, 50, "xyxy", None, True, decay, parameters
    found = torch.ops.crowdnms.suppress(*[*columns, None, None, None][:5], *shared)
    expected = FUNCTIONS[method](*columns, 0.4, score_threshold=0.01, max_detections=50, **options)
    torch.testing.assert_close(found, tuple(expected), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(60,), (3, 20), (0,), (1,)])
@pytest.mark.parametrize("name", ["suppress", "suppress_without_waiting"])
def test_opcheck(device, name, shape):
    import crowdnms.ops  # noqa: F401

    columns = [c[: np.prod(shape)].reshape(*shape, *c.shape[1:]) for c in tensors(device)]
    columns[1].requires_grad_()
    options = "ma", 0.5, 0.001, None, "xyxy", None, name == "suppress", "hard", [4.0, 3.0, 4.5, 1.0]
    report = torch.library.opcheck(
        getattr(torch.ops.crowdnms, name).default, (*columns, None, *options)
    )
    assert set(report.values()) == {"SUCCESS"}


def assert_same_as_eager(module, traced, device):
    for size, confident in [(60, None), (33, None), (33, 0), (33, 1)]:
        columns = tensors(device, size=size)
        if confident is not None:
            columns[1] = (torch.arange(size, device=device) < confident) * 0.9
        torch.testing.assert_close(tuple(traced(*columns)), tuple(module(*columns)))


@pytest.mark.parametrize(
    "module",
    [
        FilterThenNms(),
        BatchNms(),
        Postprocess(),
        FilterThenPostprocess(),
        Rotated(),
        RotatedByClass(),
    ],
)
def test_compile_and_export(device, module):
    backend = "inductor" if isinstance(module, FilterThenNms) else "aot_eager"
    assert_same_as_eager(module, torch.compile(module, fullgraph=True, backend=backend), device)
    rows = {0: torch.export.Dim.DYNAMIC}
    for strict in (False, True):
        program = torch.export.export(
            module, tuple(tensors(device)), dynamic_shapes=[rows] * 4, strict=strict
        )
        assert_same_as_eager(module, program.module(), device)


@pytest.mark.parametrize("method", [*METHODS, "drop-in"])
def test_every_method_compiles_under_autocast_and_inference_mode(device, method):
    columns = tensors(device, "greedy" if method == "drop-in" else method)
    function = FUNCTIONS[method] if method in METHODS else lambda b, s: crowdnms.nms(b, s, 0.5)
    expected = function(*columns)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        for each in (function, compiled):
            torch.testing.assert_close(each(*columns), expected, rtol=0, atol=0)
    columns[1][3] = torch.nan
    with pytest.raises(ValueError, match=r"scores\[3\] is nan"):
        compiled(*columns)


def test_a_cold_compile_and_a_saved_export_in_fresh_processes(tmp_path):
    torch.export.save(
        torch.export.export(FilterThenNms(), tuple(tensors("cpu"))), tmp_path / "nms.pt2"
    )
    torch.save(tensors("cpu"), tmp_path / "input.pt")
    for code in (
        "import crowdnms.ops; f = torch.export.load('nms.pt2').module()",
        "import crowdnms; f = torch.compile(lambda b, s, d, c: "
        "crowdnms.ma_nms(b, s.where(s > .5, 0), d, 0), fullgraph=True, backend='eager')",
    ):
        script = f"import torch; {code}; print(f(*torch.load('input.pt')).indices.tolist())"
        printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
        assert printed.count(",") + 1 == len(FilterThenNms()(*tensors("cpu")).indices)


def test_options_that_a_graph_cannot_hold_are_read_outside_it(device):
    boxes, scores = tensors(device, "greedy")
    for threshold in (np.float64(0.25), np.float32(0.25), torch.tensor(0.25)):
        compiled = torch.compile(lambda t: crowdnms.nms(boxes, scores, t), backend="eager")
        assert compiled(threshold).tolist() == crowdnms.nms(boxes, scores, 0.25).tolist()
    with pytest.raises(TypeError, match="c1 must be a number"):
        torch.compile(lambda: crowdnms.ma_nms(boxes, scores, 0, 0, c1=None), backend="eager")()


@pytest.mark.filterwarnings("ignore")
def test_a_trace_never_holds_a_result_as_a_constant():
    for function in (crowdnms.merge_boxes, lambda boxes, _: crowdnms.crowd_attributes(boxes)):
        with pytest.raises(RuntimeError, match="cannot be traced"):
            torch.jit.trace(function, tuple(tensors("cpu", "greedy")))


def test_every_float16_is_read_even_if_subnormals_are_flushed():
    scores = np.arange(2**16, dtype=np.uint16).view(np.float16)
    scores = scores[np.isfinite(scores)]
    expected = np.sort(scores.astype(np.float32))[::-1]
    torch.set_flush_denormal(True)
    try:
        kept = crowdnms.greedy_nms(np.zeros((len(scores), 4), np.float16), scores)
    finally:
        torch.set_flush_denormal(False)
    assert_array_equal(kept.scores, expected)
    assert crowdnms.greedy_nms(np.zeros((0, 4), np.float32), []).scores.dtype == np.float64
