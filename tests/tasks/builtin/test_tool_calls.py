import json
from random import Random

import pandas as pd
import pytest
from datasets import Dataset

from forkwise.configs.schema import Threads
from forkwise.data.loaders.problems import read_problems
from forkwise.data.loaders.tool_rows import holds_tool_calls
from forkwise.data.markup import Branch, race, spawn
from forkwise.data.text import conclusion, parse
from forkwise.data.trace import widths
from forkwise.data.vocabulary import CHARACTERS
from forkwise.errors import UserError
from forkwise.tasks.builtin.tool_calls import ToolCalls
from tests.tool_rows import OSLO, ROME, TABLE, TOOLS, call, row, write_rows

TASK = ToolCalls()
THREE = TASK.read(row("Oslo, Rome and a table", OSLO, ROME, TABLE))
LINES = ["get_weather city: Oslo", "get_weather city: Rome", "bookTable guests: 4 outside: true"]


def reply_to(text):
    return conclusion(parse(text, CHARACTERS), CHARACTERS)


def test_each_call_gets_a_short_task_and_the_parent_types_none():
    tasks = [" weather", " weather Rome", " table"]
    expected = spawn([Branch(task, "", line) for task, line in zip(tasks, LINES, strict=True)])
    assert TASK.trace(THREE, Random(0), Threads()) == expected


@pytest.mark.parametrize(("limit", "found"), [(1, []), (2, [2]), (8, [3])])
def test_a_trace_of_any_width_replies_with_all_calls(limit, found):
    text = TASK.trace(THREE, Random(0), Threads(max_width=limit))
    assert widths(parse(text, CHARACTERS)) == found
    assert reply_to(text).split("\n") == LINES


def test_equal_calls_get_different_tasks_and_a_tag_in_an_argument_stays_text():
    problem = TASK.read(row("q", *[call("f", x="<task></thread>")] * 3))
    text = TASK.trace(problem, Random(0), Threads())
    assert text.startswith("<spawn><task> f<task> f 2<task> f 3</spawn>")
    assert TASK.is_correct(reply_to(text), problem)


def test_results_are_the_reply_only_if_the_parent_adds_nothing():
    branches = [Branch("a", "work", "1"), Branch("b", "stuck", None)]
    replies = [reply_to(spawn(branches[:1] * 2) + after) for after in ("", " \n", "so 2")]
    assert replies == ["1\n1", "1\n1", "so 2"]
    assert reply_to(spawn(branches)) == ""
    assert (
        reply_to(race([Branch("a", "", "lost", cancelled=True), Branch("b", "", "won")])) == "won"
    )
    assert reply_to("<think>" + spawn(branches)) == ""


@pytest.mark.parametrize(
    ("last", "right"),
    [
        ("bookTable outside: true guests: 4.0", True),
        ("bookTable guests: 4 outside: 1", False),
        ('bookTable guests: "4" outside: true', False),
        ("booktable guests: 4 outside: true", False),
        ("bookTable guests: 4", False),
        (f"{LINES[2]} smoking: false", False),
        (f"{LINES[2]}\n{LINES[2]}", False),
        ("", False),
    ],
)
def test_calls_are_compared_as_values_in_any_order(last, right):
    assert TASK.is_correct("\n".join([last, LINES[1], 'get_weather city: "Oslo"']), THREE) is right


def test_a_row_with_no_call_wants_words():
    problem = TASK.read(row("Hi", content="Hello", tools=TOOLS))
    assert TASK.trace(problem, Random(0), Threads()) == "> Hello"
    assert [TASK.is_correct(reply, problem) for reply in ("> Hey", "Hello", "")] == [1, 0, 0]


def test_tools_and_earlier_calls_reach_the_prompt():
    result = {"role": "tool", "tool_call_id": "1", "content": "rain"}
    messages = [
        {"role": "system", "content": "Be brief."},
        *row("Oslo and Rome?", OSLO, ROME)["messages"],
        *[result] * 2,
        *({"role": "assistant", "tool_calls": [each]} for each in (TABLE, OSLO)),
        result,
        {"role": "assistant", "content": "Done."},
    ]
    problem = TASK.read({"messages": messages, "tools": TOOLS})
    (_, system), *turns = problem.turns()
    assert system.endswith("Be brief.")
    assert [json.loads(line) for line in system.split("\n")[1:3]] == [t["function"] for t in TOOLS]
    assert turns == [
        ("user", "Oslo and Rome?"),
        ("assistant", "\n".join(LINES[:2])),
        ("user", "Result: rain\nResult: rain"),
    ]
    assert problem.answer == f"{LINES[2]}\n{LINES[0]}"
    assert not ToolCalls(list_tools=False).read(row("q", OSLO, tools=TOOLS)).history


def test_results_follow_the_order_of_their_calls_and_a_reply_of_weight_0_is_no_gold():
    messages = [
        *row("q", OSLO | {"id": "a"}, ROME | {"id": "b"})["messages"],
        {"role": "tool", "tool_call_id": "b", "content": [{"id": 7, "text": "sun"}]},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "rain"}]},
        {"role": "assistant", "content": "<think>So.</think>Take a coat."},
    ]
    messages[1]["weight"] = 0
    problem = TASK.read({"messages": messages})
    assert problem.question == 'Result: rain\nResult: [{"id": 7, "text": "sun"}]'
    assert problem.answer == "> Take a coat."


@pytest.mark.parametrize("key", ["args", "parameters", "input"])
def test_arguments_may_have_another_name(key):
    assert TASK.read(row("q", {"name": "get_weather", key: {"city": "Oslo"}})).answer == LINES[0]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json"])
def test_other_containers_give_the_same_problems(tmp_path, suffix):
    rows = [row("a", OSLO, TABLE, tools=TOOLS), row("b", ROME, tools=TOOLS)]
    expected = read_problems(write_rows(tmp_path / "rows.jsonl", rows), TASK.read)
    rows, path = json.loads(json.dumps(rows)), tmp_path / f"rows.{suffix}"
    for each in (each for one in rows for each in one["messages"][1]["tool_calls"]):
        each["function"]["arguments"] = json.loads(each["function"]["arguments"])
    if suffix == "csv":
        pd.DataFrame(rows).rename(columns=str.title).to_csv(path, sep=";", index=False)
    else:
        getattr(Dataset.from_list(rows), f"to_{suffix}")(path)
    assert holds_tool_calls(path)
    assert read_problems(path, TASK.read) == expected


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"question": "q"}, "no column with a list of messages"),
        ({"messages": row("q")["messages"][:1]}, "need the assistant's reply"),
        ({"messages": row("q", OSLO)["messages"][1:]}, "must follow a user's message"),
        (row("q"), "neither tool_calls nor content"),
        (row("q", {"function": {"name": "f", "arguments": "{"}}), "must be a JSON object"),
        (row("q", {"function": {"name": "f", "arguments": "[1]"}}), "must be a JSON object"),
        (row("q", content='<tool_call>{"name": "f"}</tool_call>'), "spells a call out"),
        (row("q", content='[{"name": "f", "arguments": {}}]'), "spells a call out"),
        (row("q", call("two words")), "needs a function's name"),
        (row("q", call("other"), tools=TOOLS), "not among the row's tools"),
    ],
)
def test_a_bad_row_names_its_fault(bad, message):
    with pytest.raises(UserError, match=message):
        TASK.read(bad)
