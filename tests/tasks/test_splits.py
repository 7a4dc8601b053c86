from itertools import combinations

import pytest

from forkwise.configs.schema import TaskConfig
from forkwise.errors import UserError
from forkwise.storage.files import write_rows
from forkwise.tasks.builtin.maths import Maths
from forkwise.tasks.builtin.powers import Powers
from forkwise.tasks.splits import ProblemSource, Split, sample_problems


def questions(problems):
    return {problem.question for problem in problems}


def problem_file(path, numbers):
    write_rows(path, [{"question": f"What is {n}?", "answer": n} for n in numbers])
    return str(path)


def test_splits_are_disjoint_across_seeds():
    drawn = [questions(sample_problems(Powers(), s, 1000, seed)) for seed, s in enumerate(Split)]
    assert all(len(split) > 500 for split in drawn)
    assert all(a.isdisjoint(b) for a, b in combinations(drawn, 2))


def test_the_seed_chooses_the_problems():
    first, again, other = (sample_problems(Powers(), Split.TEST, 20, seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_task_with_too_few_problems_shares_them_and_says_so(caplog):
    one_problem = Powers(terms=[1, 1], bases=[2, 2], light=[1, 1], heavy=[1, 1])
    assert [len(sample_problems(one_problem, split, 5, 0)) for split in Split] == [5, 5, 5]
    assert caplog.text.count("too few problems") == 2


def test_test_problems_are_taken_out_of_a_training_file(tmp_path, caplog):
    train = problem_file(tmp_path / "train.jsonl", range(10))
    test = problem_file(tmp_path / "test.jsonl", range(8, 12))
    problems = ProblemSource(Maths(), TaskConfig("math", train=train, test=test))
    assert [p.answer for p in problems.train(100, "")] == list("01234567")
    assert "2 test problems" in caplog.text


def test_with_no_test_file_a_share_is_held_out(tmp_path):
    train = problem_file(tmp_path / "train.jsonl", range(300))
    problems = ProblemSource(Maths(), TaskConfig("math", train=train))
    kept, held = questions(problems.train(1, "")), questions(problems.test(500, 0))
    assert 15 < len(held) < 45
    assert len(kept) + len(held) == len(kept | held) == 300


def test_a_task_that_reads_files_asks_for_them():
    with pytest.raises(UserError, match=r"task\.train"):
        ProblemSource(Maths(), TaskConfig("math"))


def test_a_test_file_that_leaves_nothing_to_train_on_is_refused(tmp_path):
    write_rows(tmp_path / "test.jsonl", [{"question": "Sum A 2^1 mod 11", "answer": 2}])
    one_problem = Powers(terms=[1, 1], bases=[2, 2], light=[1, 1], heavy=[1, 1])
    problems = ProblemSource(one_problem, TaskConfig(test=str(tmp_path / "test.jsonl")))
    with pytest.raises(UserError, match="all are test problems"):
        problems.train(5, "")


@pytest.mark.parametrize(("splits", "tested"), [(list(Split), 20), ([Split.TRAIN] * 2, 100)])
def test_a_procedural_task_draws_test_problems_only_if_its_file_holds_none(
    tmp_path, splits, tested
):
    rows = [p for split in splits for p in sample_problems(Powers(), split, 20, 0)]
    write_rows(tmp_path / "train.jsonl", [{"question": p.question, "answer": 1} for p in rows])
    problems = ProblemSource(Powers(), TaskConfig(train=str(tmp_path / "train.jsonl")))
    assert (len(problems.train(1, "")), len(problems.test(100, 0))) == (40, tested)
    assert questions(problems.test(100, 0)).isdisjoint(questions(problems.train(1, "")))


def test_validation_problems_leave_a_training_file_only_when_they_are_needed(tmp_path):
    config = TaskConfig("math", train=problem_file(tmp_path / "train.jsonl", range(200)))
    whole, problems = ProblemSource(Maths(), config), ProblemSource(Maths(), config, validation=5)
    parts = problems.train(0, ""), problems.validation(5, 0)
    assert (len(parts[1]), whole.validation(0, 0)) == (5, [])
    assert sorted([*questions(parts[0]), *questions(parts[1])]) == sorted(
        questions(whole.train(0, ""))
    )
    with pytest.raises(UserError, match="too few problems to hold any out for validation"):
        ProblemSource(Powers(), TaskConfig(train=problem_file(tmp_path / "one.jsonl", [0])), 5)


def test_test_problems_in_the_training_file_are_named_and_left_out(tmp_path, caplog):
    (train := tmp_path / "train.csv").write_text("question,answer\nOne?,1\nWhat  is TWO?,2\n")
    (test := tmp_path / "test.csv").write_text("question,answer\nWhat is two?,2\n")
    problems = ProblemSource(Maths(), TaskConfig("math", {}, str(train), str(test)))
    assert [problem.question for problem in problems.train(2, "")] == ["One?"]
    assert "train.csv, line 3: 1 test problems are left out of training" in caplog.text
