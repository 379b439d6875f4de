"""The `torch_npu.npu_*` operators that tests use as references, in plain torch.

Each computes in fp32 and rounds once. An option with no plain meaning is refused.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...tracing.ir.errors import KernelValueError

__all__ = [
    "fast_gelu",
    "get_npu_format",
    "npu_add_rms_norm",
    "npu_apply_rotary_pos_emb",
    "npu_dtype_cast",
    "npu_dynamic_quant",
    "npu_fast_gelu",
    "npu_format_cast",
    "npu_format_cast_",
    "npu_gelu",
    "npu_gemma_rms_norm",
    "npu_interleave_rope",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_nd_update",
    "npu_scatter_nd_update_",
    "npu_silu",
    "npu_swiglu",
]

_ND = 2
# What `torch.ops.npu` offers too.
_SCHEMAS = (
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)",
    "npu_gemma_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)",
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-6) "
    "-> (Tensor, Tensor, Tensor)",
    "npu_swiglu(Tensor input, int dim=-1) -> Tensor",
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor",
    "npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
    "ScalarType? dst_type=None) -> (Tensor, Tensor)",
    "npu_format_cast(Tensor input, int acl_format) -> Tensor",
    "npu_dtype_cast(Tensor input, ScalarType dtype) -> Tensor",
    "npu_gelu(Tensor input, *, str approximate='none') -> Tensor",
    "npu_fast_gelu(Tensor input) -> Tensor",
    "npu_silu(Tensor input) -> Tensor",
)


def library() -> torch.library.Library:
    operators = torch.library.Library("npu", "FRAGMENT")
    for schema in _SCHEMAS:
        name = operators.define(schema)
        operators.impl(name, globals()[name], "CompositeImplicitAutograd")
    return operators


def _refuse(operator: str, what: str) -> KernelValueError:
    return KernelValueError(
        f"`torch_npu.{operator}` with {what} is missing from pypto_jax's stand-in for torch_npu.",
        "Write it with plain torch.",
    )


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The norm over the axes of `gamma`, and the fp32 reciprocal of the root mean square."""
    x = input.float()
    scale = torch.rsqrt(x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return (x * scale * gamma.float()).to(input.dtype), scale


def npu_gemma_rms_norm(
    input: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor]:
    return npu_rms_norm(input, 1 + gamma.float(), epsilon)


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_rms_norm` of the sum, and then the sum."""
    total = x1.float() + x2.float()
    normed, scale = npu_rms_norm(total, gamma, epsilon)
    return normed.to(x1.dtype), scale, total.to(x1.dtype)


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """SiLU of the first half along `dim`, times the second half."""
    if input.shape[dim] % 2:
        raise KernelValueError(
            f"npu_swiglu halves axis {dim}, whose size is {input.shape[dim]}.", "Make it even."
        )
    gate, value = input.float().chunk(2, dim)
    return (functional.silu(gate) * value).to(input.dtype)


def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """`input * r1 + rotated * r2`, where the pairs are halves or neighbours."""
    x = input.float()
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        rotated = torch.cat((-second, first), -1)
    elif rotary_mode == "interleave":
        rotated = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        raise _refuse("npu_rotary_mul", f"rotary_mode={rotary_mode!r}")
    return (x * r1.float() + rotated * r2.float()).to(input.dtype)


def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The even elements and then the odd ones, rotated as halves."""
    return npu_rotary_mul(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin)


def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key` in place."""
    rotated = [npu_rotary_mul(x, cos, sin, rotary_mode) for x in (query, key)]
    return query.copy_(rotated[0]), key.copy_(rotated[1])


def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row as int8, with its largest magnitude at 127, and the fp32 scale that restores it."""
    if group_index is not None or dst_type not in (None, torch.int8):
        raise _refuse("npu_dynamic_quant", "`group_index`, or a `dst_type` other than int8,")
    x = input.float() if smooth_scales is None else input.float() * smooth_scales.float()
    scale = x.abs().amax(-1, keepdim=True) / 127
    return torch.where(scale == 0, 0, x / scale).round().to(torch.int8), scale.squeeze(-1)


def npu_format_cast(input: Tensor, acl_format: int, **options: Any) -> Tensor:
    """A format is a physical layout: values and indexing stay as they are."""
    return npu_format_cast_(input.clone(memory_format=torch.contiguous_format), acl_format)


def npu_format_cast_(input: Tensor, acl_format: int, **options: Any) -> Tensor:
    if not torch.compiler.is_compiling():
        input._npu_format = acl_format
    return input


def get_npu_format(input: Tensor) -> int:
    return getattr(input, "_npu_format", _ND)


def npu_dtype_cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype)


def npu_gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(input, approximate=approximate)


def npu_fast_gelu(input: Tensor) -> Tensor:
    return (input.float() * torch.sigmoid(1.702 * input.float())).to(input.dtype)


fast_gelu = npu_fast_gelu


def npu_silu(input: Tensor) -> Tensor:
    return functional.silu(input)


def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Write `updates` at the places that the last axis of `indices` spells out."""
    if (indices < 0).any():
        raise _refuse("npu_scatter_nd_update", "negative indices")
    return input.index_put_(indices.long().unbind(-1), updates)


def npu_scatter_nd_update(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return npu_scatter_nd_update_(input.clone(), indices, updates)
