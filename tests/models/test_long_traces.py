"""Traces of thousands of tokens, which take several passes to read and many tiles to train."""

import pytest
import torch

from forkwise.bench.replay import logprobs
from forkwise.configs.schema import Engine, Threads
from forkwise.data.packing import pack
from forkwise.models.logprobs import collate
from forkwise.models.scores import token_scores
from tests.engine.trees import WORDS, decode
from tests.plans import Plan
from tests.support import as_tree_model, plain_model, plain_policy

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def gradient(loss, model):
    return torch.cat([g.flatten().cpu() for g in torch.autograd.grad(loss, model.parameters())])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_sampler_trainer_and_gradient_equal_plain_passes(family, device):
    plain = plain_model(family, max_position_embeddings=4096, head_dim=16)
    model = as_tree_model(plain).to(device)
    children = [Plan("c", [], "ef" * 40, "3"), Plan("e", [], "b" * 7, "4")]
    episodes = [("add 12 b" * 300, Plan("b", [("c", "spawn", children)], "f", None))]
    (trace,) = decode(model, episodes, Threads())
    assert len(trace.prompt) > 2048

    rows = plain_policy(plain, trace.prompt, trace.root)
    expected = torch.stack([row[token] for token, row in rows])
    batch = collate(pack(trace), model.device, Engine())
    trained = token_scores(model, batch, WORDS).logprobs
    for actual in (logprobs([trace]), trained.cpu()):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    ours, theirs = gradient(trained.mean(), model), gradient(expected.mean(), plain)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
