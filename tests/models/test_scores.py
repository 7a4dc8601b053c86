"""The chunked scores, against dense logits from transformers' own forward pass."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forkwise.configs.schema import Lora
from forkwise.data.markup import Branch, spawn
from forkwise.data.packing import pack
from forkwise.data.text import parse
from forkwise.data.trace import Span, Thread, Trace
from forkwise.models import scores
from forkwise.models.logprobs import collate
from forkwise.models.scores import entropy, token_scores
from forkwise.rl.lora import add_lora, lora_disabled
from tests.support import GROUPED, as_tree_model, plain_model, plain_policy, vocabulary

WORDS, CPU = vocabulary(), torch.device("cpu")
TEXT = spawn([Branch(" a", "work", "1"), Branch(" b", "more work", "2")]) + "so 3"
TRACE = Trace(WORDS.prompt("q"), parse(TEXT, WORDS))
HEADS = {
    "plain": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "soft-capped": ("gemma2", {"final_logit_softcapping": 2.0}),
    "scaled up": ("granite", {**GROUPED, "logits_scaling": 0.5, "attention_multiplier": 0.3}),
    "scaled down": ("cohere", {**GROUPED, "logit_scale": 0.3}),
    "with a bias": ("phi", GROUPED),
}


def moved(model):
    """The model after some training."""
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def dense(model, reference):
    ours, theirs = (plain_policy(m, TRACE.prompt, TRACE.root, 0.7) for m in (model, reference))
    rows = [
        torch.stack([row[token], (row.exp() * (row - old.detach())).sum(), -row.exp() @ row])
        for (token, row), (_, old) in zip(ours, theirs, strict=True)
    ]
    return torch.stack(rows).unbind(1)


def gradient(logprobs, kl, model):
    weights = torch.linspace(-1, 2, len(logprobs), device=logprobs.device)
    loss = (weights * logprobs + weights.flip(0) * kl).mean()
    return [
        g.cpu()
        for g in torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    ]


def assert_dense(found, model, plain, reference):
    logprobs, kl, entropies = dense(plain, reference)
    assert kl.min() > 1e-4
    actual = [t.cpu() for t in (found.logprobs, found.kl, found.statistic)]
    torch.testing.assert_close(actual, [logprobs, kl, entropies], atol=1e-5, rtol=0)
    ours, theirs = gradient(found.logprobs, found.kl, model), gradient(logprobs, kl, plain)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.fixture(params=[1, 7, 1000])
def tokens_per_chunk(request, monkeypatch):
    for name in ("CPU_CHUNK", "GPU_CHUNK"):
        monkeypatch.setattr(scores, name, 128 * request.param)


@pytest.mark.usefixtures("tokens_per_chunk")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("head", HEADS)
def test_scores_and_gradients_equal_the_dense_form(head, device):
    family, changes = HEADS[head]
    reference = plain_model(family, **changes)
    plain = moved(copy.deepcopy(reference))
    model, batch = as_tree_model(plain).to(device), collate(pack(TRACE), torch.device(device))
    with torch.no_grad():
        before = batch.head(as_tree_model(reference).to(device))
    found = token_scores(model, batch, WORDS, 0.7, reference=before, statistic=entropy)
    assert_dense(found, model, plain, reference)


@pytest.mark.usefixtures("tokens_per_chunk")
@pytest.mark.parametrize("head", ["plain", "tied", "soft-capped", "with a bias"])
def test_lora_trains_the_tags_rows_and_is_its_own_reference(head):
    family, changes = HEADS[head]
    reference = plain_model(family, **changes)
    model, plain = as_tree_model(reference), copy.deepcopy(reference)
    for each in (model, plain):
        torch.manual_seed(0)
        add_lora(each, Lora(rank=2, alpha=2), list(WORDS.tags))
        moved(each).eval()
    batch = collate(pack(TRACE), CPU)
    with torch.no_grad(), lora_disabled(model):
        before = batch.head(model)
    found = token_scores(model, batch, WORDS, 0.7, reference=before, statistic=entropy)
    assert_dense(found, model, plain, reference)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bfloat16_many_chunks_give_the_heads_gradient_as_exactly_as_one(device, monkeypatch):
    model = as_tree_model(plain_model("llama")).to(device)
    trace = Trace((0,), Thread((Span((5,) * 500, sampled=True),)))
    batch, found = collate(pack(trace), model.device), []
    for tokens in (1, 500):
        for name in ("CPU_CHUNK", "GPU_CHUNK"):
            monkeypatch.setattr(scores, name, 128 * tokens)
        with torch.autocast(device, torch.bfloat16):
            loss = token_scores(model, batch, WORDS).logprobs.sum()
        found += torch.autograd.grad(loss, model.lm_head.weight)
    assert (found[0] - found[1]).norm() < 0.005 * found[1].norm()


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        sizes = (t.numel() for t in tree_leaves(output) if torch.is_tensor(t))
        self.elements = max([self.elements, *sizes])
        return output


def test_no_tensor_has_a_vocabulary_for_every_token():
    rows, tokens = 151_936, 256
    model = as_tree_model(plain_model("llama", vocab_size=rows))
    batch = collate(pack(Trace((0,), Thread((Span((5,) * tokens, sampled=True),)))), CPU)
    with LargestTensor() as largest:
        with torch.no_grad():
            before = batch.head(model)
        found = token_scores(model, batch, WORDS, reference=before, statistic=entropy)
        (found.logprobs + found.kl).sum().backward()
    assert rows * 32 <= largest.elements <= scores.CPU_CHUNK < rows * tokens / 4
