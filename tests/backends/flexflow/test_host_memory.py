"""A server runs passes without end, so a pass may leave nothing on the host's heap."""

import ctypes

import numpy as np
import pytest

from flexspec.backends.seam import Extension
from tests.device.install import Card, environment
from tests.support import child

SMALLEST_ALLOCATION = 32
# Legion's bookkeeping grows by steps of a few KB, more of them on a busy machine, before it
# settles. A window is long enough that several steps weigh less than the smallest leak.
PASSES_PER_WINDOW = 900
# Legion still allocates when each model takes its second turn.
WARM_UP_WINDOWS = 2
WINDOWS = 7
# glibc counts the freed blocks in its thread caches as in use, and those fill slowly.
NO_THREAD_CACHES = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


class MallocInfo(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (
        ("before_mapped", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("before_arena", ctypes.c_size_t * 2),
        ("arena_bytes_in_use", ctypes.c_size_t),
        ("after_arena", ctypes.c_size_t * 2),
    )


# Opened once: every CDLL makes a class, which stays on the heap until Python collects cycles.
LIBC = ctypes.CDLL(None)
LIBC.mallinfo2.restype = MallocInfo


def heap_bytes():
    """Resident memory would hide a leak for as long as the heap has room from the start-up."""
    info = LIBC.mallinfo2()
    return info.arena_bytes_in_use + info.mapped_bytes


def leak_smallest_blocks(count):
    for _ in range(count):
        LIBC.malloc(1)


def growth_per_pass(process, run_window):
    """For each window after the warm-up, the bytes by which the process's heap grew."""
    sizes = []
    for _ in range(WARM_UP_WINDOWS + WINDOWS):
        run_window()
        sizes.append(process.call(heap_bytes))
    return np.diff(sizes[WARM_UP_WINDOWS - 1 :]) / PASSES_PER_WINDOW


def run_requests(model, passes):
    for step in range(passes):
        width = 1 + step % 10
        tree = Extension(0, [1] * width, parents=[-1] * width)
        model.extend([tree], top_k=1 + step % 4, logits=step % 3 == 0)
        model.keep(0, [width - 1])
        if step % 50 == 49:
            model.release(0)


@pytest.mark.emulated
@pytest.mark.parametrize(("path", "degree"), [("tuned", 1), ("upstream", 1), ("upstream", 2)])
def test_passes_leave_the_heap_flat(start_process, engine_arch, tiny, path, degree):
    card = Card(engine_arch, compute=False, gpus=degree**2)
    process = start_process(environment(card) | NO_THREAD_CACHES | {"FLEXSPEC_KERNELS": path})
    folder = tiny(num_hidden_layers=degree)
    split = dict(tensor_parallel=degree, pipeline_parallel=degree)
    models = process.make(child.open_models, "flexflow", folder, folder, **split)

    def run_window():
        for model in models:
            run_requests(model, PASSES_PER_WINDOW // len(models))

    # The median ignores what is allocated once, such as a trace or another worker's stack.
    growth = growth_per_pass(process, run_window)
    assert np.median(growth) < SMALLEST_ALLOCATION / 2, growth


@pytest.mark.parametrize("blocks_per_pass", [0, 1])
def test_the_measure_shows_the_smallest_leak_and_adds_none(start_process, blocks_per_pass):
    process = start_process(NO_THREAD_CACHES)
    blocks = blocks_per_pass * PASSES_PER_WINDOW
    growth = growth_per_pass(process, lambda: process.call(leak_smallest_blocks, blocks))
    assert np.median(growth) == pytest.approx(blocks_per_pass * SMALLEST_ALLOCATION, abs=0.5)
