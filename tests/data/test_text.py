import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.configs.errors import UserError
from forkwise.data.text import Branch, conclusion, escape, parse, render, spawn
from forkwise.data.trace import Span, Tag, critical_path, total_tokens, walk, widths
from forkwise.data.vocabulary import Characters
from tests.support import traces, vocabulary

CHARACTERS = Characters()
FRAGMENTS = [*Tag, "<", "\\", ">", "spawn>", "/thread>", " ", "\n", "a", "12"]
AWKWARD = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)
EXAMPLE = (
    "Two sums.<spawn><task>add A<task>add B</spawn>\n"
    "<thread>3+4=7<return>7</thread> <thread>5+10=15<return>15</thread>\n22"
)


@given(traces(AWKWARD | st.text(max_size=5)))
def test_text_and_tree_round_trip(text):
    tree = parse(text, CHARACTERS)
    assert render(tree, CHARACTERS) == text
    assert parse(render(tree, CHARACTERS), CHARACTERS) == tree


@given(traces(AWKWARD))
def test_round_trip_through_a_tokenizer(text):
    assert render(parse(text, vocabulary()), vocabulary()) == text


@given(AWKWARD)
def test_escaped_text_stays_text(plain):
    tree = parse(escape(plain), vocabulary())
    assert widths(tree) == []
    assert conclusion(tree, vocabulary()) == plain


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_any_text_parses_or_is_refused_clearly(text):
    try:
        outcome = parse(text, CHARACTERS).parts[-1].ids[-1] == CHARACTERS.end
    except UserError as error:
        outcome = str(error).startswith("bad trace: ")
    assert outcome


def test_lengths_count_sampled_tokens_only():
    tree = parse(EXAMPLE, CHARACTERS)
    parent = len("Two sums.") + 4 + len("add Aadd B") + len("\n22") + 1
    short, long = len("3+4=77") + 2, len("5+10=1515") + 2
    assert critical_path(tree) == parent + long
    assert total_tokens(tree) == parent + short + long
    assert widths(tree) == [2]


def test_headers_and_joins_are_derived():
    text = spawn([Branch("x", "work", "1"), Branch("y", "stuck", None)])
    inserted = [
        "".join(CHARACTERS.tags.get(token) or chr(token) for token in part.ids)
        for part in walk(parse(text, CHARACTERS))
        if isinstance(part, Span) and not part.sampled
    ]
    assert inserted == ["<thread>x</task>", "<thread>y</task>", "<join><result>1<result></join>"]


def test_the_conclusion_leaves_out_what_threads_wrote():
    assert conclusion(parse(EXAMPLE, CHARACTERS), CHARACTERS) == "\n22"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<spawn></spawn>", "</spawn> is out of place"),
        ("<spawn>x<task>a</spawn>", "text stands between"),
        ("<spawn><task>a", "ends inside a spawn block"),
        ("<spawn><task>a</spawn><thread>b", "ends inside a thread"),
        ("<spawn><task>a<task>b</spawn><thread></thread>", "needs a <thread> of its own"),
        ("<spawn><task>a</spawn><thread></thread><thread></thread>", "<thread> is out of place"),
        ("<spawn><task>a</spawn><thread><return>1<return>2</thread>", "<return> is out of place"),
        ("<spawn><task>a</spawn><thread><spawn>", "nested too deep"),
        ("<return>1", "<return> is out of place"),
        ("<join>", "<join> is out of place"),
    ],
)
def test_a_bad_trace_names_its_fault(text, cause):
    with pytest.raises(UserError, match=cause):
        parse(text, CHARACTERS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("<spawn>" + "<task>" * 100_000, "over 256 tasks"), ("a" * 2_000_000, "longer than")],
    ids=["wide", "long"],
)
def test_a_trace_past_a_limit_is_refused_quickly(text, cause):
    began = time.process_time()
    with pytest.raises(UserError, match=cause):
        parse(text, CHARACTERS)
    assert time.process_time() - began < 2
