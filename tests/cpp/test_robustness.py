"""Threads, forks, interrupts, memory, and input that no check has seen."""

import concurrent.futures
import contextlib
import platform
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from numpy.testing import assert_equal
from problems import make_problem

import crowdnms
from crowdnms import _core
from crowdnms._options import METHODS

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def batch():
    before = crowdnms.get_num_threads()
    crowdnms.set_num_threads(4)
    rows = np.random.default_rng(0).integers(3000, size=(24, 1000))
    yield make_problem("ma", np.float32, "crowd", 3000, 1).take(rows)
    crowdnms.set_num_threads(before)


def run_script(code):
    prelude = "import os, resource, signal, threading, time, numpy as np, crowdnms\n"
    prelude += "page = resource.getpagesize()\n"
    prelude += "def mapped(): return int(open('/proc/self/statm').read().split()[0]) * page\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    return subprocess.check_output(command, text=True, timeout=120).strip()


def test_the_thread_count_changes_nothing(batch):
    expected = batch.run()
    for threads in (1, 2, 64):
        crowdnms.set_num_threads(threads)
        assert crowdnms.get_num_threads() == threads
        assert_equal(batch.run(), expected)
    with pytest.raises(ValueError, match="n must be at least 1"):
        crowdnms.set_num_threads(0)
    batch.columns[1][17, 5] = np.nan
    with pytest.raises(ValueError, match=r"scores\[17, 5\]"):
        batch.run()


def test_many_python_threads_at_once(batch):
    problems = [batch.take(number % 24) if number % 5 else batch for number in range(120)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda problem: problem.run(), problems))
    assert_equal(results, [problem.run() for problem in problems])


@on_linux
def test_forked_data_loader_workers_after_threads(batch):
    torch = pytest.importorskip("torch")
    expected = batch.run()
    loader = torch.utils.data.DataLoader(
        range(4),
        collate_fn=lambda _: batch.run(),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert_equal(list(loader), [expected] * 4)


@pytest.mark.parametrize("method", METHODS)
def test_the_extension_survives_any_bits(instruction_set, method):
    random = np.random.default_rng(0)
    cast, options = make_problem(
        method, np.float32, "crowd", 4000, 1, (0,), check_values=False
    ).prepared()
    for _ in range(30):
        noise = [
            c
            if c is None
            else random.integers(256, size=c.nbytes, dtype="u1").view(c.dtype).reshape(c.shape)
            for c in cast
        ]
        noise[0].sort(axis=1)
        indices, _ = _core.suppress(
            options.plan, *noise[:5], random.choice([0, 1]) * noise[5], None, None
        )
        assert len(set(indices) & set(range(4000))) == len(indices)
    assert _core.suppress(options.plan, cast.boxes, cast.scores[1:], *cast[2:]) is None
    assert _core.suppress(options.plan, "boxes", *cast[1:]) is None


@pytest.mark.parametrize("method", ["adaptive", "ma"])  # on the grid, and on the tree
def test_arrays_that_change_during_a_call_cannot_crash_it(method):
    problem = make_problem(method, np.float32, "crowd", 5000, 1, range(5), check_values=False)
    columns = [*problem.columns, problem.options["classes"]]
    originals, done = [column.copy() for column in columns], threading.Event()

    def scribble():
        while not done.is_set():
            for column, original in zip(columns, originals, strict=True):
                column[::3] = np.nan if column.dtype.kind == "f" else 2**40
                column[...] = original

    thread = threading.Thread(target=scribble)
    thread.start()
    with contextlib.ExitStack() as stack:
        stack.callback(thread.join)
        stack.callback(done.set)
        for _ in range(60):
            assert problem.run().indices.max(initial=0) < 5000


@pytest.mark.skipif(sys.platform == "win32", reason="os.kill ends the process there")
@pytest.mark.parametrize(
    "call",
    [
        "crowdnms.ma_nms(boxes, scores, 1, 0)",
        "crowdnms.ma_nms([boxes] * 2, [0 * scores, scores], 1, 0)",
        "crowdnms.crowd_attributes(boxes)",
    ],
)
def test_ctrl_c_stops_a_quadratic_job(call):
    """Each would take over ten minutes, so the script ends in time only if it was interrupted."""
    script = f"""
        boxes, scores = np.tile([0.0, 0, 9, 9], (2_000_000, 1)), np.ones(2_000_000)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {call}
        except KeyboardInterrupt:
            print(crowdnms.greedy_nms(boxes, scores).indices)
    """
    assert run_script(script) == "[0]"


@on_linux
@pytest.mark.parametrize("shape", [(4_000_000,), (2, 4_000_000)])
def test_running_out_of_memory_raises_memory_error(shape):
    script = f"""
        boxes, scores = np.zeros({(*shape, 4)}), np.ones({shape})
        resource.setrlimit(resource.RLIMIT_AS, (mapped() + (100 << 20), -1))
        try:
            crowdnms.greedy_nms(boxes, scores, max_detections=5)
        except MemoryError:
            print(crowdnms.greedy_nms([[0, 0, 1, 1]], [1]).indices)
    """
    assert run_script(script) == "[0]"


@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.33"), reason="needs mallinfo2")
def test_a_million_calls_leak_nothing():
    script = """
        boxes, scores = np.float32([[0, 0, 9, 9], [1, 0, 9, 9]] * 1500), np.ones(3000, "f4")
        def calls(count):
            for n in range(count):
                crowdnms.ma_nms(boxes[:4], scores[:4], scores[:4], scores[:4])
                if n % 100 == 0:  # the heap, new options, batches, attributes and errors
                    crowdnms.greedy_nms(boxes, scores, n / count / 2)
                    crowdnms.soft_nms(boxes[None, :4], scores[None, :4])
                    crowdnms.crowd_attributes(boxes[:4])
                    try:
                        crowdnms.soft_nms(boxes[:4], -scores[:4])
                    except ValueError:
                        pass
        import ctypes, gc, sys
        class Heap(ctypes.Structure):
            _fields_ = [("counters", ctypes.c_size_t * 10)]
        mallinfo2 = ctypes.CDLL(None).mallinfo2
        mallinfo2.restype = Heap
        def in_use():
            gc.collect()
            return np.array([mallinfo2().counters[7], sys.getallocatedblocks()])
        calls(100_000)
        before = in_use()
        calls(1_000_000)
        print(*in_use() - before)
    """
    heap_bytes, python_objects = map(int, run_script(script).split())
    # The rarest calls ran 10,000 times, so a leak in any of them would break these bounds.
    assert heap_bytes < 160_000
    assert python_objects < 5000
