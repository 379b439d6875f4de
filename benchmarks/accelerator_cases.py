"""The kernels that have a speed target on an H100, at sizes far beyond its cache."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from pypto_jax import library

from . import cases
from .cases import Case, functional, in_fp32, normal

# The most that our time may be, as a multiple of each rival's.
STREAMING = {"copy": 1 / 0.9, "torch": 1.0}
REDUCING = {"jax.numpy": 1.0}
ATTENDING = {"jax.numpy": 0.5}


def accelerator_cases(rows: int = 8192, width: int = 8192, tokens: int = 4096) -> Iterator[Case]:
    for dtype in ("float32", "float16"):
        yield from _by_rows(dtype, rows, width)
        yield from _by_rows(dtype, rows - 3, width + 3)
    for dtype in ("float32", "bfloat16"):
        # An fp32 product uses no tensor core, and larger tiles would spill its registers.
        tile = 64 if dtype == "float32" else 128
        yield Case(
            "flash_attention (causal)",
            dtype,
            [normal(16, tokens, 128, dtype=dtype, seed=seed) for seed in range(3)],
            functools.partial(library.flash_attention, tile_q=tile, tile_k=64),
            cases.attention,
            lambda *qkv: functional().scaled_dot_product_attention(
                *(x[None] for x in qkv), is_causal=True
            )[0],
            targets=ATTENDING,
        )


def _by_rows(dtype: str, rows: int, width: int) -> Iterator[Case]:
    x, y = (normal(rows, width, dtype=dtype, seed=seed) for seed in range(2))
    gain, bias = (normal(width, dtype=dtype, seed=seed) for seed in range(2))

    def case(kernel: Any, inputs: Any, formula: Any, torch: Any, **traits: Any) -> Case:
        targets = STREAMING if traits else REDUCING
        return Case(
            kernel.name, dtype, inputs, kernel, in_fp32(formula), torch, targets=targets, **traits
        )

    streams = functools.partial(case, is_elementwise=True)
    yield streams(library.axpy, [x, y], lambda _, x, y: y + x, lambda x, y: y.add_(x), updates=(1,))
    yield streams(library.gelu, [x], cases.gelu, lambda x: functional().gelu(x))
    yield streams(library.swiglu, [x, y], cases.swiglu, lambda x, y: functional().silu(x) * y)
    yield case(library.softmax, [x], cases.softmax, lambda x: x.softmax(-1))
    yield case(
        library.rms_norm,
        [x, gain],
        cases.rms_norm,
        lambda x, gain: functional().rms_norm(x, gain.shape, gain, 1e-6),
    )
    yield case(
        library.layer_norm,
        [x, gain, bias],
        cases.layer_norm,
        lambda x, gain, bias: functional().layer_norm(x, gain.shape, gain, bias),
    )
