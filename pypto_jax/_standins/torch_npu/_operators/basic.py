"""Norms, activations, rotary embeddings, casts, scatters and the filter for sampling."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ....tracing.ir.errors import KernelValueError
from .declare import OPERATORS, Unimplemented, operator

_ND = 2


@operator()
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The norm over the axes of `gamma`, and the fp32 reciprocal of the root mean square."""
    x = input.float()
    scale = torch.rsqrt(x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return (x * scale * gamma.float()).to(input.dtype), scale


@operator()
def npu_gemma_rms_norm(
    input: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor]:
    return npu_rms_norm(input, 1 + gamma.float(), epsilon)


@operator()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_rms_norm` of the sum, and then the sum."""
    total = x1.float() + x2.float()
    normed, scale = npu_rms_norm(total, gamma, epsilon)
    return normed.to(x1.dtype), scale, total.to(x1.dtype)


@operator()
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """SiLU of the first half along `dim`, times the second half."""
    if input.shape[dim] % 2:
        raise KernelValueError(
            f"npu_swiglu halves axis {dim}, whose size is {input.shape[dim]}.", "Make it even."
        )
    gate, value = input.float().chunk(2, dim)
    return (functional.silu(gate) * value).to(input.dtype)


@operator()
def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """`input * r1 + rotated * r2`, where the pairs are halves or neighbours."""
    x = input.float()
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        rotated = torch.cat((-second, first), -1)
    elif rotary_mode == "interleave":
        rotated = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        raise Unimplemented(f"`rotary_mode={rotary_mode!r}`")
    return (x * r1.float() + rotated * r2.float()).to(input.dtype)


@operator()
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The even elements and then the odd ones, rotated as halves."""
    return npu_rotary_mul(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin)


@operator(in_place=True)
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


@operator()
def npu_format_cast(
    input: Tensor, acl_format: int, *, customize_dtype: torch.dtype | None = None
) -> Tensor:
    """A format is a physical layout: values and indexing stay as they are."""
    return npu_format_cast_(input.clone(memory_format=torch.contiguous_format), acl_format)


@operator(in_place=True)
def npu_format_cast_(
    input: Tensor, acl_format: int, *, customize_dtype: torch.dtype | None = None
) -> Tensor:
    if not torch.compiler.is_compiling():
        input._npu_format = acl_format
    return input


@operator()
def get_npu_format(input: Tensor) -> int:
    return getattr(input, "_npu_format", _ND)


@operator()
def npu_dtype_cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    if not isinstance(dtype, torch.dtype):
        raise Unimplemented(f"`dtype={dtype!r}`")
    return input.to(dtype)


@operator()
def npu_gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(input, approximate=approximate)


@operator()
def npu_fast_gelu(input: Tensor) -> Tensor:
    return (input.float() * torch.sigmoid(1.702 * input.float())).to(input.dtype)


OPERATORS["fast_gelu"] = npu_fast_gelu


@operator()
def npu_silu(input: Tensor) -> Tensor:
    return functional.silu(input)


@operator(in_place=True)
def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Write `updates` at the places that the last axis of `indices` spells out."""
    if (indices < 0).any():
        raise Unimplemented("negative indices")
    return input.index_put_(indices.long().unbind(-1), updates)


@operator()
def npu_scatter_nd_update(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return npu_scatter_nd_update_(input.clone(), indices, updates)


@operator()
def npu_top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    """`-inf` for all but each row's `k` largest, and of those the fewest whose mass is `p`."""
    ranked, order = logits.sort(dim=-1, stable=True)
    if k is not None:
        least = ranked.gather(-1, (logits.shape[-1] - k.long()[:, None]).clamp(min=0))
        ranked = ranked.masked_fill(ranked < least, -torch.inf)
    if p is not None:
        is_tail = ranked.float().softmax(-1).cumsum(-1) <= 1 - p[:, None]
        is_tail[:, -1] = False
        ranked = ranked.masked_fill(is_tail, -torch.inf)
    return ranked.scatter(-1, order, ranked)
