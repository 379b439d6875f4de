"""A PyPTO kernel as the chip's compiler sees it: ops on boxes of tensors that live in GM.

Views and reshapes move nothing: the op that uses one reads the box. Nor does `assemble` move an
op's result: the op writes it there.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...tracing.analysis.origins import Origin, Origins
from ...tracing.analysis.sampling import Probe
from ...tracing.ir import program as ir
from ...tracing.ir import scalars
from ...tracing.ir.errors import Location
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import dense_strides
from ...tracing.jaxprs.compat import equations
from .. import fits
from ..chips import Chip
from .jobs import recipe_of

_REDUCING = ("reduce_", "argm", "cum", "sort", "top_k")
_Axes = tuple[int | None, ...] | None


class Layout(NamedTuple):
    """A box of a buffer. `offset` and `strides` are in bytes."""

    buffer: ir.Buffer
    offset: Index
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    valid: tuple[Index, ...]
    itemsize: int
    is_scattered: bool = False

    def reshaped(self, shape: Sequence[int], itemsize: int = 0) -> Layout:
        shape, itemsize = tuple(shape), itemsize or self.itemsize
        if (shape, itemsize) == (self.shape, self.itemsize):
            return self
        long = [
            axis for axis in zip(self.shape, self.strides, self.valid, strict=True) if axis[0] > 1
        ]
        if itemsize != self.itemsize or [axis[0] for axis in long] != [n for n in shape if n > 1]:
            return self._replace(
                shape=shape, strides=_dense(shape, itemsize), valid=shape, itemsize=itemsize
            )
        axes = [long.pop(0) if size > 1 else (size, 0, size) for size in shape]
        strides, valid = tuple(axis[1] for axis in axes), tuple(axis[2] for axis in axes)
        return self._replace(shape=shape, strides=strides, valid=valid)

    def part(self, window: ir.Window, valid: Sequence[Index]) -> Layout:
        whole = self.reshaped(window.frame)
        offset = whole.offset + sum(
            a * s for a, s in zip(window.offsets, whole.strides, strict=True)
        )
        strides, counts = [], []
        for dim, count in zip(window.dims, valid, strict=True):
            # Gathered slices lie apart, at multiples of their axis's pitch.
            is_gathered = bool(window.indices) and not dim.stride
            strides.append(whole.strides[dim.axis] * (3 if is_gathered else dim.stride))
            counts.append(whole.valid[dim.axis] if window.is_whole and count == dim.size else count)
        is_scattered = self.is_scattered or bool(window.indices)
        return Layout(
            self.buffer, offset, window.shape, (*strides,), (*counts,), self.itemsize, is_scattered
        )


def _dense(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(stride * itemsize for stride in dense_strides(shape))


def _whole(buffer: ir.Buffer) -> Layout:
    shape, itemsize = buffer.shape, buffer.dtype.itemsize
    return Layout(buffer, 0, shape, _dense(shape, itemsize), shape, itemsize)


@dataclass(eq=False)
class Port:
    """An op's operand or result.

    `axes` gives, for each of its axes, the op's axis that cuts it, or None where it is stretched.
    With no `axes`, each of the op's tiles takes an equal share of it.
    """

    layout: Layout
    axes: _Axes
    where: Location
    producers: list[TiledOp] = field(default_factory=list)  # Those in the same run.


@dataclass(eq=False)
class TiledOp:
    """Tiles cut `domain`. That of a product is `(*batch, m, n, k)`."""

    name: str
    store: ir.Store
    loops: tuple[ir.For, ...]
    domain: tuple[int, ...]
    extents: tuple[Index, ...]
    inputs: list[Port]
    outputs: list[Port]
    use: fits.VectorUse | fits.CubeUse
    tile: tuple[Any, ...]
    reduced: tuple[int, ...] = ()
    is_copy: bool = False

    @property
    def where(self) -> Location:
        return self.store.site.where

    @property
    def is_cube(self) -> bool:
        return isinstance(self.use, fits.CubeUse)

    @property
    def line(self) -> fits.TileLine | None:
        return self.tile.line if isinstance(self.tile, fits.TileSetting) else None

    def misfits(self, tile: Sequence[Any], chip: Chip) -> Iterator[fits.Misfit]:
        if isinstance(self.use, fits.CubeUse):
            return fits.cube_misfits(self.use, tile, chip) if tile else iter(())
        return iter(()) if self.is_copy else fits.vector_misfits(self.use, tile, chip)

    @property
    def probe(self) -> Probe:
        offsets = (port.layout.offset for port in (*self.inputs, *self.outputs))
        return Probe(self.extents, (), tuple(dict.fromkeys(offsets)))


def _axes(shape: Sequence[int], domain: Sequence[int]) -> _Axes:
    first = len(domain) - len(shape)
    if first < 0 or any(n not in (1, domain[first + k]) for k, n in enumerate(shape)):
        return None
    return tuple(first + k if n == domain[first + k] else None for k, n in enumerate(shape))


def _least(
    domain: Sequence[int], limits: Sequence[tuple[_Axes, Sequence[Index]]]
) -> tuple[Index, ...]:
    """The extents of a domain, given some `axes` and the valid counts along them."""
    found: list[dict[Index, None]] = [{} for _ in domain]
    for axes, counts in limits:
        for axis, count in zip(axes or (), counts, strict=False):
            if axis is not None and count != domain[axis]:
                found[axis][count] = None
    return tuple(
        functools.reduce(scalars.minimum, counts) if counts else size
        for counts, size in zip(found, domain, strict=True)
    )


class OpGraph:
    """`runs` are the stretches of ops that no loop begins or ends in."""

    def __init__(self, program: ir.Program) -> None:
        self.runs: list[list[TiledOp]] = [[]]
        self.uncached: set[str] = set()
        self.lasting = {*program.parameters, *program.outputs}
        self.born_in: dict[ir.Buffer, tuple[ir.For, ...]] = {}
        stores = (s for s in ir.walk(program.body) if isinstance(s, ir.Store))
        self._stores = collections.Counter(store.window.buffer for store in stores)
        self._origins = Origins(ir.walk(program.body))
        self._views: dict[ir.Buffer, Layout] = {}
        self._computed: dict[ir.Compute, TiledOp] = {}
        self._writers: dict[ir.Buffer, list[tuple[TiledOp, Layout]]] = {}
        self._block(program.body, ())
        self.runs = [run for run in self.runs if run]
        self.ops: dict[ir.Statement, TiledOp] = {op.store: op for run in self.runs for op in run}
        self.readers: dict[ir.Buffer, list[tuple[TiledOp, Port]]] = collections.defaultdict(list)
        for op in self.ops.values():
            for port in op.inputs:
                self.readers[port.layout.buffer].append((op, port))

    def _block(self, block: ir.Block, loops: tuple[ir.For, ...]) -> None:
        for statement in block:
            if isinstance(statement, ir.For):
                self._end_run()
                self._block(statement.body, (*loops, statement))
                self._end_run()
            elif isinstance(statement, ir.Store):
                if statement.window.buffer.scope.level is not ir.Level.SCALAR:
                    self._store(statement, loops)
            elif isinstance(statement, ir.Expect) and isinstance(statement.describe, fits.Hint):
                self._hint(statement.describe)
            else:
                for arm in statement.blocks:
                    self._block(arm, loops)

    def _end_run(self) -> None:
        self.runs.append([])
        self._writers = {}

    def _hint(self, hint: fits.Hint) -> None:
        if hint.uncached:
            self.uncached.add(hint.uncached)
        latest = next((op for op in reversed(self.runs[-1]) if op.is_cube), None)
        if hint.cube_tile and latest is not None and not latest.tile and latest.name != "conv":
            latest.tile = hint.cube_tile

    def _layout(self, load: ir.Load) -> Layout:
        buffer = load.window.buffer
        return (self._views.get(buffer) or _whole(buffer)).part(load.window, load.lanes_used)

    def _store(self, store: ir.Store, loops: tuple[ir.For, ...]) -> None:
        window, origin = store.window, self._origins.of(store.value)
        loads = origin.tiles
        working = [s for s in origin.computes if s.role in (ir.Role.OP, ir.Role.FILL)]
        if not math.prod(window.shape):
            return
        target = _whole(window.buffer).part(window, window.valid)
        self.born_in.setdefault(window.buffer, loops)
        source = self._layout(loads[0]) if loads else None
        is_idle_cast = [s.name for s in working] == ["cast"] and all(
            load.window.buffer.dtype == window.buffer.dtype for load in loads
        )
        op = None
        if source is not None and (not working or is_idle_cast or self._only_indexes(working)):
            is_only_store = self._stores[window.buffer] == 1 and store.overwrites_buffer
            if is_only_store and window.buffer not in self.lasting:
                self._views[window.buffer] = source.reshaped(window.buffer.shape, target.itemsize)
                return
            op, working = self._producer_of_all(source), []
        elif working:
            op = self._computed.get(working[0])
        if op is None:
            op = self._op(store, loops, origin, working, target)
            self.runs[-1].append(op)
            self._computed.update(dict.fromkeys(working[:1], op))
        else:
            first = op.outputs[0]
            is_alike = math.prod(first.layout.shape) == math.prod(target.shape)
            layout = target.reshaped(first.layout.shape) if is_alike else target
            op.outputs.append(Port(layout, first.axes if is_alike else None, store.site.where))
        earlier = [] if store.overwrites_buffer else self._writers.get(window.buffer, [])
        self._writers[window.buffer] = [*earlier, (op, target)]

    @staticmethod
    def _only_indexes(working: list[ir.Compute]) -> bool:
        return all(compute.name == "view" for compute in working)

    def _producer_of_all(self, source: Layout) -> TiledOp | None:
        """The op of this run whose whole result the box is."""
        writers = self._writers.get(source.buffer, [])
        is_all = math.prod(source.shape) * source.itemsize == source.buffer.nbytes
        if is_all and len(writers) == 1 and writers[0][1].shape == source.buffer.shape:
            return writers[0][0]
        return None

    def _port(self, layout: Layout, axes: _Axes, where: Location) -> Port:
        def may_overlap(written: Layout) -> bool:
            apart = written.offset - layout.offset
            return not (written.shape == layout.shape and isinstance(apart, int) and apart)

        writers = self._writers.get(layout.buffer, [])
        return Port(layout, axes, where, [op for op, written in writers if may_overlap(written)])

    def _op(
        self,
        store: ir.Store,
        loops: tuple[ir.For, ...],
        origin: Origin,
        working: list[ir.Compute],
        target: Layout,
    ) -> TiledOp:
        if (product := fits.cube_use(store, origin)) is not None:
            return self._product(store, loops, working, target, product)
        name, where = working[0].name if working else "copy", store.site.where
        layouts = [self._layout(load) for load in reversed(origin.tiles)]
        eqns = [eqn for compute in working for eqn in equations(compute.jaxpr.jaxpr)]
        recipe, largest = (
            recipe_of(name),
            max(layouts or [target], key=lambda x: math.prod(x.shape)),
        )
        order = next((e.params["permutation"] for e in eqns if e.primitive.name == "transpose"), ())
        is_transposed = name in ("transpose", "permute") and len(order) == len(largest.shape)
        lead = largest if recipe.reduce or recipe.sort or is_transposed else target
        domain = lead.shape or (1,)
        inputs = [self._port(layout, _axes(layout.shape, domain), where) for layout in layouts]
        output = Port(target, tuple(order) if is_transposed else _axes(target.shape, domain), where)
        limits = [(port.axes, port.layout.valid) for port in (*inputs, output)]
        limits += [(_axes(s.result.shape, domain), s.valid) for s in origin.masks]
        reduced = tuple(
            dict.fromkeys(
                axis
                for eqn in eqns
                if eqn.primitive.name.startswith(_REDUCING)
                and getattr(eqn.invars[0].aval, "shape", ()) == domain
                for axis in _reduced_by(eqn)
            )
        )
        use = fits.VectorUse(name, domain, lead.itemsize, fits.tensors_of(store, origin))
        extents, tile = _least(domain, limits), store.site.tile
        return TiledOp(
            name, store, loops, domain, extents, inputs, [output], use, tile, reduced, not working
        )

    def _product(
        self,
        store: ir.Store,
        loops: tuple[ir.For, ...],
        working: list[ir.Compute],
        target: Layout,
        use: fits.CubeUse,
    ) -> TiledOp:
        where = store.site.where
        compute, eqn = next(
            (compute, eqn)
            for compute in working
            for eqn in equations(compute.jaxpr.jaxpr)
            if eqn.primitive.name in ("dot_general", "conv_general_dilated")
        )
        factors = [self._origins.of(operand) for operand in compute.args[:2]]
        masks = [factor.masks for factor in factors]
        a, b = (
            max(map(self._layout, factor.loads), key=lambda x: math.prod(x.shape))
            for factor in factors
        )
        depths: Sequence[int]
        if eqn.primitive.name == "dot_general":
            depths = [axes[0] for axes in eqn.params["dimension_numbers"][0]]
        else:  # The product of the image's patches, one to a row, and the filters.
            n, k = b.shape[0], math.prod(b.shape[1:])
            m = math.prod(target.shape) // n
            a, b, target = a.reshaped((m, k)), b.reshaped((n, k)), target.reshaped((m, n))
            depths, masks = (1, 1), [[], []]
        rank = len(target.shape)
        domain, limits, inputs = (*target.shape, a.shape[depths[0]]), [], []
        for layout, depth, across, own in zip(
            (a, b), depths, (rank - 2, rank - 1), masks, strict=True
        ):
            batch = [k if layout.shape[k] == domain[k] else None for k in range(rank - 2)]
            axes = (*batch, *((across, rank) if depth == rank - 1 else (rank, across)))
            inputs.append(self._port(layout, axes, where))
            limits += [(axes, layout.valid), *((axes, mask.valid) for mask in own)]
        output = Port(target, tuple(range(rank)), where)
        extents = _least(domain, limits)
        return TiledOp(compute.name, store, loops, domain, extents, inputs, [output], use, ())


def _reduced_by(eqn: Any) -> Sequence[int]:
    last = len(eqn.invars[0].aval.shape) - 1
    if eqn.primitive.name == "reduce_precision":
        return ()
    return eqn.params.get("axes") or [eqn.params.get("axis", eqn.params.get("dimension", last))]
