"""Which rows of a long file are scored."""

import json

import pytest

from forkwise.configs.load import load_config
from forkwise.launch.inputs.sources import check_inputs

AUTO = ["merge.step=auto", "merge.auto.problems=20"]


@pytest.fixture
def held_out(tmp_path):
    def sets(count, *settings):
        """A task's test file, a retention set and a text, each of `count` numbers in order."""
        for name in ("train", "test", "kept"):
            rows = ({"question": f"{name} {n}?", "answer": n} for n in range(count))
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (tmp_path / "text.txt").write_text("\n\n".join(map(str, range(count))))
        files = [
            *(f"task.{part}={tmp_path / part}.jsonl" for part in ("train", "test")),
            f"retention.kept.problems={tmp_path / 'kept.jsonl'}",
            f"retention.text.text={tmp_path / 'text.txt'}",
        ]
        return check_inputs(load_config("smoke", [*files, "eval.problems=64", *settings]))[1]

    return sets


def numbers(items):
    return [int(item if isinstance(item, str) else item.answer) for item in items]


@pytest.mark.parametrize("label", ["powers", "kept", "text"])
def test_a_subset_is_a_seeded_sample_of_the_whole_file(held_out, label):
    first, again, other = (held_out(500, f"seed={seed}", *AUTO)[label] for seed in (0, 0, 1))
    assert len(set(numbers(first.test))) == 64
    assert {n // 100 for n in numbers(first.test)} == {0, 1, 2, 3, 4}
    assert max(numbers(first.validation)) > 350
    assert set(first.test).isdisjoint(first.validation)
    assert first.test == again.test != other.test
    assert first.validation == again.validation != other.validation
    assert first.test == held_out(500)[label].test


@pytest.mark.parametrize("label", ["kept", "text"])
def test_a_retention_set_is_scored_whole_unless_it_must_choose_a_step(held_out, label):
    assert numbers(held_out(30)[label].test) == [*range(30)]
    for count, sizes in {30: (15, 15), 70: (50, 20)}.items():
        parts = held_out(count, *AUTO)[label]
        assert (len(parts.test), len(parts.validation), parts.available) == (*sizes, count)
        assert sorted(numbers([*parts.test, *parts.validation])) == [*range(count)]


def test_first_takes_the_first_rows_and_every_other_one_of_a_retention_set(held_out):
    found = held_out(500, "eval.subset=first", *AUTO)
    assert numbers(found["powers"].test) == [*range(64)]
    for label in ("kept", "text"):
        assert numbers(found[label].test) == [*range(1, 128, 2)]
        assert numbers(found[label].validation) == [*range(0, 40, 2)]
    assert numbers(held_out(30, "eval.subset=first")["kept"].test) == [*range(1, 30, 2)]
