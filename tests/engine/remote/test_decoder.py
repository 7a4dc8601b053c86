"""Requests that come back in any order and pieces give the trees of a stepwise decoder."""

from itertools import pairwise
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise.bench.replay import Scripted
from forkwise.configs.schema import Threads
from forkwise.data.text import render, render_settled
from forkwise.data.trace import Span
from forkwise.engine.episode import Sampling
from forkwise.engine.remote.decoder import RemoteDecoder, StreamUpdate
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
