"""Softmax in parts.

Statistics run down axis 0, so scores are `[keys, queries]`.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._lang.enums import DataType
from .._lang.tensor import Tensor
from .binary import expand_exp_dif, maximum, mul
from .casting import cast
from .checks import floats_of, require_rank, require_shape
from .declare import FP32, op
from .pointwise import operands_of, pointwise
from .reductions import amax, sum


@op(FP32, experimental=True)
def online_softmax(scores: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """With `s = scores * scale`: `exp(s - max)` as BF16, the maximum, and the unrounded sum."""
    require_rank(floats_of(scores, "scores").shape, "scores", 2)
    scaled = mul(cast(scores, DataType.DT_FP32), scale)
    peak = amax(scaled, 0, keepdim=True)
    weights = expand_exp_dif(scaled, peak)
    return cast(weights, DataType.DT_BF16), peak, sum(weights, 0, keepdim=True)


def _merge(a: Array, a_peak: Array, b: Array, b_peak: Array) -> Any:
    peak = jnp.maximum(a_peak, b_peak)
    return jnp.exp(a_peak - peak) * a + jnp.exp(b_peak - peak) * b


@op(FP32, experimental=True)
def online_softmax_update(
    previous_max: Tensor,
    previous_sum: Tensor,
    previous_output: Tensor,
    current_max: Tensor,
    current_sum: Tensor,
    current_output: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Merge two states into `(max, sum, output)`. The output stays unnormalised.

    Maxima and sums are `[1, queries]`, and outputs `[head_dim, queries]`.
    """
    shape = floats_of(previous_output, "previous_output").shape
    require_rank(shape, "previous_output", 2)
    state: dict[str, Any] = {
        "previous_max": previous_max,
        "previous_sum": previous_sum,
        "previous_output": previous_output,
        "current_max": current_max,
        "current_sum": current_sum,
        "current_output": current_output,
    }
    for what, tensor in state.items():
        wanted = shape if what.endswith("output") else (1, shape[1])
        require_shape(floats_of(tensor, what).shape, what, wanted)
    old_max, old_sum, old_output, new_max, new_sum, new_output = operands_of(**state)
    return (
        maximum(previous_max, current_max),
        pointwise(_merge, old_sum, old_max, new_sum, new_max),
        pointwise(_merge, old_output, old_max, new_output, new_max),
    )
