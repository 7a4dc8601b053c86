"""`forkwise.evaluate`, and `eval` on several sets of problems."""

import json
import pickle
import re
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
from datasets import Dataset

from forkwise import Problem, Reasoner, RunResult, UserError, evaluate
from tests.commands import read_rows

ROWS = [{"question": f"Sum A {n}^2 B 3^2 mod 11", "answer": (n * n + 9) % 11} for n in range(2, 8)]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def texts(result):
    return [rollout.response.text for rollout in result.rollouts]


def test_every_form_of_a_model_and_of_its_problems_gives_one_result(smoke, tmp_path):
    file, problems = (
        write(tmp_path / "a.jsonl", ROWS),
        [Problem(r["question"], str(r["answer"])) for r in ROWS],
    )
    forms = [
        (smoke, file),
        (RunResult.load(smoke), ROWS),
        (Reasoner(smoke / "model", seed=7), Dataset.from_list(ROWS)),
        (smoke / "model", iter(problems)),
    ]
    expected = evaluate(str(smoke / "model"), str(file), limit=4, samples=2)
    for model, given in forms:
        result = evaluate(model, given, limit=4, samples=2)
        assert (result, texts(result)) == (expected, texts(expected))
    assert texts(evaluate(smoke, file, limit=4, samples=2, seed=1)) != texts(expected)


def test_a_result_is_frozen_short_to_show_and_pickles(smoke):
    result = evaluate(smoke, ROWS, baselines=["sequential", smoke / "stages/sft/model"])
    assert pickle.loads(pickle.dumps(result)) == result
    assert (len(repr(result)) < 400, "by parallelism" in str(result)) == (True, True)
    sequential = result.baselines["sequential"]
    speed_up = sequential.comparison.speed_up
    assert speed_up.value == pytest.approx(sequential.critical_path / result.critical_path)
    assert speed_up.interval[0] <= speed_up.value <= speed_up.interval[1]
    assert not any(rollout.response.widths for rollout in sequential.rollouts)
    with pytest.raises(FrozenInstanceError):
        result.accuracy = 1.0


def test_a_reasoner_answers_with_its_own_settings_and_stays_as_it_was(smoke):
    used, fresh = (Reasoner(smoke / "model", "threads.max_depth=0") for _ in range(2))
    assert evaluate(used, ROWS, "threads.max_tokens=9", samples=2).spawn_rate == 0
    assert used.inference == fresh.inference
    assert used.generate("Sum", temperature=2) == fresh.generate("Sum", temperature=2)


def test_a_task_may_be_an_object(smoke):
    class Even:
        def trace(self, problem, rng, limits):
            return None

        def is_correct(self, response, problem):
            return int(problem.answer) % 2 == 0

    expected = [row["answer"] % 2 == 0 for row in ROWS]
    assert [each.correct for each in evaluate(smoke, ROWS, task=Even()).rollouts] == expected


def test_a_filter_that_keeps_one_token_makes_every_side_greedy(smoke):
    def sides(**sampling):
        result = evaluate(smoke, ROWS, baselines=["sequential"], **sampling)
        return texts(result), texts(result.baselines["sequential"])

    narrow = sides(temperature=2, top_k=1), sides(temperature=2, top_p=1e-6)
    assert narrow[0] == narrow[1] == sides() != sides(temperature=2)


def test_several_sets_equal_each_alone_and_give_one_table(smoke, tmp_path, forkwise, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("split=test/amc.jsonl"), ROWS[2:])
    sources = {"aime": write(Path("aime.jsonl"), ROWS[:2]), "amc": "split=test/amc.jsonl"}
    options = ["threads.max_tokens=40", "--samples", 2, "--top-p", 0.9, "--baseline", "vote=2"]
    command = ["eval", smoke, *sources.values(), *options]
    (found,) = forkwise(*command, "--json", "--rollouts", "out.jsonl").rows()
    rows, table = read_rows(Path("out.jsonl")), forkwise(*command).out
    for name, source in sources.items():
        alone = evaluate(smoke, source, options[0], samples=2, top_p=0.9, baselines="vote=2")
        assert [row["text"] for row in rows if row["benchmark"] == name] == texts(alone)
        gain = found["benchmarks"][name]["baselines"]["vote=2"]["comparison"]["speed_up"]
        assert gain["value"] == alone.baselines["vote=2"].comparison.speed_up.value
        own = alone.total_tokens / alone.critical_path
        cells = f"2 +{alone.accuracy:.1%} +{alone.critical_path:.1f} +{own:.2f}"
        assert re.search(rf"{name} .* {cells} .*\n +vote=2 .* {gain['value']:.2f} \(", table)
    mean = sum(each["critical_path"] for each in found["benchmarks"].values()) / 2
    assert re.search(rf"mean .* {mean:.1f} ", table)
    assert "aime, amc: temperature 1, top-p 0.9" in table


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([ROWS, 8], {}, "as a string"),
        ([ROWS, "reward.concurrency=0"], {}, "reward.concurrency must be"),
        ([[]], {}, "holds no problems"),
        ([{}], {}, "one or more names"),
        ([None], {}, "give a task's name"),
        ([["a.jsonl", "b.jsonl"]], {}, "give a dict"),
        ([[{"question": "q"}]], {}, "problems, row 1"),
        ([[Problem("q", 2)]], {}, "row 1: a Problem's question and answer are text"),
        ([[Problem("q", "")]], {}, "row 1: no gold"),
        ([Path("absent.jsonl")], {}, "absent.jsonl: no such file"),
        ([ROWS], {"limit": 0}, "limit must be"),
        ([ROWS], {"seed": -1}, "seed must be"),
        ([ROWS], {"samples": 1.5}, "samples cannot be"),
        ([{"a": ROWS}], {"samples": {"b": 2}}, "one for each of a"),
        ([ROWS], {"top_p": 0}, "top_p must be"),
        ([ROWS], {"temperature": 0, "top_k": 5}, "top_k is 5, but"),
        ([ROWS], {"baselines": [3]}, "not a int"),
        ([ROWS], {"baselines": ["vote=1"]}, "^the baseline vote=N takes"),
        (["powers"], {"task": "math"}, "^'powers' judges its own problems"),
        ([ROWS], {"task": object()}, "needs the methods"),
    ],
)
def test_a_bad_argument_is_a_user_error(smoke, arguments, keywords, message):
    with pytest.raises(UserError, match=message):
        evaluate(smoke, *arguments, **keywords)
