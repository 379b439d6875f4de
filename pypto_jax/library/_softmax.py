"""What the attention kernels share: a softmax that never holds more than one tile of scores."""

from __future__ import annotations

import numpy as np

import pypto_jax as pypto
from pypto_jax import Tensor
from pypto_jax.tracing.ir.errors import KernelValueError


class RunningSoftmax:
    """A weighted sum of values, to which tiles of scores are added one at a time."""

    def __init__(self, rows: list[int], width: int) -> None:
        # Not -inf: a first tile that is wholly masked would then give exp(-inf + inf).
        self.peak = pypto.full([*rows, 1], float(np.finfo(np.float32).min), pypto.DT_FP32)
        self.total = pypto.zeros(*rows, 1)
        self.weighted = pypto.zeros(*rows, width)

    def add(self, scores: Tensor, values: Tensor) -> None:
        peak = pypto.maximum(self.peak, pypto.amax(scores, -1, keepdim=True))
        decay, weights = pypto.exp(self.peak - peak), pypto.exp(scores - peak)
        update = pypto.matmul(pypto.cast(weights, values.dtype), values, pypto.DT_FP32)
        self.total[:] = self.total * decay + pypto.sum(weights, -1, keepdim=True)
        self.weighted[:] = self.weighted * decay + update
        self.peak[:] = peak

    def result(self) -> Tensor:
        return self.weighted / self.total


def heads_per_key(heads: int, kv_heads: int) -> int:
    if not kv_heads or heads % kv_heads:
        raise KernelValueError(
            f"{heads} query heads cannot share {kv_heads} key heads evenly.",
            "Use a number of key heads that divides the number of query heads.",
        )
    return heads // kv_heads
