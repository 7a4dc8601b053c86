"""The trainer's log-probabilities equal the sampler's, and both equal plain causal passes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise.configs.schema import Threads
from forkwise.data.layout import pack
from forkwise.data.text import Branch, parse, render, spawn
from forkwise.data.trace import Status, Trace, sampled_spans
from forkwise.engine.local import LocalDecoder
from forkwise.engine.scheduler import run_episodes
from forkwise.engine.scoring import collate, score
from tests.support import (
    FAMILIES,
    ForcedDecoder,
    Script,
    model_pair,
    plain_policy,
    traces,
    vocabulary,
)

WORDS = vocabulary()
TEXT = st.text("abcdef 123", max_size=8)
EPISODES = st.lists(
    st.tuples(st.sampled_from(["", "a", "add 12"]), traces(TEXT)), min_size=1, max_size=4
)


def sampler_logprobs(trace):
    return [p for span in sampled_spans(trace.root) for p in span.logprobs]


@torch.no_grad()
def trainer_logprobs(model, episodes, temperature=1.0):
    batch = collate([pack(trace) for trace in episodes], model.device)
    return batch.chosen(score(model, batch, WORDS, temperature)).tolist()


def assert_invariant(family, episodes, temperature):
    plain, model = model_pair(family)
    expected = [
        row[token].item()
        for trace in episodes
        for token, row in plain_policy(plain, trace.prompt, trace.root, temperature)
    ]
    sampled = [p for trace in episodes for p in sampler_logprobs(trace)]
    trained = trainer_logprobs(model, episodes, temperature)
    assert trained == pytest.approx(sampled, abs=1e-4)
    assert trained == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=15)
@given(episodes=EPISODES, temperature=st.sampled_from([1.0, 0.7]))
def test_on_generated_trees(family, episodes, temperature):
    decoder = ForcedDecoder(model_pair(family)[1], WORDS, temperature)
    decoder.follow(Script.of(parse(text, WORDS)) for _, text in episodes)
    prompts = [WORDS.prompt(question) for question, _ in episodes]
    done = run_episodes(decoder, WORDS, prompts, Threads(), mask_limits=False)

    assert [render(trace.root, WORDS) for trace in done] == [text for _, text in episodes]
    assert_invariant(family, done, temperature)


@pytest.mark.parametrize("family", FAMILIES)
def test_on_free_samples_that_end_badly(family):
    generator = torch.Generator().manual_seed(0)
    decoder = LocalDecoder(model_pair(family)[1], WORDS, 0.9, generator)
    prompts = [WORDS.prompt(f"q{index % 8}") for index in range(24)]
    done = run_episodes(decoder, WORDS, prompts, Threads(max_tokens=20), mask_limits=False)

    assert {Status.MALFORMED, Status.TRUNCATED} <= {trace.status for trace in done}
    assert_invariant(family, done, 0.9)


@pytest.mark.parametrize("limit", [9, 14, 18])
def test_on_trees_cut_off_inside_a_fork(limit):
    text = spawn([Branch("a", "short", "1"), Branch("b", "much longer", "2")]) + "done"
    decoder = ForcedDecoder(model_pair("gpt2")[1], WORDS).follow([Script.of(parse(text, WORDS))])
    limits = Threads(max_tokens=limit)
    done = run_episodes(decoder, WORDS, [WORDS.prompt("q")], limits, mask_limits=False)

    assert done[0].status is Status.TRUNCATED
    assert_invariant("gpt2", done, 1.0)


@settings(max_examples=25)
@given(before=TEXT, after=TEXT, other=TEXT, work=TEXT)
def test_a_thread_is_hidden_from_its_siblings_and_its_parent(before, after, other, work):
    def outside_the_first_and_last_thread(first, last):
        branches = [Branch("a", first, "1"), Branch("b", work, "2"), Branch("c", last, "3")]
        trace = Trace(WORDS.prompt("q"), parse(spawn(branches) + "so 6", WORDS))
        sizes = [len(span.ids) for span in sampled_spans(trace.root)]
        spans = torch.tensor(trainer_logprobs(model_pair("llama")[1], [trace])).split(sizes)
        return torch.cat([spans[2], spans[4]]).tolist()

    expected = outside_the_first_and_last_thread(before, after)
    assert outside_the_first_and_last_thread(other, other) == pytest.approx(expected, abs=1e-5)


def test_the_parent_does_see_a_result():
    def last_logprob(result):
        text = spawn([Branch("a", "work", result)])
        trace = Trace(WORDS.prompt("q"), parse(text, WORDS))
        return trainer_logprobs(model_pair("llama")[1], [trace])[-1]

    assert abs(last_logprob("1") - last_logprob("2")) > 1e-2
