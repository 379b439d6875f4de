"""Whether PyPTO's tiles suit the chip. Checked runs, `assert_fits` and the estimate all ask here.

The rules are tested as a kernel records, against the Atlas A2, whose buffers are the smallest.
Each breach stays in the Program as an Expect, so a larger chip has only to excuse some of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from ..tracing.analysis.origins import Origin
from ..tracing.analysis.traffic import multiply_adds
from ..tracing.ir.errors import Location
from ..tracing.ir.program import Expect, Program, Store, walk
from ..tracing.ir.scalars import Value
from ..tracing.ir.shapes import round_up
from .chips import A2, BIAS_BYTES, BLOCK_BYTES, FRACTAL_SIDE, SCALE_BYTES, Chip
from .occupancy import Occupancy, cut

MAX_REDUCTION_TILE_BYTES = 64 * 1024
REDUCTIONS = ("sum", "prod", "amax", "amin", "argmax", "argmin")
_CUBE_FIX = "Change pypto.set_cube_tile_shapes."


class TileSetting(tuple[Any, ...]):
    """The sizes of a `set_vec_tile_shapes` line, or the `(m, k, n, split_k)` of a cube one."""

    where: Location

    @classmethod
    def at(cls, where: Location, sizes: Sequence[Any]) -> Self:
        setting = cls(sizes)
        setting.where = where
        return setting

    @property
    def is_cube(self) -> bool:
        return isinstance(self[0], tuple)

    @property
    def line(self) -> TileLine:
        return TileLine(self.where, 0 if self.is_cube else len(self))


class TileLine(NamedTuple):
    """A line that sets tiles of one rank. The cube's have rank 0."""

    where: Location
    rank: int

    def spelt(self, sizes: Sequence[Any]) -> str:
        if self.rank:
            return f"pypto.set_vec_tile_shapes({', '.join(map(str, sizes))})"
        m, k, n, splits = sizes
        lists = ", ".join(str(list(axis)) for axis in (m, k[:2] if k[1] == k[2] else k, n))
        return f"pypto.set_cube_tile_shapes({lists}{', enable_split_k=True' * splits})"


@dataclass(frozen=True)
class Misfit:
    """A broken rule. If it is about space, `nbytes` are wanted of `memory`."""

    cause: str
    fix: str
    memory: str = ""
    nbytes: int = 0
    where: Location = Location("", 0)

    def __call__(self) -> tuple[str, str]:
        return self.cause, self.fix

    def __str__(self) -> str:
        return f"{self.cause}\n{self.where.quote()}\n{self.fix}"


@dataclass(frozen=True)
class Hint:
    """What an Expect that always holds tells the estimate of the statements before it."""

    cube_tile: tuple[Any, ...] = ()
    uncached: str = ""  # The name of an argument that bypasses the L2 cache.

    def __call__(self) -> tuple[str, str]:
        return "", ""


class VectorUse(NamedTuple):
    """A vector op. `shape` and `itemsize` are of the tensor whose rank the tile must have."""

    name: str
    shape: tuple[int, ...]
    itemsize: int
    tensors: tuple[tuple[tuple[int, ...], int], ...]  # The shape and itemsize of each in and out.


class CubeUse(NamedTuple):
    itemsize: int
    is_result_wide: bool  # FP32 or INT32.
    has_bias: bool = False
    has_scales: bool = False
    has_extras: bool = False  # Either of those, a scale or a ReLU.


def tensors_of(store: Store, origin: Origin) -> tuple[tuple[tuple[int, ...], int], ...]:
    """What the op that ends in `store` holds in the UB."""
    loads, computes = [load.window for load in origin.tiles], origin.computes
    if computes and computes[0].name == "concat":  # It copies one input at a time.
        loads = sorted(loads, key=lambda window: math.prod(window.shape))[-1:]
    held = {
        (w.buffer, w.offsets): (w.shape, w.buffer.dtype.itemsize) for w in (store.window, *loads)
    }
    others = [value for s in computes[:1] for value in s.results if value is not store.value]
    return (*held.values(), *((value.shape, value.dtype.itemsize) for value in others))


def cube_use(store: Store, origin: Origin) -> CubeUse | None:
    """The product that ends in `store`, if there is one."""
    computes = origin.computes
    product = next((s for s in computes if multiply_adds(s)), None)
    if product is None:
        return None
    # Scaled matrices are widened before their product, but reach the cube as they are stored.
    loads = [load.window for load in origin.loads]
    itemsize = max(loads, key=lambda window: math.prod(window.shape)).buffer.dtype.itemsize
    is_wide = store.window.buffer.dtype.itemsize == 4
    if computes[0] is product:
        return CubeUse(itemsize, is_wide)
    rows = [x for x in computes[0].args[1:] if isinstance(x, Value) and x.shape]
    scales = [row for row in rows if row.dtype.itemsize == 8]
    has_extras = is_wide or len(computes[0].args) > 1
    return CubeUse(itemsize, is_wide, len(rows) > len(scales), bool(scales), has_extras)


def vector_misfits(use: VectorUse, tile: Sequence[int], chip: Chip = A2) -> Iterator[Misfit]:
    """With no tile, an op takes its whole tensors."""
    if len(tile) > len(use.shape) and (use.name == "cast" or math.prod(use.shape) == 1):
        return  # Published kernels do this. Which of the sizes then count is not documented.
    is_cut = len(tile) == len(use.shape) and tile[-1] < use.shape[-1]
    if is_cut and tile[-1] * use.itemsize % BLOCK_BYTES:
        yield Misfit(
            f"On Ascend, the TileShape {list(tile)} must end in a multiple of {BLOCK_BYTES} bytes.",
            f"For this dtype, make its last size a multiple of {BLOCK_BYTES // use.itemsize}.",
        )
    own = math.prod(cut(use.shape, tile)) * use.itemsize
    total = sum(_tile_lanes(use, shape, tile) * itemsize for shape, itemsize in use.tensors)
    if total > chip.ub:
        cause = (
            f"On Ascend, an op's input and output tiles share the UB. These take {total} bytes, "
            f"which is over the limit of {chip.ub}."
        )
        yield Misfit(cause, "Use smaller tiles.", "UB", total)
    if use.name in REDUCTIONS and own > MAX_REDUCTION_TILE_BYTES:
        yield Misfit(
            f"On Ascend, a reduction's tile of {own} bytes is over the limit of "
            f"{MAX_REDUCTION_TILE_BYTES}.",
            "Use smaller tiles.",
        )


def _tile_lanes(use: VectorUse, shape: tuple[int, ...], tile: Sequence[int]) -> int:
    lanes = math.prod(cut(use.shape, tile))
    is_rearranged = math.prod(shape) == math.prod(use.shape)
    return lanes if is_rearranged else min(math.prod(cut(shape, tile)), lanes)


def cube_bytes(tile: Sequence[Any], itemsize: int) -> dict[str, int]:
    """What one copy of each block takes."""
    unit = BLOCK_BYTES if itemsize == 1 else FRACTAL_SIDE
    m, k, n = ([round_up(size, unit) for size in axis] for axis in tile[:3])
    return {
        "L0A": m[0] * k[0] * itemsize,
        "L0B": k[0] * n[0] * itemsize,
        "L0C": m[0] * n[0] * 4,
        "L1": (m[1] * k[1] + k[2] * n[1]) * itemsize,
    }


def cube_misfits(use: CubeUse, tile: Sequence[Any], chip: Chip = A2) -> Iterator[Misfit]:
    *axes, splits = tile
    unit = max(BLOCK_BYTES // use.itemsize, FRACTAL_SIDE)
    for name, (inner, *outer) in zip("mkn", axes, strict=True):
        if any(size % inner for size in outer):
            cause = f"On Ascend, the L1 tile of {name} must be a multiple of its L0 tile, {inner}."
            yield Misfit(cause, _CUBE_FIX)
        if name != "m" and inner % unit:
            cause = (
                f"On Ascend, the L0 tile of {name} must be a multiple of {unit * use.itemsize} "
                f"bytes, or {unit} elements of this dtype."
            )
            yield Misfit(cause, _CUBE_FIX)
    for memory, size in cube_bytes(tile, use.itemsize).items():
        if size > (room := chip.capacity(memory)):
            cause = f"On Ascend, these cube tiles take {size} bytes of {memory}, which has {room}."
            yield Misfit(cause, _CUBE_FIX, memory, size)
    for what, most in (
        ("a bias" * use.has_bias, BIAS_BYTES // 4),
        ("a scale_tensor" * use.has_scales, SCALE_BYTES // 8),
    ):
        if what and axes[2][0] > most:
            yield Misfit(f"On Ascend, with {what} the L0 tile of n is at most {most}.", _CUBE_FIX)
    if splits and not use.is_result_wide:
        cause = "On Ascend, a product with enable_split_k must give DT_FP32 or DT_INT32."
        yield Misfit(cause, "Change `out_dtype` and cast afterwards, or do not split k.")
    if splits and use.has_extras:
        cause = "On Ascend, a product with enable_split_k takes no bias, scale or ReLU."
        yield Misfit(cause, "Apply them with vector ops, or do not split k.")


def untiled_misfits(nbytes: int) -> Iterator[Misfit]:
    """A product with no tile shapes takes its whole first operand."""
    if nbytes > A2.l0ab:
        cause = f"On Ascend, this whole matrix takes {nbytes} bytes of L0A, which has {A2.l0ab}."
        yield Misfit(cause, "Call pypto.set_cube_tile_shapes first.", "L0A", nbytes)


def recorded_misfits(program: Program) -> list[Misfit]:
    return [
        replace(statement.describe, where=statement.site.where)
        for statement in walk(program.body)
        if isinstance(statement, Expect) and isinstance(statement.describe, Misfit)
    ]


def misfits_of(program: Program, memories: Sequence[Occupancy], chip: Chip) -> list[Misfit]:
    """All that keeps a call off `chip`. `memories` are those in which it declares tensors."""
    found = recorded_misfits(program)
    for memory in memories:
        levels = memory.levels()
        where = memory.lines[levels.index(max(levels))]
        found.append(Misfit("", "Use smaller tensors.", memory.memory, memory.peak, where))
    # Of the ops on one line that overflow a memory, the largest speaks for all.
    worst = {(m.where, m.memory or m.cause): m for m in sorted(found, key=lambda m: m.nbytes)}
    return [
        replace(misfit, cause=_too_large(misfit, chip)) if misfit.memory else misfit
        for misfit in found
        if misfit is worst[misfit.where, misfit.memory or misfit.cause]
        if not misfit.memory or misfit.nbytes > chip.capacity(misfit.memory)
    ]


def _too_large(misfit: Misfit, chip: Chip) -> str:
    room = chip.capacity(misfit.memory)
    return f"This needs {misfit.nbytes} bytes of {misfit.memory}, which has {room}."
