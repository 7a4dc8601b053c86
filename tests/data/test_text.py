import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise.configs.schema import Latency
from forkwise.data.latency import latency
from forkwise.data.markup import Branch, escape, race, spawn
from forkwise.data.packing import pack
from forkwise.data.text import conclusion, parse, render
from forkwise.data.trace import Span, Tag, Trace, critical_path, depth, total_tokens, walk, widths
from forkwise.data.vocabulary import Characters, Stretches
from forkwise.errors import UserError
from tests.plans import traces
from tests.support import vocabulary

CHARACTERS = Characters()
FRAGMENTS = [
    *map(str, Tag),
    "<cancelled>",
    "<",
    "\\",
    ">",
    "spawn>",
    "/thread>",
    " ",
    "\n",
    "a",
    "12",
]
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


@st.composite
def damaged_traces(draw):
    pieces = re.findall("<.*?>|.", draw(traces(st.sampled_from(["", "a"]), depth=2)))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(pieces)))
        pieces[at : at + draw(st.integers(0, 2))] = [draw(AWKWARD)]
    return "".join(pieces)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join) | damaged_traces())
def test_any_text_parses_or_is_refused_clearly(text):
    try:
        tree = parse(text, CHARACTERS)
    except UserError as error:
        outcome = str(error).startswith("bad trace: ")
    else:
        outcome = tree.parts[-1].ids[-1] == CHARACTERS.end
        assert latency(tree, Latency()) == critical_path(tree)
        assert len(pack(Trace((0,), tree)).targets) == total_tokens(tree)
    assert outcome


def test_cancelled_tokens_are_work_but_not_time():
    inner = "a" + spawn([Branch("", "bbbbbbbbb", None, cancelled=True)])
    loser = Branch("", inner, None, nested=True, cancelled=True)
    tree = parse(race([loser, Branch("", "c", "1"), Branch("", "dd", None)]), CHARACTERS)
    assert (critical_path(tree), total_tokens(tree)) == (5 + 4 + 1, 5 + 13 + 4 + 3 + 1)
    assert (widths(tree), depth(tree)) == ([3, 1], 2)


def test_a_race_with_no_winner_takes_as_long_as_its_slowest_child():
    tree = parse(race([Branch("", "a", None), Branch("", "bbb", None)]), CHARACTERS)
    assert critical_path(tree) == 4 + 4 + 1


def test_lengths_count_sampled_tokens_only():
    tree = parse(EXAMPLE, CHARACTERS)
    parent = len("Two sums.") + 4 + len("add Aadd B") + len("\n22") + 1
    short, long = len("3+4=77") + 2, len("5+10=1515") + 2
    assert critical_path(tree) == parent + long
    assert total_tokens(tree) == parent + short + long
    assert widths(tree) == [2]


def test_headers_and_joins_are_derived():
    text = spawn([Branch("x", "work", "1"), Branch("", "stuck", None)])
    inserted = [
        "".join(CHARACTERS.tags.get(token) or chr(token) for token in part.ids)
        for part in walk(parse(text, CHARACTERS))
        if isinstance(part, Span) and not part.sampled
    ]
    assert inserted == ["<thread>x</task>", "<thread>2</task>", "<join><result>1<result></join>"]


def test_the_conclusion_leaves_out_what_threads_wrote():
    assert conclusion(parse(EXAMPLE, CHARACTERS), CHARACTERS) == "\n22"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<spawn></spawn>", "</spawn> is out of place"),
        ("<spawn>x<task>a</spawn>", "text stands between"),
        ("<spawn><task>a", "ends inside a <spawn> block"),
        ("<spawn><task>a</spawn><thread>b", "ends inside a thread"),
        ("<spawn><task>a<task>b</spawn><thread></thread>", "needs a <thread> of its own"),
        ("<spawn><task>a</spawn><thread></thread><thread></thread>", "<thread> is out of place"),
        ("<spawn><task>a</spawn><thread><return>1<return>2</thread>", "<return> is out of place"),
        ("<race><task>a</spawn>", "</spawn> is out of place"),
        (race([Branch("", "", "1")] * 2), "a race has one winner"),
        (spawn([Branch("", "", "1"), Branch("", "", None, cancelled=True)]), "no race above it"),
        (race([Branch("", "", None, cancelled=True)]), "no race above it"),
        ("a<cancelled>", "outside any thread"),
        ("<return>1", "<return> is out of place"),
        ("<join>", "<join> is out of place"),
    ],
)
def test_a_bad_trace_names_its_fault(text, cause):
    with pytest.raises(UserError, match=cause):
        parse(text, CHARACTERS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<spawn>" + "<task>" * 257, "over 256 tasks"),
        ("<race><task></race><thread>" * 1000, "nest over 8 deep"),
        (spawn([Branch("", "", "")]) * 20_000, "more than 1,024 threads"),
        ("a" * 2_000_000, "longer than"),
    ],
    ids=["wide", "deep", "many", "long"],
)
def test_a_trace_past_a_limit_is_refused_quickly(text, cause):
    began = time.process_time()
    with pytest.raises(UserError, match=cause):
        parse(text, CHARACTERS)
    assert time.process_time() - began < 2


@given(traces(AWKWARD | st.sampled_from(["<think>", "</think>"])) | AWKWARD)
def test_stretches_give_the_shape_the_text_and_the_errors_that_characters_give(text):
    def read(words):
        try:
            root = parse(text, words)
        except UserError as error:
            return str(error)
        return widths(root), depth(root), render(root, words), conclusion(root, words)

    assert read(Stretches()) == read(CHARACTERS)
