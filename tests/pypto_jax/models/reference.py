"""GPT-2 in float64 NumPy, and a tiny model to compare it with."""

import numpy as np

from pypto_jax.models import gpt2

TINY = gpt2.Config(vocabulary=53, positions=40, width=16, layers=2, heads=2, inner=24)


def logits(config, weights, tokens):
    w, count = {name: np.asarray(x, np.float64) for name, x in weights.items()}, len(tokens)

    def normalised(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config.eps)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][:count]
    for block in (f"h.{k}" for k in range(config.layers)):
        parts = np.split(linear(f"{block}.attn.c_attn", normalised(f"{block}.ln_1", x)), 3, -1)
        q, k, v = (part.reshape(count, config.heads, -1) for part in parts)
        shares = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        x = x + linear(f"{block}.attn.c_proj", mixed.reshape(count, -1))
        h = linear(f"{block}.mlp.c_fc", normalised(f"{block}.ln_2", x))
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(f"{block}.mlp.c_proj", h)
    return normalised("ln_f", x) @ w["wte.weight"].T


def loss(config, weights, tokens):
    scores = logits(config, weights, tokens[:-1])
    chosen = scores[np.arange(len(scores)), tokens[1:]]
    return np.mean(np.log(np.exp(scores).sum(-1)) - chosen)


def continuation(model, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(logits(model.config, model.weights, text)[-1].argmax()))
    return text[len(prompt) :]
