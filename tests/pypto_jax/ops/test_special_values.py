"""Ops alone, in pairs and under reductions, on special values, against NumPy run op by op."""

import functools
import itertools
import math
import operator
import random

import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax._ops.declare import OPS
from tests.pypto_jax.ops.cases import ranked, softmax
from tests.pypto_jax.ops.paths import KEEP_SUBNORMALS, PATHS, run

F32 = np.float32
DTYPES = ["float32", "float16", "bfloat16"]
# XLA hands a reduction of this many elements, and the ops that feed it, to a library.
LONG = 4096
FORMS = ["xla", "native"]
QUICK = [(form, "float32") for form in FORMS]
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def as_float(test):
    return lambda *xs: pypto.cast(test(*xs), xs[0].dtype)


def in_fp32(formula):
    """For an op whose steps each round, or are exact only for operands of this precision."""
    return lambda *xs: formula(*(x.astype(F32) for x in xs))


def named(names, spelling=lambda name: name):
    return {name: (OPS[name].function, getattr(np, spelling(name))) for name in names.split()}


erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
# Each op, and its meaning on float64.
UNARY = {
    **named("abs sign reciprocal sqrt cbrt exp exp2 expm1 log log2 log10 log1p ceil floor trunc"),
    **named("round sin cos tan sinh cosh tanh"),
    **named("asin acos atan asinh acosh atanh", lambda name: f"arc{name[1:]}"),
    **{name: (as_float(op), f) for name, (op, f) in named("isnan isfinite logical_not").items()},
    "signbit": (as_float(pypto.signbit), lambda x: np.signbit(x) & ~np.isnan(x)),
    "neg": (pypto.neg, np.negative),
    "rsqrt": (pypto.rsqrt, lambda x: 1 / np.sqrt(x)),
    "erf": (pypto.erf, erf),
    "erfc": (pypto.erfc, erfc),
    "relu": (pypto.relu, lambda x: np.where(x <= 0, 0, x)),
    "lrelu": (lambda x: pypto.lrelu(x, 0.25), lambda x: np.where(x >= 0, x, x / 4)),
    "sigmoid": (pypto.sigmoid, lambda x: 1 / (1 + np.exp(-x).astype(F32))),
    "gelu": (pypto.gelu, lambda x: x / 2 * erfc(-x / math.sqrt(2))),
    "x * x": (lambda x: x * x, np.square),
    "x ** 2": (lambda x: x**2, np.square),
    "x ** 0.5": (lambda x: x**0.5, lambda x: np.power(x, np.full_like(x, 0.5))),
    "x ** -2": (lambda x: x**-2, lambda x: x**-2.0),
    "x + 0": (lambda x: x + 0, lambda x: x + 0.0),
    "x * 41": (lambda x: x * 41, lambda x: x * 41),
    "x / 41": (lambda x: x / pypto.full(x.shape, 41, x.dtype), lambda x: x / 41),
    "through FP16": (
        lambda x: pypto.cast(pypto.cast(x, pypto.DT_FP16), x.dtype),
        lambda x: x.astype(np.float16),
    ),
    "through BF16": (
        lambda x: pypto.cast(pypto.cast(x, pypto.DT_BF16), x.dtype),
        lambda x: x.astype(jnp.bfloat16),
    ),
}
BINARY = {
    **{name: (OPS[name].function, getattr(operator, name)) for name in ("add", "sub", "mul")},
    **named("fmod hypot maximum minimum"),
    **{
        name: (as_float(OPS[name].function), getattr(operator, name))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    "logical_and": (as_float(pypto.logical_and), np.logical_and),
    "div": (pypto.div, np.divide),
    "floor_div": (pypto.floor_div, in_fp32(np.floor_divide)),
    "ceil_div": (pypto.ceil_div, in_fp32(lambda a, b: -(-a // b))),
    "remainder": (pypto.remainder, np.remainder),
    "pow": (pypto.pow, np.power),
    "atan2": (pypto.atan2, np.arctan2),
    "expand_exp_dif": (pypto.expand_exp_dif, lambda a, b: np.exp((a - b).astype(F32), dtype=float)),
    "alpha": (lambda a, b: pypto.add(a, b, alpha=3), in_fp32(lambda a, b: a + F32(3) * b)),
    "where": (lambda a, b: pypto.where(a < b, a, b), lambda a, b: np.where(a < b, a, b)),
    "clip": (lambda a, b: pypto.clip(a, b, b), lambda a, b: np.minimum(np.maximum(a, b), b)),
}
ELEMENTWISE = UNARY | BINARY
INEXACT = {
    *"cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh rsqrt erf erfc".split(),  # noqa: SIM905
    *"asin acos atan asinh acosh atanh sigmoid gelu hypot pow atan2 expand_exp_dif".split(),  # noqa: SIM905
    *("x ** 0.5", "x ** -2", "sqrt"),
}
EITHER_ZERO = {"maximum", "minimum", "clip", "sign"}  # NumPy's own choice depends on the CPU.


def specials(dtype):
    info = jnp.finfo(dtype)
    ends = [info.max, info.max / 4, info.tiny, info.smallest_subnormal, info.tiny / 2]
    plain = [0, 0.1, 0.5, 1, 1.7, 2.5, 3, 41, 100, 1e-20, 1e30, np.inf]
    sizes = np.array([*map(float, ends), *plain])
    return np.array([np.nan, *sizes, *-sizes]).astype(info.dtype)


def operands(dtype, columns=1):
    """Every pair of special values, each filling a row."""
    pairs = np.meshgrid(specials(dtype), specials(dtype))
    return [x.reshape(-1, 1).repeat(columns, 1) for x in pairs]


def flushed(x):
    return np.where(np.abs(x) < np.finfo(F32).tiny, np.copysign(0, x), x)


def complaints(name, got, inputs, path, label=None, formula=None, signed=True):
    """A line on the first few lanes of `got` that NumPy does not allow; or nothing."""
    formula, info = formula or ELEMENTWISE[name][1], jnp.finfo(got.dtype)
    wide = np.broadcast_arrays(*(x.astype(float) for x in inputs))
    readings = (lambda x: x,) if path in KEEP_SUBNORMALS else (lambda x: x, flushed)
    got, is_right = readings[-1](got.astype(float)), False
    for *on_inputs, on_result in itertools.product(readings, repeat=len(inputs) + 1):
        exact = np.asarray(formula(*(f(x) for f, x in zip(on_inputs, wide, strict=True))), float)
        # Every op computes in fp32, and 16-bit results are rounded from that.
        want = on_result(exact.astype(F32).astype(info.dtype).astype(float))
        is_near = got == want
        if name in INEXACT:
            floor = info.smallest_subnormal if path in KEEP_SUBNORMALS else np.finfo(F32).tiny
            floor = 4 * max(float(floor), float(info.smallest_subnormal))
            is_near = np.isclose(got, want, max(float(info.eps), 2e-5), floor)
        elif name == "div" and path in ("gpu", "tpu"):
            # They refine a rough quotient, which can miss by a place near a tie or an underflow.
            is_near = np.isclose(got, want, float(np.finfo(F32).eps), 0)
        if signed and name not in INEXACT | EITHER_ZERO:
            is_near &= np.signbit(got) == np.signbit(want)
        is_right |= is_near | (np.isnan(got) & np.isnan(want))
    if name in ("floor_div", "ceil_div", "remainder") and path not in KEEP_SUBNORMALS:
        is_right |= np.abs(np.fmod(*wide)) > np.abs(flushed(np.fmod(*wide)))  # It counts as zero.
    wrong = {
        f"{[float(x[at]) for x in wide]} gave {got[at]}, not {want[at]}": None
        for at in zip(*np.nonzero(~is_right), strict=True)
    }
    return [f"{label or name}: {'; '.join(list(wrong)[:3])}"] if wrong else []


def apply(name, a, b):
    return ELEMENTWISE[name][0](*used(name, a, b))


def used(name, a, b):
    return (a, b) if name in BINARY else (a,)


def assert_none(lines):
    assert not lines, "\n".join(lines)


def sampled(quick, *axes):
    """Every combination, of which all but the `quick` ones are slow."""
    return [pytest.param(*c, marks=[slow] * (c not in quick)) for c in itertools.product(*axes)]


@functools.cache
def alone(path, dtype):
    results = run(path, lambda a, b: [apply(n, a, b) for n in ELEMENTWISE], *operands(dtype))
    return dict(zip(ELEMENTWISE, results, strict=True))


def test_no_element_wise_op_on_floats_is_left_out():
    modules = tuple(f"pypto_jax._ops.{name}" for name in ("unary", "binary", "logic"))
    ops = [op for op in OPS.values() if op.function.__module__ in modules]
    on_floats = {op.name for op in ops if pypto.DT_FP32 in op.dtypes}
    assert on_floats - set(ELEMENTWISE) == {"clone", "prelu"}  # prelu is lrelu's formula.


@pytest.mark.parametrize(("path", "dtype"), sampled(QUICK, PATHS, DTYPES))
def test_each_op_alone(path, dtype):
    a, b = operands(dtype)
    results = alone(path, dtype).items()
    assert_none([line for n, got in results for line in complaints(n, got, used(n, a, b), path)])


@pytest.mark.parametrize(("path", "dtype"), sampled(QUICK, PATHS, DTYPES))
def test_each_op_with_a_broadcast_operand(path, dtype):
    column, row = specials(dtype)[:, None].repeat(35, 1), specials(dtype)[None]

    def body(a, b):
        return [apply(name, a, pypto.expand_clone(b, a.shape)) for name in BINARY]

    results = zip(BINARY, run(path, body, column, row), strict=True)
    assert_none([line for n, got in results for line in complaints(n, got, (column, row), path)])


@pytest.mark.parametrize(("path", "dtype"), sampled(QUICK, PATHS, DTYPES))
def test_each_op_under_a_long_reduction(path, dtype):
    a, b = operands(dtype, 4)
    assert a.size > LONG
    results = run(path, lambda a, b: [apply(n, a, b).amax(1, True) for n in ELEMENTWISE], a, b)
    lines = [
        complaints(n, got, used(n, a[:, :1], b[:, :1]), path, signed=False)
        for n, got in zip(ELEMENTWISE, results, strict=True)
    ]
    assert_none([*itertools.chain(*lines)])


def assert_pairs_are_right(path, dtype, first, seconds):
    """The second op is judged on the first's own result, whose last place it may magnify."""
    a, b = operands(dtype)
    between = alone(path, dtype)[first]
    # The first's result, from memory, cancels it exactly unless the two ops are fused.
    other = np.where(np.arange(len(a))[:, None] % 3 == 0, b[::-1], between)
    other[1::3] = -other[1::3]
    swapped = between.reshape(35, 35).T.reshape(-1, 1)
    orders = [(0, 1), (1, 0), (0, 2)]
    calls = [(n, order) for n in seconds for order in (orders if n in BINARY else orders[:1])]

    def body(a, b, other):
        values = apply(first, a, b), other, apply(first, b, a)
        return [apply(name, values[i], values[j]) for name, (i, j) in calls]

    values, lines = (between, other, swapped), []
    for (name, (i, j)), got in zip(calls, run(path, body, a, b, other), strict=True):
        inputs = used(name, values[i], values[j])
        lines += complaints(name, got, inputs, path, f"{name} of {first}, operands {i} and {j}")
    assert_none(lines)


@pytest.mark.parametrize("first", ["mul", "div", "exp", "x * x", "rsqrt", "lt"])
@pytest.mark.parametrize("form", FORMS)
def test_pairs_that_a_compiler_would_merge(form, first):
    seconds = ["add", "mul", "div", "log", "sqrt", "x ** 2"]
    seconds += random.Random(first).sample(sorted(ELEMENTWISE), 3)
    assert_pairs_are_right(form, "float32", first, seconds)


@slow
@pytest.mark.parametrize("first", ELEMENTWISE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_every_pair(form, dtype, first):
    assert_pairs_are_right(form, dtype, first, ELEMENTWISE)


@slow
@pytest.mark.parametrize("first", ["mul", "div", "add", "exp", "x * x", "sqrt", "pow", "lt"])
@pytest.mark.parametrize("path", sorted(set(PATHS) - {*FORMS, "eager"}))
def test_pairs_on_other_paths(path, first):
    assert_pairs_are_right(path, "float32", first, ["add", "sub", "mul", "div", "log", "sqrt"])


def top_two(x):
    return np.take_along_axis(x, ranked(x, 1, True)[:, :2], 1)


def rms_norm(x):
    return x / np.sqrt((x * x).mean(1, keepdims=True) + F32(1e-6))


# Each op along the rows, and its meaning on fp32.
ALONG_ROWS = {
    **{
        name: (functools.partial(OPS[name].function, dim=1), functools.partial(f, axis=1))
        for name, (_, f) in named("amax amin argmax argmin sum prod cumsum cumprod").items()
    },
    "amax of columns": (lambda x: pypto.amax(x.transpose(0, 1), 0), lambda x: x.max(1)),
    "x - amax": (lambda x: x - x.amax(1, True), lambda x: x - x.max(1, keepdims=True)),
    "var": (lambda x: pypto.var(x, 1), lambda x: x.var(1, ddof=1)),
    "softmax": (lambda x: pypto.softmax(x, 1), lambda x: softmax(x, 1)),
    "rms_norm": (pypto.rms_norm, rms_norm),
    "topk": (lambda x: pypto.topk(x, 2)[0], top_two),
    "argsort": (lambda x: pypto.argsort(x, 1), lambda x: ranked(x, 1, True)),
    "matmul": (
        lambda x: pypto.matmul(x, pypto.zeros(x.shape[1], 2, dtype=x.dtype)),
        lambda x: (x * 0).sum(1, keepdims=True).repeat(2, 1),
    ),
}


@pytest.mark.parametrize(
    ("path", "dtype", "width"),
    sampled([(*quick, 200) for quick in QUICK], PATHS, DTYPES, [3, 17, 200, LONG - 1, LONG + 1]),
)
def test_each_op_along_rows(path, dtype, width):
    """Rows of ones, with special values at the start, in the middle or at the end."""
    top = float(jnp.finfo(dtype).max)
    inserts = [[np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [np.inf, np.nan], [top], [-0.0]]
    x = np.ones((len(inserts), 3, width), jnp.dtype(dtype))
    for rows, values in zip(x, inserts, strict=True):
        for row, at in zip(rows, (0, width // 2, width - len(values)), strict=True):
            row[at : at + len(values)] = values
    x = x.reshape(-1, width)
    results = run(path, lambda x: [op(x) for op, _ in ALONG_ROWS.values()], x)
    for (name, (_, formula)), got in zip(ALONG_ROWS.items(), results, strict=True):
        want = formula(x.astype(F32)).astype(got.dtype).astype(float)
        error = 0 if got.dtype.kind == "i" else max(float(jnp.finfo(got.dtype).eps), 1e-4)
        np.testing.assert_allclose(got.astype(float), want, error, 1e-7, err_msg=name)
