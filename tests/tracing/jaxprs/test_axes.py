"""Axis labels against hand-derived ones, and resized jaxprs against the function itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

from pypto_jax.tracing.jaxprs.axes import axes_of, resize

TABLE = np.arange(4, dtype=np.float32)


def traced(function, *shapes):
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))


def picks(x):
    return jnp.take_along_axis(x, jnp.argsort(x, 1)[:, :2], 1, mode="clip")


# In a signature, letters are free axes and dots are not.
CASES = {
    "chain": (lambda x, y: jnp.exp(x) * y + 1, [(3, 4), (3, 4)], "ab,ab->ab"),
    "row broadcast": (lambda x, y: x * y, [(3, 4), (1, 4)], "ab,.b->ab"),
    "lower rank": (lambda x, y: x * y, [(3, 4), (4,)], "ab,b->ab"),
    "one row": (lambda x, y: x * y.reshape(1, 4), [(1, 4), (2, 2)], "a.,..->a."),
    "softmax": (jax.nn.softmax, [(3, 4)], "a.->a."),
    "softmax of one row": (jax.nn.softmax, [(1, 4)], "a.->a."),
    "sum": (lambda x: x.sum(0), [(3, 4)], ".a->a"),
    "argmax": (lambda x: x.argmax(1), [(3, 4)], "a.->a"),
    "transpose": (lambda x: x.transpose(2, 0, 1), [(2, 3, 4)], "abc->cab"),
    "symmetric": (lambda x: x + x.T, [(3, 3)], "..->.."),
    "gram": (lambda x: x @ x.T, [(3, 4)], "..->.."),
    "matmul": (jnp.matmul, [(2, 3, 4), (2, 4, 5)], "ab.,a.c->abc"),
    "split heads": (lambda x: x.reshape(3, 2, 2), [(3, 4)], "a.->a.."),
    "regroup": (lambda x: x.reshape(4, 3), [(3, 4)], "..->.."),
    "squeeze": (lambda x: x[:, 0], [(3, 1, 4)], "a.b->ab"),
    "rotate": (lambda x: jnp.concatenate([-x[:, 2:], x[:, :2]], 1), [(3, 4)], "a.->a."),
    "strided row": (lambda x: lax.slice(x, (0, 0), (1, 4), (2, 1)), [(1, 4)], ".a->.a"),
    "interleave": (lambda x: jnp.stack(jnp.unstack(x, axis=1)[::-1], 1), [(3, 2)], "a.->a."),
    "pad": (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0)]), [(3, 4)], "a.->a."),
    "flip": (lambda x: x[::-1], [(3, 4)], ".a->.a"),
    "tile": (lambda x: jnp.tile(x, (1, 2)), [(3, 4)], "a.->a."),
    "sort": (lambda x: jnp.sort(x, 0), [(3, 4)], ".a->.a"),
    "top_k": (lambda x: lax.top_k(x, 2), [(3, 4)], "a.->a.,a."),
    "cumsum": (lambda x: jnp.cumsum(x, 1), [(3, 4)], "a.->a."),
    "take_along_axis": (picks, [(3, 4)], "a.->a."),
    "take": (lambda x, i: x[(i > 0).astype(np.int32)], [(3, 4), (5,)], ".a,b->ba"),
    "window": (lambda x: lax.dynamic_slice(x, (jnp.int32(0), 1), (3, 2)), [(3, 4)], "a.->a."),
    "iota": (lambda x: x + lax.broadcasted_iota(np.float32, x.shape, 1), [(3, 4)], "a.->a."),
    "constant": (lambda x: x + TABLE, [(3, 4)], "a.->a."),
    "constant row": (lambda x: x + TABLE[None], [(1, 4)], "a.->a."),
    "bytes": (lambda x: lax.bitcast_convert_type(x, np.uint8), [(3, 4)], "ab->ab."),
    "custom_jvp": (jax.nn.relu, [(3, 4)], "ab->ab"),
    "barrier": (lambda x, y: lax.optimization_barrier((y, x)), [(3,), (3,)], "a,b->b,a"),
    "unknown": (lambda x: jnp.fft.fft(x).real, [(3, 4)], "..->.."),
}


def signature(axes):
    letters = {}

    def spell(labels):
        names = (
            letters.setdefault(a, "abcd"[len(letters)]) if a in axes.free else "." for a in labels
        )
        return "".join(names)

    return "->".join(",".join(map(spell, side)) for side in (axes.inputs, axes.outputs))


@pytest.mark.parametrize("case", CASES)
def test_free_axes(case):
    function, shapes, expected = CASES[case]
    assert signature(axes_of(traced(function, *shapes))) == expected


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if "a" in case[2]])
def test_a_stretched_jaxpr_computes_two_blocks_at_once(case):
    function, shapes, _ = CASES[case]
    jaxpr = traced(function, *shapes)
    axes = axes_of(jaxpr)
    rng = np.random.default_rng(0)

    def join(labels, label, first, second):
        return jnp.concatenate([first, second], labels.index(label)) if label in labels else first

    def both_ways(firsts, others):
        pairs = []
        for label in {a for labels in axes.inputs for a in labels} & axes.free:
            seconds = [
                y if label in ls else x
                for ls, x, y in zip(axes.inputs, firsts, others, strict=True)
            ]
            args = [
                join(ls, label, *xs) for ls, *xs in zip(axes.inputs, firsts, seconds, strict=True)
            ]
            halves = [jax.tree.leaves(function(*xs)) for xs in (firsts, seconds)]
            want = [join(ls, label, *ys) for ls, *ys in zip(axes.outputs, *halves, strict=True)]
            got = jaxpr_as_fun(resize(jaxpr, {label: 2 * axes.sizes[label]}))(*args)
            pairs += zip(got, want, strict=True)
        return pairs

    blocks = [[rng.standard_normal(shape, np.float32) for shape in shapes] for _ in range(2)]
    for got, want in jax.jit(both_ways)(*blocks):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


def test_the_same_request_gives_the_same_jaxpr():
    jaxpr = traced(jax.nn.softmax, (3, 4))
    rows, columns = axes_of(jaxpr).inputs[0]
    assert resize(jaxpr, {rows: 1}) is resize(jaxpr, {rows: 1, columns: 4})
    assert resize(jaxpr, {rows: 3}) is jaxpr
    with pytest.raises(ValueError, match="not free"):
        resize(jaxpr, {columns: 8})


def test_a_custom_derivative_survives():
    @jax.custom_jvp
    def floor(x, steps):
        return jnp.floor(x * steps)

    floor.defjvp(lambda primals, tangents: (floor(*primals), 3 * tangents[0]))
    jaxpr = traced(lambda x: floor(x, jnp.int32(2)), (2,))
    longer = jaxpr_as_fun(resize(jaxpr, {axes_of(jaxpr).inputs[0][0]: 5}))
    np.testing.assert_array_equal(jax.grad(lambda x: longer(x)[0].sum())(jnp.ones(5)), [3] * 5)


def test_64_bit_types_survive():
    with jax.enable_x64(True):
        jaxpr = traced(lambda x: x.astype(np.int64) << 40, (2,))
    longer = resize(jaxpr, {axes_of(jaxpr).inputs[0][0]: 5})
    assert longer.out_avals[0].dtype == np.int64
