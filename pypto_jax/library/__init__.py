"""Kernels written in PyPTO: examples, benchmarks and starting points.

Each takes its inputs, then the outputs that it writes, then its options and tile sizes. Any size
will do, whether or not tiles divide it. 16-bit inputs are computed on in FP32.
"""

from .activations import gelu, swiglu
from .attention import flash_attention, prefill_attention
from .decoding import cached_attention
from .normalisation import add_rms_norm_quantise, layer_norm, rms_norm, softmax
from .paging import paged_decode_attention, write_cache
from .products import grouped_matmul, matmul, quantised_matmul
from .recurrences import gated_delta_rule
from .rotary import rope
from .routing import route_experts
from .tokens import cross_entropy, embed, likeliest
from .updates import axpy

__all__ = [
    "add_rms_norm_quantise",
    "axpy",
    "cached_attention",
    "cross_entropy",
    "embed",
    "flash_attention",
    "gated_delta_rule",
    "gelu",
    "grouped_matmul",
    "layer_norm",
    "likeliest",
    "matmul",
    "paged_decode_attention",
    "prefill_attention",
    "quantised_matmul",
    "rms_norm",
    "rope",
    "route_experts",
    "softmax",
    "swiglu",
    "write_cache",
]
