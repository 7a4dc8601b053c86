import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkwise.configs.schema import Reward
from forkwise.rewards.reward import group_advantages, group_rewards
from tests.rollouts import rollout


def judged(correct, latency, tokens):
    return rollout(correct=correct, latency=latency, total_tokens=tokens)


LENGTHS = st.integers(1, 5000)
GROUPS = st.lists(st.builds(judged, st.booleans(), LENGTHS, LENGTHS), min_size=2, max_size=8)
WEIGHTS = st.builds(Reward, st.floats(0, 10), st.floats(0, 10))


def test_costs_are_relative_to_the_correct_rollouts_only():
    group = [judged(True, 30, 100), judged(True, 50, 60), judged(False, 1, 1)]
    assert group_rewards(group, Reward(1.0, 0.4)) == pytest.approx([1.15, 0.85, 0])


@given(GROUPS, WEIGHTS)
def test_a_correct_answer_always_beats_a_wrong_one(group, weights):
    for outcome, reward in zip(group, group_rewards(group, weights), strict=True):
        assert 0.099 < reward < 1.901 if outcome.correct else reward == 0


@given(GROUPS, WEIGHTS, st.integers(1, 100))
def test_padding_a_thread_never_pays(group, weights, extra):
    first = group[0]
    padded = [
        judged(first.correct, first.response.latency, first.response.total_tokens + extra),
        *group[1:],
    ]
    assert group_rewards(padded, weights)[0] <= group_rewards(group, weights)[0] + 1e-12


def test_equal_rewards_give_exact_zeros():
    for reward in (0.35, 0.1, 1 / 3):
        for size in (3, 7, 8):
            assert group_advantages([reward] * size) == [0.0] * size


def test_half_the_latency_weight_gives_half_the_advantage():
    group = [judged(True, latency, 50) for latency in (30, 40, 50)]
    full, half = (group_advantages(group_rewards(group, Reward(w))) for w in (1.0, 0.5))
    assert full == pytest.approx([0.25, 0, -0.25])
    assert half == pytest.approx([0.125, 0, -0.125])


def test_giving_up_early_gains_nothing():
    group = [judged(False, 1, 1), judged(False, 500, 500)]
    assert group_advantages(group_rewards(group, Reward())) == [0, 0]
