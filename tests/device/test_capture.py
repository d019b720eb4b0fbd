"""Capture and replay on the emulated card, through the runtime's own calls."""

import ctypes
import os
import threading
from ctypes import byref, c_float, c_size_t, c_void_p

import pytest

from . import counters
from .install import CAPTURE_CALLS, Card, environment

pytestmark = pytest.mark.emulated

UPLOAD, DOWNLOAD = 1, 2
GLOBAL, THREAD_LOCAL = 0, 1
UNSUPPORTED, INVALIDATED, IMPLICIT = 900, 901, 906


class Squarer:
    """Uploads a number, squares it with cuBLAS, and downloads it."""

    def __init__(self):
        self.card = ctypes.CDLL("libcuda.so.1")
        self.stream = self.new("cudaStreamCreateWithFlags", 1)
        self.blas = self.new("cublasCreate_v2")
        self.card.cublasSetStream_v2(self.blas, self.stream)
        self.host, self.number, self.square = (
            self.new(call, c_size_t(4)) for call in ("cudaMallocHost", "cudaMalloc", "cudaMalloc")
        )
        self.value = c_float.from_address(self.host.value)

    def new(self, call, *arguments):
        handle = c_void_p()
        assert getattr(self.card, call)(byref(handle), *arguments) == 0, call
        return handle

    def copy(self, to, source, direction, stream):
        return self.card.cudaMemcpyAsync(to, source, c_size_t(4), direction, stream)

    def submit(self):
        self.copy(self.number, self.host, UPLOAD, self.stream)
        one, zero, matrix = byref(c_float(1)), byref(c_float(0)), (self.number, 0, 1)
        self.card.cublasGemmEx(
            self.blas, 1, 0, 1, 1, 1, one, *matrix, *matrix, zero, self.square, 0, 1, 68, -1
        )
        self.copy(self.host, self.square, DOWNLOAD, self.stream)

    def capture(self, during, mode=THREAD_LOCAL):
        """The status of `during` and of the capture's end, and the graph."""
        graph = c_void_p()
        self.card.cudaStreamBeginCapture(self.stream, mode)
        return during(), self.card.cudaStreamEndCapture(self.stream, byref(graph)), graph


@pytest.fixture
def process(start_process):
    return start_process(environment(Card()))


def replay_twice():
    squarer = Squarer()
    squarer.value.value = 2
    *_, graph = squarer.capture(squarer.submit)
    executable = squarer.new("cudaGraphInstantiateWithFlags", graph, c_size_t(0))
    squarer.card.cudaGraphDestroy(graph)
    seen = [squarer.value.value]
    squarer.value.value = 3
    for _ in range(2):
        squarer.card.cudaGraphLaunch(executable, squarer.stream)
        seen.append(squarer.value.value)
    return seen, counters.read()


def test_captured_work_runs_only_at_replay_and_reads_memory_then(process):
    seen, counts = process.call(replay_twice)
    assert seen == [2, 9, 81]
    expected = dict(cublasGemmEx=1, cudaGraphLaunch=2, cudaGraphUpload=0, products_run=2)
    expected |= dict(bytes_uploaded=8, bytes_downloaded=8, bytes_read=16, bytes_written=8)
    expected |= dict(bytes_on_device=8, bytes_pinned=4)
    assert {name: counts[name] for name in expected} == expected


def in_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def misbehave(how, mode):
    it = Squarer()
    event = it.new("cudaEventCreate")
    actions = {
        "stream sync": lambda: it.card.cudaStreamSynchronize(it.stream),
        "allocation": lambda: it.card.cudaMalloc(byref(c_void_p()), c_size_t(4)),
        "legacy stream": lambda: it.copy(it.number, it.host, UPLOAD, None),
        "pageable copy": lambda: it.copy(it.number, byref(c_float()), UPLOAD, it.stream),
        "other's query": lambda: in_another_thread(lambda: it.card.cuEventQuery(event)),
        "other's device sync": lambda: in_another_thread(it.card.cudaDeviceSynchronize),
    }
    during, end, graph = it.capture(actions[how], mode)
    errors = it.card.cudaGetLastError(), it.card.cudaGetLastError()
    return during, end, bool(graph), errors, it.capture(it.submit)[1]


@pytest.mark.parametrize(
    ("how", "mode", "error"),
    [
        ("stream sync", THREAD_LOCAL, UNSUPPORTED),
        ("allocation", THREAD_LOCAL, UNSUPPORTED),
        ("legacy stream", THREAD_LOCAL, IMPLICIT),
        ("pageable copy", THREAD_LOCAL, UNSUPPORTED),
        ("other's device sync", THREAD_LOCAL, UNSUPPORTED),
        ("other's query", GLOBAL, UNSUPPORTED),
        ("other's query", THREAD_LOCAL, 0),
    ],
)
def test_what_a_capture_forbids_spoils_it_and_not_the_next(process, how, mode, error):
    end = INVALIDATED if error else 0
    assert process.call(misbehave, how, mode) == (error, end, not error, (end, 0), 0)


def first_failure(failing):
    os.environ["EMULATED_FAIL"] = failing
    it, executable = Squarer(), c_void_p()
    _, end, graph = it.capture(it.submit)
    return (
        end
        or it.card.cudaGraphInstantiateWithFlags(byref(executable), graph, c_size_t(0))
        or it.card.cudaGraphUpload(executable, it.stream)
        or it.card.cudaGraphLaunch(executable, it.stream)
    )


def test_a_capture_can_be_made_to_fail_at_each_call(process):
    calls = [call for call in CAPTURE_CALLS if call != "cudaLaunchKernel"]
    assert all(process.call(first_failure, call) for call in calls)
    assert process.call(first_failure, "") == 0
