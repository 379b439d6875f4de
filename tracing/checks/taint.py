"""Taint propagation through a jaxpr: which lanes of the results depend on a marked input lane?

A mark is a nonzero uint16. Where several meet, the largest goes on:

    cumsum(x), with the marks [0, 3, 0, 0] on x    has the marks [0, 3, 3, 3]
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..jaxprs.compat import interpret, rebind
from ..jaxprs.kinds import MOVES

MARK = np.dtype(np.uint16)

_MIXES_ALL = ("while", "scan", "cond", "conv_general_dilated")


def marks_of(*operands: Array, jaxpr: ClosedJaxpr, widest: np.dtype) -> list[Any]:
    """The marks of the results, given the jaxpr's inputs and then their marks."""
    count = len(jaxpr.in_avals)
    args = [x.astype(aval.dtype) for x, aval in zip(operands, jaxpr.in_avals, strict=False)]
    marks = [jnp.broadcast_to(m, x.shape) for m, x in zip(operands[count:], args, strict=True)]
    pairs = list(zip(args, marks, strict=True))
    return [m for _, m in interpret(jaxpr, pairs, _marked, lambda x, _: (x, _clean(x)))]


def _clean(x: Array) -> Array:
    return jnp.zeros(jnp.shape(x), MARK)


def _marked(eqn: JaxprEqn, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    inputs, marks = [x for x, _ in pairs], [m for _, m in pairs]
    results = rebind(eqn, inputs)
    found = zip(results, _through(eqn, inputs, marks, results), strict=True)
    return [(x, jnp.broadcast_to(m, jnp.shape(x))) for x, m in found]


def largest(*marks: Any) -> Any:
    return functools.reduce(jnp.maximum, marks, jnp.zeros((), MARK))


def largest_where(marks: Array, lanes: Array) -> Array:
    return jnp.where(lanes, marks, marks.dtype.type(0)).max()


def _anywhere(marks: Sequence[Any]) -> Any:
    return largest(*[jnp.max(mark, initial=0) for mark in marks])


def _through(eqn: JaxprEqn, inputs: list[Any], marks: list[Any], results: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    moved: Any
    if name in MOVES:
        data = MOVES[name] or len(marks)
        moved = rebind(eqn, [*marks[:data], *inputs[data:]])
        return [jnp.maximum(mark, _anywhere(marks[data:])) for mark in moved]
    if name == "select_n":
        return [jnp.maximum(marks[0], lax.select_n(inputs[0], *marks[1:]))]
    if name in ("and", "or") and results[0].dtype == bool:
        # One known operand can decide the result alone.
        decided = [(x == (name == "or")) & (m == 0) for x, m in zip(inputs, marks, strict=True)]
        return [jnp.where(decided[0] | decided[1], np.zeros((), MARK), largest(*marks))]
    if name == "gather":
        (moved,) = rebind(eqn, [marks[0], inputs[1]], fill_value=0)
        rows = [k for k in range(moved.ndim) if k not in params["dimension_numbers"].offset_dims]
        return [jnp.maximum(moved, lax.broadcast_in_dim(marks[1].max(-1), moved.shape, rows))]
    if name == "scatter":
        moved = lax.scatter(
            marks[0], inputs[1], marks[2], params["dimension_numbers"], mode=params["mode"]
        )
        return [jnp.maximum(moved, _anywhere(marks[1:2]))]
    if name == "bitcast_convert_type" and jnp.ndim(inputs[0]) != results[0].ndim:
        return [marks[0].max(-1) if marks[0].ndim > results[0].ndim else marks[0][..., None]]
    if name == "dot_general":
        return [_through_product(marks, params["dimension_numbers"], results[0].shape)]
    if name.startswith(("reduce_", "argm")) and "axes" in params:
        return [marks[0].max(tuple(params["axes"]), initial=0)]
    if name.startswith("cum"):
        return [lax.cummax(marks[0], params["axis"], params["reverse"])]
    if name == "top_k":
        return [marks[0].max(params.get("axis", -1), keepdims=True)] * 2
    if name == "sort":
        keys, axis = params["num_keys"], params["dimension"]
        order = largest(*marks[:keys]).max(axis, keepdims=True)
        moved = lax.sort((*inputs[:keys], *marks), axis, params["is_stable"], keys)[keys:]
        return [jnp.maximum(mark, order) for mark in moved]
    shape = jnp.shape(results[0])
    is_lanewise = len(results) == 1 and all(m.ndim in (0, len(shape)) for m in marks)
    is_lanewise &= all(
        n in (1, size) for m in marks for n, size in zip(m.shape, shape, strict=False)
    )
    if is_lanewise and name not in _MIXES_ALL and not name.startswith(("scatter", "reduce_w")):
        return [largest(*marks)]
    return [_anywhere(marks)] * len(results)


def _through_product(marks: list[Any], numbers: Any, shape: tuple[int, ...]) -> Any:
    contracted, batched = numbers
    spread, start = [], len(batched[0])
    for mark, summed, batch in zip(marks, contracted, batched, strict=True):
        free = [k for k in range(mark.ndim) if k not in (*summed, *batch)]
        kept = mark.transpose(*batch, *free, *summed).max(
            tuple(range(len(batch) + len(free), mark.ndim))
        )
        places = (*range(len(batch)), *range(start, start + len(free)))
        spread.append(lax.broadcast_in_dim(kept, shape, places))
        start += len(free)
    return largest(*spread)
