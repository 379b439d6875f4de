"""Random Programs in the style of tile kernels, and a lane-by-lane NumPy interpreter of them."""

import operator
import random

import jax.numpy as jnp
import numpy as np

from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.program import (
    Buffer,
    Compute,
    Declare,
    Dim,
    For,
    If,
    Level,
    Load,
    Mask,
    Scope,
    Store,
    Window,
)
from pypto_jax.tracing.ir.scalars import Value
from pypto_jax.tracing.record.recorder import Cell, Recorder
from pypto_jax.tracing.record.sizes import Freedom, Sizes

INT = np.dtype(np.int32)
GLOBAL, LOCAL = Scope("gm", Level.GLOBAL), Scope("ubuf", Level.LOCAL)


def functions(xp):
    def matmul(a, b):
        if xp is np:
            return (a.astype(float) @ b.astype(float)).astype(INT)
        return xp.matmul(a, b, preferred_element_type=np.float32).astype(INT)

    return {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "triple": lambda x: x * 3,
        "plus": lambda x, n: x + n.astype(INT),
        "sum": lambda x: x.sum(0, keepdims=True, dtype=INT),
        "scan": lambda x: xp.cumsum(x, 0, dtype=INT),
        "row_max": lambda x: x - x.max(-1, keepdims=True),
        # Small whole numbers, whose products every dtype holds.
        "digits": lambda x: xp.resize(x % 3, (16, 16)).astype(jnp.bfloat16),
        "transpose": lambda x: x.T,
        "matmul": matmul,
        "corner": lambda x, like: x.reshape(-1)[: like.size].reshape(like.shape),
        "first": lambda x: x.reshape(-1)[0] % 7,
    }


JAX, NUMPY = functions(jnp), functions(np)


def layout_chain(seed, shape, length):
    """Steps that only move the elements of an array whose sides are powers of two.

    Each takes `numpy` or `jax.numpy`, and the array. The last gives `shape` again.
    """
    rng, bits, steps = random.Random(seed), int(np.prod(shape)).bit_length() - 1, []
    for _ in range(length):
        cuts = sorted(rng.sample(range(1, bits), rng.choice([1, 2, 3])))
        sides = [2 ** (b - a) for a, b in zip([0, *cuts], [*cuts, bits], strict=True)]
        a, b = rng.sample(range(len(sides)), 2)
        moves = (
            lambda xp, x, a=a, b=b: xp.swapaxes(x, a, b),
            lambda xp, x, a=a: xp.flip(x, a),
            lambda xp, x, a=a: xp.roll(x, 1, a),
        )
        steps += [lambda _, x, sides=sides: x.reshape(sides), *rng.choices(moves, [8, 2, 1])]
    return [*steps, lambda _, x: x.reshape(shape)]


class Generator:
    def __init__(self, seed, is_free=False):
        self.rng = rng = random.Random(seed)
        self.extras = random.Random(f"extras {seed}")
        self.recorder = Recorder(sizes=Sizes(Freedom.FULL if is_free else Freedom.NONE))
        self.tile = rng.choice([1, 2, 4])
        self.rows = self.recorder.sizes.new("rows", rng.choice([16, 19, 24, 29]))
        self.columns = rng.choice([(), (), (3,)])
        shape = (self.recorder.sizes.length(self.rows), *self.columns)
        self.arrays = [Buffer(n, shape, INT, GLOBAL) for n in "abc"]
        self.scratch = [Buffer(n, (self.tile * 2, *self.columns), INT, LOCAL) for n in "st"]
        self.total = Buffer("total", (1, *self.columns), INT, GLOBAL)
        self.counter = Cell(self.recorder, 0, (0, 50))

    def program(self):
        for _ in range(self.rng.choice([1, 1, 2])):
            self.loop(0, self.rows, depth=0)
        buffers = [*self.arrays, self.total]
        return self.recorder.finish("generated", buffers, buffers)

    def rarely(self, chance=0.12):
        return self.rng.random() < chance

    def compute(self, name, *operands):
        return self.recorder.compute(name, JAX[name], *operands)

    def window(self, buffer, at, valid=None, size=None):
        size = size or self.tile
        stride = 2 if self.rarely(0.04) else 1
        dims = [Dim(size, 0, stride, size if valid is None else valid)]
        dims += [Dim(n, 1, 1, n) for n in self.columns]
        return Window(buffer, buffer.shape, (at, *[0] * len(self.columns)), tuple(dims))

    def loop(self, base, length, depth):
        rng, tile = self.rng, self.tile
        if depth == 0 and self.rarely(0.3):
            share = tile * rng.choice([2, 3])
            with self.recorder.loop(-(-length // share)) as core:
                self.loop(core * share, scalars.minimum(share, length - core * share), 1)
            return
        has_tail = self.rarely(0.3)
        count = length // tile if has_tail else scalars.ceildiv(length, tile)
        style, trips = rng.getstate(), count
        if self.extras.random() < 0.15:
            rank = 1 + len(self.columns)
            element = self.recorder.load(Window.box(self.arrays[1], (0,) * rank, (1,) * rank))
            trips = scalars.minimum(count, scalars.symbol(self.compute("first", element)) + 2)
        with self.recorder.loop(trips) as i:
            valid = scalars.clamp(length - i * tile, 0, tile)
            self.body(i, base + i * tile, valid if rng.random() < 0.7 else tile)
        if has_tail:
            # The same body again: on what is left, or rewound over its neighbour.
            rewinds = self.rarely(0.5)
            later = rng.getstate()
            rng.setstate(style)
            rng.random()
            at = base + (length - tile if rewinds else count * tile)
            self.body(count, at, tile if rewinds else length % tile)
            rng.setstate(later)

    def offset(self, i, at):
        if not self.rarely():
            return at
        kind = self.rng.randrange(5)
        if kind == 0:
            element = self.recorder.load(self.window(self.arrays[0], at))
            return scalars.symbol(self.compute("first", element))
        return [at + 1, at - self.tile, self.rows - self.tile - at, i][kind - 1]

    def body(self, i, at, valid):
        rng, recorder = self.rng, self.recorder
        sources = self.arrays if self.rarely(0.4) else self.arrays[:2]
        values = [
            recorder.load(self.window(rng.choice(sources), self.offset(i, at))) for _ in range(2)
        ]
        for _ in range(rng.randrange(1, 5)):
            values.append(self.step(i, at, valid, rng.choice(values), values[-1]))
        if self.extras.random() < 0.15:
            values.append(self.product(i, values[0], values[-1]))
        if self.rarely(0.25):
            condition = rng.choice(
                [scalars.equal(i, 0), scalars.less(i, 3), i % 2, scalars.equal(i, 2)]
            )
            for arm in recorder.branch(condition):
                with arm:
                    self.output(i, at, valid, self.step(i, at, valid, values[0], values[-1]))
        else:
            self.output(i, at, valid, values[-1])

    def product(self, i, a, b):
        """Part of a bf16 product, either of whose operands may be transposed or ragged."""
        sides = [self.compute("digits", x) for x in (a, b)]
        sides = [self.compute("transpose", x) if self.extras.random() < 0.6 else x for x in sides]
        if self.extras.random() < 0.6:
            depth = 16 - i % 3
            sides = [*map(self.recorder.mask, sides, [(16, depth), (depth, 16)], [0, 0])]
        return self.compute("corner", self.compute("matmul", *sides), b)

    def step(self, i, at, valid, a, b):
        rng, recorder = self.rng, self.recorder
        kind = rng.choices(range(8), [5, 2, 4, 1, 1, 1, 1, 1])[0]
        if kind == 0:
            return self.compute(rng.choice(["add", "sub", "mul"]), a, b)
        if kind == 1:
            return self.compute("row_max" if self.columns else "triple", b)
        if kind == 2:
            scratch, place = rng.choice(self.scratch), rng.choice([0, self.tile])
            if self.rarely():
                recorder.declare(scratch)
            stale = recorder.load(self.window(scratch, place)) if self.rarely() else None
            recorder.store(self.window(scratch, place, valid if self.rarely(0.3) else None), b)
            if self.rarely(0.3):
                recorder.store(self.window(scratch, self.tile - place), a)
            place = rng.randrange(self.tile + 2) if self.rarely(0.25) else place
            return stale or recorder.load(self.window(scratch, place))
        if kind == 3:
            return self.compute("plus", b, i)
        if kind == 4:
            return self.compute("scan", b)
        if kind == 5:
            return recorder.mask(b, (valid, *self.columns), 5)
        if kind == 6:
            seen = self.counter.get()
            self.counter.set(
                rng.choice([scalars.minimum(seen + 1, 50), scalars.maximum(seen, 2), 3])
            )
            return self.compute("plus", b, seen)
        return self.compute("add", b, recorder.load(self.window(self.arrays[0], 3)))

    def output(self, i, at, valid, value):
        recorder = self.recorder
        if self.rarely(0.25):
            term = self.compute("sum", recorder.mask(value, (valid, *self.columns), 0))
            whole = Window.whole(self.total)
            if self.rarely(0.5):
                recorder.store(whole, term, mode="add")
            else:
                recorder.store(whole, self.compute("add", recorder.load(whole), term))
            if self.rarely(0.6):
                return
        target = self.arrays[2] if not self.rarely(0.2) else self.rng.choice(self.arrays)
        mode = "add" if self.rarely() else "set"
        recorder.store(self.window(target, self.offset(i, at), valid), value, mode=mode)


def interpret(program, arrays):
    memory = {
        buffer: array.copy() for buffer, array in zip(program.parameters, arrays, strict=True)
    }
    values = {}

    def number(index):
        known = {value: int(values[value]) for value in scalars.values_in(index)}
        return scalars.substitute(index, known)

    def operand(x):
        return values[x] if isinstance(x, Value) else np.asarray(number(x))

    def lanes(window):
        array = memory.setdefault(window.buffer, np.zeros(window.buffer.shape, window.buffer.dtype))
        for lane in np.ndindex(*map(number, window.valid)):
            place = list(map(number, window.offsets))
            for step, dim in zip(lane, window.dims, strict=True):
                place[dim.axis] += step * dim.stride
            if all(0 <= at < size for at, size in zip(place, window.frame, strict=True)):
                yield array, lane, tuple(place)

    def run(block):
        for s in block:
            match s:
                case Load():
                    values[s.result] = np.zeros(s.result.shape, s.result.dtype)
                    for array, lane, place in lanes(s.window):
                        values[s.result][lane] = array[place]
                case Store():
                    for array, lane, place in lanes(s.window):
                        array[place] = operand(s.value)[lane] + array[place] * (s.mode == "add")
                case Compute():
                    values[s.results[0]] = NUMPY[s.name](*map(operand, s.args))
                case Mask():
                    values[s.result] = np.full(s.result.shape, s.fill)
                    box = tuple(slice(number(count)) for count in s.valid)
                    values[s.result][box] = values[s.source][box]
                case Declare():
                    memory.pop(s.buffer, None)
                case For():
                    for values[s.index] in range(number(s.count)):  # noqa: B020
                        run(s.body)
                case If():
                    run(s.then if number(s.condition) else s.otherwise)

    with np.errstate(over="ignore"):
        run(program.body)
    return [memory[buffer] for buffer in program.outputs]
