"""Window loads and stores against a lane-by-lane NumPy model."""

import jax
import numpy as np
import pytest

from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.program import TEMPORARY, Buffer, Dim, Window
from pypto_jax.tracing.ir.scalars import Value
from pypto_jax.tracing.replay import memory


def random_window(rng, indexed):
    """A window, the same with its run-time operands as numbers, and those operands."""
    frame = tuple(int(n) for n in rng.choice([1, 5, 12, 24], rng.integers(1, 3)))
    operands = {}

    def maybe_symbolic(number, bounds):
        if rng.random() < 0.5:
            return number
        value = Value((), np.int32, bounds)
        operands[value] = np.int32(number)
        return scalars.symbol(value)

    offsets = [int(rng.integers(-3, size + 2)) * int(rng.random() < 0.7) for size in frame]
    dims = []
    for _ in range(rng.integers(1, 4)):
        size = int(rng.integers(1, 7))
        valid = size if rng.random() < 0.6 else int(rng.integers(0, size + 1))
        stride = int(rng.choice([0, 1, 1, 1, 2, 4, 6]))
        dims.append(Dim(size, int(rng.integers(len(frame))), stride, valid))
    indices = ()
    if indexed:
        shape = tuple(dim.size if rng.random() < 0.6 else 1 for dim in dims)
        indices = (Value(shape, np.int32), *[None] * (len(frame) - 1))
        operands[indices[0]] = rng.integers(-2, frame[0] + 1, shape, dtype=np.int32)
    buffer = Buffer("b", frame, np.dtype(np.int32), TEMPORARY)
    symbolic = Window(
        buffer,
        frame,
        tuple(maybe_symbolic(at, None) for at in offsets),
        tuple(dim._replace(valid=maybe_symbolic(dim.valid, (0, dim.size))) for dim in dims),
        indices,
    )
    return symbolic, Window(buffer, frame, tuple(offsets), tuple(dims), indices), operands


def valid_lanes(window, operands):
    for lane in np.ndindex(*window.valid):
        place = list(window.offsets)
        for step, dim in zip(lane, window.dims, strict=True):
            place[dim.axis] += step * dim.stride
        if window.indices:
            place[0] += np.broadcast_to(operands[window.indices[0]], window.shape)[lane]
        is_inside = all(0 <= at < size for at, size in zip(place, window.frame, strict=True))
        yield lane, tuple(place) if is_inside else None


@pytest.mark.parametrize("seed", range(120))
def test_window_matches_the_lane_formula(seed):
    rng = np.random.default_rng(seed)
    window, concrete, operands = random_window(rng, indexed=seed % 4 == 0)
    array = rng.integers(1, 99, window.frame, dtype=np.int32)
    value = rng.integers(100, 200, window.shape, dtype=np.int32)
    mask = rng.random(window.shape) < 0.7 if seed % 3 == 0 else None
    mode = "add" if seed % 5 == 0 else "set"

    @jax.jit
    def run(array, value, mask, numbers):
        lookup = dict(zip(operands, numbers, strict=True)).__getitem__
        stored = memory.store(array, window, value, lookup, mask, mode)
        return memory.load(array, window, lookup), stored

    loaded, stored = map(np.asarray, run(array, value, mask, list(operands.values())))
    expected = array.copy()
    for lane, place in valid_lanes(concrete, operands):
        assert loaded[lane] == (0 if place is None else array[place])
        if place is not None and (mask is None or mask[lane]):
            expected[place] = value[lane] + (expected[place] if mode == "add" else 0)
    np.testing.assert_array_equal(stored, expected)
