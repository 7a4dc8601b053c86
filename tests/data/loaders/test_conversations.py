"""No part of a row is dropped: system prompts, earlier turns, context and thinking."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.configs.schema import Columns
from forkwise.data.loaders.problems import read_problems
from forkwise.data.markup import escape
from forkwise.data.problems import Problem, trace_row
from forkwise.errors import UserError
from tests.data.loaders.test_problems import chat

SYSTEM = ("system", "Apples cost 3.")
EARLIER = (("user", "What is 3+4?"), ("assistant", "7"))
ASK = ("user", "Double it.")
REPLY = r"It is \boxed{14}."
THOUGHT = f"<think>\n7+7=14\n</think>\n{REPLY}"


def read(folder, *rows, columns=None, **options):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_problems(path, columns=columns, **options)


def only(folder, row, **columns):
    (problem,) = read(folder, {"answer": "14"} | row, columns=Columns(**columns))
    return problem


def sharegpt(*turns):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": names[role], "value": text} for role, text in turns]


LAYOUTS = {
    "messages": {"messages": chat(SYSTEM, *EARLIER, ASK, ("assistant", REPLY))},
    "developer": {"messages": chat(("developer", SYSTEM[1]), *EARLIER, ASK), "output": REPLY},
    "ShareGPT": {
        "system": SYSTEM[1],
        "conversations": sharegpt(*EARLIER, ASK, ("assistant", REPLY)),
    },
    "said twice": {"system": SYSTEM[1], "messages": chat(SYSTEM, *EARLIER, ASK), "output": REPLY},
    "verl": {"prompt": chat(SYSTEM, *EARLIER, ASK), "completion": chat(("assistant", REPLY))},
    "Alpaca": {
        "System Prompt": SYSTEM[1],
        "history": [["What is 3+4?", "7"]],
        "instruction": ASK[1],
        "input": "",
        "output": REPLY,
    },
    "exchanges": {
        "conversation": [
            {"system": SYSTEM[1], "human": "What is 3+4?", "assistant": "7"},
            {"human": ASK[1], "assistant": REPLY},
        ]
    },
    "beside a question": {
        "problem": ASK[1],
        "messages": chat(SYSTEM, *EARLIER, ASK, ("assistant", REPLY)),
    },
    "UltraChat": {
        "prompt": "What is 3+4?",
        "messages": chat(SYSTEM, *EARLIER, ASK, ("assistant", REPLY)),
    },
    "before a question": {"question": ASK[1], "messages": chat(SYSTEM, *EARLIER), "output": REPLY},
    "context": {"context": chat(SYSTEM, *EARLIER), "question": ASK[1], "response": REPLY},
    "parts": {
        "messages": [
            {"role": role, "content": [{"type": "text", "text": text}], "tool_calls": None}
            for role, text in (SYSTEM, *EARLIER, ASK, ("assistant", REPLY))
        ],
        "tools": "[]",
    },
}


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_the_system_prompt_and_earlier_turns_are_kept(tmp_path, caplog, row):
    expected = Problem(ASK[1], "14", text=REPLY, history=(SYSTEM, *EARLIER))
    assert only(tmp_path, row) == expected
    pd.DataFrame([row | {"answer": 14}]).to_csv(tmp_path / "a.csv")
    assert read_problems(tmp_path / "a.csv") == [expected]
    assert not caplog.text


def test_two_system_prompts_become_one_turn(tmp_path):
    row = {"system": "Be brief.", "messages": chat(SYSTEM, ("developer", "No jokes."), ASK)}
    assert only(tmp_path, row).history == (("system", "Be brief.\n\nApples cost 3.\n\nNo jokes."),)


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"question": "Age?", "context": "Tom is 14."}, "Tom is 14.\n\nAge?"),
        ({"instruction": "Age?", "Passage": "Tom is 14."}, "Tom is 14.\n\nAge?"),
        (
            {"question": "Age?", "documents": ["Tom is 14.", "Al too."]},
            "Tom is 14.\n\nAl too.\n\nAge?",
        ),
        ({"question": "Age?", "context": {"Tom": 14}}, '{"Tom": 14}\n\nAge?'),
        ({"question": "Age?", "history": "Born in 2010."}, "Born in 2010.\n\nAge?"),
        ({"question": "Add.", "input": "7 7"}, "Add.\n7 7"),
        ({"question": "7+7?", "instruction": "Be brief."}, "Be brief.\n\n7+7?"),
        ({"question": "Tom is 14. Age?", "context": "Tom is 14."}, "Tom is 14. Age?"),
        ({"question": "Age?", "document": "doc_17", "context": None}, "Age?"),
    ],
    ids=range(9),
)
def test_what_stands_beside_a_question_is_put_with_it(tmp_path, caplog, row, question):
    assert (only(tmp_path, row).question, caplog.text) == (question, "")


def replied(*messages):
    return {"messages": [*chat(ASK), *({"role": "assistant"} | each for each in messages)]}


THINKERS = {
    **{
        f"field {name}": replied({name: "7+7=14", "content": REPLY})
        for name in ("reasoning_content", "reasoning", "thinking")
    },
    **{
        f"column {name}": {"question": ASK[1], name: "7+7=14", "response": REPLY}
        for name in ("reasoning_content", "Reasoning", "thinking", "Complex_CoT")
    },
    "part": replied(
        {"content": [{"type": "thinking", "thinking": "7+7=14"}, {"type": "text", "text": REPLY}]}
    ),
    "channels": replied(
        {"channel": "analysis", "content": "7+7=14"}, {"channel": "final", "content": REPLY}
    ),
    "both ways": replied({"reasoning_content": "7+7=14", "content": THOUGHT}),
    "tagged": replied({"reasoning": "<think>\n7+7=14\n</think>", "content": REPLY}),
    "unclosed": replied({"reasoning": "<think>7+7=14", "content": REPLY}),
    "empty block": replied({"reasoning": "7+7=14", "content": f"<think>\n\n</think>\n\n{REPLY}"}),
    "column and chat": replied({"content": REPLY}) | {"reasoning": "7+7=14"},
    "s1K": {"question": ASK[1], "thinking_trajectories": ["7+7=14"], "attempt": REPLY, "cot": None},
    "s1K-1.1": {
        "question": ASK[1],
        "deepseek_thinking_trajectory": "7+7=14",
        "deepseek_attempt": REPLY,
    },
    "Multiverse": {
        "question": ASK[1],
        "deepseek_thinking_trajectory_parallel": "<Think>7+7=14</Think>",
        "deepseek_attempt": REPLY,
    },
    "capitals": {"question": ASK[1], "output": f"<Think>7+7=14</Think>{REPLY}"},
    "a switch": {"input": chat(ASK), "output": THOUGHT, "reasoning": "on"},
}


@pytest.mark.parametrize("row", THINKERS.values(), ids=THINKERS)
def test_thinking_reaches_the_trace_in_one_block(tmp_path, caplog, row):
    assert (only(tmp_path, row), caplog.text) == (Problem(ASK[1], "14", text=THOUGHT), "")


def test_thinking_may_fork(tmp_path):
    thinking = "Two.<Parallel><Path>a</Path><Path>b</Path></Parallel>So."
    assert only(tmp_path, replied({"reasoning_content": thinking, "content": REPLY})).text == (
        "<think>\nTwo.<spawn><task><task></spawn><thread>a</thread><thread>b</thread>"
        f"So.\n</think>\n{REPLY}"
    )


def test_thinking_with_no_reply_ends_in_the_gold(tmp_path):
    problem = only(tmp_path, {"question": "q", "reasoning": "7+7=14"})
    assert problem.text == "<think>\n7+7=14\n</think>\nThe answer is \\boxed{14}."


def test_a_sentence_of_one_word_is_trained_on(tmp_path):
    assert read(tmp_path, replied({"content": "Gladly!"}))[0].text == "Gladly!"


def test_a_guess_in_the_thinking_is_no_gold(tmp_path):
    rows = [replied({"reasoning": r"\boxed{3}?", "content": c}) for c in ("14", "I cannot tell.")]
    assert [problem.answer for problem in read(tmp_path, *rows)] == ["14", ""]


@pytest.mark.parametrize(
    "text", [f"#### Plan\n\nAdd.\n\n#### Work\n\n{REPLY}", "<think>a</think>\n#### 14"]
)
def test_four_hashes_cost_a_response_nothing(tmp_path, text):
    assert only(tmp_path, {"question": "q", "solution": "14", "output": text}).text == text
    assert only(tmp_path, {"question": "q", "output": text}).text == text


def test_a_solution_is_not_cut_at_a_heading(tmp_path):
    solution = f"Plan.\n#### Work\n{REPLY}"
    assert only(tmp_path, {"question": "q", "solution": solution}).solution == solution


def test_columns_set_by_hand_may_be_missing_from_some_rows(tmp_path):
    rows = [
        {"question": "q", "Rules": SYSTEM[1], "meta": {"why": "7+7=14"}, "output": REPLY},
        {"question": "q", "output": REPLY},
    ]
    assert read(tmp_path, *rows, columns=Columns(system="rules", reasoning="meta.why")) == [
        Problem("q", "14", text=THOUGHT, history=(SYSTEM,)),
        Problem("q", "14", text=REPLY),
    ]
    with pytest.raises(UserError, match=r"task\.columns\.system: no column named rule "):
        read(tmp_path, *rows, columns=Columns(system="rule"))


def test_a_trace_column_set_by_hand_wins_over_a_chat_s_reply(tmp_path):
    assert only(tmp_path, replied({"content": "a b"}) | {"mine": REPLY}, text="mine").text == REPLY


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (replied({"content": "Quiet little thing."}), "Quiet little thing."),
        (replied({"content": "静かな小さなものが朝日に休む。"}), "静かな小さなものが朝日に休む。"),
        ({"question": ASK[1], "answer": None, "output": "A <task> it is."}, r"A <\task> it is."),
        ({"problem": ASK[1], "solution": "By induction."}, "By induction."),
        ({"question": ASK[1], "answer": "<think>a</think>No, no."}, "<think>a</think>No, no."),
        (
            {
                "instruction": ASK[1],
                "output": "No, thanks.",
                "text": "Q: Double it.\nA: No, thanks.",
            },
            "No, thanks.",
        ),
    ],
    ids=["chat", "no spaces", "a tag", "a proof", "thinking", "Alpaca's template"],
)
def test_a_response_needs_no_gold_unless_it_is_scored(tmp_path, row, text):
    assert read(tmp_path, row) == [Problem(ASK[1], "", text=text)]
    with pytest.raises(UserError, match="line 1: no gold answer"):
        read(tmp_path, row, need_gold=True)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "q", "image": "cat.png"}, "needs its image"),
        ({"messages": chat(ASK), "tools": [{"name": "add"}]}, "needs its tools"),
        ({"messages": chat(("user", [{"type": "image_url", "image_url": {}}]))}, "text alone"),
        (replied({"content": "Wait.", "tool_calls": [{"id": "1"}]}), "the task `calls`"),
        ({"messages": chat(ASK, ("tool", "14"), ("assistant", REPLY))}, "tool calls"),
        ({"question": "q", "history": [["a"]]}, "pairs of a question and its reply"),
        ({"messages": chat(("user", None), ("assistant", "7"), ASK)}, "user turn is empty"),
    ],
    ids=range(7),
)
def test_a_row_that_text_cannot_carry_is_named_counted_and_left_out(tmp_path, caplog, row, cause):
    good = {"question": "q", "answer": "1", "image": None}
    assert read(tmp_path, good, row | {"answer": "14"}) == [Problem("q", "1")]
    assert "line 2: left out" in caplog.text
    assert cause in caplog.text
    assert "1 of 2 rows are left out" in caplog.text


@pytest.mark.parametrize(
    ("row", "remark"),
    [
        ({"question": "q", "output": "a b", "response": "c d"}, "leaves out response"),
        ({"question": "q", "messages": chat(("user", "In French: q"))}, "leaves out messages"),
        (
            {"messages": [*replied({"thinking": "a", "content": "b"})["messages"], *chat(ASK)]},
            "thinking of earlier replies",
        ),
        ({"question": "Use <Parallel>.\nProblem: q"}, "request for <Parallel> tags"),
    ],
    ids=range(4),
)
def test_what_is_left_out_of_a_row_is_said(tmp_path, caplog, row, remark):
    only(tmp_path, row)
    assert remark in caplog.text


WORDS = st.lists(
    st.sampled_from(
        ["a", "7", " ", "\n", "####", r"\boxed{3}", "<task>", "<think>", "</think>", "[", "NA"]
    ),
    max_size=5,
).map(lambda words: "".join(words) + "x")


@given(
    st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), WORDS), max_size=3),
    WORDS,
    st.sampled_from(["", "14", "C"]),
    WORDS,
)
def test_a_stored_trace_reads_back_the_same(tmp_path_factory, history, question, answer, text):
    problem = Problem(question, answer, text=escape(text), history=tuple(history))
    assert read(tmp_path_factory.mktemp("stored"), trace_row(problem)) == [problem]
