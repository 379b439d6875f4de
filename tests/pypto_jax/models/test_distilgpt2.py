"""The real model against transformers. It downloads 350 MB, so only `-m slow` runs it."""

import copy
import sys

import jax
import numpy as np
import pytest

from pypto_jax.models import gpt2

pytestmark = pytest.mark.slow
NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def peer(torch):
    # transformers would take the repository's kernels/ for its own optional package.
    sys.modules["kernels"] = None
    transformers = pytest.importorskip("transformers")
    return transformers.GPT2LMHeadModel.from_pretrained(NAME, use_kernels=False).eval()


@pytest.fixture(scope="module")
def tokens(peer):
    text = (
        "A kernel is a small program that runs on an accelerator, and the best way to write one is"
    )
    return gpt2.load_tokenizer(NAME).encode(text).ids


def test_logits_and_fifty_greedy_tokens(torch, peer, tokens):
    model, given = gpt2.load(NAME), torch.tensor([tokens])
    with torch.no_grad():
        logits = peer(given).logits[0]
        text = peer.generate(given, max_new_tokens=50, do_sample=False)[0, len(tokens) :]
    np.testing.assert_allclose(model.logits(tokens), logits, rtol=0, atol=1e-3)
    assert list(model.generate(tokens, 50)) == text.tolist() and len(text) == 50


def test_the_gradient_matches_torch_and_a_few_steps_lower_the_loss(torch, peer, tokens):
    model, given = gpt2.load(NAME), torch.tensor([tokens])
    # In fp32, torch's own rounding error passes 1e-3.
    peer = copy.deepcopy(peer).double()
    wanted = torch.nn.functional.cross_entropy(peer(given).logits[0, :-1], given[0, 1:])
    wanted.backward()
    gradient = jax.grad(gpt2.Model.loss)(model, tokens)
    for name, weight in peer.transformer.named_parameters():
        tolerance = 3e-4 * weight.grad.abs().max().item()
        assert np.abs(np.asarray(gradient.weights[name]) - weight.grad.numpy()).max() < tolerance, (
            name
        )
    losses = []
    for _ in range(4):
        model, loss = model.descend(tokens, 1e-3)
        losses.append(float(loss))
    assert losses[0] == pytest.approx(wanted.item(), abs=1e-3)
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.9 * losses[0]
