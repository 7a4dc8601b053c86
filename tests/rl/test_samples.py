import json
from itertools import pairwise
from random import Random

import pytest

from forkwise.configs.schema import Latency, Threads
from forkwise.data.problems import Problem
from forkwise.data.response import build_response
from forkwise.data.rollout import Rollout
from forkwise.data.text import parse
from forkwise.data.trace import Trace
from forkwise.rl.samples import SampleStore
from tests.support import vocabulary

WORDS = vocabulary()


def group(length=5, size=2):
    response = build_response("q", Trace((0,), parse("x" * length, WORDS)), WORDS, Latency())
    return [
        Rollout(Problem("q", "3"), response, True, n, 1.5, -0.5, {"a": 1.5}) for n in range(size)
    ]


def steps_in(folder, split):
    return sorted(int(path.stem.partition("-")[2]) for path in folder.glob(f"{split}-*.jsonl"))


def test_a_stored_rollout_keeps_its_reward_its_parts_and_its_advantage(tmp_path):
    SampleStore(tmp_path, 10**6).add("train", 7, [group()])
    rows = [*map(json.loads, (tmp_path / "train-7.jsonl").read_text().splitlines())]
    read = [Rollout.from_json(row, Threads()) for row in rows]
    assert [(row["format_version"], row["step"]) for row in rows] == [(1, 7)] * 2
    assert [(r.sample, r.reward, r.advantage, r.reward_parts) for r in read] == [
        (n, 1.5, -0.5, {"a": 1.5}) for n in (0, 1)
    ]


def test_the_files_stay_within_the_bound_and_span_the_stage_across_resumes(tmp_path):
    rng, bound = Random(0), 60_000
    for step in range(1, 201):
        if step % 50 == 1:
            (store := SampleStore(tmp_path, bound)).rewind(step - 1)
        store.add("train", step, [group(rng.randrange(1, 80)) for _ in range(5)])
        if step % 10 == 0:
            store.add("validation", step, [group(size=1)] * 3)
        assert sum(path.stat().st_size for path in tmp_path.glob("[!.]*")) <= bound
    steps = steps_in(tmp_path, "train")
    assert (steps[0], steps[-1]) == (1, 200)
    assert max(b - a for a, b in pairwise(steps)) < 3 * 200 / len(steps)
    assert len(steps_in(tmp_path, "validation")) > 10
    assert all(path.read_text().count("\n") % 2 == 0 for path in tmp_path.glob("train-*"))


@pytest.mark.parametrize(("bound", "length"), [(0, 1), (10_000, 2000)])
def test_nothing_is_stored_that_cannot_fit(tmp_path, bound, length):
    SampleStore(tmp_path / "samples", bound).add("train", 1, [group(length)])
    assert not (tmp_path / "samples").exists()


def test_a_resume_removes_the_later_steps_and_no_file_of_the_users(tmp_path):
    store = SampleStore(tmp_path, 10**6)
    for step in range(1, 5):
        store.add("train", step, [group()])
    for name in ("train-4.jsonl", "train-9.jsonl"):
        (tmp_path / name).write_text("my notes")
    (store := SampleStore(tmp_path, 10**6)).rewind(2)
    store.add("train", 4, [group()])
    assert steps_in(tmp_path, "train") == [1, 2, 4, 9]
    assert (tmp_path / "train-4.jsonl").read_text() == "my notes"
