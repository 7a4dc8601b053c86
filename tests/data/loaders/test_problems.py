import json
import re
from contextlib import suppress
from dataclasses import replace

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from forkwise.configs.schema import Columns
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.rewards import is_correct

CLEAN = '{"question": "One?", "answer": "1"}\n{"question": "Two\u2028?", "answer": "2"}\n'


def read(tmp_path, content, name="problems.jsonl"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_problems(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n \n" + CLEAN.replace("\n", "\n\n").rstrip(),
        CLEAN.replace("question", "Problem").replace("answer", "ANSWER "),
    ],
    ids=["clean", "byte-order mark", "crlf", "empty rows", "other column names"],
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == [Problem("One?", "1"), Problem("Two\u2028?", "2")]


def test_golds_of_mixed_types(tmp_path):
    golds = ["3", "27.0", '"025"', '["2"]', "0", "1e-7", "0.10", '"a #### 1,200"']
    content = "\n".join(f'{{"question": "q", "answer": {gold}}}' for gold in golds)
    answers = [problem.answer for problem in read(tmp_path, content)]
    assert answers == ["3", "27", "025", "2", "0", "0.0000001", "0.10", "1,200"]


def test_an_answer_column_wins_over_a_solution_column(tmp_path):
    row = {"solution": "long\n#### 5", "problem": "q", "answer": "6"}
    assert read(tmp_path, json.dumps(row)) == [Problem("q", "6", solution="long")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"question": "q", "answer": {"a": 1}}', "text, a number or a list"),
        ('{"question": " ", "answer": "1"}', "the question must be text"),
        ('{"ask": "q", "answer": "1"}', r"no column for the question .found: ask, answer"),
        ('{"question": "q"}', "no column for the answer .*task.columns.answer"),
        ('{"question": "q", "answer": 1, "answer": 2}', "the key 'answer' comes twice"),
        ('{"question": "q", "answer": 1, "Answer": 2}', "two columns are named answer"),
        ('{"question": "q", "answer": "1"', "not valid JSON"),
        ("[" * 100_000, "too deeply nested"),
        ("[1]", "expected a JSON object"),
        ('{"question": "a\\ud83d", "answer": "1"}', "half of a Unicode character"),
        ('{"question": "q", "answer": 1e99999999999999999999}', "too large"),
        ('{"question": "q", "answer": 1, "text": 1}', "'text' must hold a trace"),
        ('{"prompt": [{"role": "user"}], "answer": 1}', "the question must be text"),
        ('{"prompt": [{"role": "user"}, {"role": "cook"}], "answer": 1}', "not 'cook'"),
    ],
    ids=range(14),
)
def test_a_bad_row_is_named_counted_and_left_out(tmp_path, caplog, row, cause):
    assert len(read(tmp_path, f"{CLEAN}\n{row}\n{CLEAN}")) == 4
    assert re.search(f"problems.jsonl, line 4: left out: .*{cause}", caplog.text)
    assert "problems.jsonl: 1 of 5 rows are left out" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "\n", "holds no problems"),
        ("a.jsonl", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv", "question,answer", "holds no problems"),
        ("a.pdf", "", "save the rows as .jsonl"),
        ("a.jsonl", '{"question": "q", "answer": ""}', "line 1: the answer is empty"),
        ("a.json", '{"train": [{}], "test": [{}]}', "the rows could be train or test"),
        ("a.parquet", CLEAN, "not a readable Parquet file"),
        ("a.parquet", "", "not a readable Parquet file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        read(tmp_path, content, name)


def test_every_bad_row_is_named_at_once(tmp_path):
    with pytest.raises(UserError, match=r"line 1, line 2, .*line 10 and 3 more: no column"):
        read(tmp_path, '{"question": "q"}\n' * 13)


@pytest.mark.parametrize(
    "gold",
    [
        *(
            {"answer": empty}
            for empty in ("", " ", None, [], "steps ####", float("nan"), "#DIV/0!", "NA")
        ),
        {"solution": "So it is 5."},
        {"output": "So it is 5."},
    ],
    ids=str,
)
def test_a_row_with_no_gold_is_named_and_left_out(tmp_path, caplog, gold):
    (path := tmp_path / "problems.jsonl").write_text(CLEAN + json.dumps({"question": "q", **gold}))
    assert len(read_problems(path, need_gold=True)) == 2
    assert "problems.jsonl, line 3: left out" in caplog.text


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Query": "q", "Final Answer": True}, Problem("q", "True")),
        ({"question": "q", "answers": [1, 2.0]}, Problem("q", "1, 2")),
        ({"question": "q", "answer": "[1, 2]"}, Problem("q", "[1, 2]")),
        ({"question": "q", "answer": r"$\boxed{\frac12}$"}, Problem("q", r"\frac12")),
        ({"problem": "q", "solution": r"So \boxed{7}."}, Problem("q", "7", r"So \boxed{7}.")),
        ({"problem": "q", "solution": 0}, Problem("q", "0")),
        ({"problem": "q", "label": "algebra", "solution": "a\n#### 7"}, Problem("q", "7", "a")),
        ({"input": "q", "target": 3}, Problem("q", "3")),
        ({"Question": "q", "GroundTruth": 4, "Label": "algebra"}, Problem("q", "4")),
        ({"question": None, "problem": "q", "answer": "", "gold": 4}, Problem("q", "4")),
        ({"question": "q", "answer": "a\n#### 42\nDone."}, Problem("q", "42", "a")),
        ({"question": "q", "answer": "#### Final answer: 4"}, Problem("q", "4")),
        ({"question": '{"a": 1}', "answer": "{'a', 'b'}"}, Problem('{"a": 1}', "{'a', 'b'}")),
        ({"Body": "Ann has 3.", "Question": "q", "Answer": 3}, Problem("Ann has 3.\nq", "3")),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, Problem("Add.\n1 2", "3")),
        ({"prompt": "q", "completion": "a\n#### 3"}, Problem("q", "3", "a")),
        ({"messages": chat(("user", "q"), ("assistant", "a\n#### 3"))}, Problem("q", "3", "a")),
        (
            {"messages": chat(("system", "s"), ("user", "q"), ("assistant", r"a \boxed{3}"))},
            Problem("q", "3", text=r"a \boxed{3}", history=(("system", "s"),)),
        ),
        (
            {"messages": chat(("user", [{"type": "text", "text": "q"}])), "gold": 1},
            Problem("q", "1"),
        ),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "3"}]},
            Problem("q", "3"),
        ),
        (
            {"prompt": chat(("user", "q")), "completion": chat(("assistant", "3"))},
            Problem("q", "3"),
        ),
    ],
    ids=range(21),
)
def test_the_usual_layouts(tmp_path, row, expected):
    assert read(tmp_path, json.dumps(row)) == [expected]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"result": 4, "label": "easy"}, "the answer is read from label"),
        ({"answer": 12, "ground_truth": 2}, "and ground_truth differs"),
        ({"answer": 1, "clue": "Tom is 5 now."}, "the column clue is not read"),
        ({"answer": 1, "options": {"top_k": 3}}, "the column options is not read"),
        ({"answer": "3,5"}, "is read as two numbers"),
        ({"answer": "a\n#### 2", "gold": 2.0, "context": "", "problem": "q"}, None),
    ],
    ids=range(6),
)
def test_a_doubtful_reading_is_pointed_out(tmp_path, caplog, row, warning):
    read(tmp_path, json.dumps({"question": "q", **row}))
    assert warning in caplog.text if warning else not caplog.text


def test_parquet_golds_in_single_precision_and_empty_rows(tmp_path):
    golds = pyarrow.array([2.7, None, 27], "float32")
    parquet.write_table(
        pyarrow.table({"question": ["a", None, "b"], "answer": golds}), tmp_path / "a.parquet"
    )
    assert read_problems(tmp_path / "a.parquet") == [Problem("a", "2.7"), Problem("b", "27")]


def test_rival_columns_are_pointed_out_and_can_be_set_by_hand(tmp_path, caplog):
    row = {"question": "a", "problem": "b", "answer": 1, "Meta": {"True Value": 2}, "stars": 4}
    assert read(tmp_path, json.dumps(row)) == [Problem("a", "1")]
    assert "the question is read from question, and leaves out problem" in caplog.text
    caplog.clear()
    path, columns = (
        tmp_path / "problems.jsonl",
        Columns("Problem", "meta.true value", difficulty="stars"),
    )
    (problem,) = read_problems(path, columns=columns)
    assert (problem, problem.difficulty, caplog.text) == (Problem("b", "2"), "4", "")
    with pytest.raises(UserError, match=r"line 1: task\.columns\.answer: no column named gold"):
        read_problems(path, columns=Columns(answer="gold"))


@pytest.mark.parametrize(
    ("name", "rows", "first"),
    [
        ("aime24_test.jsonl", 30, "204"),
        ("amc23_test.jsonl", 40, "27"),
        ("chat_messages_derived50.jsonl", 50, "72"),
        ("gsm8k_test.jsonl", 1319, "18"),
        ("gsm8k_train_first1500.jsonl", 1500, "72"),
        ("math500_test.jsonl", 500, r"\left( 3, \frac{\pi}{2} \right)"),
        ("verl_dapo_first200.parquet", 200, None),
        ("verl_parallel_sft_first100.parquet", 100, None),
    ],
)
def test_real_files_load_whole_and_each_gold_is_right_when_boxed(real_problems, name, rows, first):
    problems = read_problems(real_problems / name)
    assert len(problems) == rows
    assert first in (None, problems[0].answer)
    assert all(is_correct(f"So \\boxed{{{p.answer}}}.", p.answer) for p in problems)


def test_the_boxes_of_real_solutions_give_their_answers(real_problems, tmp_path):
    rows = [json.loads(line) for line in (real_problems / "math500_test.jsonl").open()]
    bare = [{"problem": row["problem"], "solution": row["solution"]} for row in rows]
    found = read(tmp_path, json.dumps(bare), "a.json")
    pairs = [(p.answer, row["answer"].strip()) for p, row in zip(found, rows, strict=True)]
    # One solution boxes its value in two spellings.
    ((both, answer),) = [pair for pair in pairs if pair[0] != pair[1]]
    assert is_correct(f"\\boxed{{{answer}}}", both)


def test_real_countdown_is_not_taken_for_questions_and_answers(real_problems):
    with pytest.raises(UserError, match="--task"):
        read_problems(real_problems / "countdown_cd3_test.jsonl")


def read_target(columns):
    if "target" not in columns:
        return None
    if not isinstance(columns["target"], int):
        raise UserError("the target must be a whole number")
    return Problem(f"Make {columns['target']}.", str(columns["target"]))


def test_a_task_reads_its_own_rows_and_leaves_the_rest(tmp_path, caplog):
    path = tmp_path / "own.jsonl"
    path.write_text('{"Target": 7}\n{"question": "One?", "answer": "1"}\n')
    problems = read_problems(path, read_target)
    assert problems == [Problem("Make 7.", "7"), Problem("One?", "1")]
    assert problems[0].source == f"{path}, line 1"
    assert read_problems(path) == problems[1:]
    assert re.search(r"line 1: left out: no column for the question .*--task", caplog.text)


def test_the_error_of_a_task_s_reader_gains_its_place(tmp_path):
    path = tmp_path / "own.jsonl"
    path.write_text('\n{"target": "x"}\n')
    with pytest.raises(UserError, match=r"own\.jsonl, line 2: the target must be"):
        read_problems(path, read_target)


THEIRS = r"<Parallel><Path>a</Path><Path>b</Path></Parallel>\boxed{\frac{1}{2}}"
OURS = r"<spawn><task><task></spawn><thread>a</thread><thread>b</thread>\boxed{\frac{1}{2}}"


def as_parquet(rows):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.Table.from_pylist(rows), sink, compression="none")
    return sink.getvalue().to_pybytes()


def verl_row(prompt="q", gold="1", output=THEIRS):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    return {"prompt": messages, "reward_model": {"ground_truth": gold}, "output": output}


def test_verl_s_layout_in_either_kind_of_file(tmp_path):
    rows = [
        verl_row("Use <Parallel> tags.\n\nProblem: One?\nProblem: Two?"),
        verl_row("A story.\nProblem: One?", output="A <task> alone."),
        verl_row(output="<Parallel><Path>a"),
        verl_row(output=None),
    ]
    problems = read(tmp_path, as_parquet(rows), "a.parquet")
    assert {problem.history for problem in problems} == {(("system", "Be brief."),)}
    assert [replace(problem, history=()) for problem in problems] == [
        Problem("One?\nProblem: Two?", "1", text=OURS),
        Problem("A story.\nProblem: One?", "1", text=r"A <\task> alone."),
        Problem("q", "1", fault="with an unclosed <Path>"),
        Problem("q", "1"),
    ]
    assert problems[2].source.endswith("a.parquet, row 3")
    assert read(tmp_path, "\n".join(map(json.dumps, rows))) == problems


def test_parquet_golds_that_are_floats(tmp_path):
    rows = [{"Question": "q", "Answer": gold} for gold in (27.0, 0.1, 1e-7)]
    answers = [problem.answer for problem in read(tmp_path, as_parquet(rows), "a.parquet")]
    assert answers == ["27", "0.1", "0.0000001"]


@pytest.mark.parametrize(
    ("columns", "text"),
    [
        ({"text": THEIRS}, OURS),
        ({"text": r"a <\task>"}, r"a <\task>"),
        ({"text": "<spawn>broken"}, "<spawn>broken"),
        ({"text": THEIRS, "status": "truncated"}, ""),
        ({"Response": THEIRS, "output": 5}, OURS),
        (
            {"response_reasoning": THEIRS, "response_content": "1"},
            f"<think>{OURS}\n</think>\n1",
        ),
        (
            {
                "deepseek_thinking_trajectory_parallel": f"<Think>{THEIRS}</Think>",
                "deepseek_attempt": "1",
                "text": "a whole conversation",
            },
            f"<think>{OURS}\n</think>\n1",
        ),
    ],
    ids=range(7),
)
def test_the_columns_of_a_trace(tmp_path, columns, text):
    row = {"question": "q", "answer": "1", **columns}
    assert read(tmp_path, json.dumps(row)) == [Problem("q", "1", text=text)]


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({}, r"\frac{1}{2}"),
        ({"output": r"\boxed{1} or rather \boxed{\left\{2\right.} {"}, r"\left\{2\right."),
        ({"solution": "A long argument."}, r"\frac{1}{2}"),
        ({"solution": r"It is \boxed{3}."}, "3"),
        ({"solution": "4"}, "4"),
        ({"reward_model": {"ground_truth": 5}, "solution": "4"}, "5"),
        ({"reward_model": {"ground_truth": 5}, "answer": 6}, "6"),
    ],
    ids=range(7),
)
def test_a_trace_gives_the_answer_only_where_no_column_does(tmp_path, columns, answer):
    (problem,) = read(tmp_path, json.dumps({"question": "q", "output": THEIRS, **columns}))
    assert problem.answer == answer


def test_real_verl_problems(real_problems):
    problems = read_problems(real_problems / "verl_dapo_first200.parquet")
    assert len(problems) == 200
    assert all(p.answer.lstrip("-").isdigit() and not p.text and not p.fault for p in problems)


COLUMNS = ["prompt", "answer", "solution", "text", "output", "status", "response_reasoning"]
NAMES = st.sampled_from(
    [*COLUMNS, "reward_model", "ground_truth", "role", "content", "messages", "label"]
)
VALUES = st.recursive(
    st.sampled_from([None, True, "user", "a b", "####", "\\boxed{", THEIRS, OURS])
    | st.text(max_size=3)
    | st.integers()
    | st.floats(),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(NAMES, values, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@settings(max_examples=150)
@given(st.dictionaries(NAMES, VALUES, max_size=3))
def test_any_row_gives_a_problem_or_a_message(folder, columns):
    with suppress(UserError):
        (problem,) = read(folder, json.dumps(verl_row() | columns))
        assert problem.question.strip()
        assert problem.answer.strip() or problem.text or problem.fault
        assert not (problem.text and problem.fault)


@settings(max_examples=200)
@given(st.sampled_from(["a.parquet", "a.jsonl"]), st.randoms(use_true_random=True))
def test_a_damaged_file_gives_problems_or_a_message(folder, name, rng):
    row = verl_row()
    content = bytearray(as_parquet([row] * 3) if name == "a.parquet" else json.dumps(row).encode())
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.randrange(256)
    if rng.random() < 0.1:
        del content[rng.randrange(len(content)) :]
    with suppress(UserError):
        read(folder, bytes(content), name)
