"""Linear attention, whose memory of the past is a matrix of fixed size."""

from __future__ import annotations

import pypto_jax as pypto
from pypto_jax import SymInt, Tensor

from ._tiles import Free0, Free01, fitted, has_no_work, match_shapes, positions


def _product(a: Tensor, b: Tensor, a_trans: bool = False, b_trans: bool = False) -> Tensor:
    return pypto.matmul(a, b, pypto.DT_FP32, a_trans=a_trans, b_trans=b_trans)


def _corners(size: int) -> list[Tensor]:
    """For blocks of 2, 4, 8... along the diagonal, a mask of their lower left quarters."""
    masks = []
    for level in range((size - 1).bit_length()):
        row, column = (pypto.floor(positions(*s) * 0.5**level) for s in ((size, 1), (1, size)))
        is_lower = pypto.gt(row * 0.5, pypto.floor(row * 0.5))
        masks.append(pypto.eq(pypto.where(is_lower, row - 1.0, -1.0), column))
    return masks


def _unit_lower_inverse(lower: Tensor, identity: Tensor, corners: list[Tensor]) -> Tensor:
    """The inverse of `identity + tril(lower, -1)`, by blocks that double in size.

    A power series takes as many products, but cancels ruinously when keys are alike.
    """
    inverse = identity
    for level, mask in enumerate(corners):
        corner = pypto.where(mask, lower, 0.0)
        inverse = inverse - (_product(_product(inverse, corner), inverse) if level else corner)
    return inverse


@pypto.jit
def gated_delta_rule(
    q: Free01,
    k: Free01,
    v: Free01,
    log_decay: Free01,
    beta: Free01,
    state: Free0,
    out: Free01,
    scale: float | None = None,
    tile_tokens: int = 32,
) -> None:
    """For each head, and each token in turn:

        state *= exp(log_decay)
        state += outer(k, beta * (v - k @ state))
        out = scale * q @ state

    `q` and `k` are `[heads, tokens, width]`, `v` and `out` `[heads, tokens, value_width]`, and
    `log_decay` and `beta` `[heads, tokens]`. `state`, `[heads, width, value_width]`, is updated in
    place. `scale` defaults to `width ** -0.5`. A tile of tokens is solved at once, by products.
    """
    keys, values, gates = "heads tokens width", "heads tokens value_width", "heads tokens"
    size = match_shapes(
        q=(q, keys),
        k=(k, keys),
        v=(v, values),
        log_decay=(log_decay, gates),
        beta=(beta, gates),
        state=(state, "heads width value_width"),
        out=(out, values),
    )
    if has_no_work(size["heads"] * size["tokens"], state, out):
        return
    width, value_width = size["width"], size["value_width"]
    factor = width**-0.5 if scale is None else scale
    tile = fitted(tile_tokens, size["tokens"])
    pypto.set_cube_tile_shapes([tile, tile], [width, width], [value_width, value_width])
    pypto.set_vec_tile_shapes(tile, value_width)
    identity = pypto.where(pypto.eq(positions(tile, 1), positions(1, tile)), 1.0, 0.0)
    corners = _corners(tile)

    def rows(tensor: Tensor, head: SymInt, start: SymInt) -> Tensor:
        """One row for each token of a tile. Tokens past the end are zeros, and change nothing."""
        rest = [int(n) for n in tensor.shape[2:]]
        taken = pypto.view(tensor, [1, tile, *rest], [head, start, *[0] * len(rest)])
        flat = pypto.reshape(taken, [tile, *(rest or [1])])
        return pypto.fillpad(pypto.cast(flat, pypto.DT_FP32))

    for head in pypto.loop(size["heads"], parallel=True):
        memory = pypto.cast(state[head], pypto.DT_FP32)
        for start in pypto.loop(0, size["tokens"], tile):
            query, key, value, gate, rate = (
                rows(tensor, head, start) for tensor in (q, k, v, log_decay, beta)
            )
            # What is left at token i of the state before the tile, and of token j's update.
            kept = pypto.exp(pypto.cumsum(gate, 0))
            steps = pypto.tril(pypto.expand_clone(gate, [tile, tile]), -1)
            decay = pypto.exp(pypto.cumsum(steps, 0))

            overlap = _product(key, key, b_trans=True) * decay * rate
            errors = (value - _product(key, memory) * kept) * rate
            updates = _product(_unit_lower_inverse(overlap, identity, corners), errors)
            weights = pypto.tril(_product(query, key, b_trans=True) * decay)
            result = (_product(query, memory) * kept + _product(weights, updates)) * factor
            pypto.assemble(pypto.unsqueeze(pypto.cast(result, out.dtype), 0), [head, start, 0], out)

            faded = key * pypto.reshape(decay[tile - 1 :], [tile, 1])
            memory[:] = memory * kept[tile - 1 :] + _product(faded, updates, a_trans=True)
        pypto.assemble(pypto.unsqueeze(pypto.cast(memory, state.dtype), 0), [head, 0, 0], state)
