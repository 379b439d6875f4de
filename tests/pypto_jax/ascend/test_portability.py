"""With a chip named, a checked run finds what runs here and not there."""

from typing import Annotated

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library, testing, tik
from pypto_jax.library import tik as tik_library
from tests.kernels import library_calls
from tests.support import line_of, python

CHIP = "Ascend910B1"
Rows = pypto.Tensor([pypto.DYNAMIC, 16], pypto.DT_FP32)
X = np.ones((8, 16), np.float32)


def unportable(kernel, *args, chip=CHIP, **kwargs):
    """From the recording alone, so that nothing is compiled."""
    signature, _ = kernel._described(args, kwargs)
    return list(dict.fromkeys(kernel._unportable(signature, chip)))


def plain_if(tile, i):
    if i == 0:
        tile[:] = tile * 2
    return tile


def with_cond(tile, i):
    if pypto.cond(i == 0):
        tile[:] = tile * 2
    return tile


@pypto.frontend.function
def decorated(tile, i):
    if i == 0:
        tile[:] = tile * 2
    return tile


def half(tile):
    return pypto.cast(tile, pypto.DT_FP16)


def tiled(step):
    @pypto.jit
    def kernel(x: Rows, out: Rows):
        pypto.set_vec_tile_shapes(4, 16)
        pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
        for i in pypto.loop(0, x.shape[0], 4):
            tile = step(x[i : i + 4], i)
            if i >= 0:
                out[i:, 0:] = tile

    return kernel


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (plain_if, "pypto.cond"),
        (lambda t, i: -t, "pypto.neg"),
        (lambda t, i: t**2, "pypto.pow"),
        (lambda t, i: 1.0 - t, "first operand of sub"),
        (lambda t, i: t * i, "run-time scalar"),
        (lambda t, i: t if i > 0 else t * 2, "`if` statement"),
        (lambda t, i: with_cond(t, i > 0 and i < 8), "nest the `if`s"),
        (lambda t, i: t.gelu(), "pypto.erf"),
        (lambda t, i: pypto.round(t), "`decimals`"),
        (lambda t, i: t + t.sum(), "`dim`"),
        (lambda t, i: pypto.concat([t]), "pypto.clone"),
        (lambda t, i: pypto.where(pypto.gt(half(t), 0.0), t, t), "Element(pypto.DT_FP16"),
        (lambda t, i: t + pypto.matmul(t, t, b_trans=True)[:, :1], "`out_dtype`"),
        (lambda t, i: pypto.set_pass_options(sg_set_scop=1) or t, "`sg_set_scope`"),
        (lambda t, i: pypto.set_pass_options(run_mode=1) or t, "runtime options"),
        (lambda t, i: [t for _ in pypto.loop(1, paralel=True)][0], "`parallel`"),  # noqa: RUF015
    ],
)
def test_each_spelling_is_found_at_its_line(step, words):
    (finding,) = unportable(tiled(step), X, X.copy())
    assert words in finding.cause + finding.fix
    assert finding.where == (__file__, step.__code__.co_firstlineno + (step is plain_if))


@pytest.mark.parametrize("step", [with_cond, decorated, lambda t, i: 1.0 + 2.0 * t / 3.0 - t])
def test_portable_spellings_are_not(step):
    assert unportable(tiled(step), X, X.copy()) == []


def test_findings_need_a_chip():
    def body(x: Annotated[pypto.Tensor, [pypto.DYNAMIC, 16]]):
        pypto.set_vec_tile_shapes(8, 16)
        doubled = x * 2
        return doubled  # noqa: RET504

    kernel = pypto.jit(body)
    assert kernel.findings(X) == ()
    found = kernel.with_settings(chip=CHIP).findings(X)
    assert [(f.kind, f.is_error) for f in found] == [("portability", False)] * 3
    assert [f.where.line for f in found] == [line_of(body, s) for s in ("def", "* 2", "return")]
    assert "early 2026" in found[2].cause
    with pytest.raises(pypto.KernelError, match="no figures for the SoC 'Ascend1'"):
        kernel.with_settings(chip="Ascend1")


def test_an_option_that_the_caller_sets():
    with pypto.options(debugg_options={"compile_debug_mode": 1}):
        block, finding = unportable(tiled(with_cond), X, X.copy())
    assert "`debug_options`" in finding.fix and "debugg" in finding.where.text
    assert "`with` block" in block.cause and block.where == finding.where


def test_options_are_portable_only_as_a_decorator():
    def in_block(tile, i):
        with pypto.options(pass_options={"sg_set_scope": 1}):
            return tile * 2

    (finding,) = unportable(tiled(in_block), X, X.copy())
    assert "`with` block" in finding.cause and finding.where.line == line_of(in_block, "with")
    host = pypto.options(pass_options={"sg_set_scope": 1})(unportable)
    assert host(tiled(with_cond), X, X.copy()) == []


def test_a_dynamic_size_is_no_number_on_the_chip():
    @pypto.jit
    def means(x: Rows, out: Rows):
        for i in range(x.shape[0]):
            out[i:, 0:] = x[i : i + 1] / x.shape[0]

    looped, divided = unportable(means, X, X.copy())
    assert "pypto.loop" in looped.fix and "run-time scalar" in divided.cause


def test_a_dynamic_size_cannot_be_inferred():
    @pypto.jit
    def halves(x: Rows):
        pypto.reshape(x, [x.shape[0] * 2, 8], inplace=True)
        pypto.reshape(x[:4], [-1, 8])
        pypto.reshape(x, [-1, 8], inplace=True)

    (finding,) = unportable(halves, X)
    assert "no -1" in finding.cause and "(x, [-1" in finding.where.text


def test_a_cycle_needs_one_tensor():
    @pypto.jit
    def update(x):
        for i in pypto.loop(0, 8, 4):
            x[i:, 0:] = x[i : i + 4] * 2

    assert "graph cycle" in unportable(update, X)[0].cause
    assert unportable(tiled(with_cond), X, X) == []


def test_buffers_are_the_named_chips():
    @pypto.jit
    def double(x, out):
        pypto.set_vec_tile_shapes(56, 512)
        out[:] = x * 2

    args = np.ones((56, 512), np.float32), np.ones((56, 512), np.float32)
    assert "196608" in double.findings(*args)[0].cause
    (finding,) = double.with_settings(chip=CHIP).findings(*args)
    assert "229376 bytes of UB" in finding.cause
    assert double.with_settings(chip="Ascend950").findings(*args) == ()


def test_a_tik_instruction_that_the_chip_lacks():
    t = tik.Tik()
    x, y = (t.Tensor("float16", (128,), name=name, scope=tik.scope_gm) for name in "xy")
    ub = t.Tensor("float16", (128,), name="ub", scope=tik.scope_ubuf)
    t.data_move(ub, x, 0, 1, 8, 0, 0)
    t.vmaxs(128, ub, ub, 0.5, 1, 1, 1, 8, 8)
    t.data_move(y, ub, 0, 1, 8, 0, 0)
    kernel, data = t.BuildCCE("floor", [x], [y]), np.ones(128, np.float16)
    (finding,) = kernel.with_settings(chip="Ascend310").findings(data)
    assert finding.cause == "Ascend310 has no vmaxs." and "t.vmaxs" in finding.where.text
    assert unportable(kernel, data) == []


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_library_is_portable(dtype, monkeypatch):
    def check(kernel, *args, **kwargs):
        # A position is a 0-d array only so that one compilation serves them all.
        is_pypto = kernel.name in library.__all__
        args = [3 if is_pypto and getattr(x, "shape", None) == () else x for x in args]
        return kernel.name, unportable(kernel, *args, **kwargs)

    monkeypatch.setattr(library_calls, "optimised", check)
    found = dict([*library_calls.dense(dtype, False), *library_calls.the_rest(dtype)])
    assert {*library.__all__} <= found.keys() and len(found) > len(tik_library.__all__)
    assert not any(found.values())


def test_a_read_of_empty_memory():
    torch = pytest.importorskip("torch")

    @pypto.jit
    def accumulate(x: Rows, out: Rows):
        for i in pypto.loop(0, x.shape[0], 4):
            pypto.atomic_add(x[i : i + 4], [i, 0], out)

    def unwritten(kernel, *args):
        return [(f.tensor, f.elements) for f in kernel.findings(*args) if f.kind == "unwritten"]

    x = torch.ones(8, 16)
    with testing.marking_empty():
        out = torch.empty_like(x)
    assert unwritten(tiled(with_cond), x, out) == []
    assert unwritten(tiled(with_cond), out, x)[0][0] == "x"
    out[:6] = 0
    assert unwritten(accumulate, x, out) == [("out", (96, 127))]
    out[6:] = torch.nan
    assert unwritten(accumulate, x, out) == []


SCRIPT = """
import pypto, torch

@pypto.jit
def add(x, out):
    pypto.set_vec_tile_shapes(8)
    out[:] = -x + out

@torch.jit.script
def scripted():
    return torch.empty(1)

def test_it():
    add(torch.ones(8), torch.zeros(8))
    add(torch.ones(8), torch.empty(8))

if __name__ == "__main__":
    test_it()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        ("pypto_jax", "run", "--check", "--chip"),
        ("pytest", "-p", "pypto_jax._pytest_plugin", "--pypto-jax-chip"),
    ],
)
def test_the_commands(command, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "test_it.py").write_text(SCRIPT)
    result = python(
        "-m", *command, "Ascend950", tmp_path / "test_it.py", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    said = result.stdout + result.stderr
    assert result.returncode == 1 and "pypto.neg" in said and "from `torch.empty`" in said, said
