"""Runs that take stages from another with `run.reuse`, against runs that train them all."""

import json
import re
import shutil

import pytest

from forkwise import UserError
from forkwise.configs.load import RECIPES, given_keys, load_config
from forkwise.launch import pipeline
from forkwise.launch.inputs import gather
from forkwise.launch.inputs.gather import gather_inputs
from forkwise.launch.inputs.inherit import inherit_from_run
from forkwise.launch.inputs.tokens import RunTokens
from forkwise.launch.run_folder.dependencies import differing, stage_settings
from tests.commands import call, read_stages, stop_at
from tests.launch.folders import (
    RELEASED,
    assert_same_run,
    command,
    contents,
    copy,
    flip,
    state,
    states_of_a_kill,
)
from tests.launch.run_folder.test_space import free_space
from tests.tasks.synthesis.mock_teacher import TeacherServer

KL, WEIGHTS = "stages.grpo.kl=0.5", "model.safetensors"
GRPO = "stages.grpo={steps: 2, prompts: 1, rollouts: 2}"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reuse") / "first"
    assert call(*command(folder, GRPO)) == 0
    return folder


@pytest.fixture
def source(original, tmp_path):
    return copy(original, tmp_path / "first")


def branch(source, *settings, name="second"):
    return command(source.with_name(name), GRPO, f"run.reuse={source}", *settings)


def reused(folder):
    return [stage["name"] for stage in read_stages(folder) if "reused" in stage]


def untouched(folder):
    return state(folder), {path: path.lstat().st_ctime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("setting", "count", "said"),
    [
        (KL, 2, "grpo differs in stages.grpo.kl"),
        ("latency.spawn_cost=3", 2, "do not apply: sft, sft-merged."),
        pytest.param("merge.step=0.5", 1, "sft-merged differs in merge", marks=pytest.mark.slow),
        pytest.param("eval.problems=3", 4, "do not apply: sft, sft-m", marks=pytest.mark.slow),
        pytest.param("retention.prose.text=prose", 4, "grpo-merged.", marks=pytest.mark.slow),
    ],
)
def test_a_branch_equals_a_run_from_the_start(source, forkwise, setting, count, said):
    before, second, whole = untouched(source), source.with_name("second"), source.with_name("whole")
    result = forkwise(*branch(source, setting))
    assert (result.code, said in result.err) == (0, True), result.err
    assert ("Scored again" in result.err) == ("do not apply" in said)
    assert untouched(source) == before
    assert len(reused(second)) == count
    assert str(source) not in (second / "summary.json").read_text()
    assert (second / "stages/sft/model" / WEIGHTS).stat().st_nlink == 1 + (count > 1)
    assert call(*command(whole, GRPO, setting)) == 0
    assert_same_run(second, whole)


@pytest.mark.parametrize(
    ("setting", "stages"),
    [
        ("seed=1 lora.rank=2 engine.dtype=float32 threads.join=full template.x=1", "sft self grpo"),
        ("task.options.x=1 threads.context=isolated", "sft self grpo"),
        ("latency.workers=2 threads.max_tokens=9 threads.max_width=2", "self grpo"),
        ("reward.token_weight=1 reward.function=a.py:b stages.grpo.updates=2", "grpo"),
        ("stages.grpo.eval_every=2 run.samples_mb=1 reward.timeout=1 reward.concurrency=1", ""),
        ("eval.samples=2 eval.top_k=5 sharding.zero=3 lora.alpha=1 benchmarks.a.task=powers", ""),
    ],
)
def test_each_stage_depends_on_its_own_settings(setting, stages):
    common = ["model.name=a", "stages.self={kind: sft, traces: self}"]
    before = load_config("smoke", common)
    for each in setting.split():
        now = load_config("smoke", [*common, each])
        settings = ((n, stage_settings(before, n), stage_settings(now, n)) for n in now.stages)
        assert {name for name, *pair in settings if differing(*pair)} == {*stages.split()}, each


def test_the_best_step_depends_on_how_validation_samples():
    best = "stages.sft={eval_every: 2, keep_best: true}"
    for setting in ("eval.top_k=5", "stages.sft.eval_every=3", "latency.workers=1"):
        configs = (load_config("smoke", [best, *more]) for more in ([], [setting]))
        assert differing(*(stage_settings(c, "sft") for c in configs)) == [setting.split("=")[0]]


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("seed=1", "sft differs in seed"),
        ("stages.sft.learning_rate=1", "sft differs in stages.sft.learning_rate"),
        ("threads.max_width=1", "the training problems, perhaps through threads.max_width"),
        ("threads.max_total_tokens=60", "the traces that fit"),
        (
            "stages.more={{kind: sft, steps: 1, tasks: [a]}} tasks.a.name=search",
            "its tokenizer, wh",
        ),
        ("run.reuse=absent", "absent is not a run folder"),
        ("run.dir={source}/inside", "choose a run.dir outside it"),
    ],
)
def test_a_run_that_can_reuse_nothing_is_refused(source, forkwise, setting, said):
    before = untouched(source)
    result = forkwise(*branch(source, *re.split(r" (?=tasks\.)", setting.format(source=source))))
    assert (result.code, said in result.err) == (2, True), result.err
    assert not source.with_name("second").exists()
    assert untouched(source) == before


@pytest.mark.slow
def test_a_damaged_stage_is_not_reused(source, forkwise):
    flip(source / "stages/grpo/model" / WEIGHTS)
    assert "not reused, since" in forkwise(*branch(source)).err
    assert reused(source.with_name("second")) == ["sft", "sft-merged"]
    flip(source / "stages/sft/model" / WEIGHTS)
    assert f"{WEIGHTS} has changed" in forkwise(*branch(source, name="third")).err


def test_a_branch_checks_no_data_again_unless_it_would_find_other_limits(
    original, tmp_path, monkeypatch
):
    shutil.copy(original / "traces/sft.jsonl", train := tmp_path / "train.jsonl")
    (recipe := tmp_path / "recipe.yaml").write_text(
        (RECIPES / "smoke.yaml").read_text().replace("max_width: 4, max_tokens: 48", "")
    )
    rows = [json.loads(line) for line in train.read_text().splitlines()]
    train.write_text("\n".join(json.dumps(r | {"text": "1 " * 520 + r["text"]}) for r in rows))
    own = [
        f"task.train={train}",
        "model.scratch.context=1024",
        "stages.sft={steps: 1, batch_size: 1}",
    ]

    def gathered(*settings):
        given = [f"run.dir={tmp_path / 'second'}", *own, *settings]
        config = load_config(str(recipe), given)
        unset = inherit_from_run(config, given_keys(str(recipe), given))
        return config, gather_inputs(config, {}, unset, training=True)

    stop_at(monkeypatch, source := tmp_path / "first", "sft", 1)
    assert call("run", recipe, f"run.dir={source}", *own, "wandb.mode=disabled") == 75
    reuse, (alone, expected) = f"run.reuse={source}", gathered(KL)
    assert alone.threads.max_tokens > 512
    assert not gathered(reuse, "threads.max_tokens=1000")[1].is_borrowed
    with monkeypatch.context() as patch:
        patch.setattr(gather, "check_inputs", None)
        patch.setattr(RunTokens, "_tokenize", None)
        config, inputs = gathered(reuse, KL, "stages.grpo.steps=9")
    assert (config.threads, inputs.digests) == (alone.threads, expected.digests)
    train.write_text(train.read_text().partition("\n")[2])
    with pytest.raises(UserError, match="the training problems"):
        gathered(reuse, KL)


@pytest.mark.slow
def test_files_count_by_their_content_and_not_by_their_path(original, tmp_path, forkwise):
    base = copy(original / "model", tmp_path / "base")
    shutil.copy(original / "traces/sft.jsonl", train := tmp_path / "train.jsonl")
    (reward := tmp_path / "reward.py").write_text("def f(response, problem, default): return 1")
    own = [f"model.name={base}", f"task.train={train}", f"reward.function={reward}:f"]
    source = tmp_path / "first"
    assert call(*command(source, GRPO, *own)) == 0

    reward.write_text("def f(response, problem, default): return default")
    moved = [f"model.name={copy(base, tmp_path / 'b')}", f"task.train={shutil.copy(train, base)}"]
    assert "grpo differs in the code of" in forkwise(*branch(source, *own, *moved)).err
    assert reused(tmp_path / "second") == ["sft", "sft-merged"]

    train.write_text(train.read_text().replace('"question"', '"rubric": "brief", "question"'))
    config = load_config("smoke", branch(source, *own, name="third")[2:])
    reward.write_text("def f(response, problem, default): return 1")
    assert gather_inputs(config, {}).reuse.reason == "grpo differs in the training problems"

    edits = {
        train: (lambda text: text.partition(b"\n")[2], "sft differs in the training problems"),
        base / WEIGHTS: (lambda data: data[:-4] + bytes(4), "differs in its weights"),
        base / "chat_template.jinja": (lambda text: b"A" + text, "its tokenizer or template"),
        base / "config.json": (lambda text: text.replace(b"100.0", b"99.0"), "its config (rope"),
    }
    for path, (change, said) in edits.items():
        path.write_bytes(change(before := path.read_bytes()))
        assert said in forkwise(*branch(source, *own, name="third")).err
        path.write_bytes(before)


def test_a_source_may_be_running_and_the_branch_resumes_without_it(
    original, tmp_path, forkwise, monkeypatch
):
    source, second = tmp_path / "first", tmp_path / "second"
    with monkeypatch.context() as patch:
        stop_at(patch, source, "grpo", 1)
        assert call(*command(source, GRPO)) == 75
    with (source / "metrics.jsonl").open("a") as file:
        file.write('{"format_version": 1, "sta')
    stop_at(monkeypatch, second, "grpo", 1)
    with pipeline.RunFolder(source).locked():
        result = forkwise(*branch(source))
    assert (result.code, "grpo has not finished there" in result.err) == (75, True)
    shutil.rmtree(source)
    assert forkwise(*branch(source)).code == 0
    assert_same_run(second, original)


@pytest.mark.slow
def test_a_kill_in_mid_copy_is_no_damage(source, original, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        states = states_of_a_kill(patch, tmp_path / "second", (pipeline, "take_stages"), tmp_path)
        assert call(*branch(source)) == 0
    assert len(states) > 2
    for number, folder in enumerate(states):
        alone = ["run.reuse=null"] * (number % 3 == 2)
        assert call(*branch(source, *alone, name=folder.name)) == 0, folder
        assert_same_run(folder, original)


@pytest.mark.slow
def test_a_pruned_source_gives_what_it_still_has(source, original, forkwise):
    assert call(*command(source, GRPO, "run.keep_models=3")) == 0
    assert call(*branch(source)) == 0  # the merge has the weights of the stage that is gone
    assert_same_run(source.with_name("second"), original)
    assert call(*command(source, GRPO, "run.keep_models=1")) == 0
    assert "run.keep_models has removed" in forkwise(*branch(source, KL, name="third")).err
    assert call(*branch(source, name="third")) == 0
    assert contents(source.with_name("third") / "model") == contents(original / "model")


def test_a_folder_of_release_0_1_is_reused_and_not_adopted(tmp_path, forkwise):
    before = untouched(source := copy(RELEASED / "finished", tmp_path / "old"))
    settings = [f"run.dir={tmp_path / 'new'}", f"run.reuse={source}", "wandb.mode=disabled", KL]
    result = forkwise("run", "smoke", *settings)
    assert (result.code, "Scored again" in result.err) == (0, False), result.err
    assert reused(tmp_path / "new") == ["sft"]  # that release's merge stored no moments
    assert untouched(source) == before


@pytest.mark.slow
def test_a_reused_stage_asks_its_teacher_nothing(original, tmp_path, forkwise):
    rows = [json.loads(line) for line in (original / "traces/sft.jsonl").read_text().splitlines()]
    lines = [json.dumps(row | {"text": f"One.\nTwo.\nIt is {row['answer']}"}) for row in rows]
    (train := tmp_path / "train.jsonl").write_text("\n".join(lines))
    with TeacherServer() as server:
        taught = ["stages.sft.traces=teacher", f"teacher.url={server.url}", "teacher.model=any"]
        taught += [f"task.train={train}", GRPO, "teacher.max_change=1"]
        source = tmp_path / "first"
        for name, settings in {"first": [], "whole": [KL]}.items():
            cache = f"teacher.cache={tmp_path / 'cache'}"
            assert call(*command(tmp_path / name, *taught, cache, *settings)) == 0
        taught.append(f"teacher.cache={tmp_path / 'empty'}")
        asked = len(server.calls)
        assert call(*branch(source, *taught, KL)) == 0
        assert_same_run(tmp_path / "second", tmp_path / "whole")
        other = branch(source, *taught, name="third")
        assert "differs in teacher.model" in forkwise(*other, "teacher.model=other").err
        train.write_text("\n".join(lines).replace("Two.", "Three."))
        assert "the problems that the teacher was given" in forkwise(*other).err
        assert len(server.calls) == asked > 0


@pytest.mark.slow
def test_a_taught_stage_of_the_users_task_is_reused_after_a_pause(tmp_path, monkeypatch):
    (train := tmp_path / "train.jsonl").write_text('{"question": "Add 1 and 1", "answer": "2"}')
    (test := tmp_path / "test.jsonl").write_text('{"question": "Half of ten", "answer": "5"}')
    code = "class Mine:\n    def __init__(self, **options): pass\n"
    code += "    def is_correct(self, response, problem): return True\n"
    code += "    def trace(self, problem, rng, limits): return None\n"
    (task := tmp_path / "task.py").write_text(code)
    with TeacherServer(lambda call: "It is 2" if call.is_solving else "NO_THREADS") as server:
        own = ["stages.sft.traces=teacher", f"teacher.url={server.url}", "teacher.model=any"]
        own += [f"teacher.cache={tmp_path / 'cache'}", f"task.train={train}", GRPO]
        own += [f"task.name={task}:Mine", f"task.test={test}"]
        stop_at(monkeypatch, source := tmp_path / "first", "sft", 1)
        assert [call(*command(source, *own)) for _ in range(2)] == [75, 0]
    config = load_config("smoke", branch(source, *own, KL)[2:])
    assert [*gather_inputs(config, {}).reuse.entries] == ["sft", "sft-merged"]
    task.write_text(code.replace("True", "bool(response)"))
    with pytest.raises(UserError, match="sft differs in the code of"):
        gather_inputs(config, {})


def test_the_queue_checks_the_match_and_the_space_for_the_rest(source, forkwise, monkeypatch):
    assert "differs in seed" in forkwise(*branch(source, "seed=1", "--slurm")).err
    model = (source / "model" / WEIGHTS).stat().st_size
    free_space(monkeypatch, 1.5 * model)  # for model/, and not for any checkpoint
    assert forkwise(*branch(source, KL, "--slurm")).code == 2
    assert forkwise(*branch(source, "--slurm")).code == 0
    assert call("run", source.with_name("second") / "slurm/recipe.yaml") == 0
    assert len(reused(source.with_name("second"))) == 4
