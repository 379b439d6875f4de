"""What each op means, in NumPy."""

import math
import operator

import numpy as np

import pypto_jax as pypto
from tests.pypto_jax.ops.harness import Case, T, below, is_float, mild

CASES = []
X, M = T(), T(values=mild)


def case(name, reference, *args, result=None, written=None, atol=2e-38, call=None, **kwargs):
    CASES.append(Case(name, reference, args, kwargs, result, written, atol, call))


def floating(dtype):
    return dtype if is_float(dtype) else "float32"


def positive(rng, shape, dtype):
    return np.abs(mild(rng, shape, dtype)) + 1


def nonzero(rng, shape, dtype):
    values = mild(rng, shape, dtype)
    return np.where(values == 0, 3, values)


def index(axes, limit, dtype="int32"):
    return T(axes, below(limit), dtype)


# One input.
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
for name in "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh".split():  # noqa: SIM905
    case(name, getattr(np, name), X, result=floating)
for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    case(f"a{name}", getattr(np, f"arc{name}"), X)
for name in ("abs", "sign", "ceil", "floor", "trunc", "round"):
    case(name, getattr(np, name), X)
for name in ("logical_not", "isnan", "isfinite"):
    case(name, getattr(np, name), X, result="bool")
case("neg", np.negative, X)
case("reciprocal", lambda x: 1 / x, X)
case("rsqrt", lambda x: 1 / np.sqrt(x), X)
case("log", lambda x, _: np.log2(x), X, pypto.LogBaseType.LOG_2)
case("log", lambda x, _: np.log(x), X, pypto.PrecisionType.HIGH_PRECISION)
case("erf", erf, X)
case("erfc", erfc, X)
case("gelu", lambda x: x * erfc(-x / math.sqrt(2)) / 2, M, atol=1e-7)
case("round", np.round, M, 1)
case("round", np.round, M, -1)
case("relu", lambda x: np.maximum(x, 0), X)
case("lrelu", lambda x, slope: np.where(x >= 0, x, slope * x), X, 0.25)
case("sigmoid", lambda x: 1 / (1 + np.exp(-x)), X)
case("bitwise_not", lambda x: 1 - x, index("mn", 2, "bool"), result="bool")
case("bitwise_not", np.invert, T(dtype="int16"), result="int16")
case("clone", np.copy, X)
case("signbit", lambda x: np.signbit(x) & ~np.isnan(x), X, result="bool")
case("cast", lambda x, _: x, M, pypto.DT_FP16, result="float16")

# Two or three inputs.
for name in ("add", "sub", "mul"):
    case(name, getattr(operator, name), X, X)
    case(name, getattr(operator, name), T(("m", 1)), T("n"))
    case(name, getattr(operator, name), 3, X)
case("add", lambda a, b, alpha: a + alpha * b, M, M, alpha=2)
case("sub", lambda a, b, alpha: a - alpha * b, M, M, alpha=2)
case("div", np.divide, X, X, result=floating)
case("div", np.divide, X, 4, result=floating)
case("floor_div", np.floor_divide, M, T(values=nonzero))
case("ceil_div", lambda a, b: np.ceil(a / b), X, T(values=nonzero))
case("remainder", np.remainder, X, T(values=nonzero))
case("remainder", np.remainder, 7, T(values=nonzero))
case("fmod", np.fmod, X, X)
case("pow", np.power, M, T(values=below(6)))
case("pow", np.power, M, 3)
case("pow", np.power, M, 7)
case("expand_exp_dif", lambda a, b: np.exp(a - b), M, T(("m", 1), mild))
case("atan2", np.arctan2, X, X)
for name in ("maximum", "minimum", "gcd", "hypot", "bitwise_and", "bitwise_or", "bitwise_xor"):
    case(name, getattr(np, name), X, X)
for name in ("left_shift", "right_shift"):
    case(f"bitwise_{name}", getattr(np, name), X, T(values=below(8)))
    case(f"bitwise_{name}", getattr(np, name), 5, T(values=below(8)))
for name in ("eq", "ne", "lt", "le", "gt", "ge"):
    case(name, getattr(operator, name), X, X, result="bool")
    case(name, getattr(operator, name), X, 1.0, result="bool")
case("logical_and", np.logical_and, X, T("n", dtype="float16"), result="bool")
case("where", np.where, T(("m", 1), dtype="bool"), X, T("n"))
case("where", np.where, T(dtype="bool"), X, 2)
case("where", np.where, T(dtype="bool"), 1, -math.inf, result="float32")
case("clip", np.clip, X, T("n"), X)
case("clip", np.clip, X, 3, -2)
case("clip", np.clip, X, None, 1)
case("prelu", lambda x, w: np.where(x >= 0, x, w[:, None] * x), T("bmn"), T("m", mild))


# Reductions, scans and sorting.
def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def ranked(x, axis, descending):
    def order(row):
        keys = [(True, 0) if np.isnan(value) else (False, value) for value in row]
        return np.array(sorted(range(len(row)), key=keys.__getitem__, reverse=descending))

    return np.apply_along_axis(order, axis, x)


def topk(x, k, dim, largest):
    best = ranked(x, dim, largest)[..., :k]
    return np.take_along_axis(x, best, dim), best


def folding(function):
    return lambda x, dim, keepdim=False: np.atleast_1d(function(x, dim, keepdims=keepdim))


for name, values in {"sum": M, "prod": M, "amax": X, "amin": X, "argmax": X, "argmin": X}.items():
    options = {"result": "int32" if "arg" in name else None, "atol": 2e-6}
    case(name, folding(getattr(np, name)), values, -1, True, **options)
    case(name, folding(getattr(np, name)), T("bmn", mild), 1, **options)
case("sum", folding(np.sum), T("n", mild), 0, atol=2e-6)
case("sum", lambda x: x.sum().reshape(1), M, atol=1e-5)
case("var", lambda x: x.var(ddof=1).reshape(1), M)
case(
    "var",
    lambda x, dim, correction: x.var(dim, ddof=correction),
    T("bmn", mild),
    (0, 2),
    correction=0.5,
)
case("softmax", softmax, M, -1)
case("softmax", softmax, M, 0)
case(
    "rms_norm", lambda x, g, e: x / np.sqrt((x * x).mean(-1)[:, None] + e) * g, M, T("n", mild), 0.5
)
case("cumsum", np.cumsum, M, 1, result=lambda d: d if is_float(d) else "int64", atol=2e-6)
case("cumprod", np.cumprod, M, 0)
for flag in (True, False):
    case("topk", topk, X, 6, -1, flag, result=(None, "int32"))
    case("argsort", ranked, X, -1, flag, result="int32")
    case("argsort", ranked, T(values=below(3)), 0, flag, result="int32")


# Creation.
def like(op):
    return lambda x, *args: op(*args, dtype=x.dtype)


def weave(a, b):
    return tuple(np.split(np.stack([a, b], -1).reshape(len(a), -1), 2, -1))


case("full", lambda _, shape, value: np.full(shape, value), X, [2, 3], 1, call=like(pypto.full))
case("zeros", lambda _, shape: np.zeros(shape), X, (2, 3), call=like(pypto.zeros))
case("ones", lambda _, *shape: np.ones(shape), X, 2, 3, call=like(pypto.ones))
case("arange", np.arange, 5, result="int32")
case("arange", np.arange, 9, -2, -3, result="int32")
case("arange", np.arange, 1, 3, 0.75, result="float32")
case("one_hot", lambda x, count: np.eye(count)[x], T(values=below(5)), 5, result="int64")

# Layout.
case("view", lambda x, *_: x[1:, 2:], X, [16, 16], [1, 2])
case("reshape", lambda x, _: x.reshape(-1, 2), T(("m", 3, 2)), [-1, 2])
case("reshape", lambda x, _: x.reshape(-1, 2, 3), T(("m", 6)), [-1, 2, 3])
case("unsqueeze", np.expand_dims, X, -1)
case("transpose", np.swapaxes, T("bmn"), -1, 0)
case("permute", np.transpose, T("bmn"), [2, 0, 1])
case(
    "expand_clone",
    lambda x: x.repeat(3, 1),
    T(("m", 1)),
    call=lambda x: x.expand_clone([x.shape[0], 3]),
)
case(
    "concat",
    lambda a, b: np.hstack([a, b, a]),
    T(("m", 2)),
    T(("m", 3)),
    call=lambda a, b: pypto.concat([a, b, a], -1),
)
case(
    "pad",
    lambda x, *_: np.pad(x, [(3, 0), (1, 2)], constant_values=7),
    T((3, 4)),
    (1, 2, 3, 0),
    "constant",
    7,
)
case(
    "fillpad",
    lambda x: np.pad(x[:2, :1], [(0, 1), (0, 3)], constant_values=7),
    T((3, 4)),
    call=lambda x: pypto.fillpad(pypto.view(x, valid_shape=[2, 1]), value=7),
)
case("tril", np.tril, T("bmn"), 1)
case("triu", np.triu, X, -1)
case("triu", np.triu, X, 2, call=pypto.Tensor.triu_, written=0)
case("tril", np.tril, X, call=pypto.Tensor.tril_, written=0)
case("interleave", weave, T(("m", 6)), T(("m", 6)))
case("deinterleave", lambda x: (x[:, ::2], x[:, 1::2]), T(("m", 6)))
case(
    "deinterleave",
    lambda *x: (np.hstack(x)[:, ::2], np.hstack(x)[:, 1::2]),
    T(("m", 6)),
    T(("m", 6)),
)
case("gathermask", lambda x, _: x[:, 1::2], T(("m", 8)), 2)
case("gathermask", lambda x, _: x[:, 2::4], T(("m", 8)), 5)
case(
    "pack", lambda x: x.astype("<i2").view("u1").ravel(), T(("m", 3), dtype="int16"), result="uint8"
)
case("unpack", lambda x, _: x.astype("u1").view("<i4"), T((12,)), pypto.DT_INT32, result="int32")


# Writes, gathers and scatters.
def written_at(combine):
    def reference(tile, offsets, out):
        out[1 : 1 + len(tile), 2:] = combine(out[1 : 1 + len(tile), 2:], tile[:, :3])
        return out

    return reference


def scatter(x, dim, index, src, reduce=None):
    combine = {None: lambda _, new: new, "add": operator.add, "multiply": operator.mul}[reduce]
    for at in np.ndindex(index.shape):
        target = (*at[:dim], index[at], *at[dim + 1 :])
        x[target] = combine(x[target], src[at] if np.ndim(src) else src)
    return x


def scatter_update(cache, dim, index, src):
    rows = cache.reshape(-1, cache.shape[-1])
    for row, new in zip(index.ravel(), src.reshape(index.size, -1), strict=True):
        if row >= 0:
            rows[row] = new
    return cache


def index_add(x, dim, index, source, alpha=1):
    np.add.at(x, (slice(None),) * dim + (index,), alpha * source)
    return x


def index_put(x, rows, columns, values, accumulate):
    for at, value in zip(zip(rows, columns, strict=True), values, strict=True):
        x[at] = x[at] * accumulate + value
    return x


def paged(cache, tokens, table, size):
    return cache[table[0, tokens[0] // size] * size + tokens[0] % size]


SMALL = T(values=below(4))
case("assemble", written_at(lambda _, new: new), X, [1, 2], T((12, 5)), written=2)
case("atomic_add", written_at(np.add), X, [1, 2], T((12, 5)), written=2)
case("gather", lambda x, dim, i: np.take_along_axis(x, i, dim), X, 1, index("mk", 6))
case(
    "gather",
    lambda x, dim, i: np.take_along_axis(x[:, :3], i, dim),
    X,
    0,
    index(("k", 3), 4, "int64"),
)
case("index_select", lambda x, dim, i: x.take(i, dim), T("bmn"), 1, index("k", 4))
case("index_select", lambda x, dim, i: x.take(i, dim), X, 0, index("bk", 4, "int64"))
case("scatter", scatter, X, 1, index("mk", 6), T("mk"))
case("scatter", scatter, X, 0, index(("k", 3), 4, "int64"), 2)
case("scatter_", scatter, SMALL, 1, index("mk", 6), T("mk", below(4)), reduce="add", written=0)
case("scatter_", scatter, SMALL, 0, index(("k", 3), 4), 2, reduce="multiply", written=0)
ROWS = T(("m", 2), lambda rng, shape, _: rng.integers(-2, 12, shape), "int64")
case("scatter_update", scatter_update, T((3, 4, 1, "n")), -2, ROWS, T(("m", 2, 1, "n")), written=0)
case("scatter_update", scatter_update, T((12, 3)), -2, index(("m", 1), 12), T(("m", 3)), written=0)
for name in ("index_add", "index_add_ub"):
    case(name, index_add, SMALL, 1, index("k", 6), T("mk", below(4)), alpha=2)
for name in ("index_add_", "index_add__ub"):
    case(name, index_add, SMALL, 0, index("k", 4, "int64"), T("kn", below(4)), written=0)
for flag in (True, False):
    case(
        "index_put_",
        index_put,
        T("bmn", below(4)),
        index("k", 2),
        index("k", 4),
        T("kn", below(4)),
        flag,
        written=0,
        call=lambda x, i, j, *rest: pypto.index_put_(x, (i, j), *rest),
    )
PAGED = T((20, "n")), index((1, "k"), 12), index((1, 3), 5), 4
case("gather_in_ub", lambda *args: paged(*args[:4]), *PAGED, -2)
case("gather_in_l1", lambda *args: paged(*args[:4])[:, :5], *PAGED, 5, True, True)


# Products.
def summed(dtype):
    return "float32" if is_float(dtype) else "int32"


def wide_matmul(a, b, **flags):
    return pypto.matmul(
        a, b, pypto.DT_INT32 if a.dtype == pypto.DT_INT8 else pypto.DT_FP32, **flags
    )


def correlate(x, weight, bias):
    """Strides (2, 1), paddings (1, 0, 0, 2), dilations (1, 2) and two groups."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (2, 5), (2, 3))[:, :, ::2, :, :, ::2]
    groups = zip(np.split(patches, 2, 1), np.split(weight, 2), strict=True)
    total = np.concatenate([np.einsum("bchwij,ocij->bohw", *pair) for pair in groups], 1)
    return np.maximum(total + bias[:, None, None], 0)


def conv(x, weight, bias):
    extras = {"bias_tensor": bias, "relu_type": pypto.ConvReLuType.RELU}
    return pypto.conv(
        x, weight, x.dtype, [2, 1], [1, 0, 0, 2], [1, 2], groups=2, extend_params=extras
    )


PRODUCT = {"result": summed, "atol": 2e-5, "call": wide_matmul}
case("matmul", np.matmul, T("mk", mild), T("kn", mild), **PRODUCT)
case(
    "matmul",
    lambda a, b, **_: a.mT @ b.mT,
    T("bkm", mild),
    T((1, "n", "k"), mild),
    a_trans=True,
    b_trans=True,
    **PRODUCT,
)
case(
    "transposed_batchmatmul",
    lambda a, b, _: np.einsum("mbk,bkn->mbn", a, b),
    T("mbk", mild),
    T("bkn", mild),
    pypto.DT_FP16,
    result="float16",
)
case(
    "conv",
    correlate,
    T(("b", 4, "m", "n"), mild),
    T((6, 2, 2, 3), mild),
    T((6,), mild),
    call=conv,
    atol=2e-5,
)


# Quantisation and partial softmax.
def quantize(x, scale, otype, axis, zero=None):
    shifted = x * np.expand_dims(scale, axis) + (0 if zero is None else np.expand_dims(zero, axis))
    return np.clip(np.rint(shifted), np.iinfo(otype.dtype).min, np.iinfo(otype.dtype).max)


def online_softmax(scores, scale):
    peak = (scores * scale).max(0, keepdims=True)
    weights = np.exp(scores * scale - peak)
    return weights, peak, weights.sum(0, keepdims=True)


def merge(old_max, old_sum, old_output, new_max, new_sum, new_output):
    peak = np.maximum(old_max, new_max)
    old, new = np.exp(old_max - peak), np.exp(new_max - peak)
    return peak, old * old_sum + new * new_sum, old * old_output + new * new_output


SCALES = {axis: T(axis, below(90), "float32") for axis in "mn"}
case("quantize", quantize, M, SCALES["m"], pypto.DT_INT8, -1, result="int8")
case("quantize", quantize, M, SCALES["n"], pypto.DT_UINT8, -2, SCALES["n"], result="uint8")
case(
    "dequantize",
    lambda x, s, _, axis, z: (x + z) * s,
    X,
    SCALES["n"],
    pypto.DT_FP32,
    0,
    SCALES["n"],
    result="float32",
)
case("online_softmax", online_softmax, M, 0.5, result=("bfloat16", None, None))
case("online_softmax_update", merge, *[T((1, "n"), mild), T((1, "n"), positive), M] * 2, atol=1e-6)
