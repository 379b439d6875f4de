"""Long kernels: only the modes that a call takes are compiled, and seldom run code lightly."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import tiling_modes
from benchmarks.tik import unrelated
from pypto_jax import tik
from pypto_jax._call import functions
from pypto_jax.kernels.cpu import loader, module
from pypto_jax.tracing.passes import prune

X = np.random.default_rng(0).standard_normal((21, 150), np.float32)


@pytest.fixture
def compiled(monkeypatch):
    texts, compile_text = [], loader.compile_text
    loader.process()
    gc.collect()  # The loader would reuse what an earlier test has left, until it is collected.
    monkeypatch.setattr(loader, "compile_text", lambda *a: texts.append(a) or compile_text(*a))
    return texts


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_each_mode_is_compiled_once_when_a_call_takes_it(compiled, convert):
    kernel, first = tiling_modes.pad(8), None
    for mode, widths in [(1, (9, 17)), (1, (8, 0)), (6, (0, 70)), (1, (9, 17)), (6, (0, 70))]:
        with jax.enable_x64():
            args = list(map(convert, tiling_modes.arguments(X, ((3, 2), widths), mode)))
        expected = np.pad(X, ((3, 2), widths)).ravel()
        np.testing.assert_array_equal(kernel(*args)[: expected.size], expected)
        first = len(compiled) if first is None else first
    assert len(compiled) <= 2 * first
    assert "`tiling` rules out the rest" in dict(kernel.explain(*args).facts)["pruned to"]


def test_tiling_data_may_change_in_place_between_warm_calls():
    kernel, (x, tiling) = tiling_modes.pad(8), tiling_modes.arguments(X, ((1, 0), (8, 8)), 2)
    expected = np.pad(X, ((1, 0), (8, 8))).ravel()
    for mode in (2, 2, 3, 3, 99, 2):
        tiling[0] = mode
        np.testing.assert_array_equal(kernel(x, tiling)[: expected.size], expected * (mode < 8))


def test_a_checked_run_finds_the_fault_of_the_mode_that_it_takes():
    x, tiling = tiling_modes.arguments(X, ((0, 0), (0, 0)), 5)
    tiling[4] = 4000  # So many columns leave both tensors.
    findings = tiling_modes.pad(8).findings(x, tiling)
    assert any(finding.is_error and "`x`" in finding.summary for finding in findings)


def moved_on(t, mode, held):
    mode.set_as(mode + 1)


def moved_on_in_memory(t, mode, held):
    held[0].set_as(mode + 1)
    mode.set_as(held[0])


def moved_on_if_the_data_say_so(t, mode, held):
    with t.if_scope(t.Scalar("int32", init_value=held[1]) == 0):
        mode.set_as(2)


def left_alone(t, mode, held):
    pass


@pytest.mark.parametrize(
    ("change", "modes"),
    [
        (moved_on, [1, 2, 3]),
        (moved_on_in_memory, [1, 2, 3]),
        (moved_on_if_the_data_say_so, [1, 1, 2]),
        (left_alone, [1, 1, 1]),
    ],
)
def test_a_mode_that_a_loop_changes_rules_nothing_out(monkeypatch, change, modes):
    monkeypatch.setattr(prune, "LONG_PROGRAM", 0)
    monkeypatch.setattr(prune, "_LONG_ARM", 1)
    t = tik.Tik()
    tiling, y = (t.Tensor("int32", (n,), tik.scope_gm, f"gm{n}") for n in (8, 24))
    held, ub = (t.Tensor("int32", (8,), tik.scope_ubuf, name) for name in ("held", "ub"))
    t.data_move(held, tiling, 0, 1, 1, 0, 0)
    mode = t.Scalar("int32", init_value=held[0])
    with t.for_range(0, 3) as i:
        for k in range(6):
            with t.if_scope(mode == k):
                t.vec_dup(8, ub, 10 * k, 1, 8)
                for _ in range(k):  # Arms that differ only in numbers would become one loop.
                    t.vec_adds(8, ub, ub, 1, 1, 8, 8)
                t.data_move(y[8 * i], ub, 0, 1, 1, 0, 0)
        held[1].set_as(i - 1)
        change(t, mode, held)
    kernel, data = t.BuildCCE("modes", [tiling], [y]), np.ones(8, np.int32)
    np.testing.assert_array_equal(kernel(data)[::8], 11 * np.array(modes))
    assert ("pruned to" in dict(kernel.explain(data).facts)) == (change is left_alone)


def test_lightly_optimised_code_gives_the_same_bits(monkeypatch, compiled):
    x = np.random.default_rng(1).standard_normal(4096, np.float32)
    x[::7] = np.resize([np.nan, -0.0, np.inf, 1e-42, -np.inf], x[::7].size)
    results = []
    for lines in (0, 10**9):
        monkeypatch.setattr(module, "_LONG_MODULE", lines)
        functions.forget_shared_code()
        results.append(np.asarray(unrelated(80)(x)))
        assert compiled[-1][2] == bool(lines)
    assert results[0].tobytes() == results[1].tobytes()
