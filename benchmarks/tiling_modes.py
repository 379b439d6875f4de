"""A TIK operator in the style of published ones for dynamic shapes: a host computes tiling data,
and the kernel branches on it to one of dozens of modes, each with its own loops and tails."""

from __future__ import annotations

from typing import Any

import numpy as np

from pypto_jax import Kernel, tik

CAPACITY, CORES, BLOCK = 2**16, 8, 8
_FIELDS = ("mode", "cores", "per_core", "rows", "columns", "top", "bottom", "left", "right")


class _Pad:
    """Pads a matrix of fp32 with zeros. A mode is a size of chunk."""

    def __init__(self) -> None:
        self.t: Any = tik.Tik()
        self.x, self.y = (self.t.Tensor("float32", (CAPACITY,), tik.scope_gm, n) for n in "xy")
        self.tiling = self.t.Tensor("int64", (12,), tik.scope_gm, "tiling")

    def build(self, modes: int) -> Kernel:
        t = self.t
        with t.for_range(0, CORES, block_num=CORES) as core:
            held = t.Tensor("int64", (12,), tik.scope_ubuf, "held")
            t.data_move(held, self.tiling, 0, 1, 3, 0, 0)
            self.n = {name: t.Scalar("int64", name, held[k]) for k, name in enumerate(_FIELDS)}
            with t.if_scope(core < self.n["cores"]):
                for mode in range(modes):
                    with t.if_scope(self.n["mode"] == mode), t.new_stmt_scope():
                        self._mode(core, chunk=64 * (mode + 1))
        return t.BuildCCE("pad", [self.x, self.tiling], [self.y])

    def _mode(self, core: Any, chunk: int) -> None:
        t, n = self.t, self.n
        ping, pong, zeros = (t.Tensor("float32", (chunk,), tik.scope_ubuf, f"ub{k}") for k in "abc")
        t.vec_dup(64, zeros, 0, chunk // 64, 8)
        width, height = n["left"] + n["columns"] + n["right"], n["top"] + n["rows"] + n["bottom"]
        count = t.Scalar("int64", "count", n["per_core"])
        with t.if_scope(core == n["cores"] - 1):
            count.set_as(height - core * n["per_core"])
        with t.for_range(0, count) as i:
            row = t.Scalar("int64", "row", core * n["per_core"] + i)
            with t.if_scope(tik.any(row < n["top"], row >= n["top"] + n["rows"])):
                self._span(row * width, width, [zeros])
            with t.else_scope():
                with t.if_scope(n["left"] > 0):
                    self._span(row * width, n["left"], [zeros])
                source = (row - n["top"]) * n["columns"]
                self._span(row * width + n["left"], n["columns"], [ping, pong], source)
                with t.if_scope(n["right"] > 0):
                    self._span((row + 1) * width - n["right"], n["right"], [zeros])

    def _span(self, target: Any, length: Any, buffers: list[Any], source: Any = None) -> None:
        """Write `length` elements, which are at least a block. A ragged tail steps back."""
        t, chunk = self.t, buffers[0].size

        def move(buffer: Any, at: Any, blocks: Any) -> None:
            if source is not None:
                t.data_move(buffer, self.x[source + at], 0, 1, blocks, 0, 0)
            t.data_move(self.y[target + at], buffer, 0, 1, blocks, 0, 0)

        chunks, rest = (t.Scalar("int64", init_value=n) for n in (length // chunk, length % chunk))
        with t.for_range(0, chunks) as k:
            for turn, buffer in enumerate(buffers):
                with t.if_scope(k % len(buffers) == turn):
                    move(buffer, k * chunk, chunk // BLOCK)
        with t.if_scope(rest > 0):
            with t.if_scope(rest >= BLOCK):
                move(buffers[0], chunks * chunk, rest // BLOCK)
            with t.if_scope(rest % BLOCK > 0):
                move(buffers[0], length - BLOCK, 1)


def pad(modes: int) -> Kernel:
    """`kernel(x, tiling)`, for what `arguments` gives."""
    return _Pad().build(modes)


def arguments(x: np.ndarray, widths: Any, mode: int) -> tuple[np.ndarray, np.ndarray]:
    """`widths` are as for `np.pad`. Those of the columns are 0 or at least a block."""
    height = len(x) + sum(widths[0])
    per_core = -(-height // CORES)
    fields = [mode, -(-height // per_core), per_core, *x.shape, *widths[0], *widths[1], 0, 0, 0]
    return np.resize(x, CAPACITY), np.array(fields, np.int64)
