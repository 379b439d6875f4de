"""Store-to-load forwarding, with constant folding and value numbering.

A load of what earlier stores wrote becomes their value, which leaves scratch buffers dead:

    t[0:8] = a; b = t[0:8] + 1    becomes    t[0:8] = a; b = a + 1
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from ..analysis.overlap import Box, hull, is_box
from ..ir import scalars
from ..ir.effects import writes
from ..ir.program import (
    Block,
    Buffer,
    Compute,
    Declare,
    Expect,
    For,
    If,
    Load,
    Mask,
    Operand,
    Role,
    Statement,
    Store,
    Window,
    has_role,
)
from ..ir.rewriting import fresh
from ..ir.scalars import INT32_MAX, Index, IndexExpr, Value
from ..replay.rounding import round_to, widen
from .builder import BlockBuilder
from .pieces import MAX_PIECES, ZEROS, Piece, Pieces, Resolver, after_store

# Past this depth a forwarded scalar stays in its register.
_MAX_FORWARDED_DEPTH = 12
# A loop's body is rewritten again whenever a guess at its registers fails. Nested loops multiply
# those retries, so a Program gets only this many.
_MAX_RETRIES = 64


class Forwarder(BlockBuilder):
    """Rewrites a block into one with fresh Values, so it also serves to copy blocks.

    Buffers in `zeroed` are known to start as zeros. Without `through_memory`, loads stay,
    or with `through_registers` all but those of scalars.
    """

    def __init__(
        self,
        through_memory: bool,
        keeps_optional: bool,
        zeroed: Iterable[Buffer] = (),
        through_registers: bool = False,
        most_joins: int = MAX_PIECES,
    ) -> None:
        super().__init__()
        self._through_memory, self._keeps_optional = through_memory, keeps_optional
        self._through_registers = through_registers
        self._known: dict[Value, Operand] = {}
        self._symbols: dict[Value, Index] = {}
        self._substituted: dict[Any, Index] = {}
        self._pieces: dict[Buffer, Pieces] = dict.fromkeys(zeroed, (ZEROS,))
        self._versions: collections.Counter[Buffer] = collections.Counter()
        self._seen: collections.ChainMap[Any, tuple[Value, ...]] = collections.ChainMap()
        self._origins: dict[Value, tuple[Statement, int]] = {}
        self._varying: set[Buffer] = set()
        self._retries = _MAX_RETRIES
        self._resolver = Resolver(self, self._reload, most_joins)

    def run(self, block: Block, indices: Mapping[Value, Index] | None = None) -> Block:
        """The rewritten block, with each of `indices` replaced."""
        for value, index in (indices or {}).items():
            self._bind(value, index)
        return self._nested(block)

    def _nested(self, block: Block) -> Block:
        outer, self.statements, self._seen = self.statements, [], self._seen.new_child()
        self._inline(block)
        inner, self.statements, self._seen = self.statements, outer, self._seen.parents
        return tuple(inner)

    def _inline(self, block: Block) -> None:
        for original in block:
            self.at = original.site
            match statement := original.map(self._operand):
                case Load():
                    self._bind(statement.result, self._load(statement))
                case Compute():
                    for old, new in zip(statement.results, self._compute(statement), strict=True):
                        self._bind(old, new)
                case Mask():
                    self._bind(statement.result, self._mask(statement))
                case Store():
                    self._store(statement)
                case Declare(buffer=buffer):
                    self._forget([buffer])
                    self._pieces[buffer] = (ZEROS,)
                    self.statements.append(statement)
                case For():
                    self._loop(statement)
                case If():
                    self._branch(statement)
                case Expect():
                    pass
                case _:
                    self.statements.append(statement)

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, IndexExpr):
            return scalars.substitute(operand, self._symbols, self._substituted)
        return self._known.get(operand, operand) if isinstance(operand, Value) else operand

    def _bind(self, old: Value, new: Operand) -> None:
        if isinstance(new, np.ndarray):
            new = self.filled(new, new.shape, new.dtype)
        if old in self._known:  # A loop's body is being rewritten again.
            self._substituted.clear()
        self._known[old] = new
        if not old.shape and old.dtype.kind in "iub":
            self._symbols[old] = scalars.symbol(new) if isinstance(new, Value) else new

    def _once(self, key: Hashable, statement: Any, field: str) -> tuple[Value, ...]:
        """Emit a statement with fresh results, unless an equal one came before."""
        if key not in self._seen:
            results = self._seen[key] = tuple(map(fresh, statement.defines))
            statement = replace(statement, **{field: results if field == "results" else results[0]})
            self.statements.append(statement)
            version = self._versions[statement.window.buffer] if isinstance(statement, Load) else 0
            self._origins.update(dict.fromkeys(results, (statement, version)))
        return self._seen[key]

    def compute_all(
        self, name: str | Role, function: Callable[..., Any], /, *operands: Operand, **static: Any
    ) -> Any:
        super().compute_all(name, function, *operands, **static)
        statement = self.statements.pop()
        assert isinstance(statement, Compute)
        return self._compute(statement)

    def _compute(self, compute: Compute) -> tuple[Value, ...]:
        return self._once((compute.jaxpr, *map(operand_key, compute.args)), compute, "results")

    def _mask(self, mask: Mask) -> Operand:
        if mask.valid == mask.result.shape or (mask.is_optional and not self._keeps_optional):
            return mask.source
        key = (Mask, operand_key(mask.source), mask.valid, operand_key(mask.fill), mask.is_optional)
        return self._once(key, mask, "result")[0]

    def _load(self, load: Load) -> Operand:
        window, load = load.window, replace(load, used=())
        is_open = self._through_memory or (self._through_registers and not window.buffer.shape)
        pieces = self._pieces.get(window.buffer, ()) if is_open else ()
        value = self._resolver.resolve(window, pieces)
        if value is None or (
            isinstance(value, IndexExpr) and scalars.depth(value) > _MAX_FORWARDED_DEPTH
        ):
            return self._once((window, self._versions[window.buffer]), load, "result")[0]
        return value

    def _reload(self, value: Any, box: Box) -> Value | None:
        """Part of a value that was itself just loaded, straight from where it came."""
        origin, version = self._origin(value)
        if not isinstance(origin, Load) or version != self._versions[origin.window.buffer]:
            return None
        source = origin.window
        if not is_box(source) or hull(source).sizes != source.shape:
            return None
        offsets = [at + shift for at, shift in zip(source.offsets, box.offsets, strict=True)]
        window = Window.box(source.buffer, offsets, box.sizes, box.valid, source.frame)
        load = Load(self.site(), Value(box.sizes, value.dtype), window)
        return self._once((window, version), load, "result")[0]

    def _store(self, store: Store) -> None:
        window = store.window
        if any(count == 0 for count in window.valid):
            return
        pieces = self._pieces.get(window.buffer, ())
        is_plain = store.mask is None and not isinstance(store.value, int | IndexExpr)
        if store.mode == "add" and is_plain and window.is_whole and self._through_memory:
            store = self._with_known_sum(store, self._resolver.resolve(window, pieces))
        origin = self._origin(store.value)[0]
        if has_role(origin, Role.PIECES) and is_plain and len(window.dims) == 1 and is_box(window):
            self._store_pieces(store, origin)
            return
        value = store.value if store.mask is None and store.mode == "set" else None
        self._versions[window.buffer] += 1
        self._pieces[window.buffer] = after_store(pieces, window, value)
        self.statements.append(store)

    def _with_known_sum(self, store: Store, old: Operand | None) -> Store:
        if not isinstance(old, Value):
            return store
        if _is_zeros(self._origin(old)[0]):
            return replace(store, mode="set")
        return replace(store, mode="set", value=self.compute("add", _added, old, store.value))

    def _origin(self, operand: Any) -> tuple[Statement | None, int]:
        """The statement that made a Value and, for a load, its buffer's version then."""
        return self._origins.get(operand, (None, 0)) if isinstance(operand, Value) else (None, 0)

    def _store_pieces(self, store: Store, join: Any) -> None:
        """Store joined values one by one, which lets each be merged with its neighbours."""
        (dim,), start = store.window.dims, 0
        for part in join.args:
            offsets, (size,) = list(store.window.offsets), part.shape
            offsets[dim.axis] += start
            own = dim._replace(size=size, valid=scalars.clamp(dim.valid - start, 0, size))
            window = replace(store.window, offsets=tuple(offsets), dims=(own,))
            self._store(replace(store, window=window, value=part))
            start += size

    def _forget(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._pieces.pop(buffer, None)
            self._versions[buffer] += 1

    def _register(self, buffer: Buffer) -> Index | None:
        """The Index that a 0-d integer buffer is known to hold."""
        pieces = self._pieces.get(buffer)
        if buffer.shape or buffer.dtype.kind not in "iu" or not pieces:
            return None
        value = 0 if pieces[-1] is ZEROS else pieces[-1].value
        return value if isinstance(value, int | IndexExpr) else None

    def _set_register(self, buffer: Buffer, index: Index) -> None:
        self._pieces[buffer] = (Piece(Window.whole(buffer), index),)

    def _loop(self, loop: For) -> None:
        limit = min(scalars.bounds(loop.count)[1], INT32_MAX)
        if limit <= 0:
            return
        if loop.count == 1 and loop.until is None:
            self._bind(loop.index, 0)
            self._inline(loop.body)
            return
        index = Value((), np.int32, (0, limit - 1), loop.index.name)
        self._bind(loop.index, scalars.symbol(index))
        is_first = scalars.equal(scalars.symbol(index), 0)
        written, before = writes(loop.body), self._pieces
        entry = {b: n for b in written if (n := self._register(b)) is not None}
        # Optimistic constant propagation: guess that each register holds one number from the second
        # iteration on. If the body leaves another there, guess that one; if again, give it up.
        settled = {b: n for b, n in entry.items() if b not in self._varying and self._retries}
        moved: set[Buffer] = set()
        while True:
            self._pieces = dict(before)
            self._forget(written)
            for buffer, number in settled.items():
                self._set_register(buffer, scalars.select(is_first, entry[buffer], number))
            body = self._nested(loop.body)
            ends = {b: end for b, n in settled.items() if (end := self._register(b)) != n}
            if not ends:
                break
            self._retries = max(self._retries - 1, 0)
            inner = {index, *(value for statement in body for value in statement.defines)}
            for buffer, end in ends.items():
                if end is None or buffer in moved or not inner.isdisjoint(scalars.values_in(end)):
                    self._varying.add(buffer)
                    del settled[buffer]
                else:
                    moved.add(buffer)
                    settled[buffer] = end
        self._pieces = before
        self._forget(written)
        ran = scalars.less(0, loop.count)
        for buffer, number in settled.items() if loop.until is None else ():
            self._set_register(buffer, scalars.select(ran, number, entry[buffer]))
        self.statements.append(replace(loop, index=index, body=body))

    def _branch(self, branch: If) -> None:
        if isinstance(branch.condition, int):
            self._inline(branch.then if branch.condition else branch.otherwise)
            return
        written, before = writes(branch.then + branch.otherwise), self._pieces
        arms, registers = [], []
        for block in branch.blocks:
            self._pieces = dict(before)
            arms.append(self._nested(block))
            registers.append({buffer: self._register(buffer) for buffer in written})
        self._pieces = before
        self._forget(written)
        inner = {value for arm in arms for statement in arm for value in statement.defines}
        for buffer in written:
            a, b = registers[0][buffer], registers[1][buffer]
            if a is not None and b is not None and inner.isdisjoint(scalars.values_in(a, b)):
                self._set_register(buffer, scalars.select(branch.condition, a, b))
        self.statements.append(branch.with_blocks(arms))


def _is_zeros(statement: Statement | None) -> bool:
    if not isinstance(statement, Compute) or len(statement.args) != 1:
        return False
    (fill,), names = statement.args, {eqn.primitive.name for eqn in statement.jaxpr.eqns}
    is_zero = isinstance(fill, int | np.ndarray) and not np.any(fill)
    return is_zero and names <= {"broadcast_in_dim", "convert_element_type"}


def _added(a: Array, b: Array) -> Array:
    return round_to(widen(a) + widen(b), a.dtype)


def operand_key(operand: Operand | None) -> Any:
    if isinstance(operand, np.ndarray):
        return operand.dtype, operand.shape, operand.tobytes()
    return operand
