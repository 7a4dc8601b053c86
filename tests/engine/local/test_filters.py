"""Top-k and top-p, against transformers' own logits warpers."""

from itertools import product

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from forkwise.engine.decoder import Request
from forkwise.engine.local import filters
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.local.filters import filtered_probs, inverse_cdf
from tests.support import model_pair, vocabulary

WORDS = vocabulary()
SETTINGS = list(product([0, 1, 3, 20, 10**9], [1e-6, 0.31, 0.77, 0.95, 1.0]))


def warped(logits, temperature, top_k, top_p):
    """The distribution that transformers samples from, with its warpers in `generate`'s order."""
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
    return scores[0].softmax(0).float()


def drawn(size):
    return torch.randn(size, generator=torch.Generator().manual_seed(size))


ROWS = {
    "distinct": drawn(300) * 2,
    "ties": (drawn(300) * 2).round(),
    "uniform": torch.zeros(37),
    "banned": torch.cat([drawn(5), torch.full((30,), -torch.inf), torch.full((30,), -1e30)]),
    "bfloat16": (drawn(5000) * 3).bfloat16().float(),
}


@pytest.fixture(params=["numpy", "torch"])
def either_sort(request, monkeypatch):
    if request.param == "torch":  # as on a GPU
        monkeypatch.setattr(filters, "_largest", lambda values, count: values.topk(count).values)


@pytest.mark.parametrize("name", ROWS)
def test_the_distribution_is_transformers_alone_and_in_a_mixed_batch(name, either_sort):
    log_probs = (ROWS[name] / 0.6).log_softmax(0)
    ranked = ROWS[name].argsort(descending=True, stable=True)
    mixed = filtered_probs(log_probs.repeat(len(SETTINGS), 1), *zip(*SETTINGS, strict=True))
    for (top_k, top_p), row in zip(SETTINGS, mixed, strict=True):
        # Of tokens that tie, transformers keeps as many, but whichever its sort puts last.
        expected = torch.empty_like(row)
        expected[ranked] = warped(ROWS[name], 0.6, top_k, top_p).sort(descending=True).values
        for probs in (row, filtered_probs(log_probs[None], [top_k], [top_p])[0]):
            torch.testing.assert_close(probs / probs.sum(), expected, atol=1e-12, rtol=1e-4)


def test_the_filters_read_nothing_back_from_a_device():
    """A tensor on the meta device has no values, so any read of one fails."""
    log_probs = torch.empty(2, 150_000, device="meta")
    assert filtered_probs(log_probs, [20, 0], [0.95, 0.5]).shape == log_probs.shape


def first_tokens(settings, draws):
    """Draw one token with each seed, under each of the settings, all in one batch."""
    decoder = LocalDecoder(model_pair("llama")[1], WORDS)
    question = decoder.open(WORDS.prompt("q"))
    for fields, seed in product(settings, range(draws)):
        decoder.submit(decoder.fork(question), Request((), 1, (), seed=seed, **fields))
    return torch.tensor([span.ids[0] for _, span in decoder.advance()]).view(-1, draws)


@torch.no_grad()
def test_the_decoder_bans_first_and_then_samples_as_transformers_does():
    logits = model_pair("llama")[0](torch.tensor([WORDS.prompt("q")])).logits[0, -1]
    logits[WORDS.never_sampled(len(logits))] = -torch.inf
    banned = tuple(logits.topk(2).indices.tolist())
    logits[list(banned)] = -torch.inf
    cases, draws = [(0.3, 0, 0.5), (1.5, 4, 1.0), (0.6, 12, 0.6)], 600
    settings = [{"temperature": t, "top_k": k, "top_p": p, "banned": banned} for t, k, p in cases]
    for case, tokens in zip(cases, first_tokens(settings, draws), strict=True):
        expected, counts = warped(logits, *case) * draws, tokens.bincount(minlength=len(logits))
        assert counts.nonzero().tolist() == expected.nonzero().tolist()
        assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


def test_a_requests_filters_change_no_other_requests_samples():
    settings = [
        {"temperature": 1.0},
        {"temperature": 1.0, "top_k": 3},
        {"temperature": 1.0, "top_p": 0.8},
        {"temperature": 0.0, "top_p": 0.8},
    ]
    together = first_tokens(settings, 20).tolist()
    assert together == [first_tokens([fields], 20)[0].tolist() for fields in settings]
    assert len(set(map(tuple, together))) == len(settings)


@pytest.mark.parametrize("size", [5, 4096, 4224, 5001])
@pytest.mark.parametrize("kept", [0.002, 1.0])
def test_a_quantile_finds_the_token_of_a_plain_search_and_never_one_without_mass(size, kept):
    torch.manual_seed(0)
    probs = torch.rand(size) * (torch.rand(size) < kept)
    probs[2] = 0.5
    cdf, possible = probs.double().cumsum(0), probs.nonzero()[:, 0]
    tokens = possible[torch.randperm(len(possible))[:50]]
    tokens = tokens[probs[tokens] > 0.01]

    def found(quantiles):
        return inverse_cdf(probs.expand(len(quantiles), -1).contiguous(), quantiles)[:, 0].tolist()

    for share in (0.01, 0.99):
        assert found(((cdf - share * probs) / cdf[-1])[tokens].tolist()) == tokens.tolist()
    assert found([1e-16, 1.0]) == possible[[0, -1]].tolist()
    assert probs[found((cdf / cdf[-1])[tokens].tolist())].all()


def test_probabilities_that_are_not_numbers_give_a_token_of_the_vocabulary():
    assert 0 <= inverse_cdf(torch.full((1, 5001), torch.nan), [0.5]) < 5001
