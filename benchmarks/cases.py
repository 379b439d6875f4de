"""Each library kernel, at a model's sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from pypto_jax import library
from pypto_jax.library import tik

from . import formulas, targets, torch_forms
from .case import Case, Function, Normal, normal, with_options
from .formulas import F32, in_fp32, product
from .torch_forms import in_both_widths


def _normals(dtype: str, *shapes: tuple[int, ...]) -> list[Normal]:
    return [Normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def row_case(name: str, dtype: str, shape: tuple[int, int], target: targets.Target) -> Case:
    """A kernel that works element by element, or row by row."""
    shapes, formula, forms = {
        "axpy": ([shape] * 2, lambda _, x, y: y + x, [lambda x, y: y.add_(x)]),
        "gelu": ([shape], formulas.gelu, torch_forms.GELU),
        "swiglu": ([shape] * 2, formulas.swiglu, torch_forms.SWIGLU),
        "softmax": ([shape], formulas.softmax, torch_forms.SOFTMAX),
        "rms_norm": ([shape, shape[1:]], formulas.rms_norm, torch_forms.RMS_NORM),
        "layer_norm": ([shape, shape[1:], shape[1:]], formulas.layer_norm, torch_forms.LAYER_NORM),
    }[name]
    inputs, updates = _normals(dtype, *shapes), (1,) * (name == "axpy")
    return Case(getattr(library, name), dtype, inputs, in_fp32(formula), forms, target, "", updates)


def attention_case(
    dtype: str, shape: tuple[int, ...], causal: bool, target: targets.Target, **tiles: int
) -> Case:
    return Case(
        library.flash_attention,
        dtype,
        _normals(dtype, *[shape] * 3),
        functools.partial(formulas.attention, causal=causal),
        torch_forms.attention(dtype, causal),
        target,
        name="flash_attention" + " (causal)" * causal,
        call=with_options(causal=causal, **tiles),
    )


def _streaming(dtype: str) -> Iterator[Case]:
    square, ragged = (4096, 4096), (4093, 4099)
    shapes = {"softmax": square, "gelu": ragged, "rms_norm": square, "layer_norm": ragged}
    for name, shape in (*shapes.items(), ("swiglu", (2045, 11008))):
        yield row_case(name, dtype, shape, targets.STREAMING)
    yield Case(
        library.rope,
        dtype,
        _normals(dtype, (32, 4090, 128), (4090, 64), (4090, 64)),
        in_fp32(formulas.rope),
        torch_forms.ROPE,
        targets.STREAMING,
    )
    yield Case(
        library.cross_entropy,
        dtype,
        [Normal(256, 50257, dtype=dtype), np.random.default_rng(0).integers(0, 50257, 256, "i")],
        formulas.cross_entropy,
        torch_forms.CROSS_ENTROPY,
        targets.STREAMING,
    )
    yield Case(
        library.add_rms_norm_quantise,
        dtype,
        _normals(dtype, square, square[1:], square),
        formulas.add_norm_quantise,
        [torch_forms.add_norm_quantise, torch_forms.add_norm_quantise_into],
        targets.STREAMING,
        updates=(2,),
    )


def _attention(dtype: str) -> Iterator[Case]:
    for tokens, causal in itertools.product((1024, 1000), (True, False)):
        target = targets.CAUSAL if causal else targets.NOT_CAUSAL
        yield attention_case(dtype, (8, tokens, 64), causal, target)


def _matmul_case(dtype: str, m: int, k: int, n: int, target: targets.Target) -> Case:
    return Case(
        library.matmul,
        dtype,
        _normals(dtype, (m, k), (k, n)),
        lambda xp, a, b: product(xp, a, b).astype(a.dtype),
        in_both_widths(dtype, torch_forms.matmul),
        target,
    )


def _products() -> Iterator[Case]:
    for dtype in ("float32", "bfloat16"):
        yield _matmul_case(dtype, 1000, 2048, 2000, targets.PRODUCT)
    a, b = (Normal(*shape, dtype="int8", scale=20) for shape in ((1000, 2048), (2048, 2000)))
    yield Case(
        library.quantised_matmul,
        "int8",
        [a, Normal(1000), b, Normal(2000)],
        lambda xp, a, s, b, t: product(xp, a, b, np.int32).astype(F32) * s[:, None] * t,
        torch_forms.QUANTISED_MATMUL,
        targets.PRODUCT,
    )


def _serving(dtype: str) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    # In bf16, a step reads a tenth of two caches of 256 MiB.
    pages = 2048 if dtype == "bfloat16" else 256
    cache, token = (pages, 8, 64, 128), (16, 8, 128)
    table = rng.permutation(pages)[:256].astype(np.int32).reshape(16, 16)
    yield Case(
        library.paged_decode_attention,
        dtype,
        [
            *_normals(dtype, (16, 32, 128), token, token, cache, cache),
            *(table, rng.integers(512, 1024, 16, np.int32)),
        ],
        formulas.decode,
        in_both_widths(dtype, *torch_forms.DECODE),
        targets.SERVING,
        updates=(3, 4),
        is_traceable=False,
    )
    starts = np.cumsum([0, 700, 33, 412, 129, 5, 517, 252], dtype=np.int32)
    yield Case(
        library.prefill_attention,
        dtype,
        [*_normals(dtype, (2048, 16, 64), (2048, 4, 64), (2048, 4, 64)), starts],
        formulas.prefill,
        in_both_widths(dtype, *torch_forms.PREFILL),
        targets.SERVING,
        is_traceable=False,
    )
    counts = rng.multinomial(1024, rng.dirichlet([1.0] * 32)).astype(np.int32)
    yield Case(
        library.grouped_matmul,
        dtype,
        [*_normals(dtype, (1024, 1024), (32, 1024, 512)), counts],
        formulas.grouped_product,
        in_both_widths(dtype, *torch_forms.EXPERTS),
        targets.SERVING,
        is_traceable=False,
    )
    heads, gates = (16, 512, 128), rng.random((2, 16, 512), F32)
    q, v = _normals(dtype, heads, heads)
    k = Normal(*heads, dtype=dtype, seed=2, scale=128**-0.5)
    yield Case(
        library.gated_delta_rule,
        dtype,
        [q, k, v, -gates[0] / 8, gates[1], Normal(16, 128, 128)],
        formulas.delta_rule,
        torch_forms.DELTA_RULE,
        targets.SERVING,
        updates=(5,),
        is_traceable=False,
    )


def _without_targets() -> Iterator[Case]:
    rng, half = np.random.default_rng(0), "bfloat16"
    new, cache = _normals(half, (64, 8, 128), (2048, 8, 64, 128))
    yield Case(
        library.write_cache,
        half,
        [new, rng.permutation(2048 * 64)[:64].astype(np.int32), cache],
        formulas.write_cache,
        [torch_forms.write_cache],
        updates=(2,),
    )
    # Distinct logits, so that every rival picks the same experts.
    logits = rng.permuted(np.tile(np.arange(128, dtype=F32) / 32, (16381, 1)), axis=1)
    yield Case(library.route_experts, "float32", [logits], formulas.route, [torch_forms.route])
    yield Case(
        library.embed,
        "float32",
        [*_normals("float32", (50257, 768), (1024, 768)), rng.integers(0, 50257, 1021, np.int32)],
        lambda xp, table, places, ids: table[ids] + places[: len(ids)],
        [lambda table, places, ids: table.index_select(0, ids).add_(places[: len(ids)])],
        call=lambda kernel, inputs, outputs: kernel(inputs[2], *inputs[:2], 0, *outputs),
    )
    yield Case(
        library.likeliest,
        "float32",
        [Normal(256, 50257)],
        lambda xp, x: x.argmax(-1).astype(np.int32),
        [lambda x: x.argmax(-1), lambda x: x.max(-1).indices],
    )
    start = jnp.int32(1000)
    yield Case(
        library.cached_attention,
        "float32",
        _normals("float32", *[(12, 1, 64)] * 3, *[(12, 1024, 64)] * 2),
        functools.partial(formulas.cached, start=1000),
        in_both_widths("float32", functools.partial(torch_forms.cached, start=1000)),
        updates=(3, 4),
        call=lambda kernel, inputs, outputs: kernel(*inputs[:3], start, *inputs[3:], *outputs),
    )


def _tik_case(
    build: Function, sizes: tuple[Any, ...], dtype: str, *rest: Any, extra: tuple[int, ...] = ()
) -> Case:
    def call(kernel: Any, inputs: Any, outputs: Any) -> Any:
        return kernel(*inputs, *extra, out=outputs[0] if len(outputs) == 1 else outputs)

    case = Case(functools.partial(build, *sizes), dtype, *rest)
    case.name, case.call = f"TIK {build.__name__}", call
    return case


def _tik() -> Iterator[Case]:
    rng, single, half, length = np.random.default_rng(0), "float32", "float16", 2**24 - 37
    for dtype, tile in ((single, 4096), (half, 128)):
        pair = _normals(dtype, (length,), (length,))
        rivals = in_fp32(lambda xp, x, y: x + y), torch_forms.ADD, targets.STREAMING
        yield _tik_case(tik.add, (dtype, tile), dtype, pair, *rivals, extra=(length,))
        rivals = in_fp32(formulas.softmax), torch_forms.SOFTMAX, targets.TIK
        square = _normals(dtype, (4096, 4096))
        yield _tik_case(tik.softmax, (4096, 4096, dtype), dtype, square, *rivals)
    rivals = lambda xp, x: x.sum(keepdims=True), [lambda x: x.sum(0, True)], targets.TIK
    yield _tik_case(tik.reduce_sum, (length,), single, [np.abs(normal(length))], *rivals)
    inputs = [Normal(50257, 768), rng.integers(0, 50257, 8190, np.int32)]
    rivals = lambda xp, table, rows: table[rows], torch_forms.GATHER, targets.TIK
    yield _tik_case(tik.gather, (50257, 768, 8190), single, inputs, *rivals)
    rivals = lambda xp, x: x.T.copy(), torch_forms.TRANSPOSE, targets.TIK
    yield _tik_case(tik.transpose, (4096, 4096), half, square, *rivals)
    scores = rng.permuted(np.tile(np.arange(1024, dtype=half), (512, 1)), axis=1)
    rivals = _top_16, [lambda x: tuple(x.topk(16))], targets.TIK_TOP_K
    yield _tik_case(tik.top_k, (512, 1024, 16), half, [scores], *rivals)
    rivals = (
        lambda xp, a, b: product(xp, a, b.T),
        [lambda a, b: a.float() @ b.float().T],
        targets.TIK,
    )
    yield _tik_case(tik.matmul, (1024,) * 3, half, _normals(half, *[(1024, 1024)] * 2), *rivals)


def _top_16(xp: Any, x: Any) -> Any:
    best, places = formulas.top_k(xp, x, 16)
    return best, places.astype(np.uint16)


def cpu_cases() -> Iterator[Case]:
    for family, dtype in itertools.product(
        (_attention, _serving, _streaming), ("float32", "bfloat16")
    ):
        yield from family(dtype)
    for name, dtype in (("axpy", "float32"), ("axpy", "float16"), ("softmax", "float16")):
        yield row_case(name, dtype, (4093, 4099), targets.STREAMING)
    yield from _products()
    yield from _without_targets()
    yield from _tik()


def accelerator_cases(rows: int = 8192, width: int = 8192, tokens: int = 4096) -> Iterator[Case]:
    """The kernels that have a speed target on an H100, at sizes far beyond its cache."""
    shapes = (rows, width), (rows - 3, width + 3)
    for dtype, shape in itertools.product(("float32", "float16"), shapes):
        for name in ("axpy", "gelu", "swiglu"):
            yield row_case(name, dtype, shape, targets.H100_STREAMING)
        for name in ("softmax", "rms_norm", "layer_norm"):
            yield row_case(name, dtype, shape, targets.H100_REDUCING)
    yield _matmul_case("float16", rows, width, width, targets.H100_PRODUCT)
    yield attention_case("bfloat16", (16, tokens, 128), True, targets.H100_ATTENDING, tile_k=64)
