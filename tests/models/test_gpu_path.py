"""Decoding and training in bfloat16, as a GPU does by default."""

import pytest
import torch

from forkwise.bench.replay import logprobs
from forkwise.configs.schema import Engine, Threads
from forkwise.data.packing import pack
from forkwise.models.logprobs import collate
from forkwise.models.precision import autocast
from forkwise.models.scores import token_scores
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.world import World
from tests.engine.trees import KINDS, WORDS, decode, nest
from tests.support import as_tree_model, plain_model

EPISODES = [(f"q{index % 2}", nest(kinds)) for index, kinds in enumerate(KINDS[2:8])]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_bfloat16_is_close_to_float32_and_leaves_the_weights_whole(family, device):
    model = as_tree_model(plain_model(family, head_dim=16)).to(device)
    engine, rules = Engine(dtype="bfloat16"), Threads(max_depth=3)
    exact = logprobs(decode(model, EPISODES, rules))
    with InferenceModel(model, World()).filled(torch.bfloat16, model.device) as rounded:
        done = decode(rounded, EPISODES, rules)
    batch = collate(pack(*done), model.device, engine)
    with autocast(engine, model.device):
        trained = token_scores(model, batch, WORDS).logprobs
    trained.sum().backward()

    for rounded in (logprobs(done), trained.cpu()):
        assert 1e-4 < (rounded - exact).abs().mean() < 0.05 * exact.std()
    assert all(
        p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters()
    )
    assert torch.equal(logprobs(decode(model, EPISODES, rules)), exact)
