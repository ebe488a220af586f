"""Each vector operation against numpy. `test_generic_cpu.py` reruns this module without vector extensions."""

import numba
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from smallobjdb import simd
from smallobjdb.simd import load, store

compiled = numba.njit(error_model="numpy")  # not cached, which would hide a change to simd.py


@compiled
def run_uint64_ops(address, b, scalar, out):
    simd.prefetch(address)
    x, y = load(simd.wrap_address(address, 8, np.uint64), 0), load(simd.borrow(b), 1)
    results = (x + y, x - scalar, scalar * y, x ^ y, x & y, x | y, x << 3, x >> 3, simd.vmin(x, y), simd.vmax(x, y))
    for i, result in enumerate(results):
        store(out, 8 * i, result)
    store(out, 80, simd.popcount(x))
    return simd.mask_less(x, y), simd.sum_lanes(x), simd.count_bits(scalar), simd.find_lowest_bit(scalar)


@compiled
def run_int16_ops(a, fractions, out, dots):
    x, y = load(a, 0), load(fractions, 0)
    results = (
        simd.multiply_q15(x, y),
        simd.unzip_even(x, y),
        simd.unzip_odd(x, y),
        simd.zip_low(x, y),
        simd.zip_high(x, y),
    )
    for i, result in enumerate(results):
        store(out, 32 * i, result)
    store(out, 160, simd.as_int16(simd.broadcast(simd.load_pair(a, 3))) >> 1)
    store(dots, 0, simd.dot_pairs(x, y))
    return simd.mask_less(x, y)


@compiled
def run_float32_ops(a, b, out):
    x, y = load(a, 0), load(b, 0)
    results = (x * y - 2, x / (simd.vabs(y) + 1), simd.vsqrt(simd.vabs(x)), simd.to_float(simd.to_int(x)))
    for i, result in enumerate(results):
        store(out, 16 * i, result)
    store(out, 64, simd.select_less(x, y, simd.vmin(x, 0), simd.vmax(0, y)))
    return simd.sum_lanes(x)


def pack_mask(bits):
    return sum(1 << int(i) for i in np.flatnonzero(bits))


@given(arrays(np.uint64, 8), arrays(np.uint64, 9), st.integers(1, 2**64 - 1))
def test_uint64_ops_on_raw_and_read_only_memory_equal_numpy(x, b, scalar):
    b.flags.writeable = False
    y, s, out = b[1:], np.uint64(scalar), np.empty((11, 8), np.uint64)
    actual = run_uint64_ops(x.ctypes.data, b, s, out)
    expected = [x + y, x - s, s * y, x ^ y, x & y, x | y, x << 3, x >> 3, np.minimum(x, y), np.maximum(x, y)]
    assert np.array_equal(out[:10], expected)
    assert np.array_equal(out[10], np.bitwise_count(x))
    assert actual == (pack_mask(x < y), x.sum(), scalar.bit_count(), (scalar & -scalar).bit_length() - 1)


@given(arrays(np.int16, 32), arrays(np.int16, 32, elements=st.integers(0, 32767)))
def test_int16_ops_equal_numpy(x, y):
    out, dots = np.empty((6, 32), np.int16), np.empty(16, np.int32)
    assert run_int16_ops(x, y, out, dots) == pack_mask(x < y)
    products, joined, zipped = x.astype(int) * y, np.concatenate([x, y]), np.column_stack([x, y]).ravel()
    expected = [np.floor(products / 32768 + 0.5), joined[::2], joined[1::2], zipped[:32], zipped[32:]]
    assert np.array_equal(out[:5], expected)
    assert np.array_equal(out[5], np.tile(x[3:5] >> 1, 16))
    assert np.array_equal(dots, products[::2] + products[1::2])


@given(arrays(np.float32, (2, 16), elements=st.floats(-100, 100, width=32)))
def test_float32_ops_equal_numpy(both):
    x, y = both
    out = np.empty((5, 16), np.float32)
    assert abs(run_float32_ops(x, y, out) - x.sum()) < 1e-3
    selected = np.where(x < y, np.minimum(x, 0), np.maximum(0, y))
    assert np.allclose(out, [x * y - 2, x / (abs(y) + 1), np.sqrt(abs(x)), np.trunc(x), selected], atol=1e-5)
