"""In a loop, `total + a @ b` starts the tensor cores' sum from `total`, to save its registers."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ....tracing.ir import program as ir
from ....tracing.ir.scalars import Value


@dataclass(frozen=True, eq=False)
class Accumulation(ir.Compute):
    """The jaxpr is a product of all arguments but the last, which is added to it."""


def accumulations(program: ir.Program) -> set[Value]:
    """The 32-bit results of tensor-core products, in loops, that only one statement reads."""
    uses = ir.use_counts(program.body)
    looped = (s for loop in ir.walk(program.body) if isinstance(loop, ir.For) for s in loop.body)
    return {
        s.results[0]
        for s in looped
        if isinstance(s, ir.Compute) and _primitives(s) == ["dot_general"]
        if s.jaxpr.in_avals[0].dtype.itemsize < s.results[0].dtype.itemsize == 4
        if uses[s.results[0]] == 1
    }


def with_accumulations(block: ir.Block, products: Collection[Value]) -> ir.Block:
    """Each of the products that is added to a tile, merged into that addition."""
    done: list[ir.Statement] = []
    waiting: dict[ir.Operand, ir.Compute] = {}
    for s in block:
        if not isinstance(s, ir.Load | ir.Store | ir.Mask | ir.Compute):
            waiting.clear()  # A copy may overwrite the factors in shared memory.
        elif isinstance(s, ir.Compute) and s.results[0] in products:
            waiting[s.results[0]] = s
        elif isinstance(s, ir.Compute) and _adds_tiles(s):
            addend, term = sorted(s.args, key=waiting.__contains__)
            if product := waiting.get(term):
                done.remove(product)
                args = (*product.args, addend)
                s = Accumulation(product.site, s.results, product.name, product.jaxpr, args)
        done.append(s)
    return tuple(done)


def _primitives(compute: ir.Compute) -> list[str]:
    return [eqn.primitive.name for eqn in compute.jaxpr.eqns]


def _adds_tiles(s: ir.Compute) -> bool:
    alike = [isinstance(x, Value) and x.shape == s.results[0].shape for x in s.args]
    return _primitives(s) == ["add"] and alike == [True, True] and s.args[0] is not s.args[1]
