"""Spellings that published programs use, and calls that are simply wrong."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from tests.support import counting

TILES = [16, 16], [16, 32], [32, 32]


@pytest.mark.parametrize(
    ("flags", "named", "is_split"),
    [
        ((), {}, False),
        ((True,), {}, True),
        ((True, False), {}, False),
        ((False, True), {}, True),
        ((True,), {"enable_split_k": False}, False),
        ((), {"enable_multi_data_load": True}, False),
        ((), {"enable_multi_data_load": False, "enable_split_k": True}, True),
    ],
)
def test_split_k_is_the_last_flag_of_cube_tiles(flags, named, is_split):
    pypto.set_cube_tile_shapes(*TILES, *flags, **named)
    assert pypto.get_cube_tile_shapes() == [[16, 16], [16, 32, 32], [32, 32], is_split]


def test_three_flags_are_too_many():
    with pytest.raises(pypto.KernelError, match="two flags"):
        pypto.set_cube_tile_shapes(*TILES, True, False, True)


@pytest.mark.parametrize(
    "decorator", [pypto.jit(...), pypto.jit(runtime_options=..., host_options=...)]
)
def test_guides_may_leave_things_out(decorator):
    @decorator
    def kernel(x: pypto.Tensor((3,), ...)) -> ...:
        return x + 1

    assert kernel(np.arange(3, dtype=np.int32)).tolist() == [1, 2, 3]


def test_a_view_of_everything_may_change_rank_but_is_a_finding():
    @pypto.jit
    def kernel(x):
        pypto.set_vec_tile_shapes(8)
        return pypto.view(pypto.view(x, [6], [0]) * 2.0, [3, 2], [0])

    assert kernel(counting(2, 3)).tolist() == [[0, 2], [4, 6], [8, 10]]
    assert ["keeps the rank" in f.summary for f in kernel.findings(counting(2, 3))] == [True]


def test_a_cast_under_a_tile_of_more_axes_is_no_finding():
    @pypto.jit
    def kernel(x, tile):
        pypto.set_vec_tile_shapes(*tile)
        return pypto.cast(x, pypto.DT_BF16)

    assert kernel.findings(counting(4, 32), (1, 1, 4, 32)) == ()
    assert len(kernel.findings(counting(4, 32), (32,))) == 1


def callables():
    owners = pypto, pypto.experimental, pypto.pypto_impl, pypto.ones(2), pypto.SymbolicScalar(2)
    not_of_the_language = (enum.Enum, BaseException, pypto.Kernel, pypto.Finding)
    for owner in owners:
        for name in dir(owner):
            member = getattr(owner, name)
            is_other = isinstance(member, type) and issubclass(member, not_of_the_language)
            if callable(member) and not is_other and not name.startswith(("_", "alias_", "load_")):
                yield member


def test_every_call_with_wrong_arguments_is_a_kernel_error():
    functions = list(callables())
    assert len(functions) > 200
    for function in functions:
        if function is pypto.function:
            continue  # It takes anything.
        with pytest.raises(pypto.KernelError) as caught:
            function(*[None] * 12, nonsense=1)
        assert caught.value.where.file == __file__


def test_a_kernel_that_is_given_torch_tensors_returns_them(run):
    torch = pytest.importorskip("torch")

    def kernel(x, spare):
        spare[:] = x
        return {"sum": x + x, "pair": (spare, pypto.cast(x, pypto.DT_INT64))}

    x = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    got = run(kernel, x, jax.ShapeDtypeStruct((2, 3), jnp.bfloat16))
    torch.testing.assert_close(got, {"sum": 2 * x, "pair": (x, x.long())})
    got["sum"] += 1  # It is the caller's own.
    assert isinstance(run(lambda a, b: a + b, x, jnp.ones((2, 3), jnp.bfloat16)), jax.Array)
