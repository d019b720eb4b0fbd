"""A server runs passes without end, so a pass may leave nothing on the host's heap."""

import ctypes

import numpy as np
import pytest

from flexspec.backends.seam import Extension
from tests.device.install import Card, environment
from tests.support import child

SMALLEST_ALLOCATION = 32
PASSES_PER_WINDOW = 300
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


def heap_bytes():
    """Resident memory would hide a leak for as long as the heap has room from the start-up."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return info.arena_bytes_in_use + info.mapped_bytes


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
    sizes = [process.call(heap_bytes)]
    for _ in range(WINDOWS):
        for model in models:
            run_requests(model, PASSES_PER_WINDOW // len(models))
        sizes.append(process.call(heap_bytes))
    # The median ignores what is allocated once, such as a trace or another worker's stack.
    bytes_per_pass = np.diff(sizes) / PASSES_PER_WINDOW
    assert np.median(bytes_per_pass) < SMALLEST_ALLOCATION / 2, bytes_per_pass
