"""Tile a deep matrix product along its depth, in slices that fit on the chip.

c = a @ b    becomes    for k: c += a[:, 64 * k :][:, :64] @ b[64 * k :][:64]
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...tracing.ir import program as ir
from ...tracing.ir import scalars
from ...tracing.ir.scalars import Value
from ...tracing.ir.shapes import replaced
from ...tracing.passes.builder import BlockBuilder
from ...tracing.passes.sums import summed_axes, with_longer_sum

Factors = list[tuple[ir.Load, int]]


def products(program: ir.Program) -> dict[ir.Compute, Factors]:
    """The 32-bit products of matrices straight from memory, with each one's depth axis."""
    uses = ir.use_counts(program.body)
    loads = {
        s.result: s
        for s in program.body
        if isinstance(s, ir.Load) and uses[s.result] == 1 and not s.window.indices
        if s.window.buffer not in program.outputs and s.window.buffer in program.parameters
    }
    found = {}
    for s in program.body:
        if isinstance(s, ir.Compute) and len(s.args) == 2 and s.results[0].dtype.itemsize == 4:
            factors = [loads[x] for x in s.args if isinstance(x, Value) and x in loads]
            if len(factors) == 2 and (axes := summed_axes(s.jaxpr)):
                found[s] = list(zip(factors, axes, strict=True))
    return found


def with_depth_loops(program: ir.Program, depth: int) -> ir.Program:
    deep = {s: f for s, f in products(program).items() if f[0][0].result.shape[f[0][1]] > depth}
    moved = {load for factors in deep.values() for load, _ in factors}
    body: list[ir.Statement] = []
    for statement in program.body:
        if isinstance(statement, ir.Compute) and statement in deep:
            body += _looped(statement, deep[statement], depth)
        elif statement not in moved:
            body.append(statement)
    return replace(program, body=tuple(body))


def _added(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a + b


def _looped(product: ir.Compute, factors: Factors, depth: int) -> list[ir.Statement]:
    (result,) = product.results
    total = ir.Window.whole(ir.Buffer("", result.shape, result.dtype, ir.TEMPORARY))
    length = factors[0][0].result.shape[factors[0][1]]
    index = Value((), np.int32, (0, (length - 1) // depth), "k")
    start = scalars.symbol(index) * depth
    body, slices = BlockBuilder(product.site), []
    for load, axis in factors:
        window, dim = load.window, load.window.dims[axis]
        valid = scalars.clamp(dim.valid - start, 0, depth)
        offsets = replaced(window.offsets, dim.axis, window.offsets[dim.axis] + start * dim.stride)
        dims = replaced(window.dims, axis, dim._replace(size=depth, valid=valid))
        lanes = body.load(replace(window, offsets=offsets, dims=dims))
        slices.append(body.mask(lanes, replaced(lanes.shape, axis, valid), 0))
    part = Value(result.shape, result.dtype)
    jaxpr = with_longer_sum(product.jaxpr, [axis for _, axis in factors], depth)
    body.emit(replace(product, results=(part,), jaxpr=jaxpr, args=tuple(slices)))
    body.store(total, body.compute("add", _added, body.load(total), part))
    loop = ir.For(product.site, index, index.hi + 1, tuple(body.statements))
    return [loop, ir.Load(product.site, result, total)]
