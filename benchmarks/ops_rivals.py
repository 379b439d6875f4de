"""For each PyPTO op, the calls to time and torch's fastest form of each.

A tensor's axes are letters, which `ops.SIZES` turns into small or large ragged lengths.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

import pypto_jax as pypto
from pypto_jax._ops.declare import OPS

Function = Callable[..., Any]
Values = Callable[[Sequence[int], dict[str, int]], torch.Tensor]

# Of the dtypes that an op declares, the first of each group is timed.
MAIN_DTYPES = ("float32",), ("bfloat16", "float16"), ("int32",)


def between(low: float, high: float) -> Values:
    return lambda shape, _: _noise(tuple(shape)) * (high - low) + low


def places(axis: str) -> Values:
    """Indices into an axis, distinct along the last axis as far as they can be."""
    return lambda shape, sizes: _noise(tuple(shape)).argsort(-1) * 7919 % sizes[axis]


def anywhere(axis: str) -> Values:
    return lambda shape, sizes: _noise(tuple(shape)) * (sizes[axis] - 1)


@functools.lru_cache(8)
def _noise(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(len(shape)))


@dataclasses.dataclass(frozen=True)
class T:
    """A tensor. Its dtype is the row's, unless it has its own. torch gets an "index" as int64."""

    axes: Sequence[str | int] = "mn"
    values: Values | None = None
    dtype: str = ""


@dataclasses.dataclass
class Row:
    """`ours` and `theirs` take the tensors. `theirs` is given `out=` if it takes that."""

    name: str
    variant: str
    dtype: str
    tensors: Sequence[T]
    ours: Function
    theirs: Function
    updates: bool = False  # Whether the result is the first tensor, changed in place.
    gives_indices: bool = False
    is_random: bool = False
    is_tik: bool = False  # Then `ours` builds a kernel for a list of tensors.

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.name, self.variant, self.dtype)))


ROWS: list[Row] = []
X, POSITIVE, UNIT = T(), T(values=between(1, 100)), T(values=between(-0.99, 0.99))


def _main_dtypes(name: str) -> Iterator[str]:
    declared = {each.dtype.name for each in OPS[name].dtypes}
    for group in MAIN_DTYPES:
        yield from [dtype for dtype in group if dtype in declared][:1]


def rival(
    name: str,
    theirs: Function,
    *args: Any,
    ours: Function | None = None,
    variant: str = "",
    dtypes: Sequence[str] = (),
    **options: bool,
) -> None:
    """Rows in which both sides get `args`."""

    def bound(function: Function) -> Function:
        def call(*tensors: Any, **out: Any) -> Any:
            given = iter(tensors)
            return function(*(next(given) if isinstance(x, T) else x for x in args), **out)

        return call

    tensors, sides = [x for x in args if isinstance(x, T)], (ours or OPS[name].function, theirs)
    for dtype in dtypes or _main_dtypes(name):
        ROWS.append(Row(name, variant, dtype, tensors, *map(bound, sides), **options))


def _copied(view: Function) -> Function:
    """torch's layout ops only make views, so the copy is what is timed."""

    def form(*args: Any, out: Any = None) -> Any:
        parts = view(*args)
        if isinstance(parts, tuple):
            return tuple(form_of(*pair) for pair in zip(parts, out or (None, None), strict=True))
        return form_of(parts, out)

    def form_of(x: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        return x.clone(memory_format=torch.contiguous_format) if out is None else out.copy_(x)

    return form


FLOATS, FP32 = ("float32", "bfloat16"), ("float32",)

# One tensor.
for name in """abs neg sign exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc ceil floor
    trunc round sigmoid bitwise_not logical_not isnan isfinite signbit""".split():  # noqa: SIM905
    rival(name, getattr(torch, name), X, dtypes=FLOATS * name.startswith("exp"))
for name in ("reciprocal", "sqrt", "rsqrt", "log", "log2", "log10", "log1p", "acosh"):
    rival(name, getattr(torch, name), POSITIVE)
for name in ("asin", "acos", "atanh"):
    rival(name, getattr(torch, name), UNIT)
rival("cbrt", lambda x, out=None: torch.pow(x, 1 / 3, out=out), POSITIVE)
rival("relu", lambda x, out=None: torch.clamp_min(x, 0, out=out), X)
rival("lrelu", torch._C._nn.leaky_relu, X, 0.25)
rival("gelu", functional.gelu, X)
rival("clone", _copied(lambda x: x), X)

# Two or three tensors.
for name in """add sub mul maximum minimum hypot atan2 bitwise_and bitwise_or bitwise_xor
    eq ne lt le gt ge logical_and""".split():  # noqa: SIM905
    rival(name, getattr(torch, name), X, X)
for name in ("div", "remainder", "fmod", "gcd"):
    rival(name, getattr(torch, name), X, POSITIVE)
for name in ("bitwise_left_shift", "bitwise_right_shift"):
    rival(name, getattr(torch, name), X, T(values=between(0, 9)))
rival("add", torch.add, X, T("n"), variant="a row", dtypes=FP32)
rival("add", torch.add, X, T(("m", 1)), variant="a column", dtypes=FP32)
rival("floor_div", torch.floor_divide, X, POSITIVE)
rival("ceil_div", lambda a, b: torch.floor_divide(-a, b).neg_(), X, POSITIVE)
rival("pow", torch.pow, T(values=between(1, 9)), T(values=between(0, 5)))
rival("pow", torch.pow, POSITIVE, 1.7, variant="by a scalar", dtypes=FP32)
rival("expand_exp_dif", lambda a, b, out=None: torch.sub(a, b, out=out).exp_(), UNIT, T(("m", 1)))
rival("where", torch.where, T(dtype="bool"), X, X)
rival("clip", torch.clip, X, -1, 2)
rival("prelu", functional.prelu, T("abc"), T("b"))

# Conversion.
for source, target in (
    *((a, b) for pair in (("float32", x) for x in ("bfloat16", "float16", "int32", "int8"))
      for a, b in (pair, pair[::-1])),
    ("float32", "float8_e4m3fn"), ("float8_e4m3fn", "float32"), ("int32", "int64"),
):  # fmt: skip
    kind = next(each for each in OPS["cast"].dtypes if each.dtype.name == target)
    rival(
        "cast",
        lambda x, out=None, to=target: x.to(getattr(torch, to)) if out is None else out.copy_(x),
        X,
        ours=functools.partial(pypto.cast, dtype=kind),
        variant=f"to {target} from",
        dtypes=[source],
    )
rival("pack", _copied(lambda x: x.view(-1).view(torch.uint8)), X, dtypes=FP32)
rival(
    "unpack",
    _copied(lambda x, _: x.view(torch.int32)),
    T("z", between(0, 255)),
    pypto.DT_INT32,
    dtypes=["uint8"],
)

# Along each axis: of a matrix, of one with short rows, and of one long row.
NEAR_ONE = between(0.999, 1.001)
for axes, dim in (("mn", 0), ("mn", 1), ("ls", 0), ("ls", 1), ("z", 0)):
    along = functools.partial(
        rival, variant=f"along {dim} of {axes}", dtypes=() if axes == "mn" else FP32
    )
    for name in ("sum", "amax", "amin", "softmax", "cumsum"):
        along(name, getattr(torch, name), T(axes), dim, ours=OPS[name].function)
    for name in ("prod", "cumprod"):
        along(name, getattr(torch, name), T(axes, NEAR_ONE), dim)
    for name in ("argmax", "argmin"):
        along(name, getattr(torch, name), T(axes), dim, gives_indices=True)
    along("var", torch.var, T(axes), dim)
    if dim or axes != "ls":
        along(
            "argsort",
            lambda x, dim: torch.argsort(x, dim=dim, descending=True, stable=True),
            T([{"m": "r", "l": "k", "z": "v"}.get(axis, axis) for axis in axes]),
            dim,
            gives_indices=True,
        )
for axes, k, dim in (("v", 50, 0), ("v", 1000, 0), ("mn", 8, 1), ("mn", 8, 0), ("ls", 2, 1)):
    rival(
        "topk",
        lambda x, k, dim, out=None: torch.topk(x, min(k, x.shape[dim]), dim, out=out),
        *(T(axes), k, dim),
        ours=lambda x, k, dim: pypto.topk(x, min(k, x.shape[dim]), dim),
        variant=f"{k} along {dim} of {axes}",
        dtypes=FLOATS[: 1 + (k == 50)],
        gives_indices=True,
    )
rival("rms_norm", lambda x, gain: functional.rms_norm(x, gain.shape, gain, 1e-6), X, T("n"))


def _online_softmax(scores: torch.Tensor, scale: float) -> tuple[torch.Tensor, ...]:
    peak = (scores := scores * scale).amax(0, keepdim=True)
    weights = scores.sub_(peak).exp_()
    return weights.bfloat16(), peak, weights.sum(0, keepdim=True)


def _merged(*state: torch.Tensor) -> tuple[torch.Tensor, ...]:
    peak = torch.maximum(state[0], state[3])
    old, new = (state[0] - peak).exp_(), (state[3] - peak).exp_()
    return peak, *((state[k] * old).addcmul_(state[k + 3], new) for k in (1, 2))


rival("online_softmax", _online_softmax, X, 0.5)
rival("online_softmax_update", _merged, *[T((1, "n")), T((1, "n")), X] * 2)

# Creation. The tensor only gives the shape.
for name, value in (("zeros", 0), ("ones", 1), ("full", 3)):
    rival(
        name,
        lambda x, value, out=None: (torch.empty_like(x) if out is None else out).fill_(value),
        *(X, value),
        ours=lambda x, value, name=name: OPS[name].function(
            x.shape, *[value] * (name == "full"), dtype=x.dtype
        ),
        dtypes=FP32,
    )
rival(
    "arange",
    lambda x, out=None: torch.arange(len(x), dtype=x.dtype, out=out),
    T("z"),
    ours=lambda x: pypto.arange(x.shape[0]),
    dtypes=["int32"],
)
rival("one_hot", functional.one_hot, T("k", between(0, 49), "index"), 50)
for name, draw in (("uniform", torch.rand), ("normal", torch.randn)):
    rival(
        name,
        lambda x, out=None, draw=draw: draw(x.shape, dtype=x.dtype, out=out),
        X,
        ours=lambda x, name=name: OPS[name].function(x.shape, [1234], [0, 1], [1], x.dtype),
        is_random=True,
    )

# Layout.
rival("view", _copied(lambda x: x[1:, 2:]), X, ours=lambda x: x[1:, 2:], dtypes=FP32)
rival("reshape", _copied(torch.reshape), X, [-1], dtypes=FP32)
rival("unsqueeze", _copied(torch.unsqueeze), X, 1, dtypes=FP32)
for axes in ("mn", "ls", "sl"):
    rival("transpose", _copied(torch.transpose), T(axes), 0, 1, variant=axes, dtypes=FLOATS)
rival("transpose", _copied(torch.transpose), X, 0, 1, variant="mn", dtypes=["int8"])
for order in ([1, 0, 2], [0, 2, 1], [2, 1, 0], [1, 2, 0], [2, 0, 1]):
    rival("permute", _copied(torch.permute), T("abc"), order, variant=str(order), dtypes=FP32)
rival("expand_clone", _copied(lambda x: x.expand(-1, 37)), T(("k", 1)), dtypes=FP32,
      ours=lambda x: x.expand_clone([x.shape[0], 37]))  # fmt: skip
for axes, dim in (("mn", 0), ("mn", 1), ("ls", 1)):
    rival(
        "concat",
        lambda a, b, dim, out=None: torch.cat([a, b], dim, out=out),
        *(T(axes), T(axes), dim),
        ours=lambda a, b, dim: pypto.concat([a, b], dim),
        variant=f"along {dim} of {axes}",
        dtypes=FP32,
    )
EVEN = T("me")


def _woven(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
    halves = zip(a.chunk(2, -1), b.chunk(2, -1), strict=True)
    return tuple(torch.stack(pair, -1).flatten(1) for pair in halves)


rival("interleave", _woven, EVEN, EVEN, dtypes=FLOATS)
rival("deinterleave", _copied(lambda x: (x[:, ::2], x[:, 1::2])), EVEN, dtypes=FLOATS)
rival("gathermask", _copied(lambda x, _: x[:, 2::4]), EVEN, 5, dtypes=FLOATS)
rival("pad", functional.pad, X, (1, 2, 3, 0), dtypes=FLOATS)
rival(
    "fillpad",
    lambda x: functional.pad(x[:-1, :-3], (0, 3, 0, 1)),
    X,
    ours=lambda x: pypto.fillpad(pypto.view(x, valid_shape=[x.shape[0] - 1, x.shape[1] - 3])),
    dtypes=FP32,
)
for name in ("tril", "triu"):
    rival(name, getattr(torch, name), X, 1, dtypes=FLOATS)
for name, write in (("assemble", torch.Tensor.copy_), ("atomic_add", torch.Tensor.add_)):
    rival(
        name,
        lambda out, x, write=write: write(out, x),
        *(X, X),
        ours=lambda out, x, name=name: OPS[name].function(x, [0, 0], out),
        updates=True,
        dtypes=FLOATS,
    )

# Gathers and scatters.
for dim, axis in enumerate("mn"):
    along = functools.partial(rival, variant=f"along {dim}", dtypes=FLOATS)
    each, some = T("mn", anywhere(axis), "index"), T(axis, places(axis), "index")
    along("gather", torch.gather, X, dim, each)
    along("index_select", torch.index_select, X, dim, some)
    along("scatter", torch.scatter, X, dim, each, X)
    along(
        "scatter_",
        torch.Tensor.scatter_add_,
        *(X, dim, each, X),
        ours=functools.partial(pypto.scatter_, reduce="add"),
        variant=f"adding along {dim}",
        updates=True,
    )
    along("index_add", torch.index_add, X, dim, some, X)
    along("index_add_", torch.Tensor.index_add_, X, dim, some, X, updates=True)
ROW_PLACES = T("m", places("m"), "index")
rival("index_add_ub", torch.index_add, X, 0, ROW_PLACES, X, dtypes=FP32)
rival("index_add__ub", torch.Tensor.index_add_, X, 0, ROW_PLACES, X, dtypes=FP32, updates=True)
rival(
    "index_put_",
    lambda x, rows, new: x.index_copy_(0, rows, new),
    *(X, ROW_PLACES, X),
    ours=lambda x, rows, new: pypto.index_put_(x, (rows,), new),
    updates=True,
)
rival(
    "scatter_update",
    lambda x, _, rows, new: x.index_copy_(0, rows[0], new),
    *(X, -2, T((1, "m"), places("m"), "index"), X),
    updates=True,
)


def _paged(cache: Any, tokens: Any, table: Any, out: Any = None) -> Any:
    return torch.index_select(cache, 0, table[0, tokens[0]], out=out)


PAGED = X, *[T((1, "m"), places("m"), "index")] * 2
for name, rest in (
    ("gather_in_ub", lambda x: [-2]),
    ("gather_in_l1", lambda x: [x.shape[1], 0, 0]),
):
    rival(
        name,
        _paged,
        *PAGED,
        ours=lambda *xs, name=name, rest=rest: OPS[name].function(*xs, 1, *rest(xs[0])),
        dtypes=FP32,
    )

# Products. `benchmarks.library` has their many shapes.
rival("matmul", torch.matmul, T("rm", UNIT.values), T("mr", UNIT.values), dtypes=FLOATS)
rival(
    "transposed_batchmatmul",
    lambda a, b, _: torch.bmm(a.transpose(0, 1), b).transpose(0, 1).contiguous(),
    *(T("bsc", UNIT.values), T("scc", UNIT.values), pypto.DT_BF16),
)


def _scaled_mm(a: Any, b: Any, _: Any, of_a: Any, of_b: Any) -> Any:
    left = a.float().unflatten(1, (-1, 32)) * of_a.flatten(1).float()[..., None]
    right = b.float().unflatten(0, (-1, 32)) * of_b.transpose(1, 2).flatten(0, 1).float()[:, None]
    return left.flatten(1) @ right.flatten(0, 1)


SCALES = between(0.5, 4), "float8_e8m0fnu"
rival(
    "scaled_mm",
    _scaled_mm,
    *(
        T(("r", 512)),
        T((512, "r")),
        pypto.DT_FP32,
        T(("r", 8, 2), *SCALES),
        T((8, "r", 2), *SCALES),
    ),
    dtypes=["float8_e4m3fn"],
)
for variant, x, weight, stride in (
    ("depthwise 7×7", ("o", "f", "h", "h"), ("f", 1, 7, 7), 1),
    ("depthwise 3×3, stride 2", ("o", "f", "h", "h"), ("f", 1, 3, 3), 2),
    ("depthwise 4", ("o", "r", "m"), ("r", 1, 4), 1),
    ("3×3", ("o", "f", "h", "h"), ("f", "f", 3, 3), 1),
    ("3×3, stride 2", ("o", "f", "h", "h"), ("f", "f", 3, 3), 2),
    ("1×1", ("o", "f", "h", "h"), ("f", "f", 1, 1), 1),
    ("7×7 of 3 channels, stride 2", ("o", 3, "c", "c"), ("f", 3, 7, 7), 2),
):
    rank, edge = len(x) - 2, int(weight[-1]) // 2
    rival(
        "conv",
        lambda x, w, step, edge, n=rank: getattr(torch, f"conv{n}d")(
            x, w, None, step, edge, 1, x.shape[1] // w.shape[1]
        ),
        *(T(x, UNIT.values), T(weight, UNIT.values), stride, edge),
        ours=lambda x, w, step, edge, n=rank: pypto.conv(
            x, w, x.dtype, [step] * n, [edge] * 2 * n, [1] * n, groups=x.shape[1] // w.shape[1]
        ),
        variant=variant,
        dtypes=FLOATS[: 1 + (variant in ("3×3", "depthwise 7×7"))],
    )

# Quantisation.
SCALE = T(("m", 1), between(1, 9), "float32")
rival(
    "quantize",
    lambda x, scale, *_: (x * scale).round_().clamp_(-128, 127).to(torch.int8),
    *(X, SCALE, pypto.DT_INT8, -1),
)
rival(
    "dequantize",
    lambda x, scale, *_, out=None: torch.mul(x, scale, out=out),
    *(X, SCALE, pypto.DT_FP32, -1),
    dtypes=["int8"],
)


def _quant_mx(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    runs = x.unflatten(1, (-1, 2, 32))
    scale = runs.abs().amax(-1, keepdim=True).float().log2_().floor_().sub_(8).exp2_()
    small = (runs / scale).clamp_(-448, 448).to(torch.float8_e4m3fn)
    return small.flatten(1), scale[..., 0].to(torch.float8_e8m0fnu)


rival("quant_mx", _quant_mx, T("me"))
