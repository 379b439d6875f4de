"""Small random loops of bare loads and stores, and every element that running one touches."""

import collections
import functools
import math
import random

import numpy as np

from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.errors import Location
from pypto_jax.tracing.ir.program import (
    REGISTER,
    TEMPORARY,
    Buffer,
    Declare,
    Dim,
    For,
    If,
    Load,
    Program,
    Site,
    Store,
    Window,
)
from pypto_jax.tracing.ir.scalars import Value, symbol

SITE, INT = Site(Location("generated", 1)), np.dtype(np.int32)
SIZE, FRAMES = 24, [(24,), (24,), (6, 4), (3, 8), (2, 3, 4)]

MEANINGS = {
    "mul": lambda a, b: a * b,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "ge0": lambda a: int(a >= 0),
    "eq0": lambda a: int(a == 0),
    "select": lambda condition, a, b: a if condition else b,
}

# One run of a load or store: the loops' indices, and its elements, counted row-major.
Event = collections.namedtuple("Event", "statement indices elements")


def number(index, values):
    if isinstance(index, int):
        return index
    return index.const + sum(
        weight
        * (
            values[atom]
            if isinstance(atom, Value)
            else MEANINGS[atom.op](*(number(arg, values) for arg in atom.args))
        )
        for atom, weight in index.terms.items()
    )


def places(window, values):
    """Each valid lane's coordinates in the frame, inside it or not."""
    for lane in np.ndindex(*(number(count, values) for count in window.valid)):
        place = [number(at, values) for at in window.offsets]
        for k, dim in zip(lane, window.dims, strict=True):
            place[dim.axis] += k * dim.stride
        for axis, index in enumerate(window.indices):
            place[axis] += 0 if index is None else int(values[index][lane])
        yield tuple(place)


def elements(window, values):
    found = []
    for place in places(window, values):
        if all(0 <= at < n for at, n in zip(place, window.frame, strict=True)):
            axes = zip(place, window.frame, strict=True)
            found.append(functools.reduce(lambda flat, axis: flat * axis[1] + axis[0], axes, 0))
    return found


def run(block, memory, values=None, indices=()):
    """The events in order. Only integers that are stored as an Index change `memory`."""
    values = {} if values is None else values
    for s in block:
        if isinstance(s, For):
            for k in range(number(s.count, values)):
                if s.until is not None and memory[s.until][0]:
                    break
                values[s.index] = k
                yield from run(s.body, memory, values, (*indices, k))
        elif isinstance(s, If):
            arm = s.then if number(s.condition, values) else s.otherwise
            yield from run(arm, memory, values, indices)
        elif isinstance(s, Declare):
            yield Event(s, indices, [])
        else:
            touched, array = elements(s.window, values), memory.get(s.window.buffer)
            if array is not None and isinstance(s, Load):
                loaded = [array[at] for at in touched] or [0]
                values[s.result] = np.array(loaded) if s.result.shape else loaded[0]
            elif array is not None:
                array[0] = number(s.value, values)
            yield Event(s, indices, touched)


def counter(count):
    return Value((), INT, (0, max(scalars.bounds(count)[1], 1) - 1))


class Loop:
    """Most accesses move by one tile for each iteration, so that a slip decides the answer."""

    def __init__(self, seed, with_data=0.0, with_state=False):
        self.rng = rng = random.Random(seed)
        self.with_data, self.with_state = with_data, with_state
        self.buffers = [Buffer(name, (SIZE,), INT, TEMPORARY) for name in "ab"[: rng.randint(1, 2)]]
        self.table = Buffer("table", (12,), INT, TEMPORARY)
        self.register, self.flag = (Buffer(name, (), INT, REGISTER) for name in ("n", "done"))
        self.frame, self.tile = rng.choice(FRAMES), rng.randint(1, 4)
        self.axis = rng.randrange(len(self.frame))
        count = rng.randint(2, 5)
        self.index = counter(count)
        until = self.flag if with_state and self.rarely(0.3) else None
        self.loop = For(SITE, self.index, count, self.block([], 0), until=until)

    def program(self):
        return Program("generated", (self.table,), (self.loop,), tuple(self.buffers))

    def memory(self):
        """With new data each time: often ascending, as offsets of sequences are."""
        gaps = [self.rng.randint(0, self.tile + 1) for _ in range(self.table.size)]
        table = gaps if self.rarely(0.3) else np.cumsum(gaps).tolist()
        table = table[::-1] if self.rarely() else table
        return {self.table: table, self.register: [0], self.flag: [0]}

    def rarely(self, chance=0.12):
        return self.rng.random() < chance

    def loaded(self, block, at=None, shape=()):
        window = Window.whole(self.register)
        if at is not None:
            window = Window(self.table, (12,), (at,), tuple(Dim(n, 0, 1, n) for n in shape))
        block.append(Load(SITE, Value(shape, INT), window))
        return block[-1].result

    def integer(self, block, inner):
        rng, i = self.rng, symbol(self.index)
        if self.rarely(self.with_data):
            return symbol(self.loaded(block, i + rng.randint(0, 1)))
        if self.with_state and self.rarely(0.4):
            return symbol(self.loaded(block))
        a = rng.choice([i, *inner])
        return rng.choice([a, a, a % 2, a // 2, 3 - a, a * i, scalars.minimum(a, 2), 1])

    def block(self, inner, depth):
        rng, block = self.rng, []
        for _ in range(rng.randint(1, 3 - depth)):
            if self.with_state and self.rarely(0.4):
                target = self.flag if self.rarely(0.2) else self.register
                value = rng.choice([2, (self.integer(block, inner) + 1) % 5])
                block.append(Store(SITE, Window.whole(target), value))
            if depth < 2 and self.rarely(0.2):
                count = rng.choice([2, 3, scalars.clamp(self.integer(block, inner), 0, 4)])
                index = counter(count)
                body = self.block([*inner, symbol(index)], depth + 1)
                block.append(For(SITE, index, count, body))
            elif depth < 2 and self.rarely(0.15):
                condition = scalars.less(self.integer(block, inner), 2)
                arms = [self.block(inner, depth + 1) for _ in range(rng.randint(1, 2))]
                block.append(If(SITE, condition, *arms))
            elif self.rarely(0.04):
                block.append(Declare(SITE, rng.choice(self.buffers)))
            else:
                window = self.window(block, inner)
                if self.rarely(0.4):
                    block.append(Load(SITE, Value(window.shape, INT), window))
                else:
                    block.append(Store(SITE, window, 1, mode="add" if self.rarely() else "set"))
        return tuple(block)

    def window(self, block, inner):
        rng, i, buffer = self.rng, symbol(self.index), self.rng.choice(self.buffers)
        if self.rarely(0.03):
            indices = (self.loaded(block, i, (2,)),)
            return Window(buffer, (SIZE,), (i * self.tile,), (Dim(2, 0, 0, 2),), indices)
        frame, along = self.frame, self.axis
        if self.rarely(0.1):
            frame = rng.choice(FRAMES)
            along = rng.randrange(len(frame))
        offsets, dims = [], []
        for axis, length in enumerate(frame):
            at, size = rng.choice([0, 0, 1, *inner]), rng.randint(1, min(length, 3))
            if axis == along:
                at, size = i * self.tile, rng.randint(1, self.tile + self.rarely())
                if self.rarely(0.3):
                    at += rng.choice([1, -1, -2 * at + 8, *inner])
            valid = size
            if axis == along and self.rarely(self.with_data):
                first, stop = (symbol(self.loaded(block, i + k)) for k in (0, 1))
                at, valid = first, scalars.clamp(stop - first + self.rarely(), 0, size)
                at += rng.choice(inner) if inner and self.rarely(0.4) else 0
            elif self.rarely():
                at = self.integer(block, inner) * rng.choice([1, self.tile])
            elif self.rarely(0.2):
                valid = scalars.clamp(self.integer(block, inner), 0, size)
            offsets.append(at)
            dims.append(Dim(size, axis, rng.choice([0, 2, 3]) if self.rarely(0.08) else 1, valid))
        if self.rarely(0.2):
            dims.insert(0, Dim(2, rng.randrange(len(frame)), rng.choice([2, 4, 8, 12]), 2))
        assert math.prod(frame) == SIZE
        return Window(buffer, frame, tuple(offsets), tuple(dims))
