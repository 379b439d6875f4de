"""Native code on other CPUs than this one, under qemu."""

import functools
import pathlib
import platform
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pypto_jax.kernels.cpu import loader, nests, runtime, threads
from pypto_jax.kernels.cpu.generate import generate
from pypto_jax.kernels.processor import Processor
from tests.kernels.cpu.native import needs_native, program_of
from tests.support import ROOT, normal
from tests.tracing.generated import Generator, interpret

pytestmark = [needs_native, pytest.mark.cpu_form, pytest.mark.long]
ARM = Processor.of(
    "aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon", "dotprod"}), threads=3
)
ARM_GCC, ARM_QEMU, X86_QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64-static", "qemu-x86_64-static"

HIDDEN_FEATURES = """
import numpy as np
from pypto_jax.kernels.processor import this_processor
from tests.kernels.cpu.native import natively

host, x = this_processor(), np.arange(4096, dtype=np.float32).reshape(64, 64) % 7
print(host.name, host.lanes, np.array_equal(natively(lambda x: x @ x + 1, x), x @ x + 1))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates this Python")
@pytest.mark.skipif(not shutil.which(X86_QEMU), reason=f"needs {X86_QEMU}")
def test_a_model_with_avx512_on_a_machine_that_hides_it():
    command = [X86_QEMU, "-cpu", "Skylake-Server,-avx512f", sys.executable, "-c", HIDDEN_FEATURES]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == ["skylake-avx512", "8", "True"], done.stderr


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """Runs a Program's AArch64 code, linked with the runtime and `driver.c`."""
    if not (shutil.which(ARM_GCC) and shutil.which(ARM_QEMU)):
        pytest.skip(f"needs {ARM_GCC} and {ARM_QEMU}")
    folder = tmp_path_factory.mktemp("arm")
    call = functools.partial(subprocess.check_output, cwd=folder, timeout=600)
    (folder / "runtime.o").write_bytes(loader.compile_text(runtime.runtime_text(ARM), ARM))
    call([ARM_GCC, "-c", pathlib.Path(__file__).with_name("driver.c")])

    def run(program, *arrays):
        module = generate(program, ARM)
        (folder / "kernel.o").write_bytes(loader.compile_text(module.text, ARM))
        call([ARM_GCC, "-static", "driver.o", "runtime.o", "kernel.o", "-lm", "-o", "kernel"])
        held = {b: np.ones(b.shape, b.dtype) for b in program.outputs}
        held |= dict(zip(program.parameters, arrays, strict=True))
        for k, array in enumerate(held.values()):
            array.tofile(folder / str(k))
        files = [list(held).index(buffer) for buffer in (*program.parameters, *program.outputs)]
        numbers = (module.common_bytes, module.private_bytes, module.threads, *files)
        call([ARM_QEMU, "-cpu", "neoverse-n1", "kernel", *map(str, numbers)])
        outputs = zip(files[len(arrays) :], program.outputs, strict=True)
        return [np.fromfile(folder / str(k), b.dtype).reshape(b.shape) for k, b in outputs]

    return run


@pytest.mark.parametrize("seed", range(12))
def test_generated_loops_on_arm(on_arm, seed, monkeypatch):
    for module in (nests, threads):
        monkeypatch.setattr(module, "WORTH_A_THREAD", 1)
    program, rng = Generator(seed).program(), np.random.default_rng(seed)
    arrays = [rng.integers(-9, 9, b.shape).astype(b.dtype) for b in program.parameters]
    for got, expected in zip(on_arm(program, *arrays), interpret(program, arrays), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_arithmetic_on_arm(on_arm):
    def results(xp, x):
        narrowed = [x.astype(dtype).astype(x.dtype) for dtype in (np.float16, jnp.bfloat16)]
        curves = [xp.exp(x), xp.tanh(x), xp.sin(x), xp.log(abs(x)), xp.sqrt(abs(x)), xp.round(x)]
        folds = [abs(x).sum(1), x.max(0), x.argmax(1), xp.sort(x), xp.cumsum(abs(x), 1)]
        return [*narrowed, *curves, *folds, x.T, (x * 99).astype(np.int32), xp.maximum(x, 0.5)]

    x = normal(37, 301)
    x[0, :2] = 1e-40, -1e-40
    got = on_arm(program_of(functools.partial(results, jnp), x), x)
    for ours, expected in zip(got, results(np, x), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16, np.int8])
def test_products_on_arm(on_arm, dtype):
    total = np.int32 if dtype == np.int8 else np.float32
    a, b = ((4 * normal(*shape)).round().astype(dtype) for shape in ((45, 530), (530, 517)))

    def products(a, b):
        pairs = (a, b), (a[:1], b), (a[:3], a.T)
        return [lax.dot(*pair, preferred_element_type=total) for pair in pairs]

    got, (a, b) = on_arm(program_of(products, a, b), a, b), (a.astype(total), b.astype(total))
    for ours, expected in zip(got, (a @ b, a[:1] @ b, a[:3] @ a.T), strict=True):
        np.testing.assert_array_equal(ours, expected)
