"""Each library kernel at a model's sizes, with the same formula for NumPy, JAX and torch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from pypto_jax import library
from pypto_jax.library import tik

F32 = np.float32


@dataclasses.dataclass
class Case:
    """`kernel(*inputs, *outputs)` writes what `formula(xp, *inputs)` and `torch(*inputs)` give."""

    name: str
    dtype: str
    inputs: list[np.ndarray]
    kernel: Callable[..., Any]
    formula: Callable[..., Any]
    torch: Callable[..., Any]
    is_elementwise: bool = False
    updates: tuple[int, ...] = ()  # Inputs that change in place; the formula returns them first.
    # The most that the kernel's time should be, as a multiple of a rival's.
    targets: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name} {self.dtype} {'×'.join(map(str, self.inputs[0].shape))}"


def normal(*shape: int, dtype: Any = F32, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, F32).astype(jnp.dtype(dtype))


def in_fp32(formula: Callable[..., Any]) -> Callable[..., Any]:
    """The formula on widened inputs, rounded once at the end, as the kernels do it."""
    return lambda xp, *xs: formula(xp, *(x.astype(F32, copy=False) for x in xs)).astype(xs[0].dtype)


def softmax(xp: Any, x: Any) -> Any:
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(xp: Any, x: Any, gain: Any) -> Any:
    return x * (1 / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)) * gain


def layer_norm(xp: Any, x: Any, gain: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred * (1 / xp.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)) * gain + bias


def gelu(xp: Any, x: Any) -> Any:
    erf = scipy.special.erf if xp is np else jax.lax.erf
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def swiglu(xp: Any, gate: Any, up: Any) -> Any:
    return gate / (1 + xp.exp(-gate)) * up


def rope(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
    low, high = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return xp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def product(xp: Any, a: Any, b: Any, dtype: Any = F32) -> Any:
    if xp is np:
        return (a.astype(F32) @ b.astype(F32)).astype(dtype)
    return jnp.matmul(a, b, precision="highest", preferred_element_type=dtype)


def attention(xp: Any, q: Any, k: Any, v: Any, causal: bool = True) -> Any:
    scores = product(xp, q, k.swapaxes(-1, -2)) * q.shape[-1] ** -0.5
    if causal:
        scores = xp.where(xp.tri(q.shape[-2], dtype=bool), scores, -np.inf)
    return product(xp, softmax(xp, scores).astype(v.dtype), v).astype(q.dtype)


def decode(
    xp: Any, q: Any, k: Any, v: Any, keys: Any, values: Any, table: Any, lengths: Any
) -> Any:
    batch, heads, width = q.shape
    page, slot = table[xp.arange(batch), lengths // keys.shape[2]], lengths % keys.shape[2]
    if xp is np:
        keys[page, :, slot], values[page, :, slot] = k, v
    else:
        keys, values = keys.at[page, :, slot].set(k), values.at[page, :, slot].set(v)
    k, v = (c[table].swapaxes(1, 2).reshape(batch, k.shape[1], -1, width) for c in (keys, values))
    scores = product(xp, q.reshape(*k.shape[:2], -1, width), k.swapaxes(-1, -2)) * width**-0.5
    scores = xp.where(xp.arange(k.shape[2]) <= lengths[:, None, None, None], scores, -np.inf)
    out = product(xp, softmax(xp, scores).astype(v.dtype), v)
    return keys, values, out.reshape(q.shape).astype(q.dtype)


def torch_decode(q: Any, k: Any, v: Any, keys: Any, values: Any, table: Any, lengths: Any) -> Any:
    import torch

    batch, _, width = q.shape
    page, slot = table[torch.arange(batch), lengths // keys.shape[2]], lengths % keys.shape[2]
    keys[page, :, slot], values[page, :, slot] = k, v
    k, v = (c[table].transpose(1, 2).reshape(batch, k.shape[1], -1, width) for c in (keys, values))
    mask = torch.arange(k.shape[2]) <= lengths[:, None, None, None]
    grouped = q.reshape(*k.shape[:2], -1, width)
    return (
        keys,
        values,
        functional().scaled_dot_product_attention(grouped, k, v, mask).reshape(q.shape),
    )


def top_k(xp: Any, x: Any, k: int) -> Any:
    if xp is not np:
        return jax.lax.top_k(x, k)
    order = np.argsort(-x, -1, stable=True)[:, :k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)


def route(xp: Any, logits: Any) -> Any:
    best, experts = top_k(xp, logits.astype(F32), 8)
    return softmax(xp, best).astype(logits.dtype), experts


def torch_route(logits: Any) -> Any:
    best, experts = logits.topk(8)
    return best.softmax(-1), experts


def functional() -> Any:
    import torch

    return torch.nn.functional


def torch_rope(x: Any, cos: Any, sin: Any) -> Any:
    import torch

    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def torch_quantised(a: Any, a_scale: Any, b: Any, b_scale: Any) -> Any:
    import torch

    return torch._int_mm(a, b) * a_scale[:, None] * b_scale


def pypto_cases(dtype: str) -> Iterator[Case]:
    def data(*shape: int, seed: int = 0) -> np.ndarray:
        return normal(*shape, dtype=dtype, seed=seed)

    def case(kernel: Any, inputs: list[np.ndarray], *rivals: Any, **traits: Any) -> Case:
        return Case(
            traits.pop("name", None) or kernel.name, dtype, inputs, kernel, *rivals, **traits
        )

    square, ragged, vector = data(4096, 4096), data(4093, 4099), data(4096)
    for x in (square, ragged) if dtype == "float32" else (square,):
        yield case(library.softmax, [x], in_fp32(softmax), lambda x: x.softmax(-1))
        yield case(
            library.gelu, [x], in_fp32(gelu), lambda x: functional().gelu(x), is_elementwise=True
        )
    yield case(
        library.rms_norm,
        [square, vector],
        in_fp32(rms_norm),
        lambda x, gain: functional().rms_norm(x, gain.shape, gain, 1e-6),
    )
    yield case(
        library.layer_norm,
        [ragged, data(4099), data(4099, seed=1)],
        in_fp32(layer_norm),
        lambda x, gain, bias: functional().layer_norm(x, gain.shape, gain, bias),
    )
    yield case(
        library.swiglu,
        [data(2045, 11008), data(2045, 11008, seed=1)],
        in_fp32(swiglu),
        lambda gate, up: functional().silu(gate) * up,
        is_elementwise=True,
    )
    yield case(
        library.rope,
        [data(32, 4090, 128), data(4090, 64), data(4090, 64, seed=1)],
        in_fp32(rope),
        torch_rope,
        is_elementwise=True,
    )
    yield case(
        library.matmul,
        [data(1000, 2048), data(2048, 2000)],
        lambda xp, a, b: product(xp, a, b).astype(a.dtype),
        lambda a, b: a @ b,
    )
    qkv = [data(8, 1024, 64, seed=seed) for seed in range(3)]
    for causal in (True, False) if dtype == "float32" else (True,):
        yield case(
            lambda *arrays, c=causal: library.flash_attention(*arrays, causal=c),
            qkv,
            lambda xp, *arrays, c=causal: attention(xp, *arrays, causal=c),
            lambda *arrays, c=causal: functional().scaled_dot_product_attention(
                *(x[None] for x in arrays), is_causal=c
            )[0],
            name="flash_attention" + " (causal)" * causal,
        )
    rng = np.random.default_rng(0)
    pages = [data(256, 8, 64, 128, seed=seed) for seed in range(2)]
    tables = [
        rng.permutation(256).astype(np.int32).reshape(16, 16),
        rng.integers(512, 1024, 16, np.int32),
    ]
    tokens = [data(16, 32, 128), data(16, 8, 128), data(16, 8, 128, seed=1)]
    yield case(
        library.paged_decode_attention,
        [*tokens, *pages, *tables],
        decode,
        torch_decode,
        updates=(3, 4),
    )
    # Distinct logits, so that every rival picks the same experts.
    logits = rng.permuted(np.tile(np.arange(128) / 32, (16381, 1)), axis=1).astype(jnp.dtype(dtype))
    yield case(library.route_experts, [logits], route, torch_route)
    if dtype == "float32":
        a, b = (
            rng.integers(-127, 128, (1000, 2048), np.int8),
            rng.integers(-127, 128, (2048, 2000), np.int8),
        )
        yield Case(
            "quantised_matmul",
            "int8",
            [a, data(1000), b, data(2000)],
            library.quantised_matmul,
            lambda xp, a, s, b, t: product(xp, a, b, np.int32).astype(F32) * s[:, None] * t,
            torch_quantised,
        )


def tik_case(
    name: str, kernel: Any, inputs: list[np.ndarray], *rivals: Any, extra: tuple = (), **traits: Any
) -> Case:
    def call(*arrays: Any) -> Any:
        outputs = arrays[len(inputs) :]
        return kernel(
            *arrays[: len(inputs)], *extra, out=outputs[0] if len(outputs) == 1 else outputs
        )

    return Case(f"TIK {name}", inputs[0].dtype.name, inputs, call, *rivals, **traits)


def tik_cases() -> Iterator[Case]:
    for dtype, length, tile in (
        ("float32", 2**24, 64),
        ("float32", 2**24 - 37, 4096),
        ("float16", 2**24 - 37, 128),
    ):
        pair = [normal(length, dtype=dtype, seed=seed) for seed in range(2)]
        yield tik_case(
            f"add (tiles of {tile})",
            tik.add(dtype, tile),
            pair,
            lambda xp, x, y: x + y,
            lambda x, y: x + y,
            extra=(length,),
            is_elementwise=True,
        )
    for dtype in ("float32", "float16"):
        x = normal(4096, 4096, dtype=dtype)
        yield tik_case(
            "softmax",
            tik.softmax(4096, 4096, dtype),
            [x],
            in_fp32(softmax),
            lambda x: x.softmax(-1),
        )
    yield tik_case(
        "reduce_sum",
        tik.reduce_sum(2**24 - 37),
        [np.abs(normal(2**24 - 37))],
        lambda xp, x: x.sum(keepdims=True),
        lambda x: x.sum(0, keepdim=True),
    )
    indices = np.random.default_rng(0).integers(0, 50257, 8190, np.int32)
    yield tik_case(
        "gather",
        tik.gather(50257, 768, 8190),
        [normal(50257, 768), indices],
        lambda xp, table, rows: table[rows],
        lambda table, rows: table.index_select(0, rows),
    )
    half = normal(4096, 4096, dtype="float16")
    yield tik_case(
        "transpose",
        tik.transpose(4096, 4096),
        [half],
        lambda xp, x: x.T.copy(),
        lambda x: x.T.contiguous(),
    )
    scores = np.random.default_rng(0).permuted(
        np.tile(np.arange(1024, dtype=np.float16), (512, 1)), axis=1
    )
    yield tik_case(
        "top_k",
        tik.top_k(512, 1024, 16),
        [scores],
        lambda xp, x: (lambda best, at: (best, at.astype(np.uint16)))(*top_k(xp, x, 16)),
        lambda x: tuple(x.topk(16)),
    )
    yield tik_case(
        "matmul",
        tik.matmul(1024, 1024, 1024),
        [half[:1024, :1024].copy(), half[1024:2048, :1024].copy()],
        lambda xp, a, b: product(xp, a, b.T),
        lambda a, b: a.float() @ b.float().T,
    )


def all_cases() -> Iterator[Case]:
    yield from pypto_cases("float32")
    yield from pypto_cases("bfloat16")
    yield from tik_cases()
