"""`uniform` and `normal` against Philox in Python's integers."""

import numpy as np
import pytest

import pypto_jax as pypto

KEY, COUNTER, WORD = 0xFEDC_BA98_7654_3210, 0x1_0000_0007, 2**32


def philox(count, counter=COUNTER):
    words = []
    for block in range(-(-count // 4)):
        (k1, k0), c = divmod(KEY, WORD), [block, 0, counter % WORD, counter // WORD]
        for _ in range(10):
            p, q = divmod(0xD2511F53 * c[0], WORD), divmod(0xCD9E8D57 * c[2], WORD)
            c = [q[0] ^ c[1] ^ k0, q[1], p[0] ^ c[3] ^ k1, p[1]]
            k0, k1 = (k0 + 0x9E3779B9) % WORD, (k1 + 0xBB67AE85) % WORD
        words += c
    return np.array(words) % 2**23 / 2**23


def test_uniform():
    got = pypto.uniform([3, 5], [KEY], [99, COUNTER], [3], pypto.DT_FP32)
    np.testing.assert_array_equal(got, philox(15)[:15].reshape(3, 5))


def test_normal_with_a_loop_index_as_counter():
    @pypto.jit
    def kernel(out):
        for i in pypto.loop(2):
            out[i] = pypto.normal([8], [KEY], [0, i], [1], pypto.DT_FP32)

    for i, row in enumerate(kernel(np.zeros((2, 8), np.float32))):
        u, v = philox(8, counter=i).reshape(4, 2).T
        points = np.sqrt(-2 * np.log(u)) * np.exp(2j * np.pi * v)
        np.testing.assert_allclose(row, np.stack([points.imag, points.real], 1).ravel(), atol=1e-5)


@pytest.mark.parametrize("dtype", [pypto.DT_FP16, pypto.DT_BF16])
def test_16_bit_uniforms_stay_below_one(dtype):
    draws = np.array(pypto.uniform([20000], [1], [0, 0], [1], dtype), float)
    assert draws.min() >= 0 and 0.99 < draws.max() < 1 and abs(draws.mean() - 0.5) < 0.01
