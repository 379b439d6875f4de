"""The router of a mixture of experts."""

from __future__ import annotations

import pypto_jax as pypto

from ._tiles import Free0, has_no_work, load, match_shapes, store


@pypto.jit
def route_experts(
    logits: Free0,
    weights: Free0,
    experts: Free0,
    renormalise: bool = True,
    tile_tokens: int = 64,
) -> None:
    """The `k` likeliest experts for each row of `[tokens, choices]` logits, best first.

    `weights` and the INT32 `experts` are `[tokens, k]`. The weights are softmax probabilities,
    which `renormalise` scales to sum to 1.
    """
    size = match_shapes(
        logits=(logits, "tokens choices"),
        weights=(weights, "tokens k"),
        experts=(experts, "tokens k"),
    )
    if has_no_work(size["tokens"], weights, experts):
        return
    pypto.set_vec_tile_shapes(tile_tokens, size["choices"])
    for token in pypto.loop(0, size["tokens"], tile_tokens, parallel=True):
        tile = load(logits, [tile_tokens, size["choices"]], [token, 0])
        best, chosen = pypto.topk(tile, size["k"])
        if renormalise:
            shares = pypto.softmax(best, -1)
        else:
            shares = pypto.gather(pypto.softmax(tile, -1), -1, chosen)
        store(shares, [token, 0], weights)
        store(chosen, [token, 0], experts)
