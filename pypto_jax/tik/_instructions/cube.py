"""The matrix unit, with its operands in fractal layouts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._ascend.chips import FRACTAL_BYTES, GM, L0A, L0B, L1, L1OUT, UB
from ...tracing.ir.errors import KernelTypeError
from ...tracing.ir.shapes import cdiv
from ...tracing.replay.rounding import widen
from .._elaborate.machine import Machine
from .._elaborate.memory import Region
from .._elaborate.overflow import Overflow, may_overflow, narrow
from .._elaborate.sweeps import fit, run_function, run_whole
from .._record.builder import Builder, size_term
from .._record.expr import Integer, Number, Whole, ceil_div, condition, round_up
from .._record.tensor import Tensor, lanes, require_dtype, row_major
from .._tree import Addressing
from .convert import convert, dequantised
from .declare import CUBE, apply, instruction, scalar_operand, since
from .elementwise import identity, relu
from .transposes import SIDE, transposed
from .vector import LONG_STRIDE, MAX_REPEATS, per_block

GROUP = CUBE
_BYTES = ("int8", "uint8")
_SUMS = ("float32", "int32", "float16")
_INPUTS = ("float16", *_BYTES)


def _depth(t: Builder, dst: Tensor, **inputs: Tensor) -> int:
    """K0, the elements of a block, after checking the three dtypes."""
    (first, a), (second, b) = inputs.items()
    is_half = require_dtype(t, _INPUTS, **{first: a}) == "float16"
    require_dtype(t, ["float16"] if is_half else _BYTES, **{second: b})
    # A chip without float32 keeps its sums in float16.
    floats = ["float32"] if t.chip.has_float32 else ["float32", "float16"]
    require_dtype(t, floats if is_half else ["int32"], dst=dst)
    return per_block(a.dtype)


def _wide(x: Array) -> Array:
    return x.astype(np.float32 if x.dtype.kind == "f" else np.int32)


def _in_columns(product: Array, groups: int) -> Array:
    """`[m, n]` as `[N / 16, m, 16]`."""
    padded = jnp.pad(product, ((0, 0), (0, groups * SIDE - product.shape[1])))
    return padded.reshape(-1, groups, SIDE).swapaxes(0, 1)


def _product(a: Array, b: Array, k: Array, groups: int) -> Array:
    """From `[K1, m, K0]` and `[K1, n, K0]`. What lies past `k` may be junk."""
    depth = a.shape[2]
    place = lax.iota(np.int32, len(a) * depth).reshape(-1, 1, depth)
    a, b = (jnp.where(place < k, _wide(x), 0) for x in (a, b))
    sums = lax.dot_general(a, b, (((0, 2), (0, 2)), ((), ())), lax.Precision.HIGHEST)
    return _in_columns(sums, groups)


def _matmul(a: Array, b: Array, k: Array, *addends: Array) -> Array:
    return sum(addends, _product(a, b, k, cdiv(b.shape[1], SIDE)))


def _mmad(a: Array, b: Array, k: Array, *old: Array) -> Array:
    """From `[M / 16, K1, 16, K0]` and `[K1, N / 16, 16, K0]`."""
    rows = a.swapaxes(0, 1).reshape(a.shape[1], -1, a.shape[3])
    product = _product(rows, b.reshape(len(b), -1, b.shape[3]), k, b.shape[1])
    return sum(old, product.reshape(b.shape[1], len(a), -1, SIDE))


def _by_convolution(
    image: Array, weight: Array, stride: tuple[int, ...], dilation: tuple[int, ...]
) -> Array:
    layout, precision = ("NHWC", "HWIO", "NHWC"), lax.Precision.HIGHEST
    return lax.conv_general_dilated(
        image, weight, stride, "VALID", None, dilation, layout, precision=precision
    )


def _by_taps(
    image: Array, weight: Array, stride: tuple[int, ...], dilation: tuple[int, ...]
) -> Array:
    """The same as a sum of products, since a GPU has no integer convolution."""
    spans = [image.shape[k + 1] - (weight.shape[k] - 1) * dilation[k] for k in range(2)]
    total: Any = 0
    for tap in np.ndindex(weight.shape[:2]):
        starts = [tap[k] * dilation[k] for k in range(2)]
        rows, columns = (slice(starts[k], starts[k] + spans[k], stride[k]) for k in range(2))
        total += image[:, rows, columns] @ weight[tap]
    return total


def _convolved(
    image: Array,
    weight: Array,
    fill: Array,
    *addends: Array,
    stride: tuple[int, ...],
    pad: tuple[int, ...],
    dilation: tuple[int, ...],
) -> Array:
    """From `[C1, H, W, K0]` and `[C1, Kh, Kw, Cout, K0]`."""
    left, right, top, bottom = pad
    image = lax.pad(image, fill, [(0, 0, 0), (top, bottom, 0), (left, right, 0), (0, 0, 0)])
    image = image.transpose(1, 2, 0, 3).reshape(1, *image.shape[1:3], -1)
    weight = weight.transpose(1, 2, 0, 4, 3).reshape(*weight.shape[1:3], -1, weight.shape[3])
    convolve = _by_taps if image.dtype.kind in "iu" else _by_convolution
    sums = convolve(_wide(image), _wide(weight), stride, dilation)
    channels = weight.shape[3]
    return sum(addends, _in_columns(sums.reshape(-1, channels), channels // SIDE))


@may_overflow
def _in_half(
    *operands: Array, product: Callable[..., Array], overflow: Overflow, **options: Any
) -> Array:
    return narrow(product(*operands, **options), np.dtype(np.float16), overflow)


def _accumulate(
    t: Builder,
    adds: Whole,
    function: Callable[..., Array],
    dst: Addressing,
    *sources: Any,
    **fixed: Any,
) -> None:
    """Record the product, added to what `dst` holds if `adds`."""
    options = tuple(fixed.items())
    if dst.dtype == "float16":
        function, options = _in_half, (("product", function), *options)
    with t.when(adds):
        t.call(run_whole, function, options, dst, *sources, dst._replace(is_target=False))
    with t.when(True, follows=True, is_last=True):
        t.call(run_whole, function, options, dst, *sources)


def _result(t: Builder, dst: Tensor, rows: int, columns: int) -> Addressing:
    axes = (ceil_div(columns, SIDE), round_up(rows, SIDE) * SIDE), (rows, SIDE), (SIDE, 1)
    return lanes(t, "dst", dst, axes, (L1OUT,), True, L1OUT.alignment_for(dst.dtype))


def _bias(t: Builder, bias: Tensor | None, dtype: str, groups: Integer) -> list[Addressing]:
    if bias is None:
        return []
    require_dtype(t, [dtype], bias=bias)
    return [lanes(t, "bias", bias, ((groups, SIDE), (1, 0), (SIDE, 1)), (L1, UB))]


@instruction(GROUP, _INPUTS, unconfirmed="`bias`, which adds a value to each column.")
def matmul(
    t: Builder,
    dst: Tensor,
    a: Tensor,
    b: Tensor,
    m: int,
    k: int,
    n: int,
    init_l1out: Whole = True,
    bias: Tensor | None = None,
) -> None:
    """`a` is `[K1, M, K0]` and `b` is `[K1, N, K0]`, in L1; `dst` is `[N / 16, M, 16]` in L1OUT.
    With `init_l1out=False`, the product is added to `dst`."""
    depth = _depth(t, dst, a=a, b=b)
    m, k, n = t.fixed("m", m, 1, 4096), t.fixed("k", k, 1, 1024 * depth), t.fixed("n", n, 1, 4096)

    def operand(role: str, tensor: Tensor, rows: int) -> Addressing:
        axes = (ceil_div(k, depth), round_up(rows, SIDE) * depth), (rows, depth), (depth, 1)
        return lanes(t, role, tensor, axes, (L1,), alignment=FRACTAL_BYTES)

    sources = operand("a", a, m), operand("b", b, n), size_term(k)
    addends = _bias(t, bias, dst.dtype, ceil_div(n, SIDE))
    adds = condition(init_l1out) == 0
    _accumulate(t, adds, _matmul, _result(t, dst, m, n), *sources, *addends)


@instruction(GROUP, _INPUTS)
def mmad(
    t: Builder, dst: Tensor, a: Tensor, b: Tensor, m: Whole, k: Whole, n: Whole, is_bias: Whole
) -> None:
    """`a` is `[M / 16, K1, 16, K0]` in L0A, or a plain vector if `m` is 1; `b` is
    `[K1, N / 16, 16, K0]` in L0B; `dst` is as for `matmul`. With `is_bias`, it adds to `dst`."""
    depth = _depth(t, dst, a=a, b=b)
    m, k, n = (t.parameter(*named, 1, 4095) for named in (("m", m), ("k", k), ("n", n)))
    tall, deep, wide = ceil_div(m, SIDE), ceil_div(k, depth), ceil_div(n, SIDE)
    fractal = SIDE * depth

    def record(rows: int, step: int) -> None:
        left = (tall, deep * fractal), (deep, step), (rows, depth), (depth, 1)
        right = (deep, wide * fractal), (wide, fractal), (SIDE, depth), (depth, 1)
        out = (wide, tall * SIDE * SIDE), (tall, SIDE * SIDE), (rows, SIDE), (SIDE, 1)
        target = lanes(t, "dst", dst, out, (L1OUT,), True, L1OUT.alignment_for(dst.dtype))
        sources = [
            lanes(t, role, tensor, axes, (memory,), alignment=FRACTAL_BYTES)
            for role, tensor, axes, memory in (("a", a, left, L0A), ("b", b, right, L0B))
        ]
        _accumulate(t, is_bias, _mmad, target, *sources, size_term(k))

    with t.when(m == 1):
        record(1, depth)
    with t.when(True, follows=True, is_last=True):
        record(SIDE, fractal)


def _numbers(t: Builder, role: str, values: Sequence[int], length: int, lo: int) -> tuple[int, ...]:
    if not isinstance(values, list | tuple) or len(values) != length:
        raise t.error(f"{role} must be a list of {length} numbers.", kind=KernelTypeError)
    return tuple(t.fixed(role, value, lo, LONG_STRIDE) for value in values)


def _dense(shape: Sequence[int]) -> Any:
    return list(zip(shape, row_major(shape), strict=True))


@instruction(GROUP, _INPUTS, unconfirmed="The kernel is not flipped.")
def conv2d(
    t: Builder,
    dst: Tensor,
    feature_map: Tensor,
    weight: Tensor,
    fm_shape: Sequence[int],
    kernel_shape: Sequence[int],
    stride: Sequence[int],
    pad: Sequence[int],
    dilation: Sequence[int],
    pad_value: Number = 0,
    init_l1out: Whole = True,
) -> None:
    """`feature_map` is `[C1, H, W, K0]` and `weight` is `[C1, Kh, Kw, Cout, K0]`, in L1; `dst` is
    `[Cout / 16, ceil16(Ho * Wo), 16]` in L1OUT. `pad` is left, right, top, bottom."""
    depth = _depth(t, dst, feature_map=feature_map, weight=weight)
    image, kernel = (
        _numbers(t, "fm_shape", fm_shape, 4, 1),
        _numbers(t, "kernel_shape", kernel_shape, 5, 1),
    )
    stride, dilation = _numbers(t, "stride", stride, 2, 1), _numbers(t, "dilation", dilation, 2, 1)
    pad = _numbers(t, "pad", pad, 4, 0)
    if (image[0], image[3], kernel[4]) != (kernel[0], depth, depth) or kernel[3] % SIDE:
        raise t.error(
            f"fm_shape {list(image)} and kernel_shape {list(kernel)} do not fit together.",
            f"Give [C1, H, W, {depth}] and [C1, Kh, Kw, Cout, {depth}]; Cout is a multiple of 16.",
        )
    padded = image[1] + pad[2] + pad[3], image[2] + pad[0] + pad[1]
    height, width = (
        (padded[k] - dilation[k] * (kernel[k + 1] - 1) - 1) // stride[k] + 1 for k in (0, 1)
    )
    if min(height, width) < 1:
        raise t.error("the dilated kernel is larger than the padded feature map.")
    sources = (
        lanes(t, "feature_map", feature_map, _dense(image), (L1,)),
        lanes(t, "weight", weight, _dense(kernel), (L1,), alignment=FRACTAL_BYTES),
        scalar_operand(t, "pad_value", pad_value, feature_map.dtype),
    )
    target, adds = _result(t, dst, height * width, kernel[3]), condition(init_l1out) == 0
    _accumulate(t, adds, _convolved, target, *sources, stride=stride, pad=pad, dilation=dilation)


@may_overflow
def _fixed_up(
    x: Array, *extras: Array, has_bias: bool, dtype: np.dtype, rectifies: bool, overflow: Overflow
) -> Array:
    if has_bias:
        bias, *extras = extras  # type: ignore[assignment]
        columns = jnp.tile(bias[:, 0], (1, cdiv(x.shape[1], SIDE)))[:, : x.shape[1]]
        x = narrow(widen(x) + widen(columns), x.dtype, overflow)
    if x.dtype != dtype:
        x = dequantised(x, extras[0], overflow) if extras else convert(x, "none", dtype, overflow)
    return relu(x) if rectifies else x


def _run_fixpipe(machine: Machine, options: tuple[Any, ...], *operands: Any) -> None:
    regions = iter(fit(machine, [x for x in operands if isinstance(x, Region)]))
    fitted = (next(regions) if isinstance(x, Region) else x for x in operands)
    run_function(machine, _fixed_up, options, *fitted)


_QUANTISED = {"fp322fp16": "float32", "int322fp16": "int32"}


@instruction(
    GROUP,
    _SUMS,
    unconfirmed='The unit of `src_stride`, the mode `"int322fp16"`, `"bias"`, and the order: '
    "bias, quantise, relu.",
)
def fixpipe(
    t: Builder,
    dst: Tensor,
    src: Tensor,
    cburst_num: Whole,
    burst_len: Whole,
    dst_stride: Whole,
    src_stride: Whole,
    extend_params: Mapping[str, Any] | None = None,
) -> None:
    """Move `cburst_num` groups of 16 columns out of L1OUT, dropping their padding rows. `burst_len`
    counts blocks of `src`. `extend_params` takes `"quantize_params"`, `"bias"` and `"relu"`."""
    params = {key: value for key, value in (extend_params or {}).items() if value is not None}
    for key in params:
        t.choice("a key of extend_params", key, ("quantize_params", "bias", "relu"))
    dtype, scale = require_dtype(t, _SUMS, src=src), []
    if quantise := params.get("quantize_params"):
        mode = t.choice("the quantize mode", quantise.get("mode"), [*_QUANTISED])
        require_dtype(t, [_QUANTISED[mode]], src=src)
        if dtype == "int32":
            scale = [
                scalar_operand(t, "mode_param", quantise.get("mode_param"), "float32", "float16")
            ]
    require_dtype(t, ["float16" if quantise else dtype], dst=dst)
    count = t.parameter("cburst_num", cburst_num, 1, 4095)
    length = t.parameter("burst_len", burst_len, 1, LONG_STRIDE) * per_block(dtype)
    dst_gap = t.parameter("dst_stride", dst_stride, 0, 2**32 - 1) * per_block(dst.dtype)
    src_gap = t.parameter("src_stride", src_stride, 0, LONG_STRIDE) * SIDE * SIDE
    target = lanes(t, "dst", dst, ((count, length + dst_gap), (length, 1)), (GM, UB), True)
    pitch = round_up(length, SIDE * SIDE) + src_gap
    source = lanes(t, "src", src, ((count, pitch), (length, 1)), (L1OUT,))
    bias = _bias(t, params.get("bias"), dtype, count)
    options = {
        "has_bias": bool(bias),
        "dtype": np.dtype(dst.dtype),
        "rectifies": bool(params.get("relu")),
    }
    t.call(_run_fixpipe, tuple(options.items()), target, source, *bias, *scale)


@instruction(GROUP, _INPUTS)
def load2dv1(
    t: Builder,
    dst: Tensor,
    src: Tensor,
    index: Whole,
    repeat_times: Whole,
    src_stride: Whole,
    sid: Whole,
    if_transpose: bool = False,
) -> None:
    """Fractal `r` of `dst`, in L0A or L0B, is fractal `index + r * src_stride` of `src`."""
    load2dv2(t, dst, src, index, repeat_times, 0, src_stride, sid, if_transpose)


@instruction(GROUP, _INPUTS, unconfirmed="`dst_gap`, and its place among the parameters.")
def load2dv2(
    t: Builder,
    dst: Tensor,
    src: Tensor,
    index: Whole,
    repeat_times: Whole,
    dst_gap: Whole,
    src_stride: Whole,
    sid: Whole,
    if_transpose: bool = False,
) -> None:
    """`load2dv1`, with a gap of `dst_gap` fractals after each one written."""
    dtype = require_dtype(t, ["float16"] if if_transpose else _INPUTS, dst=dst, src=src)
    t.parameter("sid", sid, 0, 15)
    count, fractal = (
        t.parameter("repeat_times", repeat_times, 1, MAX_REPEATS),
        SIDE * per_block(dtype),
    )
    rows = (SIDE, per_block(dtype)), (per_block(dtype), 1)
    dst_step = (t.parameter("dst_gap", dst_gap, 0, LONG_STRIDE) + 1) * fractal
    src_step = t.parameter("src_stride", src_stride, 0, LONG_STRIDE) * fractal
    skip = t.parameter("index", index, 0, LONG_STRIDE) * fractal
    target = lanes(t, "dst", dst, ((count, dst_step), *rows), (L0A, L0B, L1), True, FRACTAL_BYTES)
    source = lanes(t, "src", src, ((count, src_step), *rows), (L1, GM), skip=skip)
    apply(t, transposed if if_transpose else identity, target, source)


def _in_every_row(runs: Array) -> Array:
    return jnp.broadcast_to(runs[:, :, None], (*runs.shape[:2], SIDE, SIDE))


@instruction(
    GROUP,
    since("310P", _SUMS),
    unconfirmed="The parameters' names, and the order of the gaps.",
    last="310P",
)
def broadcast_ub_to_l0c(
    t: Builder,
    dst: Tensor,
    src: Tensor,
    nburst: Whole,
    burst_len: Whole,
    src_gap: Whole,
    dst_gap: Whole,
) -> None:
    """Each run of 16 elements fills all 16 rows of a fractal. `burst_len` counts runs, `src_gap`
    blocks and `dst_gap` fractals."""
    dtype, fractal = require_dtype(t, _SUMS, dst=dst, src=src), SIDE * SIDE
    count, length = (
        t.parameter("nburst", nburst, 1, 255),
        t.parameter("burst_len", burst_len, 1, 255),
    )
    dst_step = (length + t.parameter("dst_gap", dst_gap, 0, 255)) * fractal
    src_step = length * SIDE + t.parameter("src_gap", src_gap, 0, 255) * per_block(dtype)
    axes = (count, dst_step), (length, fractal), (SIDE, SIDE), (SIDE, 1)
    target = lanes(t, "dst", dst, axes, (L1OUT,), True, L1OUT.alignment_for(dtype))
    source = lanes(t, "src", src, ((count, src_step), (length, SIDE), (SIDE, 1)))
    t.call(run_whole, _in_every_row, (), target, source)
