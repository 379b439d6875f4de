"""A checked run warns of a dtype that the chip's op does not take."""

import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto

RADIX = pypto.TopKAlgo.RADIX_SELECT


def of_dtypes(body, dtype):
    kernel = pypto.jit(lambda x: body(x))
    findings = kernel.findings(np.ones((16, 16), jnp.dtype(dtype)))
    assert not any(finding.is_error for finding in findings)
    return [finding.cause for finding in findings if "; not DT_" in finding.cause]


def mask():
    return pypto.full([16, 16], 1, pypto.DT_BOOL)


@pytest.mark.parametrize(
    ("body", "taken", "refused", "claim"),
    [
        (lambda x: pypto.ge(x, x), "int16", "int32", "ge takes DT_FP16, DT_FP32, DT_INT16"),
        (pypto.sin, "float16", "bfloat16", "sin takes DT_FP16, DT_FP32"),
        (lambda x: 2 * x, "int16", "int8", "mul takes"),
        (lambda x: x.sum(0), "bfloat16", "float16", "sum takes"),
        (lambda x: pypto.where(mask(), x, 0), "int8", "uint16", "where takes"),
        (lambda x: pypto.logical_and(mask(), x), "int8", "uint16", "logical_and takes"),
        (lambda x: pypto.zeros(4, dtype=x.dtype), "int16", "int8", "zeros takes"),
        (
            lambda x: pypto.gather(index=x, dim=0, input=pypto.ones(16, 16)),
            *("int32", "int16", "the index of gather is DT_INT32, DT_INT64"),
        ),
        (lambda x: pypto.cast(x, pypto.DT_INT8), "float16", "float32", "a cast of DT_FP32 gives"),
        (lambda x: x.matmul(x, pypto.DT_FP16), "float16", "bfloat16", "a matmul of DT_BF16 gives"),
        (lambda x: x.topk(2)[0], "float32", "float16", "topk by MERGE_SORT takes"),
        (lambda x: x.topk(2, algo=RADIX)[0], "float16", "int64", "topk takes"),
    ],
)
def test_a_dtype_that_the_chip_does_not_take(body, taken, refused, claim):
    assert of_dtypes(body, taken) == []
    (cause,) = of_dtypes(body, refused)
    assert cause.startswith(f"On Ascend, {claim}")
