"""The emulated libraries' calls through ctypes, for the device's own tests."""

import ctypes
import functools
import multiprocessing
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_size_t, c_void_p

DOWNLOAD = 2
HALF, FLOAT, BFLOAT16 = 6, 7, 9
NOT_READY, LAUNCH_FAILURE = 600, 719
THREAD_LOCAL = 1
ITEMS = 4
BYTES = c_size_t(4 * ITEMS)


@functools.cache
def cuda():
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def nccl():
    return ctypes.CDLL("libnccl.so.2")


def new(call, *arguments):
    handle = c_void_p()
    assert getattr(cuda(), call)(byref(handle), *arguments) == 0, call
    return handle


def floats(address):
    """A card's memory is host memory, so a test can look at it without a call."""
    return (c_float * ITEMS).from_address(address.value)


class Rank:
    """A stream, an event, a cuBLAS handle and four floats on one card, which becomes current."""

    def __init__(self, device):
        self.device, self.communicator = device, c_void_p()
        self.enter()
        self.stream, self.event = new("cudaStreamCreateWithFlags", 1), new("cudaEventCreate")
        self.blas, self.memory = new("cublasCreate_v2"), new("cudaMalloc", BYTES)
        cuda().cublasSetStream_v2(self.blas, self.stream)
        self.values = floats(self.memory)
        self.values[:] = [device + 1] * ITEMS

    def enter(self):
        assert cuda().cudaSetDevice(self.device) == 0
        return self

    def square(self, source=None):
        """Into the first float."""
        one, zero, matrix = byref(c_float(1)), byref(c_float(0)), (source or self.memory, 0, 1)
        return cuda().cublasGemmEx(
            self.blas, 1, 0, 1, 1, 1, one, *matrix, *matrix, zero, self.memory, 0, 1, 68, -1
        )

    def reduce(self, count=ITEMS, kind=FLOAT, to=None, stream=None):
        buffers, stream = (self.memory, to or self.memory), stream or self.stream
        return nccl().ncclAllReduce(*buffers, c_size_t(count), kind, 0, self.communicator, stream)

    def graph(self, *steps):
        self.enter()
        graph = c_void_p()
        assert cuda().cudaStreamBeginCapture(self.stream, THREAD_LOCAL) == 0
        for step in steps:
            step()
        if cuda().cudaStreamEndCapture(self.stream, byref(graph)):
            return None
        executable = new("cudaGraphInstantiateWithFlags", graph, c_size_t(0))
        cuda().cudaGraphDestroy(graph)
        return executable

    def launch(self, graph):
        return cuda().cudaGraphLaunch(graph, self.stream)

    def query(self):
        self.enter()
        return cuda().cudaStreamQuery(self.stream)

    def wait(self):
        self.enter()
        return cuda().cudaStreamSynchronize(self.stream)


def connected(count):
    ranks, handles = [Rank(device) for device in range(count)], (c_void_p * count)()
    assert nccl().ncclCommInitAll(handles, count, None) == 0
    for rank, handle in zip(ranks, handles, strict=True):
        rank.communicator = c_void_p(handle)
    return ranks


def on_threads(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def forked(function, *arguments, **variables):
    """Runs it on untouched cards, at less cost than a new interpreter.

    Gives its result, or else what the device said as it aborted.
    """

    def run():
        os.dup2(stderr.fileno(), 2)
        os.environ.update(variables)
        sender.send(function(*arguments))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryFile("w+") as stderr:
        child = context.Process(target=run)
        child.start()
        child.join()
        stderr.seek(0)
        return stderr.read() if child.exitcode else receiver.recv()
