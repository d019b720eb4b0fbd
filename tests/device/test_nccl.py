"""The emulated NCCL: its sums, what it refuses, and how a faulty card looks to the others."""

import ctypes
from ctypes import byref, c_int, c_void_p
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from . import counters
from .calls import (
    BFLOAT16,
    BYTES,
    HALF,
    ITEMS,
    LAUNCH_FAILURE,
    NOT_READY,
    Rank,
    connected,
    cuda,
    floats,
    nccl,
    new,
    on_threads,
)
from .install import Card, environment

pytestmark = pytest.mark.emulated

SYSTEM_ERROR, BAD_USAGE = 2, 5


def replay_on_threads():
    def work(rank):
        graph = rank.graph(rank.reduce, rank.square, rank.reduce)
        for _ in range(50):
            rank.values[:] = [rank.device + 1] * ITEMS
            assert (rank.launch(graph), rank.wait()) == (0, 0)
            assert list(rank.values) == [400, 40, 40, 40]
        cuda().cudaGraphExecDestroy(graph)
        return nccl().ncclCommFinalize(rank.communicator), nccl().ncclCommDestroy(rank.communicator)

    ends = on_threads(work, connected(4))
    return ends, [(each["collectives_run"], each["bytes_reduced"]) for each in counters.by_card()]


def test_threads_replay_graphs_of_collectives_together(on_cards):
    assert on_cards(replay_on_threads) == ([(0, 0)] * 4, [(100, 1600)] * 4)


def sum_halves(kind, dtype, large):
    ranks, sums = connected(4), []
    nccl().ncclGroupStart()
    for rank, value in zip(ranks, [large, 1, 1, 1], strict=True):
        rank.enter()
        np.frombuffer(rank.values, dtype)[:] = value
        sums.append(new("cudaMalloc", BYTES))
        rank.reduce(kind=kind, to=sums[-1])
    before = counters.read()["collectives_run"]
    nccl().ncclGroupEnd()
    return before, [np.frombuffer(floats(each), dtype)[:ITEMS].tolist() for each in sums]


@pytest.mark.parametrize(
    ("kind", "dtype", "large"), [(HALF, np.float16, 2048), (BFLOAT16, bfloat16, 256)]
)
def test_halves_are_rounded_at_each_hop_and_alike_on_every_rank(on_cards, kind, dtype, large):
    # Above `large` every number is even, so a 1 counts only if it has met another first.
    sums = [large + 4, large + 4, large, large]
    assert on_cards(sum_halves, kind, dtype, large) == (0, [sums] * 4)


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char * 128),)


def start_by_rank(devices, size):
    identity = UniqueId()
    nccl().ncclGetUniqueId(byref(identity))

    def work(number):
        rank = Rank(devices[number])
        error = nccl().ncclCommInitRank(byref(rank.communicator), size, identity, number)
        return error or rank.reduce() or rank.wait() or list(rank.values)

    return on_threads(work, range(len(devices)))


def test_ranks_can_start_one_by_one(on_cards):
    assert on_cards(start_by_rank, [3, 1], 2) == [[6] * ITEMS] * 2
    assert on_cards(start_by_rank, [1, 1], 2) == [BAD_USAGE] * 2
    assert "a rank never arrives" in on_cards(start_by_rank, [0], 2, EMULATED_PATIENCE="0")
    assert on_cards(start_by_rank, [3, 1], 2, EMULATED_WRONG_SUMS="1") == [[2, 2, 4, 4]] * 2


def arrive_late():
    first, second = connected(2)
    third = Rank(2)
    first.enter().reduce()
    first.square()
    cuda().cudaEventRecord(first.event, first.stream)
    third.enter()
    cuda().cudaStreamWaitEvent(third.stream, first.event, 0)
    cuda().cudaMemcpyPeerAsync(third.memory, 2, first.memory, 0, BYTES, third.stream)

    def look():
        return [(rank.query(), rank.values[0]) for rank in (first, third)]

    return look(), second.reduce(), look()


def test_work_behind_a_collective_or_its_event_waits_for_the_last_rank(on_cards):
    assert on_cards(arrive_late) == ([(NOT_READY, 1), (NOT_READY, 3)], 0, [(0, 9), (0, 9)])


def misbehave(how):
    first, second = connected(2)
    first.reduce()
    abort = nccl().ncclCommAbort
    {
        "count": lambda: second.reduce(count=2),
        "type": lambda: second.reduce(kind=HALF),
        "graph": lambda: second.launch(second.graph(second.reduce)),
        "memory": lambda: second.reduce(to=first.memory),
        "overrun": lambda: second.reduce(count=ITEMS + 1),
        "stream": lambda: second.reduce(stream=first.stream),
        "wait": first.wait,
        "poll": first.query,
        "free": lambda: cuda().cudaFree(first.memory),
        "destroy": lambda: nccl().ncclCommDestroy(first.communicator),
        "ended": lambda: (abort(second.communicator), second.reduce()),
        "kept graph": lambda: (
            second.graph(second.reduce),
            abort(second.communicator),
            abort(first.communicator),
        ),
    }[how]()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("count", "disagree on the count"),
        ("type", "disagree on the type"),
        ("graph", "disagree on whether it is in a graph"),
        ("memory", "runs on card 1 and touches the memory of card 0"),
        ("overrun", "out of bounds"),
        ("stream", "the stream belongs to card 0, and the communicator to card 1"),
        ("wait", "cudaStreamSynchronize: would hang: card 0 waits for a rank"),
        ("poll", "cudaStreamQuery: would hang: card 0 waits for a rank"),
        ("free", "free: would hang"),
        ("destroy", "would hang: a collective is pending"),
        ("ended", "one that has ended"),
        ("kept graph", "would hang: a graph that uses the communicator is never destroyed"),
    ],
)
def test_misuse_aborts_and_never_hangs(on_cards, how, message):
    assert message in on_cards(misbehave, how, EMULATED_PATIENCE="0")


def with_fault(fault):
    ranks = connected(3)
    graphs = [rank.graph(rank.reduce, rank.reduce) for rank in ranks]
    faults = {
        "now": lambda: counters.lose(1),
        "after a call": lambda: counters.lose(1, after_calls=1),
        "in the graph": lambda: counters.lose(1, after_collectives=1),
        "stall": lambda: counters.stall(1),
        "from the start": lambda: None,
    }
    faults[fault]()
    launches = [rank.enter().launch(graph) for rank, graph in zip(ranks, graphs, strict=True)]
    ranks[2].enter()  # its launch ran the others' work too
    assert cuda().cudaGetLastError() == 0
    states, error = [rank.query() for rank in ranks], c_int(-1)
    nccl().ncclCommGetAsyncError(ranks[0].communicator, byref(error))
    nccl().ncclCommAbort(ranks[0].communicator)
    assert (error.value, ranks[0].wait(), ranks[2].query()) == (0, 0, states[2])
    return launches[1], states, ranks[0].values[0]


@pytest.mark.parametrize(
    ("fault", "launch", "states", "value"),
    [
        ("now", LAUNCH_FAILURE, [NOT_READY, LAUNCH_FAILURE, NOT_READY], 1),
        ("after a call", 0, [0, LAUNCH_FAILURE, 0], 18),
        ("in the graph", 0, [NOT_READY, LAUNCH_FAILURE, NOT_READY], 6),
        ("stall", 0, [NOT_READY] * 3, 1),
        ("from the start", 0, [NOT_READY] * 3, 1),
    ],
)
def test_each_peer_of_a_faulty_card_waits_until_its_own_abort(
    on_cards, fault, launch, states, value
):
    stalling = "1" if fault == "from the start" else ""
    outcome = on_cards(with_fault, fault, EMULATED_PATIENCE="0", EMULATED_STALLING=stalling)
    assert outcome == (launch, states, value)


def start_two():
    return nccl().ncclCommInitAll((c_void_p * 2)(), 2, None)


def which_capture():
    return [bool(rank.graph(rank.reduce, rank.square)) for rank in connected(3)]


def test_calls_can_be_made_to_fail_on_one_card(on_cards):
    assert on_cards(start_two, EMULATED_FAIL="ncclCommInitAll") == SYSTEM_ERROR
    assert on_cards(start_two, EMULATED_FAIL="ncclCommInitAll", EMULATED_FAIL_ON="2") == 0
    for call in ("ncclAllReduce", "cublasGemmEx", "cudaStreamEndCapture"):
        assert on_cards(which_capture, EMULATED_FAIL=call, EMULATED_FAIL_ON="1") == [
            True,
            False,
            True,
        ]


def loaded_before_and_after():
    def is_loaded():
        return "libnccl" in Path("/proc/self/maps").read_text()

    Rank(0).square()
    return is_loaded(), start_two(), is_loaded()


def test_it_is_a_library_of_its_own_that_a_machine_may_lack(on_cards):
    def offered(card):
        variables = environment(card)
        first_two = variables["LD_LIBRARY_PATH"].split(":")[:2]
        on_path = any(Path(folder, "libnccl.so.2").exists() for folder in first_two)
        return on_path, Path(variables["FLEXSPEC_NCCL"]).exists()

    assert on_cards(loaded_before_and_after) == (False, 0, True)
    assert (offered(Card()), offered(Card(nccl=False))) == ((True, True), (False, False))
