"""The forms of a user's reward, TRL's among them."""

import asyncio
import json
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from forkwise.configs.schema import Reward
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.rewards import calls
from forkwise.rewards.own import own_reward
from forkwise.rewards.waiting import on_thread
from forkwise.tasks.plugins import load_reward
from tests.rewards.judges import numbered, rewards_of


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(calls, "PAUSES", (0, 0))


def own(*functions, weights=None):
    return own_reward(functions, Reward(), weights)


def one(response, problem, default):
    return default + int(problem.answer)


async def one_async(response, problem, default):
    return one(response, problem, default)


def of_trl(prompts, completions, completion_ids, answer, **kwargs):
    return np.array([1 + int(gold) for gold in answer])


async def ours(responses, problems, defaults):
    return [*map(one, responses, problems, defaults)]


def keywords(**kwargs):
    return [1 + int(gold) for gold in kwargs["solution"]]


@pytest.mark.parametrize("function", [one, one_async, of_trl, ours, keywords, partial(ours)])
def test_every_form_gives_the_same_rewards(function):
    rollouts = rewards_of(own(function), numbered(4))
    assert [(r.reward, r.reward_parts) for r in rollouts] == [(n + 1, {}) for n in range(4)]


def test_a_batch_gets_the_arguments_that_trl_gives(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "b?"}]
    rows = [
        {"prompt": "a?", "answer": "2+2 is 4\n#### 4", "testCases": [[1, 2.5]], "responses": 7},
        {"prompt": chat[1:], "answer": 5},
        {"prompt": chat, "answer": 6},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = {}

    def reward(completions, testCases, log_metric, **kwargs):
        given.update(kwargs, completions=completions, testCases=testCases)
        log_metric("count", len(completions))
        return [0] * 3

    rewards_of(loaded := own(reward), read_problems(tmp_path / "a.jsonl"), group=3)
    said = [{"role": "assistant", "content": "so 4"}]
    assert given["prompts"] == ["a?", chat[1:], chat]
    assert given["completions"] == ["so 4", said, said]
    assert given["completion_ids"] == [[0] * 10] * 3
    assert given["answer"] == [row["answer"] for row in rows]
    assert given["testCases"] == [[[1, 2.5]], None, None]
    assert given["responses"] == [7, None, None]
    assert loaded.logged == {"count": 3}


def test_trls_own_rewards_work_on_plain_rows():
    from trl import rewards

    functions = rewards.think_format_reward, rewards.get_soft_overlong_punishment(12, 4)
    (rollout,) = rewards_of(own(*functions), numbered(1), 1, text="<think>a</think>b")
    assert rollout.reward_parts == {
        "think_format_reward": 1,
        "soft_overlong_punishment_reward": -0.5,
    }


@pytest.mark.slow
def test_trls_accuracy_reward_works_by_name():
    reward = load_reward("trl.rewards:accuracy_reward")
    rollouts = rewards_of(reward, numbered(2), text=r"It is \boxed{1}.")
    assert [rollout.reward for rollout in rollouts] == [0, 1]


def test_parts_are_weighted_and_add_up():
    def styled(response, problem, default):
        return {"tone": 1, "form": None} if problem.answer == "0" else {"form": 3}

    def some(completions, answer):
        return [None if gold == "0" else 4 for gold in answer]

    first, second = rewards_of(own(styled, some, some, weights=[2, 0.5, 1]), numbered(2))
    assert (first.reward, first.reward_parts) == (2, {"styled/tone": 2})
    assert (second.reward, second.reward_parts) == (12, {"styled/form": 6, "some": 2, "some_3": 4})
    assert rewards_of(own(styled), numbered(2))[1].reward_parts == {"form": 3}


def test_async_functions_wait_together():
    barrier = asyncio.Barrier(2)

    async def meet(completions):
        await barrier.wait()
        return [1, 2]

    reward = own_reward([meet, meet], Reward(timeout=60))
    assert [rollout.reward for rollout in rewards_of(reward, numbered(2))] == [2, 4]


def test_a_reward_that_scores_nothing_stops_the_third_step():
    reward = own(lambda completions: [None, float("nan")])
    for _ in range(2):
        assert all("returned None" in r.unscored for r in rewards_of(reward, numbered(2)))
    with pytest.raises(UserError, match="No rollout of 3 steps has a score"):
        rewards_of(reward, numbered(2))


def test_a_batch_that_fails_costs_only_the_group_at_fault():
    rollouts = rewards_of(
        own(lambda completions, answer: [6 / int(a) for a in answer]), numbered(6)
    )
    assert [r.reward for r in rollouts[2:]] == [3, 2, 1.5, 1.2]
    assert ["ZeroDivisionError" in r.unscored for r in rollouts] == [True] * 2 + [False] * 4


@pytest.mark.parametrize("size", [2, 4, 6])
def test_each_group_goes_whole_to_one_rank(size):
    batches, barrier, board = [], threading.Barrier(size, timeout=60), [None] * size

    def reward(completions, answer):
        batches.append(answer)
        return [{f"part{int(gold) // 4}": int(gold)} for gold in answer]

    def on_rank(rank):
        def gather(value):
            board[rank] = value
            barrier.wait()
            return [*board]

        ranks = SimpleNamespace(rank=rank, size=size, gather=gather)
        return rewards_of(own(reward), numbered(12), 4, ranks)

    for future in [on_thread(on_rank, rank) for rank in range(size)]:
        assert [r.reward_parts for r in future.result()] == [
            {f"part{n // 4}": n} for n in range(12)
        ]
    assert sorted(int(gold) for batch in batches for gold in batch) == [*range(12)]
    assert all(int(batch[0]) % 4 == len(batch) % 4 == 0 for batch in batches)


def test_what_cannot_be_called_is_refused_before_any_step():
    problems = [Problem("q", "1", columns={"rubric": "short"})]
    with pytest.raises(UserError, match=r"takes 'rubrics'.*Did you mean 'rubric'"):
        own(lambda completions, rubrics: []).prepare(problems)
    with pytest.raises(UserError, match="must be a function"):
        own("owner/reward-model")
    with pytest.raises(UserError, match="one finite weight for each of 2"):
        own(one, one, weights=[1])
