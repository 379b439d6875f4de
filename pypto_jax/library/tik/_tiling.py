"""What the operators share: splitting work among cores, and ending a row exactly."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import tik
from ...tik._record.expr import Whole
from ...tracing.ir.errors import KernelValueError

MAX_REPEATS = 255


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise KernelValueError(f"This operator needs {rule}.")


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def per_block(dtype: str) -> int:
    return 32 // np.dtype(dtype).itemsize


def largest_tile(size: int, most: int) -> int:
    """The largest multiple of 16, up to `most`, that divides `size`."""
    return next(tile for tile in range(most, 0, -16) if size % tile == 0)


@contextlib.contextmanager
def each_on_some_core(t: tik.Tik, count: int, is_shared: bool = True) -> Iterator[Any]:
    """Loop over `range(count)`, giving each core a run of it."""
    per_core = ceil_div(count, int(tik.get_soc_spec("CORE_NUM")) if is_shared else 1)
    cores = ceil_div(count, per_core)
    with t.for_range(0, cores, name="core", block_num=cores) as core:
        mine = t.Scalar("int32", name="mine")
        t.scalar_min(mine, per_core, count - core * per_core)
        with t.for_range(0, mine) as i:
            yield core * per_core + i


def load_row(t: tik.Tik, dst: tik.Tensor, src: tik.Tensor, at: Whole, count: int) -> None:
    """Move `count` elements from `src[at]`.

    A ragged tail steps back to end with the row. Where a block may not fit before that end, the
    move reads on past it instead.
    """
    block = per_block(src.dtype)
    whole, rest = divmod(count, block)
    steps_back = rest > 0 and count + (at if isinstance(at, int) else 0) > block
    if burst := whole if steps_back else ceil_div(count, block):
        t.data_move(dst, src[at], 0, 1, burst, 0, 0)
    if steps_back:
        with t.new_stmt_scope():
            tail = t.Tensor(src.dtype, (block,), name="tail", scope=tik.scope_ubuf)
            t.data_move(tail, src[at + count - block], 0, 1, 1, 0, 0)
            with t.for_range(0, rest) as j:
                dst[whole * block + j].set_as(tail[block - rest + j])


def store_row(t: tik.Tik, dst: tik.Tensor, at: Whole, src: tik.Tensor, count: int) -> None:
    """Move `count` elements to `dst[at]`.

    A ragged tail steps back to end with the row. A row under a block long spills into the next
    rows instead, so those must be written in order, by one core.
    """
    block = per_block(dst.dtype)
    t.data_move(dst[at], src, 0, 1, max(count // block, 1), 0, 0)
    if count > block and count % block:
        with t.new_stmt_scope():
            tail = t.Tensor(dst.dtype, (block,), name="tail", scope=tik.scope_ubuf)
            with t.for_range(0, block) as j:
                tail[j].set_as(src[count - block + j])
            t.data_move(dst[at + count - block], tail, 0, 1, 1, 0, 0)
