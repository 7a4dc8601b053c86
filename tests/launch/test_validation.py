"""Validation while a stage trains, its best model, and its stored rollouts."""

import json

import pytest

from forkwise.configs.load import load_config
from forkwise.engine.reasoner import Reasoner
from forkwise.errors import UserError
from forkwise.launch.inputs.sources import check_inputs
from forkwise.rl.checkpoint import best_step
from forkwise.rl.validation import Validation
from tests.commands import call
from tests.launch.wandb_logs import wandb_runs

WATCHED = ["stages.sft.eval_every=50", "stages.grpo.eval_every=2", "eval.validation=12"]
WEIGHTS = "model/model.safetensors"


def rows_in(path):
    return [*map(json.loads, path.read_text().splitlines())]


def scored(folder, stage):
    rows = rows_in(folder / "metrics.jsonl")
    return {r["step"]: r for r in rows if r["stage"] == stage and "validation/accuracy" in r}


def write_problems(path, numbers):
    rows = [{"question": f"Spell out {n} {n * 7919}", "answer": str(n)} for n in numbers]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "watched"
    assert call("run", "smoke", f"run.dir={folder}", *WATCHED) == 0
    return folder


def test_validation_changes_no_weight_and_no_rollout(smoke, watched):
    for name in (WEIGHTS, "stages/grpo/rollouts.jsonl", "stages/grpo/samples/train-3.jsonl"):
        assert (watched / name).read_bytes() == (smoke / name).read_bytes()


def test_the_start_every_nth_step_and_the_end_are_scored(watched):
    assert [*scored(watched, "sft")] == [0, 50, 100, 120]
    assert [*scored(watched, "grpo")] == [0, 2, 3]


def test_wandb_gets_the_scores(watched):
    sent = wandb_runs(watched)["grpo"].logged("grpo/validation/accuracy")
    assert sent == [row["validation/accuracy"] for row in scored(watched, "grpo").values()]


def test_the_score_is_that_of_the_saved_model_on_problems_apart_from_the_test(watched):
    (source,) = check_inputs(load_config("smoke", WATCHED))[0].values()
    task, problems = source.held_out.task, source.held_out.validation
    answers = Reasoner(watched / "model").generate_batch([p.question for p in problems])
    right = [task.is_correct(a.conclusion, p) for a, p in zip(answers, problems, strict=True)]
    last = scored(watched, "grpo")[3]
    assert last["validation/accuracy"] == pytest.approx(sum(right) / 12)
    assert last["validation/critical_path"] == pytest.approx(
        sum(a.critical_path for a in answers) / 12
    )
    stored = rows_in(watched / "stages/grpo/samples/validation-3.jsonl")
    assert [row["text"] for row in stored] == [answer.text for answer in answers]
    assert not {p.question for p in problems} & {p.question for p in source.held_out.test}


def test_a_steps_samples_give_its_metrics(watched):
    rows = rows_in(watched / "stages/grpo/samples/train-2.jsonl")
    assert [row["sample"] for row in rows] == [0, 1, 2, 3] * 4
    assert sum(row["reward"] for row in rows) / 16 == pytest.approx(
        scored(watched, "grpo")[2]["reward"]
    )
    for start in range(0, 16, 4):
        mean = sum(row["reward"] for row in rows[start : start + 4]) / 4
        assert rows[start]["advantage"] == pytest.approx(rows[start]["reward"] - mean)


def test_the_best_model_is_kept_across_a_pause(forkwise, tmp_path, monkeypatch):
    def sft(name, *settings):
        (recipe := tmp_path / "recipe.yaml").write_text(
            "model: {scratch: {layers: 1, width: 16, heads: 2, mlp: 16}}\n"
            "threads: {max_tokens: 48}\n"
            "task: {options: {terms: [2, 3], heavy: [2, 3]}}\n"
            "stages: {sft: {kind: sft, steps: 6, batch_size: 2, learning_rate: 1e-2}}\n"
            "eval: {problems: 2, validation: 2}\n"
        )
        return forkwise(
            "run", recipe, f"run.dir={tmp_path / name}", "wandb.mode=disabled", *settings
        )

    accuracies, saved = iter([0.9, 0.1, 0.5, 0.2, 0.3, 0.2, 0.4]), {}

    def score(self):
        self._policy.save(model := tmp_path / f"step-{len(saved)}")
        saved[len(saved)] = (model / "model.safetensors").read_bytes()
        if len(saved) == 4:
            (tmp_path / "best/stop").touch()
        metrics = {"accuracy": next(accuracies), "latency": 1, "critical_path": 1}
        return {f"validation/{key}": value for key, value in metrics.items()}, []

    monkeypatch.setattr(Validation, "score", score)
    settings = ["stages.sft.eval_every=1", "stages.sft.keep_best=true"]
    assert sft("best", *settings).code == 75
    assert sorted(p.name for p in (tmp_path / "best/stages/sft/checkpoints").iterdir()) == [
        "3",
        "best-2",
    ]
    assert sft("best", *settings).code == 0
    assert (tmp_path / "best" / WEIGHTS).read_bytes() == saved[2] != saved[6]
    assert json.loads((tmp_path / "best/summary.json").read_text())["stages"][0]["best_step"] == 2
    assert [row["step"] for row in rows_in(tmp_path / "best/metrics.jsonl")] == [*range(7)]


def test_between_equal_accuracies_the_shorter_latency_is_best():
    scores = [(0.5, 9), (0.8, 7), (0.8, 5), (0.8, 6), (0.7, 1)]
    rows = [{"validation/accuracy": a, "validation/latency": t} for a, t in scores]
    assert best_step([{"loss": 1}, *rows]) == 4


@pytest.fixture
def files(tmp_path):
    train, test = (
        write_problems(tmp_path / f"{n}.jsonl", r)
        for n, r in enumerate([range(200), range(300, 310)])
    )
    return [
        "task={name: math, options: {}}",
        "task.options={}",
        f"task.train={train}",
        f"task.test={test}",
    ]


def split(settings):
    (source,) = check_inputs(load_config("smoke", settings))[0].values()
    return [
        {p.answer for p in each}
        for each in (source.problems.train(0, ""), source.held_out.validation)
    ]


def test_eval_every_alone_takes_no_row_from_a_training_file(files):
    with pytest.raises(
        UserError, match=r"eval_every needs .* task\.validation, or set eval\.validation"
    ):
        load_config("smoke", [*files, "stages.grpo.eval_every=2"])
    train, validation = split([*files, "eval.validation=5"])
    assert (len(train), len(validation), train & validation) == (195, 5, set())
    assert split([*files, "eval.validation=5", "stages.grpo.eval_every=2"]) == [train, validation]


def test_a_validation_file_stays_out_of_training_and_holds_no_test_problem(files, tmp_path):
    path = write_problems(tmp_path / "validation.jsonl", [0, 1, 300, 400])
    train, validation = split([*files, f"task.validation={path}"])
    assert validation == {"0", "1", "400"}
    assert len(train) == 198
    with pytest.raises(UserError, match="are test problems, which may choose nothing"):
        split([*files, f"task.validation={tmp_path / '1.jsonl'}"])
