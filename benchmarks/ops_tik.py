"""For each family of TIK instructions, a kernel that streams tiles through one of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pypto_jax import Kernel, tik
from pypto_jax.library.tik._tiling import each_on_some_core

from .ops_rivals import Function, Row, T, between

TILE = 8192
REPEATS = TILE // 128  # Of float16.
ROWS: list[Row] = []
# These families move or compute no tensor.
UNTIMED = ("Scalars", "Printing and ordering")


def _streaming(
    body: Callable[..., Any], size: int, dtype: str, scope: Any, inputs: Sequence[torch.Tensor]
) -> Kernel:
    """`body(t, dst, *sources)` turns a row of each input into `size` elements of `dtype`."""
    t, count = tik.Tik(), len(inputs[0])

    def declared(name: str, dtype: str, length: int) -> tuple[tik.Tensor, int]:
        tensor = t.Tensor(dtype, (count, length), name=name, scope=tik.scope_gm)
        return tensor, length * np.dtype(dtype).itemsize // 32

    kinds = [(str(x.dtype).removeprefix("torch."), x.shape[1]) for x in inputs]
    sources = [declared(f"x{k}", *kind) for k, kind in enumerate(kinds)]
    y, burst = declared("y", dtype, size)
    with each_on_some_core(t, count) as row:
        tiles = [t.Tensor(x.dtype, x.shape[1:], scope, f"{x.name}_ub") for x, _ in sources]
        for tile, (x, blocks) in zip(tiles, sources, strict=True):
            t.data_move(tile, x[row, 0], 0, 1, blocks, 0, 0)
        body(t, dst := t.Tensor(dtype, (size,), name="dst", scope=tik.scope_ubuf), *tiles)
        t.data_move(y[row, 0], dst, 0, 1, burst, 0, 0)
    return t.BuildCCE("single", inputs=[x for x, _ in sources], outputs=[y])


def rival(
    name: str,
    body: Callable[..., Any],
    theirs: Function,
    *tensors: T,
    size: int = TILE,
    dtype: str = "float16",
    result: str = "",
    scope: Any = tik.scope_ubuf,
) -> None:
    build = functools.partial(_streaming, body, size, result or dtype, scope)
    ROWS.append(Row(name, "(TIK)", dtype, tensors, build, theirs, is_tik=True))


def _copied(view: Function) -> Function:
    def form(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        seen = view(x)
        return (seen.contiguous() if out is None else out.view(seen.shape).copy_(seen)).flatten(1)

    return form


def _compare_and_select(t: tik.Tik, dst: Any, a: Any, b: Any) -> None:
    bits = t.Tensor("uint16", (TILE // 16,), name="bits", scope=tik.scope_ubuf)
    t.vec_cmpv_gt(bits, a, b, REPEATS, 8, 8)
    t.vec_sel(128, 2, dst, bits, a, b, REPEATS, 8, 8, 8)


def _total(t: tik.Tik, dst: Any, x: Any) -> None:
    work = t.Tensor("float16", (256,), name="work", scope=tik.scope_ubuf)
    t.vec_dup(16, dst, 0, 1, 1)
    t.vec_reduce_add(128, dst, x, work, REPEATS, 8)


def _product(t: tik.Tik, dst: Any, a: Any, b: Any) -> None:
    sums = t.Tensor("float32", (4096,), name="sums", scope=tik.scope_cbuf_out)
    t.matmul(sums, a, b, 64, 128, 64)
    t.fixpipe(dst, sums, 4, 128, 0, 0)


def _product_of_fractals(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b = (x.view(-1, 8, 64, 16).transpose(1, 2).flatten(2).float() for x in (a, b))
    return (a @ b.mT).view(-1, 64, 4, 16).transpose(1, 2).flatten(1)


def _patches(x: torch.Tensor) -> torch.Tensor:
    """Of a 16×32 image of 16 channels, the fractals of the first row's 16 windows of 4×4."""
    windows = x.view(-1, 16, 32, 16)[:, :4].unfold(2, 4, 1)[:, :, :16]
    return windows.permute(0, 1, 4, 2, 3)


def _by_score(count: int) -> Function:
    def form(x: torch.Tensor) -> torch.Tensor:
        boxes = x.view(-1, count, 8)
        order = boxes[..., 4].argsort(dim=1, descending=True, stable=True)
        return boxes.gather(1, order[..., None].expand_as(boxes)).view(x.shape)

    return form


def _descending(shape: Sequence[int], sizes: dict[str, int]) -> torch.Tensor:
    lists = between(-4, 4)(shape, sizes).view(-1, TILE // 32, 8)
    return lists.sort(1, descending=True).values.view(*shape)


def _blocks(x: tik.Tensor, count: int) -> list[tik.Tensor]:
    return [x[16 * k] for k in range(count)]


X, POSITIVE, ALL = T(("t", TILE)), T(("t", TILE), between(1, 9)), (REPEATS, 8, 8)
rival(
    "data_move", lambda t, y, x: t.data_move(y, x, 0, 1, TILE // 16, 0, 0), _copied(lambda x: x), X
)
for dtype, lanes in (("float16", 128), ("float32", 64)):
    every = TILE // lanes, 8, 8
    for name, form, operands in (
        ("vec_add", torch.add, (X, X)),
        ("vec_max", torch.maximum, (X, X)),
        ("vec_exp", torch.exp, (X,)),
        ("vec_ln", torch.log, (POSITIVE,)),
        ("vec_rec", torch.reciprocal, (POSITIVE,)),
    ):
        rival(
            name,
            lambda t, *xs, name=name, lanes=lanes, every=every: getattr(t, name)(
                lanes, *xs, *every, *[8] * (len(xs) - 2)
            ),
            form,
            *operands,
            dtype=dtype,
        )
rival(
    "vec_sel", _compare_and_select, lambda a, b, out=None: torch.where(a > b, a, b, out=out), X, X
)
rival(
    "vec_conv",
    lambda t, y, x: t.vec_conv(64, "", y, x, TILE // 64, 4, 8),
    lambda x, out=None: x.half() if out is None else out.copy_(x),
    X,
    dtype="float32",
    result="float16",
)
rival(
    "vconv",
    lambda t, y, x: t.vconv(64, "round", y, x, TILE // 64, 1, 1, 8, 4),
    lambda x: x.round().int(),
    X,
    result="int32",
)
rival(
    "vcadd",
    lambda t, y, x: t.vcadd(128, y, x, REPEATS, 1, 1, 8),
    lambda x, out=None: torch.sum(x.view(len(x), -1, 128), 2, out=out),
    X,
    size=REPEATS,
)
rival(
    "vcgmax",
    lambda t, y, x: t.vcgmax(128, y, x, REPEATS, 1, 1, 8),
    lambda x, out=None: torch.amax(x.view(len(x), -1, 16), 2, out=out),
    X,
    size=TILE // 16,
)
rival(
    "vec_reduce_add",
    _total,
    lambda x: torch.nn.functional.pad(x.sum(1, keepdim=True), (0, 15)),
    X,
    size=16,
)
rival(
    "vgather",
    lambda t, y, x, at: t.vgather(128, y, x, at, REPEATS, 8),
    lambda x, at, out=None: torch.gather(x, 1, at >> 1, out=out),
    *(X, T(X.axes, lambda *where: between(0, TILE - 1)(*where).long() * 2, "index")),
)
rival(
    "vreduce",
    lambda t, y, x: t.vreduce(128, y, x, 1, REPEATS, 1, 8, 0),
    _copied(lambda x: x[:, ::2]),
    X,
    size=TILE // 2,
)
SQUARES = _copied(lambda x: x.view(len(x), -1, 16, 16).mT)
rival("vec_trans", lambda t, y, x: t.vec_trans(y, x, TILE // 256, 1, 1), SQUARES, X)
rival(
    "vnchwconv",
    lambda t, y, x: t.vnchwconv(False, False, _blocks(y, 16), _blocks(x, 16), TILE // 256, 16, 16),
    SQUARES,
    X,
)
rival(
    "scatter_vadd",
    lambda t, *xs: t.scatter_vadd(128, *(_blocks(x, 8) for x in xs), *ALL, 8),
    torch.add,
    *(X, X),
)
rival("h_mul", lambda t, *xs: t.h_mul(*xs), torch.mul, X, X)
rival(
    "matmul",
    _product,
    _product_of_fractals,
    *(X, X),
    size=4096,
    result="float32",
    scope=tik.scope_cbuf,
)
rival(
    "load3dv1",
    lambda t, y, x: t.load3dv1(y, x, [0] * 4, 16, 32, 0, 0, 0, 0, 0, 1, 1, 4, 4, 1, 1, 1, 0, 16),
    _copied(_patches),
    X,
    size=4096,
    scope=tik.scope_cbuf,
)
rival("vrpsort16", lambda t, y, x: t.vrpsort16(y, x, REPEATS), _by_score(16), X)
rival(
    "vmrgsort4",
    lambda t, y, x: t.vmrgsort4(y, [x[k * TILE // 4] for k in range(4)], [256] * 4, False, 15),
    _by_score(TILE // 8),
    T(X.axes, _descending),
)
rival(
    "vextract",
    lambda t, y, x: t.vextract(y, x, REPEATS, 4),
    _copied(lambda x: x[:, 4::8]),
    X,
    size=TILE // 8,
)
