"""Scripted trees through the real decoder, and the invariant that they must keep."""

from itertools import product

import pytest
import torch

from forkwise.bench.replay import ForcedDecoder
from forkwise.configs.schema import Engine
from forkwise.data.packing import pack
from forkwise.data.trace import sampled_spans
from forkwise.engine.scheduler import Scheduler
from forkwise.models.logprobs import collate
from forkwise.models.scores import token_scores
from tests.plans import Plan
from tests.support import FAMILIES, model_pair, plain_policy, script_of, stitched_policy, vocabulary

WORDS = vocabulary()
MODES = list(product(["inherit", "isolated"], ["results", "full", "cache"]))
KINDS = [kinds for depth in (1, 2, 3) for kinds in product(["spawn", "race"], repeat=depth)]


def nest(kinds):
    """Each level has a child that gives up, a slow one, and one that goes on to the next level."""
    if not kinds:
        return Plan("b", [], "c", "3")
    slow = Plan(
        "", [("e", "spawn", [Plan("c", [], "f" * 6, "5")])] * (len(kinds) > 1), "e" * 40, "4"
    )
    return Plan("b", [("c", kinds[0], [Plan("f", [], "e", None), slow, nest(kinds[1:])])], "f", "3")


def sampler_logprobs(trace):
    return [p for span in sampled_spans(trace.root) for p in span.logprobs]


@torch.no_grad()
def trainer_logprobs(model, episodes, temperature=1.0):
    batch = collate(pack(*episodes), model.device, Engine())
    return token_scores(model, batch, WORDS, temperature).logprobs.tolist()


def decode(model, episodes, rules, workers=None, temperature=1.0, decoder=None, at_once=None):
    decoder = decoder or ForcedDecoder(model, WORDS, temperature)
    decoder.follow(script_of(plan, WORDS) for _, plan in episodes)
    scheduler = Scheduler(decoder, WORDS, rules, workers=workers, mask_limits=False)
    return scheduler.run([WORDS.prompt(question) for question, _ in episodes], at_once)


@torch.no_grad()
def assert_invariant(family, episodes, rules, temperature=1.0, model=None):
    plain, on_cpu = model_pair(family)
    sampled = [p for trace in episodes for p in sampler_logprobs(trace)]
    trained = trainer_logprobs(model or on_cpu, episodes, temperature)
    assert trained == pytest.approx(sampled, abs=1e-4)
    if rules.join == "cache" and "sliding_window" in FAMILIES[family]:
        return  # transformers' window counts slots, which a stitched cache shares between positions
    reference = stitched_policy if rules.join == "cache" else plain_policy
    isolated = rules.context == "isolated"
    expected = [
        row[token].item()
        for trace in episodes
        for token, row in reference(plain, trace.prompt, trace.root, temperature, isolated)
    ]
    assert trained == pytest.approx(expected, abs=1e-4)
