"""What orders a block's accesses to shared memory, and what does not."""

import re

import pytest

from .barriers import spare_barriers
from .probe import build, kernel_of, launch

pytestmark = pytest.mark.emulated


def by(thread, statement):
    return f"setp.eq.u32 %p1, %r1, {thread}; @%p1 {statement}"


def write(thread, offset=0, kind="u32"):
    return by(thread, f"st.shared.{kind} [%r2+{offset}], %r1;")


def read(thread, offset=0):
    return by(thread, f"ld.shared.u32 %r4, [%r2+{offset}];")


def meet(*lanes):
    return "".join(by(lane, f"bar.warp.sync {sum(1 << each for each in lanes)};") for lane in lanes)


BLOCK, WARP = "bar.sync 0;", "bar.warp.sync -1;"
SHUFFLE = "shfl.sync.bfly.b32 %r5|%p2, %r1, 1, 31, -1;"
PRODUCT = """mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
    {%f0,%f1,%f2,%f3}, {%r1,%r1}, {%r1}, {%r1,%r1,%r1,%r1};"""
# Each with the two threads that race, if any do.
CASES = {
    "write, read": (write(0) + read(40), {0, 40}),
    "write, read by a thread that runs earlier": (write(40) + read(0), {0, 40}),
    "write, write": (write(3) + write(4), {3, 4}),
    "the last reader writes": (read(0) + read(2) + write(2), {0, 2}),
    "after the last barrier": (BLOCK + read(0) + write(40), {0, 40}),
    "a byte of a word": (write(0, 3, "u8") + read(1), {0, 1}),
    "a wide access": (by(0, "ld.shared.v4.u32 {%r4,_,_,_}, [%r2];") + write(1, 12), {0, 1}),
    "a generic address": (by(0, "st.u32 [%r2], %r1;") + read(1), {0, 1}),
    "a shuffle between": (write(0) + SHUFFLE + read(1), {0, 1}),
    "a product between": (write(0) + PRODUCT + read(1), {0, 1}),
    "a warp's barrier between warps": (write(0) + WARP + read(33), {0, 33}),
    "a warp's barrier before both": (WARP + write(0) + read(1), {0, 1}),
    "a warp's barrier after both": (read(0) + write(1) + WARP + write(1), {0, 1}),
    "a lane that is left out": (write(0) + meet(0, 1) + read(2), {0, 2}),
    "meetings in the wrong order": (write(0) + meet(1, 2) + meet(0, 1) + read(2), {0, 2}),
    "a race that leads to a fault": (write(0) + read(1) + by(1, "trap;"), {0, 1}),
    "only reads": (read(0) + read(40), None),
    "one thread": (write(5) + read(5) + write(5), None),
    "neighbouring bytes": (write(0, 0, "u16") + write(1, 2, "u16") + read(2, 4), None),
    "a block's barriers": (write(40) + BLOCK + read(0) + BLOCK + write(41), None),
    "a warp's barriers": (write(33) + WARP + read(32) + read(34) + WARP + write(35), None),
    "a chain of meetings": (write(0) + meet(0, 1) + meet(1, 2) + read(2), None),
    "a lane that has ended": (by(7, "ret;") + write(1) + WARP + read(0), None),
}
MISUSES = {
    "a warp's barrier lacks a lane": by(0, WARP) + BLOCK,
    "a warp's barrier leaves out its caller": "bar.warp.sync 1;",
}
BODIES = [*(body for body, _ in CASES.values()), *MISUSES.values()]


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """One kernel has every body, to compile once."""
    cases = "".join(
        f"setp.ne.u32 %p0, %case, {i}; @%p0 bra $L{i}; {body} ret; $L{i}:"
        for i, body in enumerate(BODIES)
    )
    library = build(tmp_path_factory.mktemp("probe"), f"ld.global.u32 %case, [%rd1]; {cases}")
    return lambda body: launch(library, BODIES.index(body))


@pytest.mark.parametrize(("body", "threads"), CASES.values(), ids=CASES)
def test_only_barriers_order_accesses(execute, body, threads):
    done = execute(body)
    if threads:
        assert done.returncode != 0
        assert "probe: race on shared memory" in done.stderr
        assert set(map(int, re.findall(r"thread (\d+)", done.stderr))) == threads
    else:
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("message", MISUSES)
def test_a_misused_warp_barrier_aborts(execute, message):
    assert message in execute(MISUSES[message]).stderr


OTHER = ".shared .align 4 .b8 other[4]; mov.u32 %r8, other; add.u32 %r9, %r8, 0;"


@pytest.mark.parametrize(
    ("body", "spare"),
    [
        (BLOCK + write(0) + BLOCK + read(1) + BLOCK + read(2), {1, 3}),
        (f"$again: {BLOCK}{write(0)}{BLOCK}{read(1)} @%p1 bra $again;", set()),
        (f"{OTHER}{read(0)}{BLOCK} st.shared.u32 [%r9], %r1;", {1}),
        (f"{read(0)}{BLOCK} ld.global.u32 %r9, [%rd1]; st.shared.u32 [%r9], %r1;", set()),
        (write(0) + WARP + BLOCK + read(40), {1}),
        (f"{write(0)} @%p1 bra $skip; {BLOCK} $skip: {BLOCK}{read(1)}", {1}),
        (f"st.global.u32 [%rd2], %r1; {BLOCK} ld.global.u32 %r4, [%rd1];", set()),
    ],
)
def test_a_barrier_is_spare_only_if_no_path_needs_it(body, spare):
    assert spare_barriers(kernel_of(body)) == spare
