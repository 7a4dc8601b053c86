"""What a GPU runs: fixed shapes, block-sparse attention and bfloat16. A CPU checks their logic."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_mask, flex_attention

from forkwise.bench.replay import ForcedDecoder, logprobs
from forkwise.configs.schema import Engine, Threads
from forkwise.data.packing import pack
from forkwise.engine.local.cuda_graphs import CudaGraphs
from forkwise.engine.local.model_runner import ModelRunner
from forkwise.models.attention import flex
from forkwise.models.cpu import kernels
from forkwise.models.logprobs import collate
from forkwise.models.precision import autocast
from forkwise.models.scores import token_scores
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.world import World
from tests.engine.trees import KINDS, MODES, WORDS, assert_invariant, decode, nest
from tests.support import as_tree_model, model_pair, plain_model

CPU = torch.device("cpu")
EPISODES = [(f"q{index % 2}", nest(kinds)) for index, kinds in enumerate(KINDS[2:8])]


@pytest.fixture
def recorded(monkeypatch):
    """Like a CUDA graph, a recording repeats operations on fixed tensors, and runs no Python.

    Making one fails if the pass reads a value back, which on a GPU would wait for the device.
    """
    graphs = []

    def capture(_, run):
        run()
        graphs.append(make_fx(run)())
        return graphs[-1]

    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    monkeypatch.setattr(kernels, "native", None)
    return graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mode", "budget"),
    [("llama", MODES[0], 4096), ("qwen3", MODES[1], 4096), ("gemma2", MODES[5], 200)],
)
def test_a_few_recorded_passes_serve_every_step(family, mode, budget, recorded):
    model, rules = model_pair(family)[1], Threads(max_depth=3, context=mode[0], join=mode[1])
    decoder = ForcedDecoder(model, WORDS, engine=Engine(cache_tokens=budget))
    decoder.cache._first = 128  # so that it moves, as on a GPU
    decoder._runner = ModelRunner(model, decoder.cache, graphs=True)
    assert_invariant(family, decode(model, EPISODES, rules, decoder=decoder), rules)
    assert 0 < len(recorded) < len(decoder.steps) / 5


@pytest.mark.gpu
def test_cuda_graphs_replace_the_models_own_calls():
    model, calls = as_tree_model(plain_model("llama")).cuda(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    decoder, rules = ForcedDecoder(model, WORDS), Threads(max_depth=3)
    done = decode(model, EPISODES, rules, decoder=decoder)
    assert len(calls) < len(decoder.steps) / 2
    assert_invariant("llama", done, rules)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@pytest.mark.parametrize(("context", "join"), MODES[::2])
@torch.no_grad()
def test_flex_attention_scores_as_the_sampler_did(family, context, join, monkeypatch):
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention)
    model = as_tree_model(plain_model(family, head_dim=16))
    done = decode(model, EPISODES, Threads(max_depth=3, context=context, join=join))
    blocks = flex.FlexAttention(layout := pack(*done), pytest.fail, CPU)
    batch = replace(collate(layout, CPU), attention=blocks)
    actual = token_scores(model, batch, WORDS).logprobs
    torch.testing.assert_close(actual, logprobs(done), atol=1e-4, rtol=0)

    # Uncompiled, flex_attention ignores the blocks; the compiled kernel visits only those.
    mask = blocks.block_mask(None)
    allowed = create_mask(mask.mask_mod, 1, 1, *mask.shape[2:], CPU)[0, 0]
    needed = allowed.unflatten(1, (-1, flex.BLOCK)).unflatten(0, (-1, flex.BLOCK)).any((1, 3))
    visited = mask.to_dense()[0, 0].bool()
    assert not (needed & ~visited).any()
    assert visited.sum() < 1.5 * needed.sum()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@pytest.mark.parametrize(("context", "join"), MODES)
def test_compiled_flex_attention_keeps_the_invariant_and_the_tiles_gradient(family, context, join):
    model = as_tree_model(plain_model(family, head_dim=16)).cuda()
    done = decode(model, EPISODES, Threads(max_depth=3, context=context, join=join))
    gradients = []
    for engine in (Engine(), Engine(compile=False)):
        batch = collate(pack(*done), model.device, engine)
        actual = token_scores(model, batch, WORDS).logprobs
        torch.testing.assert_close(actual.cpu(), logprobs(done), atol=1e-4, rtol=0)
        gradients.append(torch.autograd.grad(actual.mean(), list(model.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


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
