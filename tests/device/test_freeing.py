"""What a process holds on the emulated cards is counted until it is freed."""

from ctypes import byref, c_size_t, c_void_p

import pytest

from . import counters
from .calls import BYTES, Rank, connected, cuda, nccl

pytestmark = pytest.mark.emulated

KINDS = ["streams", "events", "handles", "graphs", "communicators"]


def held():
    free, total = c_size_t(), c_size_t()
    assert cuda().cudaMemGetInfo(byref(free), byref(total)) == 0
    return [*(counters.read()[f"{kind}_open"] for kind in KINDS), total.value - free.value]


def free_one_by_one():
    ranks = connected(2)
    graphs = [rank.graph(rank.square, rank.reduce) for rank in ranks]
    history = [held()]
    for call, handles in [
        (cuda().cudaGraphExecDestroy, graphs),
        (nccl().ncclCommDestroy, [ranks[0].communicator]),
        (nccl().ncclCommAbort, [ranks[1].communicator]),
        (cuda().cublasDestroy_v2, [rank.blas for rank in ranks]),
        (cuda().cudaEventDestroy, [rank.event for rank in ranks]),
        (cuda().cudaStreamDestroy, [rank.stream for rank in ranks]),
        (cuda().cudaFree, [rank.memory for rank in ranks]),
    ]:
        assert not any(map(call, handles))
        history.append(held())
    return history


def test_each_kind_is_counted_until_it_is_freed(on_cards):
    assert on_cards(free_one_by_one) == [
        [2, 2, 2, 2, 2, BYTES.value],
        [2, 2, 2, 0, 2, BYTES.value],
        [2, 2, 2, 0, 1, BYTES.value],
        [2, 2, 2, 0, 0, BYTES.value],
        [2, 2, 0, 0, 0, BYTES.value],
        [2, 0, 0, 0, 0, BYTES.value],
        [0, 0, 0, 0, 0, BYTES.value],
        [0, 0, 0, 0, 0, 0],
    ]


def start_two_ranks():
    return nccl().ncclCommInitAll((c_void_p * 2)(), 2, None) != 0, held()


def test_a_failed_start_leaves_no_communicator(on_cards):
    faults = dict(EMULATED_FAIL="ncclCommInitAll", EMULATED_FAIL_ON="1")
    assert on_cards(start_two_ranks, **faults) == (True, [0] * 6)


def multiply_without(call, part):
    rank = Rank(0)
    getattr(cuda(), call)(getattr(rank, part))
    return rank.square()


@pytest.mark.parametrize("freed", [("cublasDestroy_v2", "blas"), ("cudaStreamDestroy", "stream")])
def test_a_destroyed_handle_aborts(on_cards, freed):
    assert "cublasGemmEx: invalid handle" in on_cards(multiply_without, *freed)
