"""A small cache, or few episodes at a time, changes when tokens come and nothing else."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise.bench.replay import ForcedDecoder, logprobs
from forkwise.configs.schema import Engine, Threads
from forkwise.data.text import render
from tests.engine.trees import KINDS, MODES, WORDS, decode, nest
from tests.plans import Plan, plans
from tests.support import model_pair

EPISODES = st.lists(
    st.tuples(st.sampled_from(["a", "add 12"]), plans(st.text("bce", max_size=9), width=3)),
    min_size=1,
    max_size=5,
)


def run(episodes, rules, budget=Engine.cache_tokens, at_once=None):
    decoder = ForcedDecoder(model_pair("llama")[1], WORDS, engine=Engine(cache_tokens=budget))
    return decode(None, episodes, rules, decoder=decoder, at_once=at_once), decoder


def assert_same(actual, expected):
    assert [render(t.root, WORDS) for t in actual] == [render(t.root, WORDS) for t in expected]
    assert logprobs(actual).tolist() == pytest.approx(logprobs(expected).tolist(), abs=1e-4)


@settings(max_examples=20)
@given(EPISODES, st.sampled_from(MODES), st.integers(1, 400), st.sampled_from([None, 1, 2]))
def test_any_budget_gives_the_same_traces_and_leaves_the_cache_empty(
    episodes, mode, budget, at_once
):
    rules = Threads(max_depth=3, context=mode[0], join=mode[1])
    done, decoder = run(episodes, rules, budget, at_once)
    assert_same(done, run(episodes, rules)[0])
    assert decoder.cache.room() == decoder.cache.capacity


@pytest.mark.parametrize(("context", "join"), MODES)
def test_a_budget_that_holds_each_episode_alone_is_kept(context, join):
    rules = Threads(max_depth=3, context=context, join=join)
    episodes = [(f"q{index % 3}", nest(kinds)) for index, kinds in enumerate(KINDS[3:9])]
    budget = max(run([episode], rules)[1].cache.peak for episode in episodes)
    (done, small), (expected, large) = run(episodes, rules, budget), run(episodes, rules)

    assert small.cache.capacity == budget < large.cache.peak / 2
    assert len(small.steps) > len(large.steps)
    assert_same(done, expected)


def test_an_episode_that_is_under_way_gives_up_its_keys_and_goes_on_later():
    episodes = [(question, Plan("", [], letter * 200, None)) for question, letter in ("ab", "ce")]
    done, decoder = run(episodes, Threads(), 300)
    assert decoder.cache.capacity == 300
    assert 201 < len(decoder.steps) < 2 * 201  # they ran side by side, but not all the way
    assert_same(done, run(episodes, Threads())[0])


def test_the_next_episode_starts_as_soon_as_one_has_ended():
    episodes = [("q", Plan("", [], "b" * (tokens - 1), None)) for tokens in (30, 10, 10, 10)]
    assert len(run(episodes, Threads(), at_once=2)[1].steps) == 30
