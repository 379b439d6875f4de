"""Random Programs on floats, and their Jacobians by a complex step through a NumPy interpreter."""

import operator
import random

import jax.numpy as jnp
import numpy as np

from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.program import (
    REGISTER,
    Buffer,
    Compute,
    Declare,
    For,
    If,
    Load,
    Mask,
    Store,
    Window,
)
from pypto_jax.tracing.ir.scalars import Value
from tests.tracing.generated import INT, Generator

FLOAT = np.dtype(np.float32)
STEP = 1e-30


def functions(xp):
    return {
        "add": operator.add,
        "sub": operator.sub,
        "mul": lambda a, b: xp.sin(a * b),
        "triple": lambda x: xp.tanh(x * 1.5),
        "plus": lambda x, n: x * xp.cos(n * np.float32(1)),
        "sum": lambda x: x.sum(0, keepdims=True),
        "scan": lambda x: xp.cumsum(xp.sin(x), 0),
        "row_max": lambda x: xp.sin(x - x.mean(1, keepdims=True)),
        "factor": lambda x: 1 + xp.sin(x) / 4,
    }


def deciding(xp):
    """These have no derivative."""
    return {
        "first": lambda x: xp.floor(x.reshape(-1)[0] * 2.3 + 0.41).astype(INT) % 7,
        "places": lambda x: xp.floor(x * 1.3 + 0.41).astype(INT) % 4 - 1,
        "positive": lambda x: x > 0.123,
    }


JAX, SMOOTH, DECIDING = functions(jnp) | deciding(jnp), functions(np), deciding(np)


class FloatGenerator(Generator):
    """It also has loops with no bound, early exits, scatters, masks and state between trips."""

    def __init__(self, seed):
        super().__init__(seed)
        self.more = random.Random(f"more {seed}")
        for buffer in (*self.arrays, *self.scratch, self.total):
            buffer.dtype = FLOAT
        self.nesting = 0

    def compute(self, name, *operands):
        return self.recorder.compute(name, JAX[name], *operands)

    def product(self, i, a, b):
        return self.compute("mul", a, b)

    def step(self, i, at, valid, a, b):
        if self.nesting == 2 or self.more.random() > 0.25:
            return super().step(i, at, valid, a, b)
        recorder, more = self.recorder, self.more
        state = self.window(more.choice([*self.scratch, self.arrays[2]]), more.choice([0, at]))
        trips, flag = self.compute("first", a), None
        if more.random() < 0.5:
            trips.lo, trips.hi = 0, 6
        if more.random() < 0.3:
            flag = recorder.declare(Buffer("done", (), INT, REGISTER))
        self.nesting += 1
        with recorder.loop(more.choice([3, scalars.symbol(trips) * 2]), until=flag) as j:
            place = state if more.random() < 0.6 else self.window(state.buffer, j * self.tile)
            new = self.step(j, at, valid, a, self.compute("mul", recorder.load(place), b))
            recorder.store(place, self.compute("factor", new))
            if flag:
                is_late = scalars.less(4, j + scalars.symbol(self.compute("first", new)))
                recorder.store(Window.whole(flag), is_late)
        self.nesting -= 1
        return recorder.load(state)

    def output(self, i, at, valid, value):
        more = self.more
        if more.random() > 0.25:
            return super().output(i, at, valid, self.compute("triple", value))
        window = self.window(more.choice(self.arrays), at, valid)
        if more.random() < 0.6:
            indices = (self.compute("places", value), *[None] * len(self.columns))
            window = Window(window.buffer, window.frame, window.offsets, window.dims, indices)
            value = self.compute("add", value, self.recorder.mask(*self.gathered(window)))
        mask = self.compute("positive", value) if more.random() < 0.4 else None
        mode = more.choice(["set", "set", "add", "multiply"])
        return self.recorder.store(window, self.compute("factor", value), mask, mode)

    def gathered(self, window):
        return self.recorder.load(window), window.valid, 0


def jacobians(program, arrays):
    """For each output, its slopes along every element of every parameter, on a last axis."""
    count = sum(array.size for array in arrays)
    steps = np.split(1j * STEP * np.eye(count), np.cumsum([array.size for array in arrays])[:-1])
    memory = {
        buffer: array[..., None] + step.reshape(*array.shape, count)
        for buffer, array, step in zip(program.parameters, arrays, steps, strict=True)
    }
    values = {}

    def zeros(shape, dtype):
        return np.zeros((*shape, count), complex) if dtype == FLOAT else np.zeros(shape, dtype)

    def contents(buffer):
        return memory.setdefault(buffer, zeros(buffer.shape, buffer.dtype))

    def number(index):
        return scalars.substitute(index, {x: int(values[x]) for x in scalars.values_in(index)})

    def operand(x):
        return values[x] if isinstance(x, Value) else np.asarray(number(x))

    def lanes(window):
        for lane in np.ndindex(*map(number, window.valid)):
            place = list(map(number, window.offsets))
            for step, dim in zip(lane, window.dims, strict=True):
                place[dim.axis] += step * dim.stride
            for axis, index in enumerate(window.indices):
                place[axis] += 0 if index is None else values[index][lane]
            if all(0 <= at < size for at, size in zip(place, window.frame, strict=True)):
                yield contents(window.buffer), lane, tuple(place)

    def run(block):
        for s in block:
            match s:
                case Load():
                    values[s.result] = zeros(s.result.shape, s.result.dtype)
                    for array, lane, place in lanes(s.window):
                        values[s.result][lane] = array[place]
                case Store():
                    combine = {"set": lambda _, x: x, "add": np.add, "multiply": np.multiply}
                    for array, lane, place in lanes(s.window):
                        if s.mask is None or values[s.mask][lane]:
                            array[place] = combine[s.mode](array[place], operand(s.value)[lane])
                case Compute() if s.name in DECIDING:
                    values[s.results[0]] = DECIDING[s.name](values[s.args[0]][..., 0].real)
                case Compute():
                    values[s.results[0]] = SMOOTH[s.name](*map(operand, s.args))
                case Mask():
                    values[s.result] = zeros(s.result.shape, FLOAT) + s.fill
                    box = tuple(slice(number(valid)) for valid in s.valid)
                    values[s.result][box] = values[s.source][box]
                case Declare():
                    memory.pop(s.buffer, None)
                case For():
                    for values[s.index] in range(number(s.count)):  # noqa: B020
                        if s.until and contents(s.until):
                            break
                        run(s.body)
                case If():
                    run(s.then if number(s.condition) else s.otherwise)

    run(program.body)
    return [memory[buffer].imag / STEP for buffer in program.outputs]
