import re
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise.bench.replay import Script
from forkwise.configs.schema import Latency, Threads
from forkwise.data.latency import latency
from forkwise.data.text import parse, render
from forkwise.data.trace import Status, Tag, critical_path, length, total_tokens
from forkwise.data.vocabulary import Characters
from forkwise.engine.scheduler import Scheduler
from tests.plans import plans, simulate
from tests.support import ScriptedDecoder, script_of

WORDS = Characters()
PROMPT = WORDS.encode("question")
PLANS = plans(st.text("abc", max_size=4))
WORKERS = st.sampled_from([None, 1, 2, 3])


def script(text, *children):
    """A thread's tokens, well-formed or not. `$` is the end token."""
    known = {**WORDS.ids, "$": WORDS.end}
    tokens = []
    for piece in re.findall(r"<.*?>|.", text):
        tokens.append(known.get(piece) or ord(piece))
        if piece in ("</spawn>", "</race>"):
            tokens.append(list(children))
    return Script(tokens)


def run(scripts, context_length=10_000, mask_limits=False, workers=None, **rules):
    decoder = ScriptedDecoder(context_length).follow(scripts)
    rules = Threads(**{"max_depth": 1, **rules})
    scheduler = Scheduler(decoder, WORDS, rules, workers=workers, mask_limits=mask_limits)
    done = scheduler.run([PROMPT] * len(scripts))
    assert not decoder.contexts
    return done, decoder


@settings(max_examples=300)
@given(PLANS, WORKERS, st.sampled_from(["results", "full", "cache"]))
def test_it_runs_a_tree_as_a_token_by_token_simulation_does(plan, workers, join):
    scripts = [script_of(plan, WORDS)]
    (trace,), decoder = run(scripts, workers=workers, max_depth=3, join=join)
    expected = simulate(plan, workers)

    assert (trace.status, render(trace.root, WORDS)) == (Status.COMPLETE, expected.text)
    assert total_tokens(trace.root) == sum(decoder.loads) == expected.tokens
    assert latency(trace.root, Latency(workers)) == len(decoder.loads) == expected.steps
    assert max(decoder.loads) <= (workers or 1000)
    assert workers or critical_path(trace.root) == expected.steps
    parsed = parse(expected.text, WORDS, Threads(max_depth=3, join=join))
    # A loser's last tag is in the ids and not in the text, if it finished in the winner's step.
    assert parsed == trace.root or total_tokens(parsed) < expected.tokens


@given(st.lists(PLANS, min_size=2, max_size=3), WORKERS)
def test_the_rest_of_the_batch_changes_no_race(batch, workers):
    done, _ = run([script_of(plan, WORDS) for plan in batch], workers=workers, max_depth=3)
    assert [render(t.root, WORDS) for t in done] == [simulate(p, workers).text for p in batch]


@pytest.mark.parametrize(
    ("workers", "threads"),
    [
        (None, ["x</thread>", "abcd<cancelled>", "e<return>2</thread>", "f<return>3<cancelled>"]),
        (2, ["x</thread>", "abcde<return><cancelled>", "e<return>2</thread>", "<cancelled>"]),
        (1, ["x</thread>", "abcde<return>1</thread>", "<cancelled>", "<cancelled>"]),
    ],
)
def test_a_race_goes_to_the_earliest_result_and_then_to_the_lowest_index(workers, threads):
    children = [
        script(f"{t}</thread>") for t in ("x", "abcde<return>1", "e<return>2", "f<return>3")
    ]
    block = "<race><task><task><task><task></race>"
    (trace,), _ = run([script(f"{block}$", *children)], workers=workers)
    assert render(trace.root, WORDS) == "<thread>".join([block, *threads])


def test_a_loser_that_runs_out_of_context_in_the_winners_step_does_no_harm():
    children = script("x" * 20), script("<return>a</thread>")
    root = script("<race><task>long task<task></race>$", *children)
    (trace,), _ = run([root], context_length=len(PROMPT) + 13 + 11 + 3)
    assert trace.status is Status.COMPLETE


@pytest.mark.parametrize(
    ("first", "status", "text"),
    [
        (lambda: script("a</thread>"), Status.MALFORMED, "a</thread>"),
        (lambda: script("<spawn><task>a$"), Status.MALFORMED, "<spawn><task>a"),
        (lambda: script("<spawn><task><task><task>"), Status.TOO_WIDE, "<spawn><task><task><task>"),
        (lambda: script("<race><task></spawn>"), Status.MALFORMED, "<race><task></spawn>"),
        (lambda: script("x" * 20), Status.TRUNCATED, "x" * 12),
        (
            lambda: script("<spawn><task><task></spawn>", script("a<spawn>"), script("bcdef")),
            Status.TOO_DEEP,
            "<spawn><task><task></spawn><thread>a<spawn><thread>bc",
        ),
        (
            lambda: script("<spawn><task><task></spawn>", script("a$"), script("b</thread>")),
            Status.MALFORMED,
            "<spawn><task><task></spawn><thread>a<thread>b</thread>",
        ),
    ],
)
def test_a_fault_ends_its_own_episode_with_a_status(first, status, text):
    (failed, other), _ = run([first(), script("all good$")], max_width=2, max_tokens=12)
    assert (failed.status, render(failed.root, WORDS)) == (status, text)
    assert (other.status, render(other.root, WORDS)) == (Status.COMPLETE, "all good")


@pytest.mark.parametrize(("limit", "status"), [(10, Status.COMPLETE), (9, Status.TRUNCATED)])
def test_the_token_limit_is_on_the_critical_path(limit, status):
    children = script("abcd</thread>"), script("abc</thread>")
    (trace,), _ = run([script("<spawn><task><task></spawn>$", *children)], max_tokens=limit)
    assert trace.status is status
    assert critical_path(trace.root) == limit


@settings(max_examples=300)
@given(PLANS, WORKERS, st.sampled_from(["results", "full", "cache"]), st.floats(0, 1.2))
def test_a_tree_grows_up_to_its_budget_and_no_further(plan, workers, join, share):
    rules = {"workers": workers, "max_depth": 3, "join": join}
    (whole,), decoder = run([script_of(plan, WORDS)], **rules)
    budget = max(round(share * length(whole.root)), 1)
    (trace,), _ = run([script_of(plan, WORDS)], max_total_tokens=budget, **rules)
    if budget >= length(whole.root):
        assert trace == whole
        return
    assert trace.status is Status.TRUNCATED
    assert length(trace.root) <= budget
    # It holds some first steps of the whole tree, and the next step would not have fitted.
    (later,), _ = run([script_of(plan, WORDS)], max_total_tokens=length(trace.root) or 1, **rules)
    assert later == trace
    steps = [0, *accumulate(decoder.loads)].index(total_tokens(trace.root))
    inserted = length(whole.root) - total_tokens(whole.root)
    assert total_tokens(trace.root) + decoder.loads[steps] + inserted > budget


def test_a_long_thread_is_cut_where_its_siblings_have_spent_the_budget():
    wide = script(
        "<spawn><task><task><task></spawn></thread>",
        *(script("y" * 15 + "</thread>") for _ in range(3)),
    )
    root = script("<spawn><task><task></spawn>$", script("x" * 200), wide)
    (trace,), _ = run([root], max_depth=2, max_total_tokens=110)
    assert (trace.status, length(trace.root)) == (Status.TRUNCATED, 110)


@pytest.mark.parametrize("room", range(-1, 13))
def test_no_token_lands_past_the_context(room):
    children = script("<return>a</thread>"), script("<return>b</thread>")
    root = script("<spawn><task><task></spawn>$", *children)
    (trace,), _ = run([root], context_length=len(PROMPT) + room)
    # The parent's context is the longest: 4 sampled, a join of 6, and the end token.
    assert trace.status is (Status.COMPLETE if room >= 11 else Status.CONTEXT_FULL)


def test_for_a_user_forks_past_a_limit_are_masked():
    children = script("</thread>"), script("</thread>")
    root = script("<spawn><task><task></spawn>$", *children)
    _, decoder = run([root], mask_limits=True, max_width=2)
    banned = [[WORDS.tags[token] for token in request.banned] for request in decoder.submitted]
    assert banned == [[], [], [], [Tag.TASK], [Tag.SPAWN, Tag.RACE], [Tag.SPAWN, Tag.RACE], []]
