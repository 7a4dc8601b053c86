from types import SimpleNamespace

import pytest

from forkwise.configs.schema import Reward
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Status
from forkwise.rewards.plan import with_plan_advantages


def rollout(latency, tokens, correct, status=Status.COMPLETE, unscored=""):
    response = SimpleNamespace(latency=latency, total_tokens=tokens, status=status)
    return Rollout(None, response, correct, unscored=unscored)


def advantages(*group, accuracy=0.5, **weights):
    return [r.plan_advantage for r in with_plan_advantages(group, Reward(**weights), accuracy)]


def test_a_group_of_wrong_answers_still_prefers_the_quicker_plan():
    found = advantages(rollout(60, 100, False), rollout(100, 100, False))
    assert found == pytest.approx([0.125, -0.125])


def test_a_batch_with_no_correct_answer_trades_nothing_for_speed():
    assert advantages(rollout(60, 100, False), rollout(100, 100, False), accuracy=0) == [0, 0]


@pytest.mark.parametrize("others_are_right", [False, True])
def test_skipping_work_gains_nothing(others_are_right):
    others = [rollout(100, 100, others_are_right)] * 2
    skipped, whole = (advantages(rollout(n, n, False), *others, token_weight=1) for n in (10, 100))
    assert skipped == pytest.approx(whole)


def test_a_quick_wrong_plan_never_beats_a_slow_correct_one():
    wrong, right = advantages(
        rollout(50, 115, False), rollout(100, 100, True), accuracy=0.9, latency_weight=3
    )
    assert wrong <= right


def test_a_broken_answer_is_the_worst_however_quick():
    broken = rollout(3, 3, False, Status.MALFORMED)
    found = advantages(broken, rollout(100, 100, False), rollout(150, 100, False))
    assert found[0] < found[2] < found[1]


def test_an_unscored_rollout_has_no_advantage_and_changes_no_other():
    group = rollout(60, 100, True), rollout(100, 100, False)
    lost = rollout(1, 1, None, unscored="the judge is down")
    assert advantages(*group, lost) == [*advantages(*group), 0]
    assert advantages(lost) == [0]
