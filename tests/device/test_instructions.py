"""Instructions, as nvcc writes them, against numpy and ml_dtypes."""

import ctypes
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16

from .ptx import parse_kernel
from .tools import build_library
from .translate import translate

pytestmark = [pytest.mark.emulated, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

INPUTS, THREADS = 10, 2**16
DRIVER = """
extern "C" [[gnu::visibility("default")]] void launch(void* words, unsigned warps) {
  void* arguments[] = {&words};
  run({"probe", arguments, {warps, 1, 1}, {32, 1, 1}, {}, 0, 0,
       [](uint64_t) { return Range{0, ~0ull}; }});
}
"""
NARROW = {"f16": np.float16, "bf16": bfloat16}
# Each reads %r0 and up, or the low halves %rs0 and up, and writes %out.
SNIPPETS = {
    "bf16 to f32 before sm_90": "{ mov.b32 %out, {0,%rs0};}",
    "bf16 to f32": "{ cvt.f32.bf16 %out, %rs0;}",
    "s32 to bf16": "cvt.rn.bf16.s32 %out, %r0;",
    "s32 to bf16 before sm_90": """
        cvt.rp.f32.s32 %f8, %r0; cvt.rm.f32.s32 %f9, %r0; cvt.rz.f32.s32 %f10, %r0;
        setp.neu.f32 %p1, %f8, %f9; or.b32 %f11, %f10, 1; selp.f32 %f7, %f11, %f10, %p1;
        { cvt.rn.bf16.f32 %out, %f7;}""",
    "mul bf16 before sm_90": """{.reg .b32 c;
        mov.b32 c, 0x80008000U;
        fma.rn.bf16x2 %out,%r0,%r1,c;}""",
    "mul ftz": "mul.ftz.f32 %out, %r0, %r1;",
    "swap": """{.reg .f16 low,high; .reg .pred p;
        mov.b32 {low,high},%r0; setp.lt.s16 p, %rs1, 0;
        mov.b32 %out, {low,low}; @p mov.b32 %out, {high,low};}""",
    "selp": "setp.lt.s16 %p1, %rs2, 0; selp.b16 %rs20, 32767, %rs0, %p1; cvt.u32.u16 %out, %rs20;",
    "prmt": "prmt.b32 %out, %r0, %r1, %r2;",
    "lop3": "lop3.b32 %out, %r0, %r1, %r2, 0xca;",
    "bfe.u32": "bfe.u32 %out, %r0, %r1, %r2;",
    "bfe.s32": "bfe.s32 %out, %r0, %r1, %r2;",
    "ld.s16": "ld.global.nc.s16 %out, [%rd2+2];",
    "ld.u16": "ld.global.nc.v2.u16 {%rs20, %out}, [%rd2];",
    "isspacep": """isspacep.global %p1, %rd2; isspacep.shared %p2, %rd2;
        selp.u32 %r20, 1, 0, %p1; selp.u32 %out, 2, %r20, %p2;""",
}
for kind in NARROW:
    SNIPPETS |= {
        f"f32 to {kind}": f"{{ cvt.rn.{kind}.f32 %out, %r0;}}",
        f"f32 to {kind}x2": f"{{ cvt.rn.{kind}x2.f32 %out, %r1, %r0; }}",
        f"mul {kind}": f"{{mul.{kind}x2 %out,%r0,%r1;\n}}",
        f"add {kind}": f"{{ add.{kind}x2 %out,%r0,%r1; }}",
        f"fma {kind}": f"{{fma.rn.{kind} %out,%rs0,%rs1,%rs2;\n}}",
    }
    for depth, factors in {8: "{%r0,%r1}, {%r4}", 16: "{%r0,%r1,%r2,%r3}, {%r4,%r5}"}.items():
        SNIPPETS[f"mma {kind} {depth}"] = f"""
            mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32
                {{%out,%f1,%f2,%f3}}, {factors}, {{%r6,%r7,%r8,%r9}};
            st.global.f32 [%rd2+4], %f1; st.global.v2.f32 [%rd2+8], {{%f2,%f3}};"""


@pytest.fixture(scope="module")
def compute(tmp_path_factory):
    """compute(snippet, *inputs) gives each thread's words. One kernel has all, to compile once."""
    loads = "".join(
        f"ld.global.u32 %r{i}, [%rd2+{4 * i}]; cvt.u16.u32 %rs{i}, %r{i};" for i in range(INPUTS)
    )
    cases = "".join(
        f"setp.ne.u32 %p0, %case, {i}; @%p0 bra $L{i}; {text} bra $end; $L{i}:"
        for i, text in enumerate(SNIPPETS.values())
    )
    listing = f""".entry probe(.param .u64 probe_param_0) {{
        ld.param.u64 %rd1, [probe_param_0];
        mad.lo.u32 %thread, %ctaid.x, 32, %tid.x;
        mad.wide.u32 %rd2, %thread, 48, %rd1;
        ld.global.u32 %case, [%rd2+44];
        {loads} {cases}
        $end: st.global.u32 [%rd2], %out;
    }}"""
    file = tmp_path_factory.mktemp("probe") / "kernel.cc"
    file.write_text(translate(parse_kernel(listing, "probe")) + DRIVER)
    library = ctypes.CDLL(build_library(file.with_suffix(".so"), "-w", file))

    def run(snippet, *inputs, outputs=1):
        words = np.zeros((len(inputs[0]), 12), np.uint32)
        words[:, : len(inputs)] = np.stack([each.view(np.uint32) for each in inputs], axis=1)
        words[:, 11] = list(SNIPPETS).index(snippet)
        library.launch(ctypes.c_void_p(words.ctypes.data), len(words) // 32)
        return words[:, :outputs].flatten()

    return run


def random_words(count, threads=THREADS):
    return np.random.default_rng(0).integers(2**32, size=(count, threads), dtype=np.uint32)


def low(words, dtype):
    return words.astype(np.uint16).view(dtype)


def assert_same(found, expected):
    """The same bits, unless both are NaN."""
    found, expected = found.astype(np.float32), expected.astype(np.float32)
    differ = found.view(np.uint32) != expected.view(np.uint32)
    differ &= ~(np.isnan(found) & np.isnan(expected))
    assert not differ.any(), (found[differ], expected[differ])


def nearest(exact, dtype):
    """Rounds once, which a cast through float32 does not. A tie goes to the even one."""
    guess = int(np.array(float(abs(exact))).astype(dtype).view(np.uint16))
    around = sorted(range(max(guess - 1, 0), guess + 2), key=lambda bits: bits % 2)
    values = np.array(around, np.uint16).view(dtype).astype(float)
    best = min(values, key=lambda value: abs(Fraction(value) - abs(exact)))
    return best if exact >= 0 else -best


@pytest.mark.parametrize("snippet", ["bf16 to f32", "bf16 to f32 before sm_90"])
def test_every_bfloat16_widens(compute, snippet):
    words = np.arange(THREADS, dtype=np.uint32)
    assert_same(compute(snippet, words).view(np.float32), low(words, bfloat16))


@pytest.mark.parametrize("kind", NARROW)
def test_floats_round_to_the_nearest_even(compute, kind):
    dtype, words = NARROW[kind], random_words(2)
    words[:, ::2] &= 0xFFFF9000  # many ties
    words[0, :3] = 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF
    floats = words.view(np.float32)
    assert_same(low(compute(f"f32 to {kind}", words[0]), dtype), floats[0].astype(dtype))
    assert_same(compute(f"f32 to {kind}x2", *words).view(dtype), floats.T.astype(dtype).flatten())


@pytest.mark.parametrize("snippet", ["s32 to bf16", "s32 to bf16 before sm_90"])
def test_integers_round_once(compute, snippet):
    numbers = (random_words(1, 512)[0] & 0xFFC00001).view(np.int32)
    expected = [nearest(int(number), bfloat16) for number in numbers]
    assert low(compute(snippet, numbers), bfloat16).tolist() == expected


@pytest.mark.parametrize(
    "snippet", ["mul f16", "mul bf16", "mul bf16 before sm_90", "add f16", "add bf16"]
)
def test_arithmetic_on_pairs_keeps_subnormals(compute, snippet):
    operation, kind = snippet.split()[:2]
    dtype, words = NARROW[kind], random_words(2)
    left, right = words.view(dtype)
    left[:THREADS] = low(np.arange(THREADS), dtype)
    right[:THREADS] = 2.0**120 if kind == "bf16" else 256
    function = np.multiply if operation == "mul" else np.add
    expected = function(left.astype(float), right.astype(float)).astype(dtype)
    assert_same(compute(snippet, *words).view(dtype), expected)


@pytest.mark.parametrize(("kind", "tiny"), [("f16", 2.0**-24), ("bf16", 2.0**-100)])
def test_a_fused_product_rounds_once(compute, kind, tiny):
    dtype, random = NARROW[kind], np.random.default_rng(0)
    # Half of these products are near a tie, which only the addend breaks.
    factors = random.uniform(16, 32, 512), np.full(512, 1.5), random.choice([-tiny, tiny, 3], 512)
    factors = np.array(factors).astype(dtype)
    exact = (Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in factors.T.astype(float))
    found = compute(f"fma {kind}", *factors.view(np.uint16).astype(np.uint32))
    assert low(found, dtype).tolist() == [nearest(value, dtype) for value in exact]


def test_ftz_flushes_inputs_and_results(compute):
    def flushed(values):
        return np.where(abs(values) < 2.0**-126, np.copysign(np.float32(0), values), values)

    left, right = random_words(2).view(np.float32)
    found = compute("mul ftz", left, right).view(np.float32)
    assert_same(found, flushed(flushed(left) * flushed(right)))


def permuted(a, b, c):
    choices = (a | b << 32).to_bytes(8, "little")
    choices += bytes(255 * (byte >> 7) for byte in choices)
    return int.from_bytes(bytes(choices[c >> 4 * i & 15] for i in range(4)), "little")


def extracted(value, start, length, signed):
    bits = f"{value:032b}"[::-1]
    filler = bits[min(start + length - 1, 31)] if signed and length else "0"
    return int(bits[start : start + length].ljust(32, filler)[::-1], 2)


INTEGER_REFERENCES = {
    "swap": lambda a, b, _: (a >> 16 if b & 0x8000 else a & 0xFFFF) | (a & 0xFFFF) << 16,
    "selp": lambda a, _, c: 32767 if c & 0x8000 else a & 0xFFFF,
    "prmt": permuted,
    "lop3": lambda a, b, c: a & b | ~a & c,
    "bfe.u32": lambda a, b, c: extracted(a, b & 255, c & 255, signed=False),
    "bfe.s32": lambda a, b, c: extracted(a, b & 255, c & 255, signed=True),
    "ld.s16": lambda a, *_: a >> 16 | 0xFFFF0000 * (a >> 31),
    "ld.u16": lambda a, *_: a >> 16,
    "isspacep": lambda *_: 1,
}


@pytest.mark.parametrize("snippet", INTEGER_REFERENCES)
def test_integer_instructions(compute, snippet):
    words = random_words(3, 4096)
    words[1:, ::2] %= 36  # fields inside a word, and just beyond it
    expected = [INTEGER_REFERENCES[snippet](*each) for each in words.T.tolist()]
    assert compute(snippet, *words).tolist() == expected


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("kind", NARROW)
def test_a_warp_multiplies_matrices(compute, kind, depth):
    """The fragments are those of the PTX manual. Small integers keep every sum exact."""
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-99, 99, shape) for shape in [(16, 16), (16, 8), (16, 8)])
    g, t = np.divmod(np.arange(32), 4)

    def pairs(matrix, row, column):
        items = np.stack([matrix[row, column], matrix[row, column + 1]], axis=1)
        return items.astype(NARROW[kind]).view(np.uint32).flatten()

    def sums(matrix):
        return [matrix[g + i // 2 * 8, 2 * t + i % 2].astype(np.float32) for i in range(4)]

    left = [pairs(a, g + i % 2 * 8, 2 * t + i // 2 * 8) for i in range(4)]
    right = [pairs(b.T, g, 2 * t + 8 * i) for i in range(2)]
    found = compute(f"mma {kind} {depth}", *left, *right, *sums(c), outputs=4)
    assert_same(found.view(np.float32), np.stack(sums(a[:, :depth] @ b[:depth] + c), 1).flatten())
