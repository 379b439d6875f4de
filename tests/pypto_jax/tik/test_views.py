"""Tensors seen as a dtype of another width."""

import numpy as np
import pytest

from tests.pypto_jax.tik.bench import Bench, noise

WIDTHS = ("uint8", "uint16", "uint32", "uint64")


@pytest.mark.parametrize("own", ["int8", "int16", "float16", "int32", "float32", "int64"])
@pytest.mark.parametrize(
    "views",
    [*(pytest.param([v], marks=[pytest.mark.slow] * (v != "uint64")) for v in WIDTHS), WIDTHS],
)
def test_every_width_reaches_the_same_bytes(own, views):
    t, a, b = Bench(), noise(1, 128), noise(2, 128)
    x, y, one = t.put(a), t.put(b), t.unknown(1)
    for view in views:
        data = noise(0, 64, "uint8") & 0x3F
        ub, size = t.put(data.view(own)), np.dtype(view).itemsize
        seen = ub.reinterpret_cast_to(view)
        t.vsel(
            128, 0, chosen := t.new("float16", 128), t.mov_tensor_to_cmpmask(seen), x, y, 1, 1, 1, 1
        )
        t.expect(chosen, np.where(np.unpackbits(data[:16], bitorder="little"), a, b))
        t.vec_sel(128, 2, chosen := t.new("float16", 128), seen[32 // size], x, y, 1)
        t.expect(chosen, np.where(np.unpackbits(data[32:48], bitorder="little"), a, b))
        t.vec_sel(128, 0, chosen := t.new("float16", 128), seen[16 // size], x, y, 1)
        t.expect(chosen, np.where(np.unpackbits(data[16:32], bitorder="little"), a, b))
        t.expect_values([seen[one]], data.view(view)[1:2], view)
        data = data.copy()
        t.mov_cmpmask_to_tensor(seen, t.vcmp_gt(128, x, y, 1, 1))
        t.vec_cmpv_lt(seen[32 // size], x, y, 1, 8, 8)
        seen[one * (56 // size)].set_as(5)
        data[:16], data[32:48] = (np.packbits(on, bitorder="little") for on in (a > b, a < b))
        data.view(view)[56 // size] = 5
        t.expect(ub, data.view(own))
    t.verify()
