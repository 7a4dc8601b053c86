"""Requests that come back in any order and pieces give the trees of a stepwise decoder."""

from collections import Counter
from itertools import pairwise
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise.bench.replay import Scripted
from forkwise.configs.schema import Threads
from forkwise.data.text import render, render_settled
from forkwise.data.trace import Span
from forkwise.engine.decoder import Request, RequestError
from forkwise.engine.episode import Sampling
from forkwise.engine.remote.decoder import MAX_BANNED, RemoteDecoder, StreamUpdate
from forkwise.engine.scheduler import Scheduler
from tests.plans import plans
from tests.support import ScriptedDecoder, script_of, vocabulary

WORDS = vocabulary()


class Shuffling(Scripted, RemoteDecoder):
    """It is its own backend."""

    def __init__(self, rng):
        super().__init__(self, 10_000)
        self.rng, self.pending = rng, {}

    def fork(self, context, keep=None):
        return self.assign(context, super().fork(context, keep))

    def start(self, key, context, request):
        ids = []
        while len(ids) < request.max_tokens and not (ids and ids[-1] in request.stops):
            ids.append(self.scripts[key].take())
        self.pending[key] = ids

    def cancel(self, key):
        del self.pending[key]

    def poll(self):
        for key in self.rng.sample([*self.pending], self.rng.randint(0, len(self.pending))):
            ids, size = self.pending.pop(key), self.rng.choice([1, 2, 1000])
            if ids[size:]:
                self.pending[key] = ids[size:]
            yield StreamUpdate(key, Span(tuple(ids[:size]), sampled=True), done=not ids[size:])


@settings(max_examples=150)
@given(
    st.lists(plans(st.text("bce", max_size=9), width=3), min_size=1, max_size=3),
    st.sampled_from([None, 1, 2]),
    st.sampled_from([25, 500]),
    st.none() | st.integers(1, 150),
    st.integers(0, 9),
)
def test_races_are_decided_in_tokens_whatever_comes_back_first(
    episodes, workers, limit, budget, seed
):
    def traces(decoder):
        decoder.follow(script_of(plan, WORDS) for plan in episodes)
        rules = Threads(max_depth=3, max_tokens=limit, max_total_tokens=budget)
        scheduler = Scheduler(decoder, WORDS, rules, workers=workers, mask_limits=False)
        return scheduler.run([WORDS.prompt("q")] * len(episodes))

    assert traces(remote := Shuffling(Random(seed))) == traces(ScriptedDecoder())
    assert not remote.pending  # the losers were cancelled


@settings(max_examples=150)
@given(
    plans(st.text("b<task>", max_size=9), width=3), st.sampled_from([None, 2]), st.integers(0, 9)
)
def test_settled_text_is_never_taken_back(plan, workers, seed):
    for decoder in (Shuffling(Random(seed)), ScriptedDecoder()):
        decoder.follow([script_of(plan, WORDS)])
        scheduler = Scheduler(
            decoder, WORDS, Threads(max_depth=3), workers=workers, mask_limits=False
        )
        episode = scheduler.prepare(WORDS.prompt("q"), Sampling(0))
        texts = [
            render_settled(scheduler.so_far(episode.root), WORDS)
            for _ in scheduler.steps([episode])
            if not episode.status
        ]
        texts.append(render(episode.trace().root, WORDS))
        assert all(later.startswith(earlier) for earlier, later in pairwise(texts))
    assert len(texts) == 1 or len(texts[-1]) - len(texts[-2]) <= len("<cancelled")


class Weighted:
    """Samples each token by fixed weights, or takes the heaviest. Like vLLM, it limits the bans."""

    def __init__(self, weights):
        self.weights, self.pending = weights, {}

    def start(self, key, context, request):
        assert len(request.banned) <= 1024
        allowed = sorted(self.weights.keys() - set(request.banned), key=self.weights.get)
        weights, rng = [self.weights[token] for token in allowed], Random(request.seed)
        drawn = rng.choices(allowed, weights, k=request.max_tokens)
        self.pending[key] = drawn if request.temperature else allowed[-1:] * request.max_tokens

    def cancel(self, key):
        self.pending.pop(key, None)

    def poll(self):
        while self.pending:
            key, ids = self.pending.popitem()
            yield StreamUpdate(key, Span(tuple(ids), True, tuple(-i for i in ids)), done=True)


def sample(weights, count, temperature):
    decoder = RemoteDecoder(Weighted(weights), 10_000, range(3, 5000), temperature)
    decoder.submit(decoder.open((0,)), Request((), count, stops=(), banned=(2,)))
    while not (ended := decoder.advance()):
        pass
    return ended[0][1]


def test_rows_beyond_the_limit_of_bans_are_never_sampled_and_skew_nothing():
    span = sample({0: 1, 1: 3, 2: 9, 3: 9, 4000: 1, 4999: 1}, 800, temperature=1)
    counts = Counter(span.ids)
    assert (counts.total(), sorted(counts)) == (800, [0, 1])
    assert counts[0] == pytest.approx(200, abs=40)
    assert span.logprobs == tuple(-token for token in span.ids)
    assert sample({0: 1, 1: 3, 2: 9, 4000: 5, 4999: 7}, 3, temperature=0).ids == (1, 1, 1)


def test_a_model_that_only_chooses_such_rows_is_an_error():
    with pytest.raises(RequestError, match="have no token"):
        sample({token: token for token in range(3 * MAX_BANNED)}, 1, temperature=0)
