"""Multiple choice: the choices are spelled out, and the gold becomes a letter."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.configs.schema import Columns
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from tests.data.loaders.test_conversations import read

PLANETS = ["Mars", "Jupiter", "Venus"]
ASKED = Problem("Largest?\nA. Mars\nB. Jupiter\nC. Venus", "B", choices=tuple(PLANETS))


def under(*names):
    return dict(zip(names, PLANETS, strict=True))


SHAPES = {
    "index": {"choices": PLANETS, "answer": 1},
    "letter": {"options": PLANETS, "answer": "(b)"},
    "text": {"choices": PLANETS, "answer": "jupiter"},
    "letter and text": {"choices": PLANETS, "answer": "B. Jupiter"},
    "MMLU-Pro": {"options": PLANETS, "answer": "B", "answer_index": 1},
    "MedQA": {"options": under("A", "B", "C"), "answer": "Jupiter", "answer_idx": "B"},
    "ARC": {"choices": {"text": PLANETS, "label": ["A", "B", "C"]}, "answerKey": "B"},
    "ARC's numbers": {"choices": {"text": PLANETS, "label": ["1", "2", "3"]}, "answerKey": "2"},
    "stem": {
        "question": {
            "stem": "Largest?",
            "choices": [{"label": k, "text": v} for k, v in under("F", "G", "H").items()],
        },
        "answerKey": "G",
    },
    "AQuA": {"options": ["A)Mars", "B)Jupiter", "C)Venus"], "correct": "B"},
    "MathQA": {"options": "a ) Mars , b ) Jupiter , c ) Venus", "correct": "b"},
    "lines": {"choices": "Mars\nJupiter\nVenus", "label": "B"},
    "columns": under("A", "B", "C") | {"D": None, "answer": "B"},
    "named columns": under("Option A", "Option B", "Option C") | {"Correct Answer": "Option B"},
    "numbered columns": under("option1", "option2", "option3") | {"answer": "2"},
    "MedMCQA": under("opa", "opb", "opc") | {"cop": 1},
}


@pytest.mark.parametrize("row", SHAPES.values(), ids=SHAPES)
def test_choices_in_the_usual_shapes(tmp_path, row):
    row = {"question": "Largest?"} | row
    assert read(tmp_path, row) == [ASKED]
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv")
    pd.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    assert read_problems(tmp_path / "a.csv") == read_problems(tmp_path / "a.parquet") == [ASKED]


def test_an_array_as_numpy_prints_it(tmp_path):
    row = {"question": "Largest?", "choices": np.array(PLANETS), "answer": 1}
    pd.DataFrame([row]).to_csv(tmp_path / "a.csv")
    assert read_problems(tmp_path / "a.csv") == [ASKED]


def test_a_column_of_choices_set_by_hand(tmp_path):
    row = {"question": "Largest?", "Planets": PLANETS, "options": ["x", "y"], "answer": "B"}
    assert read(tmp_path, row, columns=Columns(choices="planets")) == [ASKED]


def test_choices_that_the_question_lists_are_not_repeated(tmp_path):
    question = "Largest? (A) Mars (B) Jupiter (C) Venus"
    (problem,) = read(tmp_path, {"question": question, "choices": PLANETS, "answer": "B"})
    assert problem == Problem(question, "B", choices=tuple(PLANETS))


def test_columns_a_b_and_c_may_be_a_problem_s_numbers(tmp_path):
    row = {"question": "Roots of x^2-3x+2?", "a": 1, "b": -3, "c": 2, "answer": 2}
    assert read(tmp_path, row) == [Problem(row["question"], "2")]


def letters(folder, choices, golds):
    rows = [{"question": "q", "choices": choices, "answer": gold} for gold in golds]
    return "".join(problem.answer for problem in read(folder, *rows))


@pytest.mark.parametrize(
    ("choices", "golds", "expected"),
    [
        (["4", "6", "7", "9"], [2], "C"),
        (PLANETS, [1, 0, 2], "BAC"),
        (PLANETS, [1, 3, 2], "ACB"),
        (PLANETS, ["1", "3", "2.0"], "ACB"),
        (["2", "0", "1"], [0, 1, 2, 7], None),
        (["2", "1", "30"], ["2", "30", "1"], "ACB"),
        (["2", "1", "30"], [2, 0, 1], "CAB"),
        (["B", "A", "O"], ["A", "O"], "BC"),
        (["B", "A", "O"], ["A", "C"], "AC"),
        (["B", "A", "O"], ["A"], None),
        (PLANETS, ["Pluto", "D", "A, B", -1], None),
        (PLANETS, [0, 0, 0, 0, 1, 3], "AAAAB"),
    ],
    ids=str,
)
def test_the_whole_file_tells_how_a_gold_names_its_choice(tmp_path, choices, golds, expected):
    if expected:
        assert letters(tmp_path, choices, golds) == expected
    else:
        with pytest.raises(UserError, match=r"line 1.*: the answer (may be|names no)"):
            letters(tmp_path, choices, golds)


def test_indices_that_count_both_ways_are_left_out(tmp_path, caplog):
    assert letters(tmp_path, PLANETS, [0, 1, 3]) == "AC"
    assert "line 2: left out: the answer may be" in caplog.text


@given(st.randoms(), st.sampled_from([0, 1, "letter", "text"]))
def test_no_gold_ever_becomes_another_choice(tmp_path_factory, rng, naming):
    """The first two rows name a first and a last choice, as any file of some length does."""
    rows, right = [], {}
    for number in range(8):
        choices = rng.sample(["0", "1", "2", "3", "4", "10", "A", "B", "x"], 4)
        index = [0, 3, rng.randrange(4)][min(number, 2)]
        gold = {0: index, 1: index + 1, "letter": "ABCD"[index], "text": choices[index]}[naming]
        rows.append({"question": f"{number}?", "choices": choices, "answer": gold})
        right[f"{number}?"] = "ABCD"[index]
    sure = {"question": "sure?", "choices": PLANETS}
    rows.append(sure | {"answer": {0: 0, 1: 3, "letter": "C", "text": "Venus"}[naming]})
    for problem in read(tmp_path_factory.mktemp("choices"), *rows)[:-1]:
        assert problem.answer == right[problem.question.split()[0]]


def test_a_right_choice_that_is_kept_apart_takes_no_fixed_place(tmp_path):
    wrong = {"Incorrect Answer 1": "Mars", "Incorrect Answer 2": "Venus"}
    rows = [{"Question": f"{n}?", "Correct Answer": "Jupiter"} | wrong for n in range(90)]
    problems = read(tmp_path, *rows)
    assert {p.choices["ABC".index(p.answer)] for p in problems} == {"Jupiter"}
    assert min(Counter(p.answer for p in problems)[letter] for letter in "ABC") > 15


def test_real_mmlu_and_aqua(real_problems):
    def both(name):
        rows = map(json.loads, (real_problems / name).read_text().splitlines())
        return zip(read_problems(real_problems / name), rows, strict=True)

    for problem, row in both("mmlu_stem_first60.jsonl"):
        assert problem.answer == "ABCD"[row["answer"]]
        assert f"\n{problem.answer}. {row['choices'][row['answer']].strip()}" in problem.question
    for problem, row in both("aqua_first40.jsonl"):
        assert (problem.answer, problem.solution) == (row["correct"], row["rationale"].strip())
        assert problem.question.endswith(f"\nE. {row['options'][4][2:].strip()}")
