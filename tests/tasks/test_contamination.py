"""No stage trains on a held-out question of any task or retention set, in any wording."""

import json
from dataclasses import replace
from random import Random

import pytest

from forkwise import Problem, UserError
from forkwise.configs.load import load_config
from forkwise.data.loaders.problems import read_problems
from forkwise.launch.inputs.gather import gather_inputs
from forkwise.launch.inputs.sources import check_inputs
from forkwise.tasks.builtin.powers import Powers
from forkwise.tasks.contamination import HeldOutIndex
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import Split, sample_problems

WORDINGS = {
    "the same": lambda q: q,
    "case and space": lambda q: "  " + q.upper().replace(" + ", "+").replace(" ", "\u00a0\n"),
    "wrapped": lambda q: f"Solve this step by step.\n\n{q}\n\nPut the answer on its own line.",
    "run on": lambda q: f"Please tell me {q} and think hard",
}


def row(n, wording=str, system=None):
    turns = [("system", system)] * bool(system) + [
        ("user", wording(f"What is {n} + 1000?")),
        ("assistant", f"It is \\boxed{{{n + 1000}}}."),
    ]
    return {"messages": [{"role": r, "content": c} for r, c in turns], "answer": str(n + 1000)}


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def config_of(tmp_path, **recipe):
    recipe.setdefault("stages", {"sft": {"kind": "sft"}, "rl": {"kind": "grpo"}})
    return load_config(write(tmp_path / "recipe.yaml", [recipe | {"eval": {"problems": 8}}]))


def trained(config):
    """The numbers of the rows that each stage trains on."""
    stages = gather_inputs(config, {}).train
    return {name: [int(p.answer) - 1000 for p in found] for name, found in stages.items()}


def copies(held_out, problems):
    from forkwise.tasks.contamination import HeldOutIndex

    return HeldOutIndex(held_out).partition(problems)[1]


@pytest.mark.parametrize("wording", WORDINGS.values(), ids=WORDINGS)
def test_one_tasks_test_rows_leave_anothers_training_file(tmp_path, wording):
    def task(name, train, test):
        files = {"train": [row(n, wording) for n in train], "test": map(row, test)}
        paths = {part: write(tmp_path / f"{name}-{part}.jsonl", r) for part, r in files.items()}
        return {"name": "math", **paths}

    tasks = {"a": task("a", range(60), range(100, 110)), "b": task("b", range(95, 120), range(40))}
    stages = {"one": {"kind": "sft", "tasks": ["a"]}, "two": {"kind": "grpo", "tasks": ["b"]}}
    assert trained(config_of(tmp_path, tasks=tasks, stages=stages)) == {
        "one": [*range(40, 60)],
        "two": [*range(95, 100), *range(110, 120)],
    }


@pytest.mark.parametrize("system", [None, "You are a careful tutor."])
@pytest.mark.parametrize("theirs", WORDINGS.values(), ids=WORDINGS)
def test_a_retention_set_leaves_the_training_file(tmp_path, caplog, theirs, system):
    ours = "Question: {} Answer in a box.".format
    train = write(tmp_path / "train.jsonl", [row(n, theirs, system) for n in range(60)])
    kept = write(tmp_path / "kept.jsonl", [row(n, ours) for n in range(40)])
    task = {"name": "math", "train": train, "test": write(tmp_path / "test.jsonl", [row(99)])}
    found = trained(config_of(tmp_path, task=task, retention={"old": {"problems": kept}}))
    assert found["sft"] == found["rl"] == [*range(40, 60)]
    assert "40 test problems of old are left out of training" in caplog.text


def test_rows_held_out_by_hash_or_for_validation_leave_other_tasks_too(tmp_path):
    train = write(tmp_path / "train.jsonl", map(row, range(200)))
    wrapped = write(tmp_path / "b.jsonl", [row(n, WORDINGS["wrapped"]) for n in range(200)])
    config = config_of(
        tmp_path,
        tasks={"a": {"name": "math", "train": train}, "b": {"name": "math", "train": wrapped}},
        stages={"one": {"kind": "sft", "tasks": ["a", "b"]}},
        merge={"step": "auto", "auto": {"problems": 10}},
    )
    sets = check_inputs(config)[1].values()
    tested = {int(p.answer) - 1000 for each in sets for p in each.test}
    validated = {int(p.answer) - 1000 for each in sets for p in each.validation}
    assert tested.isdisjoint(validated)
    assert (tested | validated).isdisjoint(found := trained(config)["one"])
    assert len(set(found)) > 120


def test_drawn_problems_and_files_are_kept_from_each_other(tmp_path):
    def as_file(name, problems):
        rows = ({"question": p.question.lower(), "answer": p.answer} for p in problems)
        return write(tmp_path / name, rows)

    drawn = check_inputs(config_of(tmp_path))[0]["powers"].problems.train(50, "0/rl")
    config = config_of(tmp_path, retention={"old": {"problems": as_file("a.jsonl", drawn)}})
    for problems in gather_inputs(config, {}).train.values():
        assert {p.question for p in problems}.isdisjoint(p.question for p in drawn)

    tested = sample_problems(Powers(), Split.TEST, 8, 0)
    train = as_file("b.jsonl", [*tested, Problem("What is 1000?", "1000")])
    task = {"name": "math", "train": train, "test": write(tmp_path / "test.jsonl", [row(99)])}
    stages = {"rl": {"kind": "grpo"}}
    config = config_of(tmp_path, task=task, stages=stages, retention={"sums": {"task": "powers"}})
    assert trained(config) == {"rl": [0]}


def test_a_training_file_that_is_all_held_out_is_refused_by_name(tmp_path):
    train = write(tmp_path / "train.jsonl", map(row, range(60)))
    task, retention = {"name": "math", "train": train}, {"old": {"problems": train}}
    with pytest.raises(UserError, match=r"train\.jsonl: all are test problems of old"):
        check_inputs(config_of(tmp_path, task=task, retention=retention))


def follow_up(opening, answer, last="And then?"):
    return Problem(last, answer, history=(("user", opening), ("assistant", "Done.")))


def prices(apple, pear):
    facts = f"Prices: apple {apple}, pear {pear}."
    return Problem("Which is cheaper?", "pear", history=(("system", facts),))


SUM = Problem("What is 2 + 3", "5")
CHOICE = Problem("Which is a prime?\nA. four\nB. five", "B", choices=("four", "five"))


@pytest.mark.parametrize(
    ("held_out", "problem", "is_copy"),
    [
        (SUM, Problem("What is 2 + 3 + 4", "9"), False),
        (SUM, Problem("What is 2 + 30", "5"), False),
        (SUM, Problem("What is 2 * 3", "5"), False),
        (SUM, Problem("what is 2+3", "a wrong gold"), True),
        (SUM, Problem("Tell me: what is $2+3$?", "5.0"), True),
        (SUM, Problem("Tell me: what is 2 + 3", ""), True),
        (SUM, Problem("Problem 17: What is 2 + 3? Give 2 decimals.", "5.00"), True),
        (SUM, Problem("What is 2 + 3 + 0", "5"), False),
        (SUM, replace(SUM, answer="five", history=(("system", "Be brief."),)), True),
        (SUM, follow_up("What is 2 + 3", "10", "Double it."), True),
        (Problem("Why?", "5"), Problem("Write a poem. Why? For fun.", ""), False),
        (follow_up("Add 2 to 3.", "6"), follow_up("Add 2 to 4.", "6"), False),
        (follow_up("Add 2 to 3.", "6"), follow_up("Add 2 to 4.", "7"), False),
        (follow_up("Add 2 to 3.", "6"), follow_up("ADD 2 to 3.", "another gold"), True),
        (follow_up("Add 2 to 3.", "6"), follow_up("Be brief. Add 2 to 3.", "6"), True),
        (prices(5, 3), replace(prices(3, 5), answer="apple"), False),
        (CHOICE, Problem("Pick one. Which is a prime? (A) four (B) five", "B"), True),
        (CHOICE, Problem("Which is a prime?", "five"), True),
        (CHOICE, Problem("Which is a prime?\nA. six\nB. seven", "B"), False),
    ],
)
def test_what_counts_as_a_copy(held_out, problem, is_copy):
    assert bool(copies([held_out], [problem])) is is_copy


def test_rows_that_share_a_question_are_told_apart_by_their_facts():
    assert copies([prices(5, 3), prices(6, 3)], [prices(n, 3) for n in range(4, 20)]) == [
        prices(5, 3),
        prices(6, 3),
    ]


@pytest.mark.parametrize("name", ["powers", "search", "arithmetic"])
def test_problems_from_one_template_are_no_copies_of_each_other(name):
    task = load_task(name, {})
    tested, training = (
        sample_problems(task, split, 1000, 0) for split in (Split.TEST, Split.TRAIN)
    )
    assert copies(tested, training) == []


def test_real_files_lose_their_planted_copies_and_nothing_else(real_problems):
    held_out = read_problems(real_problems / "math500_test.jsonl")
    names = "gsm8k_train_first1500.jsonl", "minerva_math_test.jsonl", "amc23_test.jsonl"
    others = [problem for name in names for problem in read_problems(real_problems / name)]
    asked = [replace(p, question=f"{p.question} Let's think step by step.") for p in held_out]
    rng = Random(0)
    planted = [replace(p, question=rng.choice([*WORDINGS.values()])(p.question)) for p in held_out]
    assert copies(asked, [*others, *planted]) == planted


@pytest.mark.parametrize("lead", ["", "\nOptions:"])
def test_a_copy_with_its_choices_in_another_order_is_found(lead):
    def asked(stem, choices, right):
        listed = "".join(f"\n{letter}. {text}" for letter, text in zip("ABC", choices, strict=True))
        return Problem(stem + listed, "ABC"[choices.index(right)], choices=choices)

    stems = "Which planet is nearest to the Sun?", "Which of these statements is true?"
    planets, claims = ("Venus", "Mercury", "Mars"), ("Ice sinks", "Iron rusts", "Air is solid")
    held = HeldOutIndex([asked(stems[0], planets, "Mercury"), asked(stems[1], claims, claims[1])])
    copy = asked(stems[0] + lead, (*planets[1:], planets[0]), "Mercury")
    other = asked(stems[1] + lead, ("Cats bark", "Bees fly", "Fish sing"), "Bees fly")
    assert held.partition([copy, other]) == ([other], [copy])
