"""Faults planted in the library's own source are found at their line; unharmed, it is clean."""

import importlib
import inspect
import linecache

import numpy as np
import pytest

from pypto_jax import library
from tests.support import normal

HALF = np.float16


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def decode_arguments():
    tokens = [normal(2, 2, 8, seed=seed) for seed in range(3)]
    caches = [normal(4, 2, 4, 8, seed=seed) for seed in range(2)]
    return [*tokens, *caches, np.int32([[2, 0], [1, 3]]), np.int32([5, 2]), zeros(2, 2, 8)]


def int8(*shape):
    return (normal(*shape) * 20).astype(np.int8)


# The module, and how to run it for its findings.
KERNELS = {
    "gelu": ("activations", lambda m: m.gelu.findings(normal(40, 300), zeros(40, 300))),
    "swiglu": (
        "activations",
        lambda m: m.swiglu.findings(normal(40, 300), normal(40, 300), zeros(40, 300)),
    ),
    "softmax": ("normalisation", lambda m: m.softmax.findings(normal(20, 24), zeros(20, 24))),
    "rms_norm": (
        "normalisation",
        lambda m: m.rms_norm.findings(normal(20, 24), normal(24), zeros(20, 24)),
    ),
    "layer_norm": (
        "normalisation",
        lambda m: m.layer_norm.findings(normal(20, 24), normal(24), normal(24), zeros(20, 24)),
    ),
    "rope": (
        "rotary",
        lambda m: m.rope.findings(normal(2, 70, 8), normal(70, 4), normal(70, 4), zeros(2, 70, 8)),
    ),
    "matmul": (
        "products",
        lambda m: m.matmul.findings(normal(140, 300), normal(300, 130), zeros(140, 130)),
    ),
    "quantised": (
        "products",
        lambda m: m.quantised_matmul.findings(
            int8(140, 40), normal(140), int8(40, 9), normal(9), zeros(140, 9)
        ),
    ),
    "flash": (
        "attention",
        lambda m: m.flash_attention.findings(*(normal(2, 140, 8, seed=s) for s in range(4))),
    ),
    "decode": ("paging", lambda m: m.paged_decode_attention.findings(*decode_arguments())),
    "router": (
        "routing",
        lambda m: m.route_experts.findings(
            normal(70, 16), zeros(70, 2), zeros(70, 2, dtype=np.int32)
        ),
    ),
    "tik add": (
        "tik._add",
        lambda m: m.add(tile=128).findings(
            normal(600), normal(600, seed=1), np.int32(600), out=zeros(600)
        ),
    ),
    "tik softmax": ("tik._softmax", lambda m: m.softmax(4, 70).findings(normal(4, 70))),
    "tik sum": ("tik._reduce_sum", lambda m: m.reduce_sum(700, 128).findings(normal(700))),
    "tik gather": (
        "tik._gather",
        lambda m: m.gather(9, 16, 300).findings(normal(9, 16), np.arange(300, dtype=np.int32) % 9),
    ),
    "tik transpose": (
        "tik._transpose",
        lambda m: m.transpose(256, 32).findings(normal(256, 32, dtype=HALF)),
    ),
    "tik top_k": ("tik._top_k", lambda m: m.top_k(2, 40, 16).findings(normal(2, 40, dtype=HALF))),
    "tik matmul": (
        "tik._matmul",
        lambda m: m.matmul(256, 512, 16).findings(
            normal(256, 512, dtype=HALF), normal(16, 512, dtype=HALF)
        ),
    ),
}

# The kernel, the edit, the kind of error, and text on the line that must be blamed.
FAULTS = [
    ("gelu", "[row, column])", "[row - 1, column])", "bounds", "pypto.view(tensor"),
    ("gelu", "[row, column], out", "[row // 2, column], out", "race", "pypto.assemble("),
    ("gelu", "[row, column], out", "[row, column * 2], out", "bounds", "pypto.assemble("),
    ("swiglu", "at, out)", "[row, 0], out)", "race", "pypto.assemble("),
    ("swiglu", "load(up, shape, at)", "pypto.tensor(shape)", "unwritten", "pypto.sigmoid"),
    ("softmax", "[row, 0])", "[row + 8, 0])", "bounds", "pypto.view(tensor"),
    ("softmax", "True), [row, 0], out)", "True), [row // 8, 0], out)", "race", "pypto.assemble("),
    ("rms_norm", "width, gains = size[\"width\"], _as_row(gain)", "width, gains = size[\"width\"], pypto.tensor([1, 24])", "unwritten", "* gains, [row"),
    ("layer_norm", "biases, [row, 0], out", "biases, [row + 8, 0], out", "bounds", "pypto.assemble("),
    ("rope", "[0, token, 0])", "[head, token, 0])", "bounds", "pypto.view(tensor"),
    ("rope", "rotated, [head, token, 0]", "rotated, [0, token, 0]", "race", "pypto.assemble("),
    ("matmul", "pypto.zeros(m, n, dtype=dtype)", "pypto.tensor([m, n], dtype)", "unwritten", "total[:] = total"),
    ("matmul", "[k, n], [depth, column]", "[k, n], [column, depth]", "bounds", "[column, depth])"),
    ("quantised", "pypto.zeros(m, n, dtype=dtype)", "pypto.tensor([m, n], dtype)", "unwritten", "total[:] = total"),
    ("flash", 'size["value_width"])\n', 'size["value_width"]); state.total = pypto.tensor([1, tile_q, 1])\n', "unwritten", "self.total[:] ="),
    ("flash", "pypto.min(position + tile_q, keys) if", "position + 2 * tile_q if", "bounds", "key = pypto.view(k"),
    ("flash", "[head, row, 0], out", "[0, row, 0], out", "race", "pypto.assemble("),
    ("decode", "[page_table[b, start // page_size], 0", "[page_table[b, start // page_size] + 2, 0", "bounds", "keys = pypto.view(k_cache"),
    ("decode", "group], width)", "group], width); state.weighted = pypto.tensor(query.shape)", "unwritten", "self.weighted[:] ="),
    ("router", "chosen, [token, 0]", "chosen, [token // 2, 0]", "race", "pypto.assemble("),
    ("tik add", "z[start], x_ub", "z[start // 2], x_ub", "race", "t.data_move(z[start"),
    ("tik add", "y_ub, y[start], 0, 1, burst", "y_ub, y[start + 64], 0, 1, burst", "bounds", "y[start + 64]"),
    ("tik add", "y_ub, y[start], 0, 1, burst", "y_ub, y[start], 0, 1, burst - 1", "unwritten", "t.vec_add(lanes"),
    ("tik add", "at = repeats * lanes", "at = repeats * lanes + 1", "rule", "t.vec_add(rest"),
    ("tik add", "t.vec_add(rest, ", "t.vec_add(rest + 64, ", "rule", "t.vec_add(rest"),
    ("tik softmax", "if columns % 64:", "if False:", "unwritten", "t.vec_"),
    ("tik softmax", "y, row * columns,", "y, row * 60,", "race", "t.data_move(dst[at]"),
    ("tik sum", "t.vec_dup(64, sums, 0, 1, 8)", "t.vec_dup(32, sums, 0, 1, 8)", "unwritten", "t.vec_add(64, sums"),
    ("tik sum", "t.set_atomic_add(1)", "pass", "race", "t.data_move(total"),
    ("tik sum", "t.scalar_min(mine, per_core, tiles - core * per_core)", "mine.set_as(per_core)", "bounds", "t.data_move(dst, src[at]"),
    ("tik sum", ", is_atomic_add=True", "", "unwritten", "t.data_move(total"),
    ("tik gather", "table, row * width", "table, (row + 1) * width", "bounds", "t.data_move(dst, src[at]"),
    ("tik gather", "count - rest, rest)", "count - rest, rest // 8 * 8)", "unwritten", "indices_ub[i]"),
    ("tik transpose", "y[j * width, i * height]", "y[j * width, i * 64]", "race", "t.data_move("),
    ("tik transpose", "for_range(0, height // 16", "for_range(1, height // 16", "unwritten", "t.data_move("),
    ("tik top_k", "t.vec_dup(128, line, float(\"-inf\"), padded // 128, 8)", "pass", "unwritten", "t.vconcat("),
    ("tik matmul", "init_l1out=True", "init_l1out=False", "unwritten", "t.matmul("),
]  # fmt: skip


def module_of(name):
    return importlib.import_module(f"{library.__name__}.{KERNELS[name][0]}")


@pytest.mark.parametrize("name", KERNELS)
def test_the_unharmed_kernel_has_no_error(name):
    assert [str(f) for f in KERNELS[name][1](module_of(name)) if f.is_error] == []


@pytest.mark.parametrize(
    "name, old, new, kind, blamed", FAULTS, ids=[f"{f[0]} {k}" for k, f in enumerate(FAULTS)]
)
def test_a_planted_fault_is_found_at_its_line(name, old, new, kind, blamed, tmp_path):
    original = module_of(name)
    source = inspect.getsource(original)
    assert old in source
    (path := tmp_path / "harmed.py").write_text(source.replace(old, new), "utf-8")
    harmed = type(original)("harmed")
    harmed.__package__ = original.__package__
    exec(compile(path.read_text("utf-8"), str(path), "exec"), vars(harmed))
    first = next(finding for finding in KERNELS[name][1](harmed) if finding.is_error)
    assert first.kind == kind and blamed in linecache.getline(*first.where), str(first)
