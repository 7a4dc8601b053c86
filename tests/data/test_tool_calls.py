import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.data.answers.reply import reply_of
from forkwise.data.tool_calls import ToolCall, read_calls, write_calls

PIECES = ["a", "b c", " ", ":", ": ", '"', "\\", "\n", "1", "true", "NaN", "[", "{", ">", "é"]
PIECES += ["<think>", "</think>", "[THINK]", "<|channel|>", "<task>", "\u2028", "1e999"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join) | st.text(max_size=5)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXTS
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(TEXTS, v), max_leaves=4)
CALLS = st.builds(ToolCall, st.sampled_from(["f", "a.b-c"]), st.dictionaries(TEXTS, VALUES))


@given(st.lists(CALLS, min_size=1, max_size=3))
def test_any_calls_read_back_as_they_were(calls):
    found = read_calls(reply_of(write_calls(calls)))
    assert json.dumps([vars(call) for call in found]) == json.dumps([vars(call) for call in calls])


def test_only_a_string_that_would_be_misread_has_quotes():
    arguments = {"city": "New York", "at": "10:30", "days": 3, "zip": "3", "note": "a b: c"}
    assert write_calls([ToolCall("f", arguments), ToolCall("g", {})]) == (
        'f city: New York at: 10:30 days: 3 zip: "3" note: "a b: c"\ng'
    )


@pytest.mark.parametrize(
    "reply",
    ["", "Sure, I will", "f a:", "f a: 1 a: 2", 'f a: "x', "f a: [1] 2", "f a: [NaN]", "f\n???"],
)
def test_a_broken_reply_has_no_calls(reply):
    assert read_calls(reply) is None


@pytest.mark.parametrize("depth", [40, 100_000])
def test_a_value_that_nests_too_deeply_is_refused(depth):
    assert read_calls("f a: " + "[" * depth + "]" * depth) is None


def test_a_reply_in_words_calls_nothing():
    assert read_calls("> Hello") == []
