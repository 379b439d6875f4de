"""The PTX that NVIDIA's compiler makes of our kernels, run on CPU under a sanitizer."""

import re
import subprocess
from importlib import metadata

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.kernels import offline
from pypto_jax.kernels.gpu.mosaic import pipelined, ptx
from pypto_jax.kernels.plan import plan
from pypto_jax.kernels.report import Unsupported
from tests.kernels import test_library, test_sweeps
from tests.kernels.cases import F16, F32, optimised, product
from tests.kernels.gpu.ptx.compiled import TARGET, ptx_of, run_real_ptx
from tests.kernels.grid import test_generated_loops
from tests.kernels.test_values import interpreted
from tests.pypto_jax.ops.cases import CASES
from tests.pypto_jax.ops.harness import T, Trial
from tests.pypto_jax.ops.test_against_numpy import dtypes_of

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not offline.is_installed(TARGET), reason="no plugin"),
]


@pytest.fixture
def launched(monkeypatch):
    def refuse(*_):
        raise Unsupported("the PTX interpreter has no copy engine")

    monkeypatch.setattr(pipelined, "launch", refuse)
    return run_real_ptx(monkeypatch)


@pytest.mark.parametrize(
    "call", [*test_library.QUICK, *test_library.THE_REST], ids=test_library.name_of
)
def test_the_library(monkeypatch, launched, call):
    test_library.passes_in_form(monkeypatch, "gpu", call)
    assert launched


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_generated_kernels(launched, count):
    for seed in range(count):
        test_generated_loops.check("gpu", seed)
        kernel, x = test_sweeps.random_kernel(seed)
        test_sweeps.assert_like_cpu("gpu", kernel, x)
    assert len(launched) >= count


@pytest.mark.parametrize(
    ("removed", "finding"), [("barrier", "threads race"), ("wait", "before its wait")]
)
def test_the_sanitizer_misses_what_is_taken_out(monkeypatch, launched, removed, finding):
    case = product(40, 192, 48, 32, F16)
    case.check("gpu")
    assert launched
    monkeypatch.setattr(ptx.PtxInstructions, removed, lambda _: None)
    with pytest.raises(Exception, match=finding):
        case.check("gpu")


@pypto.jit
def inverses(x, y):
    return pypto.reciprocal(x), y / x, pypto.sqrt(x)


def test_quotients_and_roots_are_rounded_correctly(monkeypatch, launched):
    x, y = np.random.default_rng(0).uniform(0.1, 99, (2, 2000)).astype(F32)
    np.testing.assert_array_equal(interpreted(inverses, "gpu", x, y)[1:], [1 / x, y / x, x**0.5])
    monkeypatch.setitem(ptx._ROUNDED, "div", "div.full.f32")
    assert (interpreted(inverses, "gpu", x, y)[2] != y / x).mean() > 0.5


def test_a_product_keeps_one_accumulator_across_its_trips():
    half = jax.ShapeDtypeStruct((384, 384), F16)
    program = optimised(library.matmul, half, half, half)
    (text,) = ptx_of(offline.job_of(program.recorded, plan(program, TARGET)))
    assert "mma.sync" in text and not re.search(r"add(\.rn)?\.f32", text)


def test_flash_attention_spills_no_register(tmp_path):
    heads = jax.ShapeDtypeStruct((8, 1024, 64), F16)
    program = optimised(library.flash_attention, heads, heads, heads, heads)
    (text,) = ptx_of(offline.job_of(program.recorded, plan(program, TARGET)))
    (source := tmp_path / "attention.ptx").write_text(text)
    (ptxas,) = (x.locate() for x in metadata.files("nvidia-cuda-nvcc") if x.name == "ptxas")

    def spilt():
        command = [ptxas, "-v", "-arch=sm_90a", source, "-o", tmp_path / "cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return sum(map(int, re.findall(r"(\d+) bytes spill", report)))

    assert spilt() == 0
    source.write_text(re.sub(r"(\.entry[^{]*)\{", r"\1.maxnreg 64\n{", text, count=1))
    assert spilt() > 0


def approximations(case, dtype, shape):
    """Those in an op's PTX, or None if it has no kernel. With a shape, all tensors take that."""
    trial = Trial(case, dtype, seed=1, is_tail=False)
    if shape:
        trial.exact = trial.padded = [np.resize(x, shape) for x in trial.exact]
    program = optimised(pypto.jit(lambda xs: [x for x, _ in trial.run(xs, 0)]), trial.padded)
    chosen = plan(program, TARGET)
    if not chosen.launches or (shape and "Pallas's pipeline," not in dict(chosen.facts)["form"]):
        return None
    text = "".join(ptx_of(offline.job_of(program.recorded, chosen)))
    return set(re.findall(r"(\w+)\.(?:approx|full)", text))


# What each op may use. Here `rcp` and `div` are only steps of a transcendental function.
APPROXIMATE = {
    **dict.fromkeys(["cbrt", "exp", "exp2", "expm1", "erf", "erfc", "gelu"], {"ex2"}),
    **dict.fromkeys(
        ["expand_exp_dif", "softmax", "online_softmax", "online_softmax_update"], {"ex2"}
    ),
    **dict.fromkeys(["tanh", "sigmoid"], {"ex2", "rcp"}),
    **dict.fromkeys(["sinh", "cosh"], {"ex2", "div"}),
    **dict.fromkeys(["tan", "atan", "pow"], {"rcp"}),
    **dict.fromkeys(["rsqrt", "asin", "acos"], {"rsqrt"}),
}


def test_no_op_has_an_approximation_that_we_do_not_allow():
    kernels = [0, 0]
    for name, case in {case.name: case for case in reversed(CASES)}.items():
        dtypes = list(dtypes_of(case))
        is_elementwise = all(arg.axes == "mn" for arg in case.args if isinstance(arg, T))
        for k, shape in enumerate([None, (16, 128)][: 1 + is_elementwise]):
            found = approximations(case, "float32" if "float32" in dtypes else dtypes[0], shape)
            assert (found or set()) <= APPROXIMATE.get(name, set()), name
            kernels[k] += found is not None
    assert kernels[0] >= 80 and kernels[1] >= 20
