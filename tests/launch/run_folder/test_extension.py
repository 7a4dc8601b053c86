"""Runs whose `steps` are raised, against runs that had as many from the start."""

import json
import shutil
from collections import Counter

import pytest
from safetensors.torch import load_file

from forkwise.errors import Paused
from forkwise.launch import pipeline
from forkwise.launch.run_folder import resume
from forkwise.rl import trainer
from tests.commands import call, read_rows, read_stages, stop_at
from tests.launch.folders import (
    RELEASED,
    assert_same_run,
    command,
    contents,
    copy,
    flip,
    states_of_a_kill,
)
from tests.launch.run_folder.test_reuse import WEIGHTS


@pytest.fixture(scope="module")
def steps(smoke, tmp_path_factory):
    """The command for some steps of GRPO, on a file, and with rewards that vary."""
    train = tmp_path_factory.mktemp("inputs") / "train.jsonl"
    train.write_text("\n".join((smoke / "traces/sft.jsonl").read_text().splitlines()[:14]))
    own = [f"model.name={smoke / 'model'}", f"task.train={train}", "stages.sft.learning_rate=1e-4"]
    reward = train.with_name("reward.py")
    reward.write_text("def f(response, problem, default): return sum(response.text.encode()) % 7")
    own += [
        f"reward.function={reward}:f",
        "stages.grpo={prompts: 1, rollouts: 2}",
        "eval.problems=1",
    ]
    return lambda folder, count, *more: command(folder, *own, f"stages.grpo.steps={count}", *more)


@pytest.fixture(scope="module")
def runs(steps, tmp_path_factory):
    folders = {count: tmp_path_factory.mktemp("runs") / "run" for count in (2, 4)}
    assert [call(*steps(folder, count)) for count, folder in folders.items()] == [0, 0]
    return folders


@pytest.fixture
def short(runs, tmp_path):
    return copy(runs[2], tmp_path / "run")


@pytest.fixture
def validation(tmp_path):
    (path := tmp_path / "validation.jsonl").write_text('{"question": "Sum A 2^2", "answer": "4"}')
    return path


def distance(*models):
    first, second = (load_file(model / WEIGHTS) for model in models)
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def test_two_raises_equal_one_longer_run_and_keep_each_result(steps, runs, short, forkwise):
    assert forkwise("export", short).code == 0
    result = forkwise(*steps(short, 3))
    assert "goes on from step 2 to 3, from its checkpoint" in result.err
    assert str(short / "stages/grpo-at-2-merged") in result.err
    assert "until the run is exported again" in result.err
    third = contents(short / "model")
    config = short / "config.yaml"  # edited, so that it no longer tells what has been trained
    config.write_text("steps: 4".join(config.read_text().rsplit("steps: 3", 1)))
    assert forkwise("run", config).code == 0
    assert_same_run(short, runs[4])
    assert contents(short / "stages/grpo-at-3-merged/model") == third
    for name, entry in zip(("", "-merged"), read_stages(runs[2])[2:], strict=True):
        kept = contents(short / f"stages/grpo-at-2{name}")
        assert json.loads(kept.pop("summary.json"))["eval"] == entry["eval"]
        assert kept.items() <= contents(runs[2] / f"stages/grpo{name}").items()
        assert {"rollouts.jsonl", f"model/{WEIGHTS}"} <= kept.keys()
    assert "is finished" in forkwise(*steps(short, 4)).err
    assert forkwise("export", short).code == 0
    assert (
        distance(short / "export", runs[4] / "model")
        == 0
        < distance(runs[2] / "model", short / "model")
    )


@pytest.mark.slow
def test_a_branch_goes_on_from_the_checkpoint_that_it_has_copied(steps, runs, tmp_path):
    assert [call(*steps(tmp_path, count, f"run.reuse={runs[2]}")) for count in (2, 4)] == [0, 0]
    assert_same_run(tmp_path, runs[4])


def test_an_unfinished_stage_is_raised_too(steps, runs, tmp_path, monkeypatch):
    stop_at(monkeypatch, tmp_path, "grpo", 1)
    assert [call(*steps(tmp_path, count)) for count in (3, 4)] == [75, 0]
    assert_same_run(tmp_path, runs[4])
    assert not [*tmp_path.glob("stages/*-at-*")]


def interrupted(monkeypatch, arguments):
    """Give a command that ends just as its stage would begin to train."""

    def interrupt(*_):
        raise Paused

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "run_training", interrupt)
        assert call(*arguments) == 75


def test_a_mistaken_raise_is_put_back(steps, runs, short, monkeypatch):
    interrupted(monkeypatch, steps(short, 400))
    assert call(*steps(short, 2)) == 0
    assert_same_run(short, runs[2])


@pytest.mark.slow
def test_a_raise_is_lowered_as_far_as_its_checkpoint(steps, runs, short, forkwise, monkeypatch):
    stop_at(monkeypatch, short, "grpo", 3)
    assert call(*steps(short, 400)) == 75
    refusal = forkwise(*steps(short, 2)).err
    assert "too far for fewer than 4" in refusal
    assert f"is in {short / 'stages/grpo-at-2-merged'}" in refusal
    assert call(*steps(short, 4)) == 0
    assert_same_run(short, runs[4])


@pytest.mark.slow
def test_a_mistaken_raise_of_release_0_1_is_put_back(tmp_path, monkeypatch):
    run = copy(RELEASED / "finished", tmp_path / "run")
    released = ["run", "smoke", f"run.dir={run}", "wandb.mode=disabled"]
    interrupted(monkeypatch, [*released, "stages.grpo.steps=30"])
    assert call(*released) == 0
    assert distance(run / "stages/grpo/model", RELEASED / "finished/stages/grpo/model") == 0
    assert [s["data"] for s in read_stages(run) if "data" in s] == [
        s["data"] for s in read_stages(RELEASED / "finished") if "data" in s
    ]


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("stages.grpo.steps=1", "stages.grpo.steps is 2 in {}, and can only be raised"),
        ("stages.sft.steps=4", "cannot be raised, as a later stage has begun"),
        ("stages.grpo.kl=1", "other settings: stages.grpo.kl"),
        ("eval.top_k=3", "other settings: eval.top_k"),
    ],
)
def test_other_changes_are_refused(steps, short, forkwise, setting, said):
    before = contents(short)
    result = forkwise(*steps(short, 3, setting))
    assert (result.code, said.format(short) in result.err) == (2, True)
    assert contents(short) == before


@pytest.mark.slow
def test_settings_that_change_no_weight_may_change_with_a_raise(steps, runs, short, validation):
    settings = ["stages.grpo.eval_every=1", f"task.validation={validation}", "run.samples_mb=1"]
    assert call(*steps(short, 4, *settings, "reward.timeout=5", "reward.concurrency=2")) == 0
    assert distance(short / "model", runs[4] / "model") == 0


@pytest.mark.slow
def test_a_kill_at_any_point_of_a_raise_is_no_damage(steps, runs, short, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        states = states_of_a_kill(patch, short, (resume, "raise_steps"), tmp_path)
        assert call(*steps(short, 4)) == 0
    assert len(states) > 1
    for number, folder in enumerate(states):
        for count in [2, 4] if number % 2 else [4]:  # the user may think better of it
            assert call(*steps(folder, count)) == 0, folder
        assert_same_run(folder, runs[4])
        assert contents(folder / "stages/grpo-at-2-merged/model") == contents(runs[2] / "model")


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "lora.rank=2",
        "run.keep_models=1",
        "run.keep_models=2",
        "stages.grpo={keep_best: true, eval_every: 1}",
    ],
)
def test_with_no_checkpoint_a_stage_goes_on_from_its_model(
    steps, validation, tmp_path, forkwise, monkeypatch, setting
):
    run, settings = tmp_path / "run", [setting, f"task.validation={validation}"]
    assert call(*steps(run, 2, *settings, "stages.grpo.learning_rate=1e-3")) == 0
    settings.append("stages.grpo.learning_rate=1e-3")
    assert (run / "stages/grpo/checkpoints").exists() == ("keep_models" not in setting)
    shutil.rmtree(run / "stages/grpo/checkpoints", ignore_errors=True)
    earlier, other = copy(run / "model", tmp_path / "earlier"), copy(run, tmp_path / "other")
    result = forkwise(*steps(run, 4, *settings))
    assert (result.code, "with a fresh optimizer" in result.err) == (0, True), result.err
    rows = [
        row for row in read_rows(run / "metrics.jsonl") if row["stage"] == "grpo" and row["step"]
    ]
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    # The KL is still to the stage's first weights, where a second model holds them.
    assert (rows[2]["kl"] > 1e-7) == ("best" in setting)
    assert contents(run / "stages/grpo-at-2-merged/model") == contents(earlier)
    if "keep_models" in setting:  # or the first steps would stay in the model unmerged
        (segment,) = json.loads((run / "summary.json").read_text())["raised"]["grpo"]
        assert segment["restart"] == "stages/grpo-at-2-merged/model"
    if "lora" in setting:  # its later checkpoints hold adapters of that model
        assert [call(*steps(other, count, *settings)) for count in (3, 4)] == [0, 0]
    else:
        stop_at(monkeypatch, other, "grpo", 3)
        assert [call(*steps(other, 4, *settings)) for _ in range(2)] == [75, 0]
    assert distance(other / "model", run / "model") == 0


def test_a_damaged_last_checkpoint_is_named(steps, short, forkwise):
    flip(short / "stages/grpo/checkpoints/2/model.norm.weight.safetensors")
    assert "Delete it, and grpo goes on from its model" in forkwise(*steps(short, 3)).err


def test_a_run_of_release_0_1_goes_on_even_without_its_metrics(tmp_path, forkwise):
    run = copy(RELEASED / "finished", tmp_path / "run")
    (run / "metrics.jsonl").unlink()
    settings = [f"run.dir={run}", "wandb.mode=disabled", "stages.grpo.steps=4"]
    result = forkwise("run", "smoke", *settings)
    assert (result.code, "with a fresh optimizer" in result.err) == (0, True), result.err
    assert [row["step"] for row in read_rows(run / "metrics.jsonl")] == [4]
    assert contents(run / "stages/grpo-at-3-merged/model") == contents(RELEASED / "finished/model")
    # One step of Adam moves a weight by the rate at most.
    moved = distance(run / "stages/grpo/model", RELEASED / "finished/stages/grpo/model")
    assert 0 < moved < 1.01e-4
    assert contents(run / "model") == contents(run / "stages/grpo-merged/model")


@pytest.mark.parametrize(
    "stage",
    ["{kind: grpo, prompts: 3, rollouts: 2}", "{kind: sft, batch_size: 3, tasks: [a, b]}"],
)
@pytest.mark.slow
def test_generated_problems_go_on_with_unseen_ones(tmp_path, monkeypatch, stage):
    recipe, trained, order = tmp_path / "recipe.yaml", [], trainer.step_indices
    tasks = "tasks: {a: {name: powers}, b: {name: powers, options: {terms: [2, 2]}}}\n"
    recipe.write_text(
        "model: {scratch: {layers: 1, width: 8, heads: 2, mlp: 8}}\nwandb: {mode: disabled}\n"
        f"threads: {{max_tokens: {8 if 'grpo' in stage else 200}}}\neval: {{problems: 1}}\n"
        f"stages: {{only: {stage}}}\n" + tasks * ("tasks" in stage)
    )

    def noting(spec):
        rows = [p.question for p in spec.problems] or [(t.prompt, t.root) for t in spec.traces]
        batches = [[str(rows[index]) for index in batch] for batch in order(spec)]
        trained.append((batches, Counter(map(str, rows))))
        return order(spec)

    monkeypatch.setattr(trainer, "step_indices", noting)
    for count in (2, 4, 6):
        assert call("run", recipe, f"run.dir={tmp_path / 'run'}", f"stages.only.steps={count}") == 0
    (first, _), (second, _), (third, everything) = trained
    assert (third[:2], third[:4]) == (first, second)
    assert Counter(row for batch in third for row in batch) == everything
    assert everything.total() == 18
