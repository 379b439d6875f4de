"""Derivatives through the languages' constructs, against formulas worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library, tik
from pypto_jax._ascend import chips as _chips
from tests.support import line_of, normal


@pypto.jit
def saxpy(y, x, alpha):
    y.axpy_(x, alpha)


def test_axpy_gives_ones_and_alpha_summed_over_broadcast_axes():
    y, x = jnp.ones((3, 4)), jnp.full((1, 4), 5.0)

    def eager(y, x, alpha):
        return pypto.axpy_(pypto.from_jax(y), pypto.from_jax(x), alpha).to_jax()

    for function in (saxpy, eager):
        dy, dx = jax.grad(lambda y, x, f=function: f(y, x, 2).sum(), (0, 1))(y, x)
        assert dy.tolist() == [[1] * 4] * 3 and dx.tolist() == [[6] * 4]
    assert jax.grad(lambda alpha: saxpy(y, x, alpha).sum())(2.0) == 60
    assert not y.is_deleted() and not x.is_deleted()


@pypto.jit
def striped(x, out):
    """Even tiles of rows get log(x) / x, odd ones x ** 3. The last tile overhangs."""
    pypto.set_vec_tile_shapes(2, 4)
    for row in pypto.loop(0, x.shape[0], 2):
        tile = pypto.view(x, [2, 4], [row, 0])
        if row % 4 == 0:
            out[row:, 0:] = pypto.log(tile) / tile
        else:
            out[row:, 0:] = tile * tile * tile


@pytest.mark.parametrize("steps", [None, pytest.param((), marks=pytest.mark.slow)], ids=str)
def test_first_and_second_derivatives_of_ragged_tiles_and_branches(steps):
    x, kernel = 1 + np.abs(normal(5, 3)), striped.with_settings(steps=steps)
    is_even = (np.arange(5) % 4 < 2)[:, None]
    first = np.where(is_even, (1 - np.log(x)) / x**2, 3 * x**2)
    second = np.where(is_even, (2 * np.log(x) - 3) / x**3, 6 * x)

    def function(x):
        return kernel(x, jax.ShapeDtypeStruct(x.shape, x.dtype))

    @jax.jit
    def derivatives(x):
        gradient = jax.grad(lambda x: function(x).sum())
        forward = jax.jvp(function, (x,), (jnp.ones_like(x),))[1]
        twice = jax.grad(lambda x: gradient(x).sum())(x)
        return gradient(x), forward, twice, jax.hessian(lambda x: function(x).sum())(x)

    wanted = first, first, second, np.diag(second.ravel()).reshape(5, 3, 5, 3)
    for got, want in zip(derivatives(x), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


def test_what_is_overwritten_has_no_gradient_and_what_is_kept_passes_it_on():
    @pypto.jit
    def square_first_row_into_second(x):
        x[1:2, 0:] = x[0:1] * x[0:1]

    _, pull = jax.vjp(square_first_row_into_second, jnp.float32([[3], [5], [7]]))
    assert pull(jnp.float32([[1], [10], [100]]))[0].tolist() == [[61], [0], [100]]


def test_an_input_held_fixed_adds_no_nan_where_its_slope_is_infinite():
    kernel = pypto.jit(lambda x, fixed: x + pypto.sqrt(fixed))
    _, slope = jax.jvp(lambda x: kernel(x, jnp.zeros(2)), (jnp.ones(2),), (jnp.ones(2),))
    assert slope.tolist() == [1, 1]


@pypto.jit
def power(x, count, limit=None):
    total = pypto.full([2], 1.0, pypto.DT_FP32)
    trips = count[0] if limit is None else pypto.min(count[0], limit)
    for _ in pypto.loop(trips):
        total[:] = total * x
    return total


def test_a_loop_read_from_data_differentiates_if_it_has_a_bound():
    gradient = jax.jit(jax.grad(lambda x, count: power(x, count, 5).sum()))
    for count, wanted in ((3, [12, 27]), (0, [0, 0]), (9, [80, 405])):
        assert gradient(jnp.float32([2, 3]), jnp.int32([count])).tolist() == wanted


@pytest.mark.long
def test_every_derivative_but_reverse_over_forward_needs_no_bound():
    x, count = jnp.float32([2, 3]), jnp.int32([3])

    def function(x):
        return power(x, count).sum()

    gradient = jax.grad(function)
    for first in (gradient, jax.jit(jax.grad(jax.checkpoint(function))), jax.jacfwd(function)):
        assert first(x).tolist() == [12, 27]
    assert jax.hessian(function)(x).tolist() == [[12, 0], [0, 18]]
    assert jax.grad(lambda x: gradient(x).sum())(x).tolist() == [12, 18]
    with pytest.raises(pypto.KernelError, match="bound its length") as caught:
        jax.grad(lambda x: jax.jvp(function, (x,), (x,))[1])(x)
    assert caught.value.where.line == line_of(power.__wrapped__, "pypto.loop")


@pytest.mark.parametrize("cpu", ["native", "xla"])
def test_a_long_loop_keeps_no_more_than_a_short_one(cpu):
    kernel, x = power.with_settings(cpu=cpu), jnp.float32([1, 1 + 2**-20])
    gradient = jax.jit(jax.grad(lambda x, count: kernel(x, count).sum()))
    for count in (0, 1, 4096, 4097, 2**20 + 4097):
        wanted = count * np.float64(x) ** (count - 1)
        np.testing.assert_allclose(gradient(x, jnp.int32([count])), wanted, rtol=0.03)
    memory = gradient.lower(x, jnp.int32([0])).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**18


def test_each_member_of_a_batch_has_its_own_trips():
    x, counts = jnp.float32([2, 3]), jnp.int32([[0], [3]])

    def batched(kernel, x):
        return jax.vmap(lambda count: kernel(x, count, 50_000))(counts)

    as_xla = power.with_settings(cpu="xla")
    assert batched(power, x).tolist() == batched(as_xla, x).tolist() == [[1, 1], [8, 27]]
    assert jax.grad(lambda x: batched(power, x).sum())(x).tolist() == [12, 27]
    each = jax.vmap(jax.grad(lambda x, count: power(x, count).sum()), (None, 0))
    assert each(x, counts).tolist() == [[0, 0], [12, 27]]


def copy_through(view):
    t = tik.Tik()
    x, y = (t.Tensor("float32", (8,), name=name, scope=tik.scope_gm) for name in "xy")
    first, second = (t.Tensor("float32", (8,), name=name, scope=tik.scope_ubuf) for name in "ab")
    t.data_move(first, x, 0, 1, 1, 0, 0)
    t.data_move(second.reinterpret_cast_to(view), first.reinterpret_cast_to(view), 0, 1, 1, 0, 0)
    t.data_move(y, second, 0, 1, 1, 0, 0)
    return t.BuildCCE("copy", inputs=[x], outputs=[y])


@pytest.mark.parametrize("view", ["int32", "float16", "uint8"])
def test_a_tik_float_that_travels_as_bits_is_refused_not_given_zero(view):
    kernel, x = copy_through(view), jnp.arange(8.0)
    with pytest.raises(pypto.KernelError, match="as bits") as caught:
        jax.grad(lambda x: kernel(x).sum())(x)
    assert "data_move" in caught.value.where.text
    assert jax.grad(lambda y: (y * kernel(x)).sum())(x).tolist() == x.tolist()


def test_pypto_bits_are_refused_only_if_they_become_floats_again():
    x = jnp.float32([1, 2])
    round_trip = pypto.jit(lambda x: pypto.unpack(pypto.pack(x), pypto.DT_FP32))
    with pytest.raises(pypto.KernelError, match="as bits"):
        jax.jvp(round_trip, (x,), (x,))
    beside = pypto.jit(lambda x: (x * 3.0, pypto.pack(x)))
    assert jax.grad(lambda x: beside(x)[0].sum())(x).tolist() == [3, 3]
    rounded = pypto.jit(lambda x: pypto.cast(x, pypto.DT_FP16, pypto.CastMode.CAST_FLOOR))
    assert jax.grad(lambda x: rounded(x).sum())(x).tolist() == [1, 1]


def test_a_tik_maximum_stored_beside_its_index_keeps_its_derivative():
    t = tik.Tik()
    x, y = (t.Tensor("float32", (8,), name=name, scope=tik.scope_gm) for name in "xy")
    row, best, work = (t.Tensor("float32", (64,), name=n, scope=tik.scope_ubuf) for n in "abc")
    t.data_move(row, x, 0, 1, 1, 0, 0)
    t.vec_reduce_max(8, best, row, work, 1, 8, cal_index=True)
    t.data_move(y, best, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("largest", inputs=[x], outputs=[y])
    values = jnp.float32([1, 2, 9, 4, 5, 6, 7, 8])
    result, pull = jax.vjp(kernel, values)
    assert result[0] == 9 and np.asarray(result).view(np.uint32)[1] == 2
    assert pull(jnp.eye(8)[0])[0].tolist() == [0, 0, 1, 0, 0, 0, 0, 0]


def test_a_directed_tik_conversion_to_float16_has_the_derivative_one(monkeypatch):
    monkeypatch.setattr(_chips, "_current", _chips.find_soc("Ascend310B1", "AiCore"))
    t = tik.Tik()
    x = t.Tensor("float32", (16,), name="x", scope=tik.scope_gm)
    y = t.Tensor("float16", (16,), name="y", scope=tik.scope_gm)
    wide = t.Tensor("float32", (16,), name="wide", scope=tik.scope_ubuf)
    narrow = t.Tensor("float16", (16,), name="narrow", scope=tik.scope_ubuf)
    t.data_move(wide, x, 0, 1, 2, 0, 0)
    t.vec_conv(16, "odd", narrow, wide, 1, 4, 8)
    t.data_move(y, narrow, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("narrowed", inputs=[x], outputs=[y])
    (gradient,) = jax.vjp(kernel, jnp.linspace(-3, 3, 16))[1](jnp.ones(16, jnp.float16))
    assert (gradient == 1).all()


@pypto.jit
def running_products(
    x: pypto.Tensor([pypto.DYNAMIC, 8]), starts: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32)
):
    for sequence in pypto.loop(starts.shape[0] - 1):
        for i in pypto.loop(starts[sequence] + 1, starts[sequence + 1]):
            x[i : i + 1, :] = x[i : i + 1, :] * x[i - 1 : i, :]


@pytest.mark.cpu_form
@pytest.mark.parametrize("lengths", [(3, 0, 1, 9), (5000, 2, 4500), (7,) * 3000])
def test_a_loop_in_place_over_variable_lengths_keeps_only_what_it_loads(lengths):
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    x = 1 + normal(starts[-1], 8) / 1000
    gradient = jax.grad(lambda x: running_products(x, starts).sum())(jnp.asarray(x))
    parts = np.split(np.float64(x), starts[1:-1])
    expected = [np.cumsum(np.cumprod(part, 0)[::-1], 0)[::-1] / part for part in parts]
    np.testing.assert_allclose(gradient, np.concatenate(expected), rtol=1e-3)
    facts = dict(running_products.explain_backward(np.array(x), starts).facts)
    assert facts["compiled"] == "once, for all free sizes"


@pytest.mark.cpu_form
def test_only_a_large_products_gradient_is_compiled_for_its_sizes():
    for rows, words in ((100, "once, for all"), (1024, "for these sizes alone")):
        a, b = np.ones((rows, 1024), np.float32), np.ones((1024, 1024), np.float32)
        assert words in dict(library.matmul.explain_backward(a, b, a.copy()).facts)["compiled"]


@pytest.mark.cpu_form
def test_explain_backward_names_the_form():
    q = np.ones((2, 256, 16), np.float32)
    attention = library.flash_attention
    assert attention.explain_backward(q, q, q, q.copy()).path == "native loops"
    forced = attention.with_settings(cpu="xla").explain_backward(q, q, q, q.copy())
    assert forced.path == "plain XLA" and 'cpu="xla"' in str(forced)
    with pytest.raises(pypto.KernelError, match="No result of likeliest has a derivative"):
        library.likeliest.explain_backward(q[0], np.zeros(256, np.int32))
