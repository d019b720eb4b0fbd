"""The emulated cuBLAS's products, against numpy."""

from ctypes import byref, c_float, c_size_t, c_ubyte

import numpy as np
import pytest
from ml_dtypes import bfloat16

from . import counters
from .calls import Rank, cuda, new

pytestmark = pytest.mark.emulated

TYPES = {np.float32: 0, np.float16: 2, bfloat16: 14}
NOT_SUPPORTED = 15
M, N, K, LDC = 5, 3, 43, 7


def multiply(a, b, c, missing_bytes=0):
    """Each array's rows are cuBLAS's columns."""
    rank, matrices = Rank(0), []
    for array in a, b, c:
        address = new("cudaMalloc", c_size_t(array.nbytes - missing_bytes * (array is c)))
        stored = np.frombuffer((c_ubyte * array.nbytes).from_address(address.value), array.dtype)
        stored[:] = array.flatten()
        matrices.append((address, TYPES[array.dtype.type], array.shape[1]))
    alpha, beta = byref(c_float(2)), byref(c_float(-1))
    status = cuda().cublasGemmEx(
        rank.blas, 1, 0, M, N, K, alpha, *matrices[0], *matrices[1], beta, *matrices[2], 68, -1
    )
    return status or (stored.reshape(c.shape).tolist(), counters.read()["bytes_written"])


def matrices(inputs, output):
    """Small integers, so that only the result is rounded."""
    random = np.random.default_rng(0)
    shapes = [((M, K), inputs), ((N, K), inputs), ((N, LDC), output)]
    return [random.integers(-30, 30, shape).astype(dtype) for shape, dtype in shapes]


@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_product_is_summed_in_float32_and_spares_the_gaps(on_cards, dtype, widens):
    a, b, c = matrices(dtype, np.float32 if widens else dtype)
    expected = c.copy()
    expected[:, :M] = 2 * b.astype(float) @ a.astype(float).T - c[:, :M].astype(float)
    assert on_cards(multiply, a, b, c) == (expected.tolist(), M * N * c.itemsize)


def test_a_wide_result_must_fit_its_allocation(on_cards):
    assert "out of bounds" in on_cards(multiply, *matrices(bfloat16, np.float32), 4 * (LDC - M) + 1)


def test_bfloat16_needs_sm_80(on_cards):
    arrays = matrices(bfloat16, bfloat16)
    assert on_cards(multiply, *arrays, EMULATED_ARCH="75,80,80,80") == NOT_SUPPORTED
    assert on_cards(multiply, *arrays, EMULATED_ARCH="80,75,75,75") == on_cards(multiply, *arrays)
