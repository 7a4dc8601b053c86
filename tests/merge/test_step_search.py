from random import Random

import pytest

from forkwise.merge.step_search import choose_step

STEPS = [0.2, 0.4, 0.6, 0.8, 1.0]


@pytest.mark.parametrize("seed", range(50))
def test_the_choice_is_that_of_brute_force(seed):
    rng = Random(seed)
    retained = rng.sample(range(100), len(STEPS))  # a point apart, so that none tie
    table = {
        step: {"text": kept / 100, "loss": rng.random(), "accuracy": rng.random()}
        for step, kept in zip(STEPS, retained, strict=True)
    }
    floors = {"loss": 0.4, "accuracy": 0.6}
    choice = choose_step(STEPS, lambda step, name: table[step][name], ["text"], floors)

    fit = [s for s in STEPS if all(table[s][name] >= floor for name, floor in floors.items())]
    if fit:
        assert (choice.step, choice.missed) == (max(fit, key=lambda s: table[s]["text"]), None)
    elif half := [step for step in STEPS if table[step]["loss"] >= 0.4]:
        best = max(half, key=lambda step: table[step]["accuracy"])
        assert (choice.step, choice.missed) == (best, "accuracy")
    else:
        assert (choice.step, choice.missed) == (max(STEPS, key=lambda s: table[s]["loss"]), "loss")


def test_dear_measures_are_taken_only_where_they_decide():
    asked = []

    def scorer(step, name):
        asked.append((step, name))
        return -step if name == "text" else step

    assert choose_step(STEPS, scorer, ["text"], {"loss": 0.4, "accuracy": 0.6}).step == 0.6
    assert [step for step, name in asked if name == "accuracy"] == [0.4, 0.6]


def test_a_stage_that_forgets_nothing_is_merged_whole():
    steps = [*STEPS, 1.4]
    assert choose_step(steps, lambda step, _: -step / 1000, ["text"], {}).step == 1
