"""Running a case eagerly or in a kernel, on whole tiles or on tiles with poisoned padding."""

import dataclasses
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np

import pypto_jax as pypto
from pypto_jax._ops.declare import OPS

RELATIVE_ERRORS = {"float32": 4e-6, "float16": 2**-10, "bfloat16": 2**-7}
GROWTH = 4  # The lanes of padding on each axis of a tail tile.


def tensor(values, dtype="float32", valid=None):
    """An eager tensor."""
    whole = pypto.from_numpy(np.array(values, jnp.dtype(dtype)))
    return whole if valid is None else pypto.view(whole, valid_shape=valid)


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def mild(rng, shape, dtype):
    if is_float(dtype):
        return rng.standard_normal(shape) * 2
    return rng.integers(0 if dtype.kind in "ub" else -9, 2 if dtype.kind == "b" else 10, shape)


def wild(rng, shape, dtype):
    """Mild values, with the type's special ones scattered among them."""
    values = mild(rng, shape, dtype).astype(dtype)
    if is_float(dtype):
        info = jnp.finfo(dtype)
        special = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2.5, info.max, info.min, 40, -40]
    else:
        special = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    places = rng.permutation(values.size)[: min(len(special), values.size // 2)]
    values.flat[places] = rng.permutation(np.array(special, dtype))[: len(places)]
    return values


def below(limit):
    return lambda rng, shape, dtype: rng.integers(0, limit, shape)


@dataclasses.dataclass
class T:
    """A tensor argument. An axis is a fixed size, or a letter, whose size is drawn and padded."""

    axes: Any = "mn"
    values: Any = wild
    dtype: str | None = None


@dataclasses.dataclass
class Case:
    """`reference` takes the op's arguments, with tensors as 64-bit arrays."""

    name: str
    reference: Any
    args: tuple
    kwargs: dict
    result: Any = None  # A dtype for each result, or a function of the input's; None keeps it.
    written: int | None = None  # The argument that holds the result.
    atol: float = 2e-38
    call: Any = None  # Stands in for the op.

    def __repr__(self):
        shown = [arg.axes if isinstance(arg, T) else arg for arg in self.args]
        return f"{self.name}{shown}{self.kwargs or ''}"


class Trial:
    """A case with data."""

    def __init__(self, case, dtype, seed, is_tail):
        self.case, self.dtype = case, dtype
        sizes = dict(
            zip(
                "bmnk",
                np.random.default_rng(seed).integers([2, 4, 6, 5], [4, 7, 10, 9]).tolist(),
                strict=True,
            )
        )
        rng = np.random.default_rng([seed, zlib.crc32(case.name.encode())])
        self.exact, self.padded = [], []
        for spec in (arg for arg in case.args if isinstance(arg, T)):
            element = jnp.dtype(spec.dtype or dtype)
            shape = [sizes.get(axis, axis) for axis in spec.axes]
            self.exact.append(spec.values(rng, shape, element).astype(element))
            growth = [GROWTH * (is_tail and axis in sizes) for axis in spec.axes]
            poison = [np.nan, np.inf, -np.inf] if is_float(element) else [0, 1, 127, -128]
            padded = rng.choice(poison, np.add(shape, growth)).astype(element)
            padded[tuple(map(slice, shape))] = self.exact[-1]
            self.padded.append(padded)

    def _arguments(self, tensors):
        remaining = iter(tensors)
        return [next(remaining) if isinstance(arg, T) else arg for arg in self.case.args]

    def run(self, tensors, zero):
        """Each result, with its valid shape. The inputs' extents are as unknown as `zero`."""
        case, pairs = self.case, zip(tensors, self.exact, strict=True)
        args = self._arguments(
            pypto.view(whole, valid_shape=[size + zero for size in exact.shape])
            for whole, exact in pairs
        )
        results = (case.call or OPS[case.name].function)(*args, **case.kwargs)
        results = results if case.written is None else args[case.written]
        results = results if isinstance(results, tuple) else (results,)
        return [(result, result.valid_shape) for result in results]

    def check(self, results):
        case = self.case
        wide = (x.astype(np.float64 if is_float(x.dtype) else np.int64) for x in self.exact)
        with np.errstate(all="ignore"):
            wanted = case.reference(*self._arguments(wide), **case.kwargs)
            wanted = wanted if isinstance(wanted, tuple) else (wanted,)
            dtypes = case.result(self.dtype) if callable(case.result) else case.result
            dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,) * len(wanted)
            wanted = [
                x.astype(jnp.dtype(d or self.dtype)) for x, d in zip(wanted, dtypes, strict=True)
            ]
        for (result, valid), want in zip(results, wanted, strict=True):
            assert tuple(map(int, valid)) == want.shape
            got = np.asarray(result)[tuple(map(slice, want.shape))]
            assert got.dtype == want.dtype
            if is_float(want.dtype):
                rtol = RELATIVE_ERRORS.get(want.dtype.name, 0)
                atol = max(case.atol, 2**-24 * (want.dtype == np.float16))
                np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, atol)
            else:
                np.testing.assert_array_equal(got, want)


def eagerly(trials):
    return [trial.run(map(pypto.from_numpy, map(np.copy, trial.padded)), 0) for trial in trials]


def in_one_kernel(trials):
    @pypto.jit
    def kernel(inputs, zeros):
        returned = []
        for trial, tensors in zip(trials, inputs, strict=True):
            returned.append([])
            for result, valid in trial.run(tensors, zeros[0]):
                extents = [pypto.full([1], count, pypto.DT_INT32) for count in valid]
                returned[-1].append((result, pypto.concat(extents)))
        return returned

    return kernel([trial.padded for trial in trials], np.zeros(1, np.int32))
