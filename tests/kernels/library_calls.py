"""A call of each library kernel at a realistic size, as its optimised Program."""

import jax
import numpy as np

from pypto_jax import library
from pypto_jax.library import tik
from tests.kernels.cases import BF16, optimised

SORTS = {"route_experts", "top_k"}


def is_where_it_belongs(chosen):
    """In Pallas throughout, unless it sorts, or is a large product on a GPU."""
    is_product = {note.text[:17] for note in chosen.as_xla} == {"one large product"}
    return chosen.is_pallas or chosen.name in SORTS or (is_product and chosen.name == "matmul")


def _types(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def dense(dtype, ragged):
    """The kernels whose work is set by their shapes alone."""
    rows, width, tokens, depth = (1000, 3000, 1000, 777) if ragged else (4096,) * 4
    full, heads, angles = (rows, width), (8, tokens, 128), (tokens, 64)
    calls = {
        library.axpy: _types(np.float32 if dtype == BF16 else dtype, full, full),
        library.gelu: _types(dtype, full, full),
        library.swiglu: _types(dtype, full, full, full),
        library.softmax: _types(dtype, full, full),
        library.rms_norm: _types(dtype, full, (width,), full),
        library.layer_norm: _types(dtype, full, (width,), (width,), full),
        library.rope: _types(dtype, heads, angles, angles, heads),
        library.matmul: _types(dtype, (rows, depth), (depth, width), full, (width,)),
        # Without tensor cores, ptxas takes half a minute over 128-row fp32 tiles.
        library.flash_attention: [*_types(dtype, *[heads] * 4), True, None]
        + [64, 64] * (dtype == np.float32),
    }
    return [optimised(kernel, *args) for kernel, args in calls.items()]


def tik_add(dtype, size):
    x, y, z = _types(dtype, *[(size,)] * 3)
    return optimised(tik.add(np.dtype(dtype).name), x, y, *_types(np.int32, ()), out=z)


def the_rest(dtype):
    """The other kernels."""
    new, cache = (4, 2, 128), (64, 2, 16, 128)
    calls = {
        library.quantised_matmul: [
            *(*_types(np.int8, (500, 1024)), *_types(dtype, (500,))),
            *(*_types(np.int8, (1024, 768)), *_types(dtype, (768,), (500, 768))),
        ],
        library.paged_decode_attention: [
            *_types(dtype, (4, 8, 128), new, new, cache, cache),
            *(*_types(np.int32, (4, 16), (4,)), *_types(dtype, (4, 8, 128))),
        ],
        library.route_experts: [
            *_types(dtype, (1000, 64), (1000, 4)),
            *_types(np.int32, (1000, 4)),
        ],
        library.cached_attention: [
            *(*_types(dtype, *[(4, 16, 64)] * 3), *_types(np.int32, ())),
            *_types(dtype, (4, 512, 64), (4, 512, 64), (4, 16, 64)),
        ],
        library.embed: [
            *(*_types(np.int32, (100,)), *_types(dtype, (5000, 768), (1024, 768))),
            *(*_types(np.int32, ()), *_types(dtype, (100, 768))),
        ],
        library.write_cache: [*_types(dtype, new), *_types(np.int32, (4,)), *_types(dtype, cache)],
        library.prefill_attention: [
            *_types(dtype, (500, 8, 128), (500, 2, 128), (500, 2, 128)),
            *(*_types(np.int32, (5,)), *_types(dtype, (500, 8, 128))),
        ],
        library.grouped_matmul: [
            *(*_types(dtype, (500, 512), (8, 512, 256)), *_types(np.int32, (8,))),
            *_types(dtype, (500, 256)),
        ],
        library.gated_delta_rule: [
            *_types(dtype, *[(4, 100, 64)] * 3),
            *(*_types(np.float32, (4, 100), (4, 100), (4, 64, 64)), *_types(dtype, (4, 100, 64))),
        ],
        library.add_rms_norm_quantise: [
            *_types(dtype, (100, 768), (768,), (100, 768)),
            *(*_types(np.int8, (100, 768)), *_types(np.float32, (100,))),
        ],
        library.likeliest: [*_types(dtype, (4, 50_257)), *_types(np.int32, (4,))],
        library.cross_entropy: [
            *_types(dtype, (64, 5000)),
            *_types(np.int32, (64,)),
            *_types(dtype, (1,)),
        ],
    }
    half, name = np.float16, np.dtype(dtype).name
    if dtype != BF16:  # TIK has none.
        calls |= {
            tik.gather(500, 48, 603, name): [*_types(dtype, (500, 48)), *_types(np.int32, (603,))],
            tik.softmax(64, 1000, name): _types(dtype, (64, 1000)),
        }
    if dtype == half:
        calls |= {
            tik.matmul(256, 512, 128): _types(half, (256, 512), (128, 512)),
            tik.reduce_sum(50_003): _types(np.float32, (50_003,)),
            tik.top_k(8, 203, 20): _types(half, (8, 203)),
            tik.transpose(288, 160): _types(half, (288, 160)),
        }
    return [optimised(kernel, *args) for kernel, args in calls.items()]


def sharded_calls(mesh):
    """Functions, with arguments sharded along the parallel axis. The last one is written."""
    half, by_tik = np.float16, tik.softmax(4096, 2048, "float32")

    def spread(dtype, *shape):
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(mesh.axis_names))
        )

    def slope(x, out):
        return jax.grad(lambda q: (library.flash_attention(q, x, x, x) * out).sum())(x)

    rows, heads = spread(half, 8200, 1024), spread(np.float32, 16, 1024, 64)
    routing = [spread(half, 8192, 64), spread(half, 8192, 4), spread(np.int32, 8192, 4)]
    return [
        (lambda *arrays: library.softmax(*arrays), [rows, rows]),
        (lambda *arrays: library.flash_attention(*arrays), [heads] * 4),
        (lambda *arrays: library.route_experts(*arrays), routing),
        (lambda x, y: by_tik(x, out=y), [spread(np.float32, 4096, 2048)] * 2),
        (slope, [heads] * 2),
    ]
