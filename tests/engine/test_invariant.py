"""The trainer's log-probabilities equal the sampler's, and both equal plain causal passes."""

import re

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from forkwise.configs.schema import Threads
from forkwise.data.markup import Branch, race, spawn
from forkwise.data.packing import pack
from forkwise.data.text import parse, render
from forkwise.data.trace import Status, Trace, sampled_spans
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.scheduler import Scheduler
from forkwise.models.logprobs import collate
from tests.engine.trees import KINDS, MODES, WORDS, assert_invariant, decode, nest, trainer_logprobs
from tests.plans import Plan, plans, simulate
from tests.support import (
    FAMILIES,
    as_tree_model,
    model_pair,
)

TEXT = st.text("bcef 345", max_size=4)
EPISODES = st.lists(
    st.tuples(st.sampled_from(["", "a", "add 12"]), plans(TEXT, width=2)), min_size=1, max_size=3
)


@pytest.mark.parametrize(("context", "join"), MODES)
@settings(max_examples=15)
@given(
    episodes=EPISODES,
    family=st.sampled_from(["llama", "gpt2"]),
    workers=st.sampled_from([None, 1, 2]),
    temperature=st.sampled_from([1.0, 0.7]),
)
@example([("q", nest(kinds)) for kinds in KINDS], "llama", None, 1.0)
def test_on_generated_trees(context, join, episodes, family, workers, temperature):
    rules = Threads(max_depth=3, context=context, join=join)
    done = decode(model_pair(family)[1], episodes, rules, workers, temperature)

    assert [render(t.root, WORDS) for t in done] == [simulate(p, workers).text for _, p in episodes]
    assert_invariant(family, done, rules, temperature)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("context", "join"), MODES)
def test_on_every_family(family, context, join):
    rules = Threads(max_depth=3, context=context, join=join)
    episodes = [("q", nest(("race", "spawn", "race"))), ("q", nest(("spawn", "race")))]
    done = decode(model_pair(family)[1], episodes, rules)
    assert {trace.status for trace in done} == {Status.COMPLETE}
    assert_invariant(family, done, rules)


@pytest.mark.parametrize(("context", "join"), MODES)
def test_on_siblings_that_write_the_same(context, join):
    rules = Threads(context=context, join=join)
    plan = Plan("b", [("c", "spawn", [Plan("e", [], "f", "3")] * 3)] * 2, "f", "3")
    assert_invariant("llama", decode(model_pair("llama")[1], [("q", plan)] * 2, rules), rules)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("context", "join"), MODES)
def test_on_a_gpu(family, context, join):
    model = as_tree_model(model_pair(family)[0]).cuda()
    rules = Threads(max_depth=3, context=context, join=join)
    done = decode(model, [("q", nest(kinds)) for kinds in KINDS], rules)
    assert {trace.status for trace in done} == {Status.COMPLETE}
    assert_invariant(family, done, rules, model=model)


@pytest.mark.parametrize("family", FAMILIES)
def test_on_free_samples_that_end_badly(family):
    decoder = LocalDecoder(model_pair(family)[1], WORDS, 0.9)
    prompts = [WORDS.prompt(f"q{index % 8}") for index in range(24)]
    rules = Threads(max_tokens=20)
    done = Scheduler(decoder, WORDS, rules, mask_limits=False).run(prompts)

    assert {Status.MALFORMED, Status.TRUNCATED} <= {trace.status for trace in done}
    assert_invariant(family, done, rules, 0.9)


@pytest.mark.parametrize(("context", "join"), MODES)
@pytest.mark.parametrize("limit", [8, 14, 21, 26])
def test_on_trees_cut_off_inside_a_fork(limit, context, join):
    rules = Threads(max_tokens=limit, context=context, join=join)
    done = decode(model_pair("gpt2")[1], [("q", nest(("spawn", "race")))], rules)
    assert done[0].status is Status.TRUNCATED
    assert_invariant("gpt2", done, rules)


def joined(plan, header=""):
    """A thread of spawns as its parent reads it after a `full` join."""
    text = header
    for piece in plan.pieces(root=not header):
        if isinstance(piece, list):
            threads = (joined(c, f"<thread>{c.task or n}</task>") for n, c in enumerate(piece, 1))
            piece = f"<join>{''.join(threads)}</join>"
        text += piece
    return text


@pytest.mark.parametrize("context", ["inherit", "isolated"])
@settings(max_examples=15)
@given(plan=plans(TEXT, width=2, kinds=["spawn"]))
@example(nest(("spawn", "spawn")))
@torch.no_grad()
def test_after_a_full_join_the_parent_has_the_logits_of_the_joined_text(context, plan):
    plain, model = model_pair("llama")
    (trace,) = decode(model, [("q", plan)], Threads(max_depth=3, context=context, join="full"))
    text = WORDS.tokenizer.convert_tokens_to_ids(re.findall("<.*?>|.", joined(plan)))
    after_join = len(plan.text) + 1
    logits = plain(torch.tensor([[*trace.prompt, *text]])).logits[0, -after_join:]

    ours = collate(pack(trace), model.device).head(model).logits(slice(-after_join, None))
    torch.testing.assert_close(ours, logits, atol=1e-4, rtol=0)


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


@pytest.mark.parametrize("join", ["results", "full", "cache"])
def test_after_a_race_the_parent_sees_the_winner_alone(join):
    def last_logprob(quitter, loser, result):
        branches = [
            Branch("a", quitter, None),
            Branch("b", "work", result),
            Branch("c", loser, None, cancelled=True),
        ]
        root = parse(race(branches), WORDS, Threads(join=join))
        return trainer_logprobs(model_pair("llama")[1], [Trace(WORDS.prompt("q"), root)])[-1]

    expected = last_logprob("x", "y", "1")
    assert last_logprob("other text", "and more of it", "1") == pytest.approx(expected, abs=1e-5)
    assert abs(last_logprob("x", "y", "2") - expected) > 1e-3
