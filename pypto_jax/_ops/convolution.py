"""Convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from .._lang.access import Tile, reshape_value
from .._lang.enums import ConvReLuType, DataType, data_type
from .._lang.symbolic import static_int
from .._lang.tensor import Tensor
from ..tracing.ir import scalars
from ..tracing.ir.scalars import Index
from ..tracing.jaxprs.dtypes import is_float
from ..tracing.replay.rounding import widen
from .checks import member_of, name_of, require, require_rank, require_shape, tile_of
from .declare import FLOATS, Unit, compute, op
from .extents import limited
from .products import extras_of, finish


def _correlate(x: jax.Array, weight: jax.Array, **geometry: Any) -> jax.Array:
    precision = lax.Precision.HIGHEST
    return lax.conv_general_dilated(widen(x), widen(weight), precision=precision, **geometry)


def _settings(items: Sequence[int], what: str, count: int, lowest: int) -> tuple[int, ...]:
    numbers = [static_int(item, what) for item in items] if isinstance(items, list | tuple) else []
    require(
        len(numbers) == count and min(numbers) >= lowest,
        f"`{what}` must list {count} ints of at least {lowest}, not {items!r}.",
        "Give one stride and one dilation, and two paddings, for each spatial axis.",
    )
    return tuple(numbers)


def _require_channels(x: Tile, kernel: Tile, groups: int) -> None:
    inputs, (outputs, per_group) = x.shape[1], kernel.shape[:2]
    require(
        groups > 0 and inputs == per_group * groups and outputs % groups == 0,
        f"An input with {inputs} channels does not fit a `weight` of shape {list(kernel.shape)} "
        f"in {groups} groups.",
        "`weight` is [Cout, Cin / groups, ...], and `groups` divides both Cin and Cout.",
    )


@op(FLOATS, unit=Unit.CONV, max_rank=5)
def conv(
    input_conv: Tensor,
    weight: Tensor,
    out_dtype: DataType,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    *,
    groups: int = 1,
    transposed: bool = False,
    output_paddings: Sequence[int] = (),
    extend_params: dict[str, Any] | None = None,
) -> Tensor:
    """Cross-correlate `[batch, Cin, ...]` with `[Cout, Cin / groups, ...]` in 1 to 3 dimensions.

    `paddings` gives the zeros before and after each spatial axis in turn. `extend_params` takes
    a `bias_tensor` of shape `[Cout]`, then a `relu_type`.
    """
    x, kernel = tile_of(input_conv, "input_conv"), tile_of(weight, "weight")
    dtype, extras = data_type(out_dtype, "out_dtype").dtype, extras_of(extend_params)
    require(not transposed, "`transposed=True` is not supported.", "Use a plain convolution.")
    require(
        set(extras) <= {"bias_tensor", "relu_type"},
        "`extend_params` takes only bias_tensor and relu_type here.",
        "Scale the result with pypto.mul.",
    )
    require(
        is_float(dtype) and x.dtype == kernel.dtype == dtype,
        f"The input, weight and result must share one float dtype, but are {name_of(x.dtype)}, "
        f"{name_of(kernel.dtype)} and {name_of(dtype)}.",
        "Convert with pypto.cast.",
    )
    require_rank(x.shape, "input_conv", 3, 5)
    require_rank(kernel.shape, "weight", len(x.shape))
    rank, groups = len(x.shape) - 2, static_int(groups, "groups")
    _require_channels(x, kernel, groups)
    steps, gaps = _settings(strides, "strides", rank, 1), _settings(dilations, "dilations", rank, 1)
    edges = _settings(paddings, "paddings", 2 * rank, 0)
    margins = tuple(zip(edges[::2], edges[1::2], strict=True))

    def positions(k: int, length: Index) -> Index:
        reach = gaps[k] * (kernel.shape[2 + k] - 1) + 1
        return scalars.maximum((length + sum(margins[k]) - reach) // steps[k] + 1, 0)

    require(
        all(positions(k, x.shape[2 + k]) for k in range(rank)),
        f"A `weight` of shape {list(kernel.shape)} is larger than the padded input.",
        "Use more padding, or a smaller kernel or dilation.",
    )
    if groups == 1:
        x, kernel = limited(x, 1, kernel.valid[1]), limited(kernel, 1, x.valid[1])
    value = compute(
        _correlate,
        *(tile.padded_with(0, range(1, rank + 2)) for tile in (x, kernel)),
        window_strides=steps,
        padding=margins,
        rhs_dilation=gaps,
        feature_group_count=groups,
    )
    valid = (x.valid[0], kernel.valid[0], *(positions(k, x.valid[2 + k]) for k in range(rank)))
    bias = None
    if "bias_tensor" in extras:
        row, ones = tile_of(extras["bias_tensor"], "bias_tensor"), (1,) * rank
        require_shape(row.shape, "bias_tensor", kernel.shape[:1])
        bias = Tile(reshape_value(row.value, row.shape + ones), row.valid + ones)
    relu = member_of(ConvReLuType, extras.get("relu_type", ConvReLuType.NO_RELU), "relu_type")
    return finish(Tile(value, valid), bias, relu == ConvReLuType.RELU, dtype)
