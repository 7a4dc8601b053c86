"""Whole requests that come back in any order give the trees of a decoder that goes by steps."""

from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise.bench.replay import Scripted
from forkwise.configs.schema import Threads
from forkwise.data.trace import Span
from forkwise.engine.remote import RemoteDecoder
from forkwise.engine.scheduler import Scheduler
from tests.plans import plans
from tests.support import ScriptedDecoder, script_of, vocabulary

WORDS = vocabulary()


class Shuffling(Scripted, RemoteDecoder):
    """It is its own backend."""

    def __init__(self, rng):
        super().__init__(self, 10_000)
        self.rng, self.pending = rng, []

    def fork(self, context, keep=None):
        return self.assign(context, super().fork(context, keep))

    def start(self, key, context, request):
        ids = []
        while len(ids) < request.max_tokens and not (ids and ids[-1] in request.stops):
            ids.append(self.scripts[key].take())
        self.pending.append((key, Span(tuple(ids), sampled=True)))

    def finished(self):
        self.rng.shuffle(self.pending)
        return [self.pending.pop() for _ in range(self.rng.randint(0, len(self.pending)))]


@settings(max_examples=150)
@given(
    st.lists(plans(st.text("bce", max_size=9), width=3), min_size=1, max_size=3),
    st.sampled_from([None, 1, 2]),
    st.sampled_from([25, 500]),
    st.integers(0, 9),
)
def test_races_are_decided_in_tokens_whatever_comes_back_first(episodes, workers, limit, seed):
    def traces(decoder):
        decoder.follow(script_of(plan, WORDS) for plan in episodes)
        rules = Threads(max_depth=3, max_tokens=limit)
        scheduler = Scheduler(decoder, WORDS, rules, workers=workers, mask_limits=False)
        return scheduler.run([WORDS.prompt("q")] * len(episodes))

    assert traces(Shuffling(Random(seed))) == traces(ScriptedDecoder())
