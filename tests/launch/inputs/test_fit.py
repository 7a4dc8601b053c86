"""The budget of tokens for a whole tree, in SFT."""

from pathlib import Path

import pytest

from forkwise.configs import schema
from forkwise.configs.load import read_stored_config
from tests.commands import read_stages, stop_at
from tests.launch.inputs.conftest import row

RUN, FOLDER = ("run", "recipe.yaml"), Path("run")
LARGE = row("large", "z" * 100)
SIZE = 4 + 6 + 2 * 106 + 6 + 6  # an empty think block, the block, two threads, the join, the reply


@pytest.fixture(autouse=True)
def small_default(monkeypatch):
    monkeypatch.setattr(schema, "_MIN_TOKEN_BUDGET", 100)


def budget():
    return read_stored_config(FOLDER / "config.yaml").threads.max_total_tokens


@pytest.mark.parametrize("settings", [[], ["threads.max_total_tokens=null"]])
def test_left_unset_it_rises_to_hold_every_trace(write, forkwise, settings):
    assert (forkwise("synth", "recipe.yaml", *settings).code, budget()) == (0, None)
    write([*map(row, range(8)), LARGE])
    said = forkwise("synth", "recipe.yaml", *settings).err
    assert f"max_total_tokens={budget()}, since the largest trace has {SIZE} tokens" in said
    assert SIZE < budget() < 1.3 * SIZE


@pytest.mark.parametrize(("limit", "kept"), [(SIZE, 9), (SIZE - 1, 8)])
def test_once_set_it_leaves_larger_traces_out(write, forkwise, limit, kept):
    write([*map(row, range(8)), LARGE])
    said = forkwise(*RUN, f"threads.max_total_tokens={limit}").err
    assert (f"line 9: dropped 1 past threads.max_total_tokens={limit}" in said) == (kept == 8)
    assert read_stages(FOLDER)[0]["traces"]["kept"] == kept


@pytest.mark.parametrize("settings", [[], ["task={name: powers, train: null, test: null}"]])
def test_one_that_most_traces_are_past_is_refused(write, forkwise, settings):
    result = forkwise(*RUN, "threads={max_tokens: 10, max_total_tokens: 10}", *settings)
    assert (result.code, "past threads.max_total_tokens=10. Set it to" in result.err) == (2, True)
    assert not FOLDER.exists()


def test_a_run_that_began_with_no_budget_keeps_its_traces(write, forkwise, monkeypatch):
    write([*map(row, range(8)), LARGE])
    later = "stages.later={kind: sft, steps: 1, batch_size: 2}"
    with monkeypatch.context() as patch:
        patch.setattr(schema, "_MIN_TOKEN_BUDGET", 10**6)
        stop_at(patch, FOLDER, "sft", 1)
        assert forkwise(*RUN, later).code == 75
    assert "stages.later: 1 of 9 traces have over 100 tokens" in forkwise(*RUN, later).err
    assert [stage["traces"]["kept"] for stage in read_stages(FOLDER)[::2]] == [9, 9]
    assert budget() is None
