"""Whatever offsets, extents and indices the data holds, only a buffer's own memory is touched."""

import jax.numpy as jnp
import numpy as np
import pytest

from pypto_jax.kernels.cpu import nests, threads
from pypto_jax.kernels.cpu.native import NativeProgram
from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.program import Buffer, Dim, Window
from pypto_jax.tracing.passes.optimise import optimise
from pypto_jax.tracing.record.recorder import Recorder
from tests.kernels.cpu.native import needs_native, runner, some_width
from tests.tracing.generated import GLOBAL, Generator, interpret
from tests.tracing.listing import listing

pytestmark = needs_native
EXTREMES = [-(2**63), -(2**63) + 1, -(2**32), -(2**31), 2**31 - 1, 2**32, 2**61, 2**62, 2**63 - 1]


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


class RandomWindow:
    """A load and then a store of a window whose offsets and extents come from `numbers`."""

    def __init__(self, rng):
        self.rng = rng
        dtype = np.dtype(rng.choice(["int8", "int16", "int32", "int64"]))
        self.frame = tuple(map(int, rng.choice([1, 7, 40, 150], rng.integers(1, 3))))
        self.shape = tuple(map(int, rng.choice([1, 2, 3, 8, 19, 40], rng.integers(1, 3))))
        self.axes = rng.integers(len(self.frame), size=len(self.shape)).tolist()
        self.strides = rng.choice([0, 1, 1, 1, 1, 2, 40], len(self.shape)).tolist()
        self.scale = int(rng.choice([1, 1, 4, -1]))
        self.mode, self.is_masked = rng.choice(["set", "set", "add"]), rng.random() < 0.3
        self.is_indexed, self.is_ragged = rng.random(2) < (0.3, 0.6)
        self.index_shape = tuple(n if rng.random() < 0.5 else 1 for n in self.shape)
        shapes = [self.frame, self.shape, self.shape, self.shape, self.index_shape, (4,)]
        dtypes = map(np.dtype, [dtype, dtype, dtype, bool, np.int64, np.int64])
        self.buffers = [Buffer("b", *kind, GLOBAL) for kind in zip(shapes, dtypes, strict=True)]

    def program(self):
        recorder, (array, loaded, *others, numbers) = Recorder(), self.buffers
        value, mask, index = (recorder.load(Window.whole(buffer)) for buffer in others)
        read = [scalars.symbol(recorder.load(Window(numbers, (4,), (k,), ()))) for k in range(4)]
        offsets = tuple(at * self.scale for at in read[: len(self.frame)])
        valid = [scalars.clamp(n, 0, size) for n, size in zip(read[2:], self.shape, strict=False)]
        extents = valid if self.is_ragged else self.shape
        dims = tuple(map(Dim, self.shape, self.axes, self.strides, extents))
        indices = (index, *[None] * (len(self.frame) - 1)) if self.is_indexed else ()
        window = Window(array, self.frame, offsets, dims, indices)
        lanes = recorder.mask(recorder.load(window), extents, 0)
        recorder.store(Window.whole(loaded), lanes)
        recorder.store(window, value, mask if self.is_masked else None, self.mode)
        return recorder.finish("window", self.buffers, [array, loaded])

    def arguments(self, is_extreme):
        rng = self.rng
        *arrays, index, _ = (rng.integers(0, 9, b.shape).astype(b.dtype) for b in self.buffers)
        near = [
            rng.integers(-9, n + 3) * rng.integers(2) // self.scale for n in (self.frame * 2)[:2]
        ]
        numbers = np.array([*near, *(rng.integers(-1, 2 * n) for n in (self.shape * 2)[:2])])
        if is_extreme:
            target = index.reshape(-1) if self.is_indexed and rng.integers(2) else numbers
            target[rng.integers(len(target))] = rng.choice(EXTREMES)
        return *arrays, index, numbers

    def expected(self, array, _, value, mask, index, numbers):
        stored, loaded, numbers = array.copy(), np.zeros_like(value), numbers.tolist()
        extents = np.clip(numbers[2 : 2 + len(self.shape)], 0, self.shape)
        for lane in np.ndindex(*(extents if self.is_ragged else self.shape)):
            place = [wrapped(at * self.scale) for at in numbers[: len(self.frame)]]
            for step, axis, stride in zip(lane, self.axes, self.strides, strict=True):
                place[axis] += step * stride
            place[0] += int(np.broadcast_to(index, self.shape)[lane]) * int(self.is_indexed)
            if all(0 <= at < size for at, size in zip(place, self.frame, strict=True)):
                loaded[lane] = array[*place]
                if mask[lane] or not self.is_masked:
                    total = int(value[lane]) + int(stored[*place]) * (self.mode == "add")
                    stored[*place] = np.array(total).astype(stored.dtype)
        return stored, loaded


def seeds(quick, all_):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, all_))]


@pytest.mark.parametrize("seed", seeds(40, 1000))
def test_window_matches_the_lane_formula(seed):
    window = RandomWindow(np.random.default_rng(seed))
    run = runner(window.program(), some_width(seed))
    for trial in range(12):
        arguments = window.arguments(is_extreme=trial > 7)
        results = run(*arguments, at_end=trial % 2)
        for got, expected in zip(results, window.expected(*arguments), strict=True):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("seed", seeds(40, 1500))
def test_generated_loops_with_every_independent_one_shared(seed, monkeypatch):
    for module in (nests, threads):
        monkeypatch.setattr(module, "WORTH_A_THREAD", 1)
    program = Generator(seed).program()
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-9, 9, b.shape).astype(b.dtype) for b in program.parameters]
    optimised = optimise(program)
    form = (optimised.looped, program, optimised.tiled, optimised.looped)[seed % 4]
    results = runner(form, some_width(seed))(*arrays, at_end=seed % 2)
    for got, expected in zip(results, interpret(program, arrays), strict=True):
        np.testing.assert_array_equal(got, expected, listing(form))


def test_run_time_division_never_traps():
    recorder, int64 = Recorder(), np.dtype(np.int64)
    pair, results = Buffer("pair", (2,), int64, GLOBAL), Buffer("results", (2,), int64, GLOBAL)
    a, b = (scalars.symbol(recorder.load(Window(pair, (2,), (k,), ()))) for k in range(2))
    for k, result in enumerate((a // b, a % b)):
        recorder.store(Window(results, (2,), (k,), ()), result)
    run = runner(recorder.finish("divide", [pair], [results]))
    for a in (*EXTREMES, -7, 0, 7):
        for b in (*EXTREMES, -2, -1, 0, 1, 2):
            expected = [wrapped(a // b), a % b] if b else [0, 0]
            assert run(np.array([a, b]))[0].tolist() == expected


def test_a_parameter_that_is_no_output_is_left_as_it_was():
    recorder = Recorder()
    x, y = (Buffer(name, (8,), np.dtype(np.int32), GLOBAL) for name in "xy")
    recorder.store(Window.box(x, [0], [4]), recorder.load(Window.box(x, [4], [4])))
    recorder.store(
        Window.whole(y), recorder.compute("f", jnp.negative, recorder.load(Window.whole(x)))
    )
    program = recorder.finish("private", [x], [y])
    given = np.arange(8, dtype=np.int32)
    (made,) = NativeProgram(program, some_width(1)).on_host([given], False)([given], np.zeros)
    assert given.tolist() == list(range(8)) and made.tolist() == [-4, -5, -6, -7] * 2


@pytest.mark.parametrize("width", [1, 20])
def test_narrow_floats_that_meet_in_a_scatter_round_once(width):
    shapes = (6, width), (40, width), (40, 1)
    arrays = [np.full(shapes[0], 2048, np.float16), np.ones(shapes[1], np.float16)]
    arrays.append(
        np.random.default_rng(0).choice([-(2**31), -1, 0, 2, 5, 6], shapes[2]).astype("i")
    )
    recorder, buffers = Recorder(), [Buffer("b", x.shape, x.dtype, GLOBAL) for x in arrays]
    value, index = (recorder.load(Window.whole(buffer)) for buffer in buffers[1:])
    dims = Dim(40, 0, 0, 37), Dim(width, 1, 1, width)
    recorder.store(Window(buffers[0], shapes[0], (0, 0), dims, (index, None)), value, mode="add")
    (got,) = runner(recorder.finish("scatter", buffers, buffers[:1]))(*arrays)
    counts = (arrays[2][:37] == np.arange(6)).sum(0)[:, None]
    np.testing.assert_array_equal(got, (arrays[0].astype("f") + counts).astype(np.float16))
