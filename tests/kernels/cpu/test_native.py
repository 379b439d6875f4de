"""When the native form is chosen, what `explain` says of it, and where it can be called."""

import concurrent.futures
import gc
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax._call.functions import forget_shared_code
from pypto_jax.kernels import plan
from pypto_jax.kernels.cpu import generate, llvm, loader
from pypto_jax.kernels.cpu.runtime import runtime_text
from pypto_jax.kernels.processor import Processor
from pypto_jax.library import tik
from tests.kernels.cases import optimised
from tests.kernels.cpu.native import HOST, needs_native
from tests.support import line_of, normal, temporary_bytes

pytestmark = [needs_native, pytest.mark.cpu_form]
ROWS = jax.ShapeDtypeStruct((512, 2048), np.float32)


@pypto.jit
def decay(x, state, prints=False):
    for row in pypto.loop(x.shape[0]):
        state[:] = state * 0.5 + x[row : row + 1]
        if prints:
            pypto.debug_print(state)


def decayed(x, state):
    for row in x:
        state = state * np.float32(0.5) + row
    return state


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(plan, "this_processor", lambda: HOST)


def test_explain_names_the_form_the_shared_loops_and_the_scratch():
    chosen = library.softmax.with_settings().explain(ROWS, ROWS)
    assert chosen.path == "native loops" and not chosen.is_pallas
    (note,) = chosen.notes
    assert note.text == "loop is shared among threads" and "pypto.loop" in note.where.text
    assert "for each of up to 2 threads" in dict(chosen.facts)["scratch"]
    ordered = str(decay.explain(ROWS, jax.ShapeDtypeStruct((1, 2048), np.float32)))
    assert "loop runs in order: it may read what another iteration writes to `state`" in ordered


def test_either_form_can_be_forced():
    x, state = normal(9, 40), normal(1, 40)
    for form, path in (("native", "native loops"), ("xla", "one-block Pallas call")):
        kernel = decay.with_settings(cpu=form)
        assert kernel.explain(x, state).path == path
        np.testing.assert_array_equal(kernel(x, state.copy()), decayed(x, state))
    assert library.axpy.explain(ROWS, ROWS).is_pallas
    assert library.axpy.with_settings(cpu="native").explain(ROWS, ROWS).path == "native loops"
    with pytest.raises(pypto.KernelError, match="no CPU form 'llvm'"):
        decay.with_settings(cpu="llvm")


def test_what_cannot_run_natively_comes_with_its_line_and_reason():
    chosen = decay.with_settings(cpu="native").explain(normal(3, 8), normal(1, 8), True)
    reason = dict(chosen.facts)["not native"]
    assert "printing calls the host" in reason
    assert f":{line_of(decay.__wrapped__, 'debug_print')}" in reason


@pytest.mark.parametrize(
    ("triple", "features", "reason"),
    [
        ("x86_64-unknown-linux-gnu", {"sse4.2", "avx"}, "needs AVX2"),
        ("x86_64-pc-windows-msvc", {"avx2", "fma", "f16c"}, "needs Linux or macOS"),
        ("riscv64-unknown-linux-gnu", set(), "needs x86-64 or AArch64"),
    ],
)
def test_a_host_that_cannot_be_served_gets_xla(monkeypatch, triple, features, reason):
    monkeypatch.setattr(
        plan, "this_processor", lambda: Processor.of(triple, "", frozenset(features))
    )
    kernel, x, state = decay.with_settings(), normal(9, 40), normal(1, 40)
    assert reason in str(kernel.explain(x, state))
    np.testing.assert_array_equal(kernel(x, state.copy()), decayed(x, state))


X86, AVX512 = "x86_64-unknown-linux-gnu", {"avx512f", "avx512bw", "avx512vl", "avx512dq"}


@pytest.mark.parametrize(
    ("triple", "name", "features", "instructions"),
    [
        (X86, "haswell", {"avx2"}, ("vfmadd231ps.*ymm", "vcvtph2ps", "vpmaddwd.*ymm")),
        (X86, "cascadelake", AVX512, ("vfmadd231ps.*zmm", "vcvtph2ps.*zmm", "vpdpwssd.*zmm")),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", {"neon"}, (r"fmla\s+v", "fcvtl", r"mla\s+v")),
    ],
    ids=["avx2", "avx512", "aarch64"],
)
def test_each_processor_gets_its_own_instructions(triple, name, features, instructions):
    processor = Processor.of(triple, name, frozenset(features), threads=4)
    heads, scales = np.zeros((2, 300, 64), np.float16), np.zeros(256, np.float32)
    bytes_ = np.zeros((256, 256), np.int8)
    programs = (
        optimised(library.flash_attention, *(heads.copy() for _ in range(4))),
        optimised(library.quantised_matmul, bytes_, scales, -bytes_, -scales, bytes_.astype("f")),
    )
    texts = [generate.generate(program.looped, processor).text for program in programs]
    assembly = "".join(loader.compile_text(text, processor, as_assembly=True) for text in texts)
    assert [pattern for pattern in instructions if not re.search(pattern, assembly)] == []
    assert loader.compile_text(runtime_text(processor), processor).startswith(b"\x7fELF")


def test_the_pointers_of_a_long_function_still_lead_to_the_same_elements(monkeypatch):
    monkeypatch.setattr(llvm, "_LONG_FUNCTION", 0)
    x, state = normal(9, 37), normal(1, 37)
    got = decay.with_settings(cpu="native")(x, state.copy())
    np.testing.assert_array_equal(got, decayed(x, state))


def test_under_jit_and_scan_in_place():
    xs, state = normal(5, 9, 40), normal(1, 40)
    scanned = jax.jit(lambda s, xs: lax.scan(lambda s, x: (decay(x, s), None), s, xs)[0])
    assert loader.TARGET in scanned.lower(state, xs).as_text()
    np.testing.assert_array_equal(scanned(state, xs), decayed(xs.reshape(-1, 40), state))
    with jax.disable_jit():
        np.testing.assert_array_equal(decay(xs[0], jnp.array(state)), decayed(xs[0], state))


def test_a_few_rows_of_a_bf16_cache_need_no_temporary_of_its_size():
    shapes = ((1024, 8, 64, 128), jnp.bfloat16), ((64, 8, 128), jnp.bfloat16), ((64,), np.int32)
    types = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    assert temporary_bytes(lambda cache, *rest: library.write_cache(*rest, cache), *types) < 2**16


def test_an_exported_kernel_holds_no_native_call():
    x, state = normal(9, 40), normal(1, 40)
    exported = jax.export.export(jax.jit(lambda x, s: decay(x, s)))(x, state)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(x, state), decayed(x, state))


@pytest.mark.parametrize("array", [np.array, jnp.array], ids=["numpy", "jax"])
def test_from_several_python_threads(array):
    kernel = library.softmax.with_settings()

    def run(seed):
        x = normal(*ROWS.shape, seed=seed % 3)
        weights = np.exp(x - x.max(-1, keepdims=True))
        got = kernel(array(x), array(x))
        np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True), rtol=1e-5)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(run, range(18)))


def test_sums_across_threads_are_repeatable():
    x = normal(2**21 + 3)
    kernel = tik.reduce_sum(x.size)
    assert "shared among threads" in str(kernel.explain(x))
    (total,) = {float(kernel(x)[0]) for _ in range(10)}
    assert total == pytest.approx(math.fsum(x), abs=0.05)


def test_machine_code_goes_with_the_last_thing_that_can_call_it():
    widths = iter(range(101, 110))

    def loaded():
        """Code is freed when other code is loaded."""
        jax.clear_caches()
        forget_shared_code()
        gc.collect()
        gc.collect()
        width = next(widths)
        decay.with_settings()(normal(2, width), normal(1, width))
        return loader.process().loaded()

    x, state = normal(7, 23), normal(1, 23)
    before, kernel = loaded(), decay.with_settings()
    kernel(x, state.copy())
    outer = jax.jit(lambda x, s, kernel=kernel: kernel(x, s)).lower(x, state).compile()
    del kernel
    assert loaded() == before + 1
    np.testing.assert_array_equal(outer(x, state), decayed(x, state))
    del outer
    assert loaded() == before


def test_a_fault_of_ours_names_the_kernel_and_the_way_around(monkeypatch):
    monkeypatch.setattr(generate, "steps_of", lambda *_: [][0])
    x, state = normal(9, 40), normal(1, 40)
    with pytest.raises(pypto.KernelError, match='(?s)decay. The fault is pypto_jax\'s.*cpu="xla"'):
        decay.with_settings()(x, state.copy())
    got = decay.with_settings(steps=(), cpu="xla")(x, state.copy())
    np.testing.assert_array_equal(got, decayed(x, state))
