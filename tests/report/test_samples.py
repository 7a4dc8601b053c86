"""Which stored samples a report shows, and how much of them it holds."""

import json
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.configs.schema import Threads
from forkwise.errors import UserError
from forkwise.launch.run_folder.loading import load_run
from forkwise.report import samples
from forkwise.report.html.charts import Line, line_chart
from forkwise.report.html.lanes import drawing
from forkwise.report.html.page import report_page
from forkwise.report.samples import recent_groups, tree_history
from tests.report.runs import answer, finish, group, log, new_run, store_samples

RULES = Threads()


@pytest.fixture
def folder(tmp_path):
    log(folder := new_run(tmp_path / "run"), "grpo", {1: {"reward": 1.0}})
    return folder


def training(folder):
    return load_run(folder).training["grpo"]


def test_the_validation_problem_whose_forks_change_is_followed(folder):
    def answers(step):
        return [answer("longer", 2, "x" * (1 + step)), answer("wider", 3 * (step == 30))]

    store_samples(folder, "grpo", "validation", {step: answers(step) for step in range(0, 201, 10)})
    store_samples(folder, "grpo", "train", {n: [answer("trained", 2 * n)] for n in (1, 2)})
    history = tree_history(replace(training(folder), best_step=170), RULES)
    assert (history.split, history.changes) == ("validation", True)
    assert [*history.answers] == [0, 30, 50, 100, 150, 170, 200]
    assert history.answers[30].response.text == answers(30)[1].response.text


def test_where_no_forks_change_a_problem_whose_length_does_is_followed(folder):
    steps = {
        n: [answer("still"), answer("shorter", 0, "x" * (9 - n), correct=False)] for n in (0, 5)
    }
    store_samples(folder, "grpo", "validation", steps)
    history = tree_history(training(folder), RULES)
    assert (history.changes, history.answers[5].problem.question) == (False, "shorter")


def test_without_validation_a_training_problem_that_recurs_is_followed(folder):
    steps = {n: group(f"once {n}", [0, 1]) for n in (2, 9, 10)}
    store_samples(folder, "grpo", "train", steps)
    assert tree_history(training(folder), RULES) is None
    store_samples(folder, "grpo", "train", {n: steps[n] + group("twice", [0, 1]) for n in (2, 10)})
    history = tree_history(training(folder), RULES)
    assert (history.split, history.changes, [*history.answers]) == ("training", False, [2, 10])
    assert history.answers[10].problem.question == "twice"


def test_the_group_in_which_a_wrong_answer_gains_most_comes_first(folder):
    hacked = group("hacked", [n / 64 for n in range(64)], wrong=[61])
    rows = [*group("even", [9, 9]), *group("fair", [0, 5], wrong=[0]), *hacked]
    store_samples(folder, "grpo", "train", {9: group("older", [1, 0], wrong=[0]), 10: rows})
    first, second = recent_groups(training(folder), RULES)
    assert (first.step, first.size, len(first.rollouts)) == (10, 64, 17)
    assert [rollout.sample for rollout in first.rollouts[:2]] == [63, 61]
    assert (first.rollouts[-1].sample, second.rollouts[0].problem.question) == (0, "fair")


@pytest.mark.parametrize("when", ["before it is read", "after it is scanned"])
def test_a_file_that_is_thinned_away_is_passed_over_in_silence(folder, monkeypatch, caplog, when):
    for split in ("train", "validation"):
        store_samples(folder, "grpo", split, {n: [answer("q", n)] for n in (2, 3, 4)})
    stage, scan = training(folder), samples.scan

    def thinning(path, rules):
        if path.stem.endswith("4") and when == "before it is read":
            path.unlink()
        yield from scan(path, rules)
        if path.stem.endswith("4"):
            path.unlink()

    monkeypatch.setattr(samples, "scan", thinning)
    assert [*tree_history(stage, RULES).answers] == [2, 3]
    assert [each.step for each in recent_groups(stage, RULES)] == [3]
    assert not caplog.records


@pytest.mark.parametrize("damage", ['{"step": 2, "quest', "[]", "3", '{"status": "complete"}'])
def test_a_damaged_file_of_samples_is_named_and_passed_over(folder, forkwise, damage):
    store_samples(folder, "grpo", "train", {1: group("q", [0, 1])})
    (folder.samples("grpo") / "train-2.jsonl").write_text(damage)
    assert "train-2.jsonl cannot be read" in forkwise("report", folder.root).err
    assert "at step 1</h2>" in folder.report.read_text()


def test_a_stored_rollout_is_read_whole_or_not_at_all(folder):
    finish(folder, "sft", rollouts := [answer("a", 2), answer("b")])
    stage = load_run(folder).stages[0]
    assert [each.to_json() for each in stage.rollouts] == [each.to_json() for each in rollouts]
    (path := folder.rollouts("sft")).write_text(path.read_text().replace("so 1", "so 2"))
    with pytest.raises(UserError, match="has changed since"):
        stage.rollouts[1]


def test_memory_and_the_page_stay_far_below_the_size_of_the_samples(folder):
    row = answer("q", 4).to_sample(0)
    for part in [row["ids"][-1], *(thread[-1] for thread in row["ids"][1]["spawn"])]:
        part["text"] = "start " + "x" * 100_000 + " end"
    folder.samples("grpo").mkdir(parents=True)
    for step in range(8):
        text = "".join(json.dumps(row | {"question": str(n)}) + "\n" for n in range(8))
        (folder.samples("grpo") / f"validation-{step}.jsonl").write_text(text)
    report_page(run := load_run(folder))  # compiles the templates
    tracemalloc.start()
    page = report_page(run)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 8e6, len(page) < 150_000) == (True, True)  # of 32 MB
    assert page.count("x end<") == page.count("characters left out") == 5 * 5


def test_a_drawing_of_a_huge_tree_is_cut_and_its_short_texts_stay_whole():
    def thread(text):
        return [{"sampled": [0], "text": text}]

    fork = {"spawn": [thread("y" * 10**5), *[thread("short")] * 99], "ends": ["returned"] * 100}
    drawn = drawing([*thread("go"), fork])
    main, long, *others = (text for _, text in drawn.lanes)
    assert (len(drawn.lanes) + drawn.left_out, main, {*others}) == (101, "go", {"short"})
    assert 15_000 < len(long) < 16_000


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=4), st.booleans())
def test_every_point_lies_inside_its_chart_between_distinct_labels(values, share):
    points = [
        (n, abs(value) % 1.5 // 0.01 / 149 if share else value) for n, value in enumerate(values)
    ]
    chart = line_chart("", "", [Line("", points, "")], share=share)
    heights, labels = zip(*chart.y_ticks, strict=True)
    assert 2 <= len(labels) == len({*labels}) <= 8
    assert all(heights[-1] <= y <= heights[0] for _, y in chart.lines[0].points)
    assert not share or all(0 <= int(label[:-1]) <= 100 for label in labels)
