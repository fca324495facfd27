"""What only a GPU can show: real sizes, races, graph capture, streams and host waits."""

import contextlib
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import DTYPES, Problem, assert_right, make_problem, random_problem

import crowdnms
from crowdnms._options import METHODS

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
each_method = pytest.mark.parametrize("method", METHODS)
each_regime = pytest.mark.parametrize("size", [200, 1000, 6000, 30_000])


def on_gpu(array):
    return torch.as_tensor(array, device="cuda")


def moved(problem):
    return Problem(problem.method, [on_gpu(column) for column in problem.columns], problem.options)


def assert_like_cpp(problem, result):
    """For sizes that the reference is too slow for. Close decisions may go the other way."""
    expected = problem.run()
    if problem.method in ("greedy", "adaptive"):
        assert_array_equal(result.indices.cpu(), expected.indices)
    ours, theirs = np.zeros((2, len(problem.columns[1])))
    ours[result.indices.cpu()], theirs[expected.indices] = result.scores.cpu(), expected.scores
    assert (~np.isclose(ours, theirs, rtol=1e-4)).mean() < 1e-3


@contextlib.contextmanager
def counting_waits():
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [each for each in caught if "called a synchronizing" in str(each.message)]


@each_method
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_problems_agree_with_the_reference(method, dtype):
    for seed in range(20):
        problem = random_problem(method, dtype, seed, [1, 256, 257, 1024, 2049, 4095, 4097])
        assert_right(problem, problem.run(on_gpu, backend="triton"))


@each_method
@pytest.mark.parametrize(
    ("layout", "size"), [("crowd", 1150), ("crowd", 100_000), ("chain", 9000), ("pile", 9000)]
)
def test_real_sizes_repeat_exactly(method, layout, size):
    problem = make_problem(method, np.float32, layout, size, 2)
    first = (ready := moved(problem)).run()
    assert_like_cpp(problem, first)
    for _ in range(10):
        torch.testing.assert_close(ready.run(), first, rtol=0, atol=0)


def test_400_000_boxes_fit_in_a_gigabyte():
    problem = make_problem("ma", np.float32, "crowd", 400_000, 2)
    torch.cuda.reset_peak_memory_stats()
    assert_like_cpp(problem, problem.run(on_gpu))
    assert torch.cuda.max_memory_allocated() < 10**9


def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs more GPU memory")
    for size in (1000, 6000):  # in one test, so that two workers never need the memory at once
        check_the_last_of_many_images(size)
    check_rows_that_lie_far_apart()


def check_rows_that_lie_far_apart():
    """A large batch runs in parts, so only strides make the kernels' own offsets this large."""
    problem = make_problem("greedy", np.float32, "crowd", 600, 2)
    rows = torch.empty(600, 2**22, device="cuda")
    rows[:, :4], rows[:, 4] = moved(problem).columns
    assert_right(problem, crowdnms.greedy_nms(rows[:, :4], rows[:, 4]))
    del rows
    torch.cuda.empty_cache()


def check_the_last_of_many_images(size):
    images = 2**29 // size + 2
    boxes, scores = moved(make_problem("greedy", np.float32, "crowd", size, 2)).columns
    batch = boxes.new_zeros(images, size, 4), scores.new_full((images, size), -torch.inf)
    batch[0][-1], batch[1][-1] = boxes, scores
    kept = crowdnms.greedy_nms(*batch, max_detections=100).indices[-1]
    assert kept.tolist() == crowdnms.greedy_nms(boxes, scores, max_detections=100).indices.tolist()
    del batch
    torch.cuda.empty_cache()


@each_method
@each_regime
def test_waits_streams_and_graph_capture(method, size):
    whole = make_problem(method, np.float32, "crowd", 4 * size, 2)
    single, batch = (
        moved(whole.take(slice(size))),
        moved(whole.take(np.arange(4 * size).reshape(4, -1))),
    )
    expected = batch.run()
    with counting_waits() as waits:
        single.run()
    assert len(waits) == 1
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), counting_waits() as waits:
        unchecked = batch.run(check_values=False)
    stream.synchronize()
    assert not waits
    torch.testing.assert_close(unchecked, expected, rtol=0, atol=0)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = batch.run(check_values=False)
    for column in batch.columns:
        column.copy_(column.flip(0))
    graph.replay()
    torch.testing.assert_close(
        tuple(captured), tuple(each.flip(0) for each in expected), rtol=0, atol=0
    )


def head_output(images, anchors, classes, dtype=torch.float32):
    """Views of a [B, 4 + C, N] tensor, in which 1,000 scores an image pass."""
    boxes, scores = make_problem("greedy", np.float32, "crowd", anchors, 2).columns
    raw = torch.zeros(images, 4 + classes, anchors, dtype=dtype, device="cuda")
    raw[:, :4], random = on_gpu(boxes.T), np.random.default_rng(0)
    for image in raw:
        places = random.choice(anchors * classes, 1000, replace=False)
        image[4:].view(-1)[on_gpu(places)] = on_gpu(0.3 + scores[:1000] / 2).to(dtype)
    return raw[:, :4].mT, raw[:, 4:].mT


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(1, 8400, 80), (32, 8400, 80), (1, 33_600, 601)])
def test_postprocess_equals_the_hosts_in_little_memory(shape, dtype, multi_label):
    boxes, scores = head_output(*shape, dtype)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with counting_waits() as waits:
        found = crowdnms.postprocess(boxes, scores, multi_label=multi_label)
    assert len(waits) == 1
    if multi_label:
        assert torch.cuda.max_memory_allocated() - before <= scores.nbytes
    expected = crowdnms.postprocess(boxes.cpu(), scores.cpu(), multi_label=multi_label)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def capped_postprocess(boxes, scores):
    options = {"method": "soft", "max_detections": 300, "check_values": False}
    return tuple(crowdnms.postprocess(boxes, scores, **options))


def capped_nms(boxes, scores):
    options = {"score_threshold": 0.25, "max_detections": 300, "check_values": False}
    return tuple(crowdnms.ma_nms(boxes, scores.amax(-1), 0, 0, **options))


@pytest.mark.parametrize("function", [capped_nms, capped_postprocess])
def test_captured_and_compiled_graphs_read_new_input(function):
    head = head_output(4, 8400, 80)
    function(*head)
    with counting_waits() as waits:
        expected = function(*head)
    assert not waits
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function(*head)
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # it warms up, records, and then replays
        head[1].copy_(head[1].roll(1, 0))
        expected = tuple(each.roll(1, 0) for each in expected)
        graph.replay()
        torch.testing.assert_close(captured, expected, rtol=0, atol=0)
        torch.testing.assert_close(compiled(*head), expected, rtol=0, atol=0)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_low_threshold_goes_through_the_host_in_one_copy_each_way():
    problem = make_problem("ma", np.float32, "crowd", 1000, 2, iou_threshold=0)
    ready = moved(problem)
    with counting_waits() as waits:
        result = ready.run()
    assert len(waits) == 2
    assert result.indices.is_cuda
    assert_right(problem, result)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device():
    problem = make_problem("ma", np.float32, "crowd", 500, 2)
    result = problem.run(lambda array: torch.as_tensor(array, device="cuda:1"))
    assert result.indices.device == torch.device("cuda:1")
    assert_right(problem, result)


def test_crowd_attributes_equal_the_engines():
    boxes = make_problem("greedy", np.float32, "crowd", 50_000, 2).columns[0]
    found, expected = crowdnms.crowd_attributes(on_gpu(boxes)), crowdnms.crowd_attributes(boxes)
    for own, other in zip(found, expected, strict=True):
        assert_allclose(own.cpu(), other, atol=1e-5)
