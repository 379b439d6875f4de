"""Rotary position embedding."""

from __future__ import annotations

import pypto_jax as pypto
from pypto_jax.tracing.ir.errors import KernelValueError

from ._tiles import Free0, Free01, has_no_work, load, match_shapes, store


@pypto.jit
def rope(x: Free01, cos: Free0, sin: Free0, out: Free01, tile_tokens: int = 64) -> None:
    """Rotate element `i` of each `[heads, tokens, width]` row with element `i + width / 2`.

    `cos` and `sin` are `[tokens, width / 2]`.
    """
    rows, angles = "heads tokens width", "tokens half"
    size = match_shapes(x=(x, rows), cos=(cos, angles), sin=(sin, angles), out=(out, rows))
    if has_no_work(size["heads"] * size["tokens"], out):
        return
    half = size["half"]
    if size["width"] != 2 * half:
        raise KernelValueError(
            f"`cos` has {half} angles for rows of width {size['width']}.",
            "Give one angle for each pair of elements.",
        )
    shape = [1, tile_tokens, half]
    cosines, sines = pypto.unsqueeze(cos, 0), pypto.unsqueeze(sin, 0)
    pypto.set_vec_tile_shapes(*shape)
    for head in pypto.loop(size["heads"], parallel=True):
        for token in pypto.loop(0, size["tokens"], tile_tokens, parallel=True):
            c, s = load(cosines, shape, [0, token, 0]), load(sines, shape, [0, token, 0])
            low, high = load(x, shape, [head, token, 0]), load(x, shape, [head, token, half])
            rotated = pypto.concat([low * c - high * s, high * c + low * s], -1)
            store(rotated, [head, token, 0], out)
