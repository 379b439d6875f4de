"""Products on the matrix unit, against float64. Elsewhere its code is only compiled."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pypto_jax.kernels.cpu.generate import generate
from pypto_jax.kernels.cpu.loader import compile_text
from pypto_jax.kernels.processor import Processor
from tests.kernels.cpu.native import HOST, natively, needs_native, program_of

BF16 = jnp.bfloat16
SAPPHIRE_RAPIDS = Processor.of(
    "x86_64-unknown-linux-gnu", "sapphirerapids", frozenset({"avx512bw", "amx-bf16", "amx-int8"})
)


def product(a, b):
    return jnp.matmul(a, b, preferred_element_type=np.int32 if a.dtype == np.int8 else np.float32)


def turned_product(a, b):
    return product(lax.transpose(a, (0, 2, 1)), lax.transpose(b, (0, 2, 1)))


@pytest.mark.parametrize(("dtype", "instruction"), [(BF16, "tdpbf16ps"), (np.int8, "tdpbssd")])
def test_the_unit_is_used_only_where_there_is_one(dtype, instruction):
    program = program_of(product, *[np.zeros((64, 64), dtype)] * 2)
    without = dataclasses.replace(SAPPHIRE_RAPIDS, features=frozenset({"avx512bw"}))
    for processor in (SAPPHIRE_RAPIDS, without):
        code = compile_text(generate(program, processor).text, processor, as_assembly=True)
        assert (f"\t{instruction}\t" in code) == (processor is SAPPHIRE_RAPIDS)


@needs_native
@pytest.mark.parametrize("dtype", [BF16, np.int8])
@pytest.mark.parametrize("sizes", [(1, 32, 64, 32), (3, 17, 20, 45), (1, 70, 4200, 300)])
def test_ragged_batched_and_transposed_operands(dtype, sizes):
    (batch, rows, depth, columns), rng = sizes, np.random.default_rng(0)
    most = 128 if dtype == np.int8 else 9  # Sums of these are exact in any order.
    a, b = (rng.integers(-most, most, s) for s in [(batch, rows, depth), (batch, depth, columns)])
    np.testing.assert_array_equal(natively(product, a.astype(dtype), b.astype(dtype)), a @ b)
    turned = (np.ascontiguousarray(x.swapaxes(1, 2)).astype(dtype) for x in (a, b))
    np.testing.assert_array_equal(natively(turned_product, *turned), a @ b)


@needs_native
@pytest.mark.parametrize(
    ("left", "right"),
    [(2.0**-130, 2.0**100), (2.0**90, 2.0**-133), (2.0**-70, 2.0**-70), (np.inf, 0), (np.nan, 1)],
)
def test_subnormals_infinities_and_nan_are_kept(left, right):
    a, b = np.zeros((2, 32, 32))
    a[3, 5], b[5, 7] = left, right
    with np.errstate(invalid="ignore"):
        want = (a[:, :, None] * b).sum(1).astype(np.float32)
    np.testing.assert_array_equal(natively(product, a.astype(BF16), b.astype(BF16)), want)


@pytest.mark.skipif("amx-bf16" not in HOST.features, reason="this CPU has no matrix unit")
def test_a_subnormal_in_one_column_changes_no_bit_of_the_others():
    a, b = np.random.default_rng(0).standard_normal((2, 96, 96)).astype(BF16)
    by_unit = natively(product, a, b)
    b[0, 0] = 2.0**-130
    np.testing.assert_array_equal(natively(product, a, b)[:, 1:], by_unit[:, 1:])
