"""What prompts begin with in common is computed once, and changes no probability."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise.bench.replay import ForcedDecoder
from forkwise.configs.schema import Engine, Threads
from forkwise.data.prefixes import common_length
from forkwise.engine import prompts
from forkwise.engine.episode import Sampling
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.scheduler import Scheduler
from tests.engine.trees import MODES, WORDS, assert_invariant, decode, nest
from tests.support import model_pair

PIECES = st.sampled_from(["b" * 11, "b" * 9 + "c" * 12, "c" * 8, "e", "f" * 3])
QUESTIONS = st.lists(st.lists(PIECES, max_size=4).map("".join), min_size=2, max_size=5)
SYSTEM = "bcef" * 20


@settings(max_examples=25)
@given(
    questions=QUESTIONS,
    family=st.sampled_from(["llama", "qwen3", "gpt2", "gemma2"]),
    mode=st.sampled_from(MODES),
    budget=st.sampled_from([60, 250, 4096]),
    at_once=st.sampled_from([None, 1, 2]),
)
def test_sampler_and_trainer_agree_with_plain_passes_however_prompts_overlap(
    questions, family, mode, budget, at_once
):
    rules = Threads(max_depth=2, context=mode[0], join=mode[1])
    decoder = ForcedDecoder(model_pair(family)[1], WORDS, engine=Engine(cache_tokens=budget))
    plans = [nest(()), nest(("spawn",)), nest(("race",)), nest(("race", "spawn")), nest(())]
    episodes = list(zip(questions, plans, strict=False))
    assert_invariant(family, decode(None, episodes, rules, decoder=decoder, at_once=at_once), rules)
    assert decoder.cache.room() == decoder.cache.capacity


class Counting(LocalDecoder):
    """Counts the tokens that the model reads."""

    def __init__(self, **engine):
        super().__init__(model_pair("llama")[1], WORDS, engine=Engine(**engine))
        self.read, run = 0, self._runner._run

        def counted(ranges, ends):
            self.read += sum(stop - start for _, start, stop in ranges)
            return run(ranges, ends)

        self._runner._run = counted


def scheduler_of(decoder, tokens=1):
    return Scheduler(decoder, WORDS, Threads(max_tokens=tokens, max_depth=0), mask_limits=True)


def serve(scheduler, *questions):
    """Answer as the server does, with no knowledge of later prompts."""
    episodes = [scheduler.prepare(WORDS.prompt(question), Sampling(0)) for question in questions]
    for episode in episodes:
        scheduler.start(episode)
    steps = 0
    while scheduler.threads():
        scheduler.advance()
        steps += 1
    return steps


@pytest.mark.parametrize("at_once", [None, 1, 3])
def test_a_batch_reads_its_system_prompt_once(at_once):
    batch = [WORDS.prompt(f"{SYSTEM}{letter * 5}") for letter in "ABCDEFG"]
    scheduler_of(decoder := Counting()).run(batch, at_once)
    shared = common_length(*batch[:2])
    assert shared > len(SYSTEM)
    assert decoder.read == shared + sum(len(prompt) - shared for prompt in batch)


def test_a_later_request_reads_only_what_is_new():
    scheduler = scheduler_of(decoder := Counting())
    serve(scheduler, f"{SYSTEM}A")
    serve(scheduler, "something else")
    decoder.read = 0
    serve(scheduler, f"{SYSTEM}B")
    first, second = (WORDS.prompt(SYSTEM + letter) for letter in "AB")
    assert decoder.read == len(second) - common_length(first, second)
    scheduler.cancel_all()
    assert decoder.cache.room() == decoder.cache.capacity


@pytest.mark.parametrize("limit", [{"_MAX_RECENT": 3}, {"_MAX_RECENT_TOKENS": 200}], ids=str)
def test_only_the_latest_prompts_are_kept(monkeypatch, limit):
    monkeypatch.setattr(prompts, *next(iter(limit.items())))
    scheduler = scheduler_of(decoder := Counting())
    for letter in "ABCDEFG":
        serve(scheduler, letter * 50)
    assert decoder.cache.capacity - decoder.cache.room() == 3 * len(WORDS.prompt("A" * 50))


def test_what_kept_prompts_share_counts_once_against_the_limit(monkeypatch):
    monkeypatch.setattr(prompts, "_MAX_RECENT_TOKENS", 250)
    batch = [WORDS.prompt(head * 80 + end * 2) for end in "ABCD" for head in "bc"]
    scheduler_of(decoder := Counting()).run(batch, 1)
    assert decoder.read < 2 * len(batch[0]) + 6 * 10


def test_kept_prompts_give_way_to_requests():
    scheduler = scheduler_of(decoder := Counting(cache_tokens=400), tokens=1)
    for letter in "ABCDEFG":
        serve(scheduler, letter * 50)
    assert decoder.cache.room() < 50
    assert serve(scheduler, "H" * 20, "I" * 20, "J" * 20) == 1
    assert decoder.cache.capacity == 400
