import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.configs.schema import Threads
from forkwise.data.text import parse, render
from forkwise.data.trace import Status, Tag, critical_path
from forkwise.data.vocabulary import Characters
from forkwise.engine.scheduler import run_episodes
from tests.support import Script, ScriptedDecoder, traces

WORDS = Characters()
PROMPT = WORDS.encode("question")


def script(text, *children):
    """A thread's tokens, well-formed or not. `$` is the end token."""
    known = {**WORDS.ids, "$": WORDS.end}
    return Script([known.get(t) or ord(t) for t in re.findall(r"<.*?>|.", text)], children)


def run(scripts, context_length=10_000, mask_limits=False, **limits):
    decoder = ScriptedDecoder(context_length).follow(scripts)
    prompts = [PROMPT] * len(scripts)
    done = run_episodes(decoder, WORDS, prompts, Threads(**limits), mask_limits=mask_limits)
    assert not decoder.contexts
    return done, decoder


@given(st.lists(traces(st.text("abc", max_size=9)), min_size=1, max_size=3))
def test_it_builds_the_parsers_tree_in_as_many_steps_as_the_critical_path(texts):
    trees = [parse(text, WORDS) for text in texts]
    done, decoder = run([Script.of(tree) for tree in trees])
    assert [trace.root for trace in done] == trees
    assert {trace.status for trace in done} == {Status.COMPLETE}
    assert decoder.steps == max(map(critical_path, trees))


@pytest.mark.parametrize(
    ("first", "status", "text"),
    [
        (lambda: script("a</thread>"), Status.MALFORMED, "a</thread>"),
        (lambda: script("<spawn><task>a$"), Status.MALFORMED, "<spawn><task>a"),
        (lambda: script("<spawn><task><task><task>"), Status.TOO_WIDE, "<spawn><task><task><task>"),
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


@pytest.mark.parametrize("room", range(-1, 12))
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
    assert banned == [[], [], [], [Tag.TASK], [Tag.SPAWN], [Tag.SPAWN], []]
