import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.testing import assert_matches
from tests.pypto_jax.pictures.samples import saxpy, spec, tiled, two_cores
from tests.support import counting, line_of, normal


def failure(*args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        assert_matches(*args, **kwargs)
    return str(caught.value)


def in_place(y, x):
    y += 2 * x
    return y


@pypto.jit
def copy(x):
    return x.clone()


@pytest.mark.parametrize("kind", [np.array, jnp.array, jax.new_ref, pypto.from_numpy])
def test_arguments_are_left_alone(kind):
    y = kind(normal(200, 100))
    assert_matches(saxpy, in_place, y, normal(1, 100))
    assert "20,000 of 20,000" in failure(saxpy, lambda y, x: y + 9, y, np.ones((1, 100), "f4"))
    assert (np.asarray(y[...] if kind is jax.new_ref else y) == normal(200, 100)).all()


def test_torch_arguments_and_results():
    torch = pytest.importorskip("torch")
    y = torch.ones(4, 8, dtype=torch.bfloat16)
    assert_matches(copy, lambda y: y.add_(1) - 1, y)
    assert (y == 1).all()


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [(np.float32, 1e-5, 1e-3), (np.float16, 1e-3, 2e-2), (jnp.bfloat16, 1e-2, 0.1)],
)
def test_tolerances_follow_the_dtype_and_the_scale(dtype, near, far):
    x = (normal(64) * 1e-2).astype(dtype)
    x[:3] = np.nan, -np.inf, 6e4
    assert_matches(copy, lambda x: x.astype(float) * (1 + near), x)
    spoiled = lambda x: np.where(abs(x) < 1, x.astype(float) * (1 + far), x)  # noqa: E731
    assert "elements differ" in failure(copy, spoiled, x)
    assert_matches(copy, spoiled, x, rtol=2 * far)
    assert "1 of 64" in failure(copy, lambda x: np.where(np.isnan(x), 0, x), x)


def test_integers_are_compared_exactly():
    x = np.int64([2**60, 5])
    assert_matches(copy, lambda x: [2**60, 5], x)
    assert f"{2**60} for {2**60 + 1}" in failure(copy, lambda x: x + [1, 0], x)


def test_a_mismatch_names_its_tiles_and_the_line_that_wrote_them():
    def body(x, out):
        for i in pypto.loop(3, idx_name="i"):
            tile = x[i * 8 : i * 8 + 8, :]
            if i < 2:
                out[i * 8 : i * 8 + 8, :] = tile * 2
            else:
                out[i * 8 : i * 8 + 8, :] = tile * 3

    message = failure(pypto.jit(body), lambda x, out: 2 * x, counting(20, 16), spec(20, 16))
    line = line_of(body, "tile * 3")
    assert "`out`: 64 of 320 elements differ" in message and "[19, 15]: 957.0 for 638.0" in message
    assert (
        f"1 of the 3 written:\n  out[16:20, 0:16] (i = 2, line {line}, ragged): 64 of 64" in message
    )
    assert f"{__file__}:{line}\n" in message and "tile * 2" not in message


def test_keywords_go_to_the_kernel_and_long_lists_are_cut():
    x = normal(64, 64)
    assert_matches(tiled, lambda x, out: np.exp(x) + x, x, spec(64, 64), rows=4)
    message = failure(tiled, lambda x, out: x - 1, x, spec(64, 64), rows=4)
    assert "64 of the 64 written" in message and "and 56 more" in message


def test_a_kernel_without_loops_names_tiles_of_its_tile_shape():
    def off_by_one(y, x):
        y[40, 70] += 1
        return in_place(y, x)

    assert "y[32:64, 64:96] (tile [1, 2]" in failure(
        saxpy, off_by_one, normal(200, 100), normal(1, 100)
    )


def test_tik_mismatch_names_the_core_and_what_was_never_written():
    x = counting(256) + 1
    assert_matches(two_cores(), lambda x: 2 * x, x)
    message = failure(two_cores(96), lambda x: 2 * x, x)
    line = line_of(two_cores, "core * pitch]")
    assert f"y[96:224] (core = 1, line {line}): 128 of 128" in message
    assert "32 of them, from [224] on: never written" in message and "A race" in message


def test_results_must_agree_in_number_and_shape():
    x = normal(64)
    assert "and the reference 0" in failure(copy, lambda x: None, x)
    assert "and the reference 2" in failure(copy, lambda x: (x, x), x)
    assert "[64], and the reference [1, 64]" in failure(copy, lambda x: x[None], x)
    with pytest.raises(pypto.KernelError, match="takes a kernel"):
        assert_matches(np.exp, np.exp, x)


def test_a_kernel_that_is_a_method():
    class Scaler:
        factor = 3.0

        @pypto.jit
        def apply(self, x):
            return x * self.factor

    assert_matches(Scaler().apply, lambda x: 3 * x, normal(8))
    assert "8 of 8" in failure(Scaler().apply, lambda x: 4 * x, normal(8))
