"""A key that is equal for two Programs only if one can run in place of the other."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import numpy as np

from .program import Buffer, Expect, Print, Program, Site, Statement, Trap, Window, walk
from .scalars import Apply, IndexExpr, Value


def fingerprint(program: Program, with_tiles: bool = True) -> Hashable | None:
    """None for a Program that prints, since it calls functions of its own recording."""
    if any(isinstance(statement, Print) for statement in walk(program.body)):
        return None
    numbers: dict[object, int] = {}

    def key(item: object) -> Hashable:
        if isinstance(item, Value | Buffer | Apply):
            if item in numbers:
                return "again", numbers[item]
            numbers[item] = len(numbers)
        match item:
            case Value():
                return item.shape, item.dtype, item.lo, item.hi
            case Apply():
                return item.op, key(item.args)
            case Buffer():
                return item.name, key(item.shape), item.dtype, item.scope
            case IndexExpr():
                return "sum", item.const, *((key(atom), n) for atom, n in item.terms.items())
            case np.ndarray():
                return item.dtype, item.shape, item.tobytes()
            case Expect() if not isinstance(item, Trap):
                return None  # Only a checked run, which is another Program, reads these.
            case Statement() | Window():
                return type(item).__name__, *(
                    key(getattr(item, f.name)) for f in dataclasses.fields(item)
                )
            case Site() if not with_tiles:
                return item.where
            case tuple():
                return tuple(map(key, item))
        return item

    parts = program.sizes, program.parameters, program.outputs, program.body
    return program.name, bool(program.faults), key(parts)
