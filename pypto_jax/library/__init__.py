"""Kernels written in PyPTO: examples, benchmarks and starting points.

Each takes its inputs, then the outputs that it writes, then its options and tile sizes. Any size
will do, whether or not tiles divide it. 16-bit inputs are computed on in FP32.
"""

from .activations import gelu, swiglu
from .attention import flash_attention, paged_decode_attention
from .decoding import cached_attention
from .normalisation import layer_norm, rms_norm, softmax
from .products import matmul, quantised_matmul
from .rotary import rope
from .routing import route_experts
from .tokens import cross_entropy, embed, likeliest
from .updates import axpy

__all__ = [
    "axpy",
    "cached_attention",
    "cross_entropy",
    "embed",
    "flash_attention",
    "gelu",
    "layer_norm",
    "likeliest",
    "matmul",
    "paged_decode_attention",
    "quantised_matmul",
    "rms_norm",
    "rope",
    "route_experts",
    "softmax",
    "swiglu",
]
