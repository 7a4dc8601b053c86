"""The manual's judge, against a service that works and against each of its faults."""

import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from forkwise.configs.load import load_config
from forkwise.configs.schema import Reward, SftStage, Threads
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.rewards import calls
from forkwise.rl.distributed.world import World
from forkwise.rl.rollouts import RolloutWorker
from forkwise.rl.spec import StageSpec
from forkwise.tasks.plugins import guard_task, load_reward
from forkwise.tasks.synthesis.rejection_sampling import sample_traces
from forkwise.tasks.task import checker_waits, judge_all, judge_replies, try_judging
from tests.rewards.judges import judge_service, numbered, once_all_arrive
from tests.rollouts import response
from tests.support import vocabulary

MANUAL = Path(__file__).parents[2] / "docs" / "tasks.md"
CAUSES = {
    "hang": "reward.timeout=",
    "500": "InternalServerError",
    "garbage": "JSONDecodeError",
    "maybe": "ValueError",
    "refused": "APIConnectionError",
}
PROBLEMS = [Problem("q", "4", columns={"rubric": "Be brief."})] * 4


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(calls, "PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "*")


def manuals_reward(folder, url, timeout=60):
    source = re.search(r"```python\n(# judge\.py\n.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    usual = '"http://localhost:8000/v1"'
    assert source.count(usual) == 1
    (folder / "judge.py").write_text(source.replace(usual, f"{url!r}, max_retries=0"))
    return load_reward(f"{folder / 'judge.py'}:reward", Reward(timeout=timeout))


def step(reward=None, task=None):
    """One group of four correct rollouts, whose replies are A to D."""
    config = load_config("smoke", ["stages.grpo.rollouts=4"])
    spec = StageSpec.of(config, "grpo", None, None, problems=PROBLEMS)
    worker = RolloutWorker(spec, None, vocabulary(), World(), reward)
    task = task or SimpleNamespace(is_correct=lambda *_: True)
    responses = [response(conclusion=letter) for letter in "ABCD"]
    rollouts = worker.reward(judge_all(task, PROBLEMS, responses, strict=False))
    return rollouts, worker.metrics(rollouts)


def marks(**changes):
    return lambda text: ({"A": "0", "B": "10", "C": "5", "D": "9"} | changes)[text[-1]]


def test_the_manuals_judge_scores_a_step(tmp_path):
    with judge_service(once_all_arrive(4, marks())) as judge:
        rollouts, metrics = step(manuals_reward(tmp_path, judge.url))
    assert all("Be brief." in text for text in judge.asked)
    assert [r.advantage for r in rollouts] == pytest.approx([-0.3, 0.2, -0.05, 0.15])
    assert [r.sample for r in rollouts] == [0, 1, 2, 3]
    expected = {"reward": 1.3, "reward/outcome": 1, "reward/style": 0.3, "unscored_rate": 0}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("fault", ["hang", "500", "garbage", "maybe"])
def test_one_failed_call_leaves_its_rollout_out_of_the_group(tmp_path, fault, caplog):
    with judge_service(marks(D=fault)) as judge:
        rollouts, metrics = step(manuals_reward(tmp_path, judge.url, 2 if fault == "hang" else 60))
    assert [r.advantage for r in rollouts] == pytest.approx([-0.25, 0.25, 0, 0])
    assert (metrics["reward"], metrics["unscored_rate"]) == (1.25, 0.25)
    assert CAUSES[fault] in rollouts[3].unscored
    assert "1 of the step's 4 rollouts have no score" in caplog.text


def test_a_passing_fault_costs_no_score(tmp_path):
    with judge_service(lambda text: "5" if judge.asked.count(text) > 2 else "500") as judge:
        assert step(manuals_reward(tmp_path, judge.url))[1]["reward/style"] == 0.25


@pytest.mark.parametrize("fault", CAUSES)
def test_a_judge_that_is_down_stops_the_run(tmp_path, fault):
    message = rf"judge\.py:reward.*{CAUSES[fault]}.*4 of 4 responses have no score"
    with judge_service(lambda _: fault) as judge:
        reward = manuals_reward(tmp_path, judge.url, 0.1 if fault == "hang" else 60)
        if fault != "refused":
            with pytest.raises(UserError, match=message):
                step(reward)
            return
    with pytest.raises(UserError, match=message):
        step(reward)


def task_of(is_correct, **limits):
    return guard_task("mine", SimpleNamespace(trace=print, is_correct=is_correct), Reward(**limits))


def fails_on(bad):
    async def is_correct(response, problem):
        return {"A": True}.get(response, False) if response not in bad else 1 / 0

    return task_of(is_correct)


def test_a_missing_verdict_is_not_a_wrong_answer():
    rollouts, metrics = step(task=fails_on("CD"))
    assert [r.advantage for r in rollouts] == [0.5, -0.5, 0, 0]
    assert (metrics["accuracy"], metrics["unscored_rate"]) == (0.5, 0.5)
    with pytest.raises(UserError, match=r"is_correct.*3 of 4 responses"):
        step(task=fails_on("BCD"))


def test_an_evaluation_never_ends_with_a_verdict_missing():
    with pytest.raises(UserError, match=r"is_correct, on the response 'D'.*1 of 4 responses"):
        judge_replies(fails_on("D"), PROBLEMS, "ABCD")


def test_a_batch_checker_gets_batches_of_the_concurrency_and_then_single_replies():
    sizes = []

    def is_correct(responses, problems):
        sizes.append(len(responses))
        return [int(reply) == int(p.answer) for reply, p in zip(responses, problems, strict=True)]

    task = task_of(is_correct, concurrency=3)
    *verdicts, fault = try_judging(task, numbered(6), [*"0", "<think>", *"274x"])
    assert (verdicts, sizes) == ([True, False, True, False, True], [3, 2, 1, 1, 1])
    assert "ValueError" in fault
    assert checker_waits(task)


def self_train(task):
    def as_completed(questions, skip, **_):
        return ((n, response(conclusion="AB"[n % 2], text="A")) for n in range(len(questions)))

    reasoner = SimpleNamespace(inference=SimpleNamespace(threads=Threads()))
    reasoner.as_completed, reasoner.using = as_completed, lambda **_: reasoner
    settings = {"batch_size": 1, "progress": lambda *_: None, "concurrency": 8}
    return sample_traces(reasoner, task, numbered(13), SftStage(samples=2), range(13), **settings)


def test_self_training_judges_in_batches_and_counts_what_has_no_verdict():
    sizes = []

    def is_correct(responses, problems):
        sizes.append(len(responses))
        return [
            r == "A" and 1 / (p.answer != "12") for r, p in zip(responses, problems, strict=True)
        ]

    kept, dropped = self_train(task_of(is_correct))
    assert [example.problem.answer for example in kept] == [*map(str, range(12))]
    assert dropped == Counter({"with a wrong answer": 13, "that the checker failed on": 1})
    assert [size for size in sizes if size > 1] == [13, 8, 8, 10]
    with pytest.raises(UserError, match="13 of 13 responses have no score"):
        self_train(fails_on("AB"))
