"""Kernels whose times on the chip are published, rebuilt in TIK and PyPTO."""

from __future__ import annotations

import json
import pathlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pypto_jax as pypto
from pypto_jax import Kernel, library, tik

HALF = "float16"


class Point(NamedTuple):
    id: str
    microseconds: float
    timing: str
    detail: str
    shapes: dict[str, Any]
    dtypes: dict[str, str]
    tile: dict[str, Any]
    cores: dict[str, int]
    settings: dict[str, Any]

    @property
    def family(self) -> str:
        return self.id.partition("/")[0]

    @property
    def chip(self) -> str:
        return (
            "Ascend910B3"
            if self.family.startswith(("matmul_20", "matmul_short"))
            else "Ascend910B1"
        )


class Rebuilt(NamedTuple):
    language: str
    kernel: Kernel
    args: tuple[Any, ...]


POINTS = [
    Point(**point)
    for point in json.loads(pathlib.Path(__file__).with_suffix(".json").read_text("utf-8"))[
        "points"
    ]
]


def _like(dtype: str, *shapes: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype)) for shape in shapes)


def _share(t: Any, total: int, cores: int, core: Any) -> tuple[Any, Any]:
    """The first of a core's items, and how many it has."""
    each, count = -(-total // cores), t.Scalar("int32")
    t.scalar_min(count, each, total - core * each)
    return core * each, count


def tik_add(size: int, tile: int, cores: int, copies: int, by_scalars: bool) -> Rebuilt:
    t: Any = tik.Tik()
    x, y, z = (t.Tensor(HALF, (size,), name=name, scope=tik.scope_gm) for name in "xyz")
    with t.for_range(0, cores, block_num=cores) as core:
        first, count = _share(t, size // tile, cores, core)
        with t.for_range(0, count, thread_num=copies) as i:
            a, b, c = (t.Tensor(HALF, (tile,), name=name, scope=tik.scope_ubuf) for name in "abc")
            at = (first + i) * tile
            t.data_move(a, x[at], 0, 1, tile // 16, 0, 0)
            t.data_move(b, y[at], 0, 1, tile // 16, 0, 0)
            if by_scalars:
                with t.for_range(0, tile) as j:
                    left, right = (t.Scalar(HALF, init_value=each[j]) for each in (a, b))
                    wide = [t.Scalar("float32") for _ in range(2)]
                    t.scalar_conv("", wide[0], left)
                    t.scalar_conv("", wide[1], right)
                    wide[0].set_as(wide[0] + wide[1])
                    t.scalar_conv("", left, wide[0])
                    c[j].set_as(left)
            else:
                t.vec_add(128, c, a, b, tile // 128, 8, 8, 8)
            t.data_move(z[at], c, 0, 1, tile // 16, 0, 0)
    return Rebuilt("TIK", t.BuildCCE("add", [x, y], [z]), _like(HALF, [size], [size]))


@pypto.jit
def pypto_add(x: Any, y: Any, z: Any, tile: int, bypass: bool) -> None:
    for each in (x, y):
        each.set_cache_policy(pypto.CachePolicy.NONE_CACHEABLE, bypass)
    pypto.set_vec_tile_shapes(tile)
    z[:] = x + y


def _add(point: Point) -> Iterator[Rebuilt]:
    size, settings = point.shapes["x"][0] * point.shapes["x"][1], point.settings
    tile, cores = point.tile["elements"], point.cores["vector"]
    # Only PyPTO can bypass the cache, and only TIK can choose the cores and the buffering.
    if not settings["inputs_bypass_l2"]:
        yield tik_add(
            size, tile, cores, 1 + settings["double_buffer"], settings["unit"] == "scalar"
        )
    if settings["double_buffer"]:
        yield Rebuilt(
            "PyPTO", pypto_add, (*_like(HALF, *[[size]] * 3), tile, settings["inputs_bypass_l2"])
        )


def _copy(point: Point) -> Iterator[Rebuilt]:
    (rows, width), (height, length), settings = (
        point.shapes["x"],
        point.tile["shape"],
        point.settings,
    )
    cores, to_ub = sum(point.cores.values()), "vector" in point.cores
    if width % 16 and not to_ub:
        return  # Only a copy to the UB takes rows that are no whole number of blocks.
    t: Any = tik.Tik()
    x = t.Tensor(HALF, (rows, width), name="x", scope=tik.scope_gm)
    slices = settings.get("column_slices", 1)
    across, down = -(-width // length) // slices, rows // height

    def move(tile: Any, row: Any, column: Any) -> None:
        if width % 16:
            count = t.Scalar("int32")
            t.scalar_min(count, length, width - column)
            t.data_move_pad(tile, x[row, column], height, 2 * count, 0, 2 * (width - count))
        else:
            t.data_move(tile, x[row, column], 0, height, length // 16, (width - length) // 16, 0)

    with t.for_range(0, cores, block_num=cores) as core:
        scope = tik.scope_ubuf if to_ub else tik.scope_cbuf
        tile = t.Tensor(HALF, (height, length), name="tile", scope=scope)
        with t.for_range(0, slices) as part, t.for_range(0, settings.get("reads", 1)):
            is_whole = "staggered" in settings  # Every core reads all the rows.
            with (
                t.for_range(0, down if is_whole else down // cores) as i,
                t.for_range(0, across) as j,
            ):
                own = (
                    (i + core * settings["staggered"]) % down
                    if is_whole
                    else core * (down // cores) + i
                )
                move(tile, own * height, (part * across + j) * length)
    yield Rebuilt("TIK", t.BuildCCE("copy", [x], []), _like(HALF, [rows, width]))


def _to_fractals(point: Point) -> Iterator[Rebuilt]:
    (rows, width), (height, length) = point.shapes["x"], point.tile["shape"]
    stride, (down, across) = point.settings["dst_block_stride"], point.settings["core_grid"]
    t: Any = tik.Tik()
    x = t.Tensor(HALF, (rows, width), name="x", scope=tik.scope_gm)
    y = t.Tensor(HALF, (width // 16, rows, 16), name="y", scope=tik.scope_gm)
    with t.for_range(0, down * across, block_num=down * across) as core:
        first, mine = _share(t, rows, down, core // across)
        with t.for_range(0, (mine + height - 1) // height) as i:
            count, row = t.Scalar("int32"), first + i * height
            t.scalar_min(count, height, mine - i * height)
            with t.for_range(0, width // across // length, thread_num=2) as j:
                column = core % across * (width // across) + j * length
                plain = t.Tensor(HALF, (height, length), name="plain", scope=tik.scope_ubuf)
                tiled = t.Tensor(HALF, (8, stride, 16), name="tiled", scope=tik.scope_ubuf)
                t.data_move(plain, x[row, column], 0, count, 8, (width - length) // 16, 0)
                t.vadds(128, tiled, plain, 0, count, stride, 1, 1, 8)
                t.data_move(
                    y[column // 16, row, 0], tiled, 0, 8, count, stride - count, rows - count
                )
    yield Rebuilt("TIK", t.BuildCCE("to_fractals", [x], [y]), _like(HALF, [rows, width]))


@pypto.jit
def pypto_matmul(a: Any, b: Any, c: Any, tiles: Any, b_trans: bool, block: Any) -> None:
    pypto.set_cube_tile_shapes(*tiles)
    if block is None:
        c[:] = pypto.matmul(a, b, c.dtype, b_trans=b_trans)
        return
    (m, n), k = block, a.shape[1]
    for row in pypto.loop(0, c.shape[0], m):
        for column in pypto.loop(0, c.shape[1], n):
            right = (
                pypto.view(b, [n, k], [column, 0])
                if b_trans
                else pypto.view(b, [k, n], [0, column])
            )
            product = pypto.matmul(pypto.view(a, [m, k], [row, 0]), right, c.dtype, b_trans=b_trans)
            pypto.assemble(product, [row, column], c)


def tik_matmul(point: Point, depths: tuple[int, int], copies: int) -> Rebuilt:
    """The copies move the published rows. TIK has no copy that also deals them out to fractals,
    so this has the published kernel's traffic and arithmetic, but not its values."""
    (m, k, n), settings = (point.shapes[axis] for axis in "mkn"), point.settings
    tile_m, tile_n, cores = point.tile["m_l0"], point.tile["n_l0"], point.cores["cube"]
    tall, wide = settings.get("per_core_mn", (m // min(cores, 4), n * min(cores, 4) // cores))
    wide = -(-wide // 16) * 16
    across, long, short = -(-n // wide), max(depths), min(depths)
    is_transposed, dtype = settings.get("b_transposed", False), point.dtypes.get("c", "float32")
    t: Any = tik.Tik()
    a = t.Tensor(HALF, (m, k), name="a", scope=tik.scope_gm)
    b = t.Tensor(HALF, (n, k) if is_transposed else (k, n), name="b", scope=tik.scope_gm)
    c = t.Tensor(dtype, (n // 16, m, 16), name="c", scope=tik.scope_gm)
    narrows = (
        {"quantize_params": {"mode": "fp322fp16", "mode_param": None}} if dtype == HALF else {}
    )

    def load(name: str, corner: Any, rows: Any, length: int, pitch: int, size: int) -> Any:
        tile = t.Tensor(HALF, (size,), name=name, scope=tik.scope_cbuf)
        t.data_move(tile, corner, 0, rows, length // 16, (pitch - length) // 16, 0)
        return tile

    def block(core: Any, row: Any, column: Any, columns: Any) -> None:
        sums = t.Tensor(
            "float32", (tile_n // 16, tile_m, 16), name="sums", scope=tik.scope_cbuf_out
        )
        with t.for_range(0, k // long, thread_num=copies) as step:
            at = (step + core * settings.get("staggered", 0)) % (k // long) * long
            left = load("a_l1", a[row, at], tile_m, long, k, tile_m * long)
            with t.for_range(0, long // short) as part:
                depth = at + part * short
                if is_transposed:
                    right = load("b_l1", b[column, depth], columns, short, k, short * tile_n)
                else:
                    right = load("b_l1", b[depth, column], short, tile_n, n, short * tile_n)
                first = step + part == 0
                t.matmul(sums, left[part * short * tile_m], right, tile_m, short, tile_n, first)
        gap = (m - tile_m) * jnp.dtype(dtype).itemsize // 2
        t.fixpipe(c[column // 16, row, 0], sums, columns // 16, tile_m * 2, gap, 0, narrows)

    with t.for_range(0, cores, block_num=cores) as core:
        left_edge, mine = core % across * wide, t.Scalar("int32")
        t.scalar_min(mine, wide, n - left_edge)
        with t.for_range(0, settings.get("passes_over_m", 1)) as turn:
            top = (turn * (cores // across) + core // across) * tall
            with (
                t.for_range(0, (mine + tile_n - 1) // tile_n) as j,
                t.for_range(0, tall // tile_m) as i,
            ):
                columns = t.Scalar("int32")
                t.scalar_min(columns, tile_n, mine - j * tile_n)
                block(core, top + i * tile_m, left_edge + j * tile_n, columns)
    return Rebuilt("TIK", t.BuildCCE("matmul", [a, b], [c]), _like(HALF, a.shape, b.shape))


def _matmul(point: Point) -> Iterator[Rebuilt]:
    (m, k, n), tile, settings = (point.shapes[axis] for axis in "mkn"), point.tile, point.settings
    if "m_l0" not in tile:
        return
    # Where a page does not say, L1 takes what the nearest kernel with a figure does.
    long = tile.get("ka_l1", 256)
    depths, is_transposed = (long, tile.get("kb_l1", long)), settings.get("b_transposed", False)
    # These two pages show the load pipe busy nearly throughout, so there were two buffers.
    copies = 1 + settings.get(
        "double_buffer", point.family in ("matmul_20core", "matmul_stagger_k")
    )
    tiles, block = tile.get("set_cube_tile_shapes"), settings.get("loop_view_mn")
    if tiles is None:
        yield tik_matmul(point, depths, copies)
    # PyPTO always takes every core, and two copies of what fits twice.
    if (
        tiles is None
        and copies == 2
        and point.cores["cube"] >= 20
        and not settings.get("staggered")
    ):
        rows, columns = tile["m_l0"], tile["n_l0"]
        tiles = [rows] * 2, [tile["k_l0"], *depths], [columns] * 2
        if grid := settings.get("core_grid"):
            block = grid[0] * rows, grid[1] * columns
    if tiles is not None:
        inputs = _like(point.dtypes["a"], (m, k), (n, k) if is_transposed else (k, n))
        result = _like(point.dtypes.get("c", "float32"), (m, n))
        yield Rebuilt("PyPTO", pypto_matmul, (*inputs, *result, tiles, is_transposed, block))


@pypto.jit
def pypto_top_k(x: Any, k: int) -> Any:
    pypto.set_vec_tile_shapes(4, x.shape[1])
    return pypto.topk(x, k, -1)


def _top_k(point: Point) -> Iterator[Rebuilt]:
    yield Rebuilt(
        "PyPTO", pypto_top_k, (*_like(point.dtypes["x"], point.shapes["x"]), point.shapes["k"])
    )


def _attention(point: Point) -> Iterator[Rebuilt]:
    shape = 1, point.shapes["q_rows"], point.shapes["head"]
    yield Rebuilt("PyPTO", library.flash_attention, (*_like(HALF, *[shape] * 4), False))


_BUILDERS: dict[str, Callable[[Point], Iterator[Rebuilt]]] = {
    "add_": _add,
    "copy_": _copy,
    "nd2nz_": _to_fractals,
    "matmul_": _matmul,
    "pypto_matmul_": _matmul,
    "pypto_thin_": _matmul,
    "pto_topk": _top_k,
    "pto_attention_dsl": _attention,
}


def rebuilt(point: Point) -> list[Rebuilt]:
    """The kernel in each language that can express it."""
    builder = next((f for start, f in _BUILDERS.items() if point.id.startswith(start)), None)
    if builder is None or point.timing == "mte2_only":
        return []
    before = tik.get_soc_spec("SOC_VERSION"), tik.get_soc_spec("AICORE_TYPE")
    tik.set_current_compile_soc_info(point.chip)
    try:
        return list(builder(point))
    finally:
        tik.set_current_compile_soc_info(*before)
