"""Blocked products with each of this CPU's instructions, against NumPy in wider types."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.kernels.cpu import products
from pypto_jax.kernels.cpu.generate import generate
from pypto_jax.kernels.cpu.loader import compile_text
from pypto_jax.kernels.cpu.retiling import retiled
from pypto_jax.kernels.processor import Processor
from pypto_jax.library._tiles import Free0
from pypto_jax.tracing.ir.program import For, accesses, walk
from pypto_jax.tracing.ir.scalars import IndexExpr
from tests.kernels.cases import optimised
from tests.kernels.cpu.native import (
    HOST,
    WIDTHS,
    fenced,
    natively,
    needs_native,
    program_of,
    runner,
)

pytestmark = [needs_native, pytest.mark.cpu_form]
BF16, F32 = jnp.bfloat16, np.float32
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
VECTORS = dataclasses.replace(HOST, features=HOST.features - {"amx-bf16", "amx-int8"})


def product(a, b):
    return jnp.matmul(a, b, preferred_element_type=np.int32 if a.dtype == np.int8 else F32)


def both_ways(a, b, processor=VECTORS):
    def forms(a, b, b_t):
        return product(a, b), product(a, b_t.T)

    return natively(forms, a, b, b.T.copy(), processor=processor)


def integers(*shape, most=4):
    return np.random.default_rng(shape).integers(-most, most, shape).astype(np.float64)


@pytest.mark.parametrize(
    ("triple", "name", "features", "dtype", "instruction"),
    [
        (X86, "znver4", {"avx512bw", "avx512bf16"}, BF16, "vdpbf16ps"),
        (X86, "cascadelake", {"avx512bw", "avx512vnni"}, np.int8, "vpdpbusd"),
        (X86, "alderlake", {"avx2", "avxvnni"}, np.int8, "vpdpbusd"),
        (X86, "haswell", {"avx2"}, np.int8, "vpmaddwd"),
        (ARM, "neoverse-n1", {"neon", "dotprod"}, np.int8, "sdot"),
    ],
)
def test_each_cpu_gets_its_own_instruction(triple, name, features, dtype, instruction):
    processor = Processor.of(triple, name, frozenset(features))
    program = program_of(product, np.zeros((12, 64), dtype), np.zeros((64, 16), dtype))
    code = compile_text(generate(program, processor).text, processor, as_assembly=True)
    assert f"\t{instruction}\t" in code


def _random_case(seed):
    rng = np.random.default_rng(seed)
    sizes = [
        int(rng.integers(1, rng.choice(tops)))
        for tops in ([9, 70, 600], [70, 700, 9000], [9, 70, 700])
    ]
    sizes[1] += -sizes[1] % 128 * (seed % 3 == 1)  # Whole vectors may be read where they lie.
    return sizes, [BF16, np.int8, F32, np.int8, BF16, np.float16, np.uint8][seed % 7]


@pytest.mark.parametrize(
    "seed",
    [
        *range(2),
        *(
            pytest.param(n, marks=pytest.mark.long if n < 42 else pytest.mark.slow)
            for n in range(2, 300)
        ),
    ],
)
def test_ragged_sizes(seed):
    (rows, depth, columns), dtype = _random_case(seed)
    most, total = (128, np.int32) if np.dtype(dtype).itemsize == 1 else (4, F32)
    a, b = (
        integers(*s, most=most).astype(np.int8).astype(dtype)
        for s in ((rows, depth), (depth, columns))
    )

    def forms(a, b, a_t, b_t):
        pairs = (a, b), (a, b_t.T), (a_t.T, b)
        return [jnp.matmul(*pair, preferred_element_type=total) for pair in pairs]

    processor = [VECTORS, VECTORS, *WIDTHS.values()][seed % 5]
    for got in natively(forms, a, b, a.T.copy(), b.T.copy(), processor=processor):
        np.testing.assert_array_equal(got, a.astype(np.float64) @ b.astype(np.float64))


@pytest.mark.parametrize(
    ("left", "right"),
    [(2.0**-130, 2.0**100), (2.0**90, 2.0**-133), (2.0**-70, 2.0**-70), (np.inf, 0), (np.nan, 1)],
)
@pytest.mark.parametrize("depth", [301, pytest.param(320, marks=pytest.mark.long)])
def test_subnormals_infinities_and_nan_are_kept(left, right, depth):
    a, b = np.zeros((13, depth)), np.zeros((depth, 70))
    a[3, -1], b[-1, 69] = left, right
    with np.errstate(invalid="ignore"):
        want = (a[:, :, None] * b).sum(1).astype(F32)
    for got in both_ways(a.astype(BF16), b.astype(BF16)):
        np.testing.assert_array_equal(got, want)


def test_a_subnormal_in_one_column_changes_no_bit_of_the_others():
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(BF16) for shape in ((13, 301), (301, 70)))
    before = both_ways(a, b)
    b[0, 0] = 2.0**-130
    for got, want in zip(both_ways(a, b), before, strict=True):
        np.testing.assert_array_equal(got[:, 1:], want[:, 1:])


def _set_tiles():
    pypto.set_cube_tile_shapes([16, 16], [128, 128], [128, 128])
    pypto.set_vec_tile_shapes(16, 128)


@pypto.jit
def two_layers(x: Free0, first, scale, second, y: Free0):
    """It keeps a tile of its own between them, and adds to `y` in place."""
    _set_tiles()
    width = first.shape[0]
    for row in pypto.loop(0, x.shape[0], 16):
        tile, hidden = pypto.view(x, [16, x.shape[1]], [row, 0]), pypto.tensor([16, width], x.dtype)
        for column in pypto.loop(0, width, 128):
            weights = pypto.cast(pypto.view(first, [128, x.shape[1]], [column, 0]), x.dtype)
            weights = weights * pypto.view(scale, [128, 1], [column, 0])
            part = pypto.relu(pypto.matmul(tile, weights, x.dtype, b_trans=True))
            pypto.assemble(part, [0, column], hidden)
        old = pypto.view(y, [16, y.shape[1]], [row, 0])
        pypto.assemble(pypto.matmul(hidden, second, y.dtype) + old, [row, 0], y)


@pypto.jit
def from_the_tile_before(weight, y: Free0):
    _set_tiles()
    for row in pypto.loop(16, y.shape[0], 16):
        tile = pypto.view(y, [16, y.shape[1]], [row - 16, 0])
        pypto.assemble(pypto.matmul(tile, weight, y.dtype), [row, 0], y)


@pypto.jit
def by_groups(x: Free0, weight, scales, y: Free0):
    """Its loops do not collapse, so threads share those over columns when rows are few."""
    _set_tiles()
    for row in pypto.loop(0, x.shape[0], 16):
        tile = pypto.view(x, [16, x.shape[1]], [row, 0]) + 1.0
        for column in pypto.loop(0, y.shape[1], 128):
            total = pypto.zeros(16, 128)
            for k in pypto.loop(0, x.shape[1], 128):
                pair = (
                    pypto.view(tile, [16, 128], [0, k]),
                    pypto.view(weight, [128, 128], [k, column]),
                )
                scale = pypto.view(scales, [1, 128], [k // 128, column])
                total[:] = total + pypto.matmul(*pair, y.dtype) * scale
            pypto.assemble(total, [row, column], y)


@pytest.mark.long
def test_several_trips_at_once_with_any_number_of_valid_rows():
    first, scale, second = (
        integers(1100, 1000, most=2),
        integers(1100, 1, most=2),
        integers(1100, 90, most=2),
    )
    fixed = first.astype(np.int8), scale.astype(F32), second.astype(F32)
    for rows in (1, 2, 16, 17, 64, 65, 150):
        x, y = integers(rows, 1000, most=2), integers(rows, 90)
        args = [fenced(array, True) for array in (x.astype(F32), *fixed, y.astype(F32))]
        np.testing.assert_array_equal(
            two_layers(*args), np.maximum(x @ (first * scale).T, 0) @ second + y
        )
    program = optimised(two_layers, *args).looped
    body = retiled(program.body, frozenset(program.outputs), VECTORS)
    assert sum(isinstance(s, For) for s in walk(body)) == 1
    assert {s.window.shape[0] for s in accesses(body) if s.window.buffer.name == "y"} == {64}


@pytest.mark.long
def test_rows_that_reach_no_tensor_are_not_multiplied(monkeypatch):
    @pypto.jit
    def centred_heads(x: Free0, weight, y: Free0):
        _set_tiles()
        for row in pypto.loop(0, x.shape[0], 16):
            tile = pypto.view(x, [16, 512], [row, 0])
            heads = pypto.reshape(pypto.matmul(tile, weight, y.dtype), [16, 4, 128])
            pypto.set_vec_tile_shapes(16, 4, 128)
            pypto.assemble(heads - pypto.amax(heads, -1, keepdim=True), [row, 0, 0], y)

    asked, multiply = [], products.multiply
    monkeypatch.setattr(products, "multiply", lambda *a: asked.append(a[-1]) or multiply(*a))
    weight = integers(512, 512).astype(F32)
    for rows in (1, 70):
        x, y = integers(rows, 512).astype(F32), np.zeros((rows, 4, 128), F32)
        heads = (x @ weight).reshape(y.shape)
        np.testing.assert_array_equal(
            centred_heads(x, weight, y), heads - heads.max(-1, keepdims=True)
        )
    assert asked and all(isinstance(rows, IndexExpr) for rows in asked)


def test_trips_that_depend_on_each_other_stay_apart():
    weight, y = np.roll(np.eye(256, dtype=F32), 1, 1), integers(70, 256).astype(F32)
    expected = np.concatenate([np.roll(y[:16], k, 1) for k in range(5)])[:70]
    np.testing.assert_array_equal(from_the_tile_before(weight, y), expected)


@pytest.mark.long
def test_no_bit_depends_on_the_threads():
    rng = np.random.default_rng(0)
    fixed = [rng.standard_normal(shape, F32) for shape in ((1100, 1000), (1100, 1), (1100, 90))]
    x, y = (rng.standard_normal((150, width), F32) for width in (1000, 90))
    program = optimised(two_layers, x, *fixed, y).looped
    runs = [runner(program, dataclasses.replace(HOST, threads=n))(x, *fixed, y) for n in (1, 2)]
    np.testing.assert_array_equal(*runs)


@pytest.mark.long
def test_a_shared_loop_inside_another():
    weight, scales = integers(1024, 2000), integers(8, 2000)
    for rows in (1, 32, 40, 300):
        x, y = integers(rows, 1024), np.zeros((rows, 2000), F32)
        args = [array.astype(F32) for array in (x, weight, scales, y)]
        np.testing.assert_array_equal(by_groups(*args), (x + 1) @ (weight * scales.repeat(128, 0)))
    plan = str(by_groups.explain(*args, platform="cpu"))
    assert "for column in" in plan.split("shared among threads")[1].split("loop runs")[0]
