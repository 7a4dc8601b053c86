import json
import shutil
import socket

import pytest
import wandb

from forkwise.configs.load import load_config
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.tracking.tracker import tracking
from tests.commands import read_rows, read_stages
from tests.launch.mock_wandb import Wandb, WandbHandler
from tests.launch.wandb_logs import wandb_runs
from tests.servers import listening


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A W&B that the user is logged in to. The client reads variables again after a teardown."""
    with listening(WandbHandler, Wandb()) as state:
        monkeypatch.setenv("WANDB_BASE_URL", state.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CACHE", "DATA", "CONFIG"):
            monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
        wandb.teardown()
        yield state
        state.closing.set()
        wandb.teardown()


@pytest.mark.parametrize(
    ("settings", "variables", "online", "offline"),
    [
        ("", "", [], ["forkwise"]),
        ("", "MODE=online PROJECT=theirs", ["theirs"], []),
        ("wandb.mode=online wandb.project=ours", "PROJECT=theirs", ["ours"], []),
        ("wandb.mode=online", "MODE=offline", [], ["forkwise"]),
        ("wandb.mode=offline", "MODE=online", [], ["forkwise"]),
        ("", "MODE=disabled", [], []),
    ],
)
def test_wandbs_own_variables_apply(
    server, tmp_path, monkeypatch, caplog, settings, variables, online, offline
):
    for variable in variables.split():
        monkeypatch.setenv(*f"WANDB_{variable}".split("="))
    with tracking(load_config("smoke", settings.split()), RunFolder(tmp_path)) as tracker:
        tracker.log_step("sft", 1, {"loss": 1.0}, {})
    wandb.teardown()
    assert [run["project"] for run in server.runs] == online
    assert [run.head.project for run in wandb_runs(tmp_path).values()] == offline
    assert "W&B" not in caplog.text


def test_a_sweeps_trial_is_one_online_run(server, tmp_path, monkeypatch, caplog):
    for name, value in {"SWEEP_ID": "sweep", "RUN_ID": "trial", "PROJECT": "theirs"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)  # as `wandb agent` does
    with tracking(load_config("smoke"), RunFolder(tmp_path)) as tracker:
        for stage in ("sft", "grpo"):
            tracker.log_step(stage, 1, {"loss": 1.0}, {})
    wandb.teardown()
    started = [(run["name"], run["sweep"], run["project"]) for run in server.runs]
    assert started == [("trial", "sweep", "theirs")]
    (run,) = wandb_runs(tmp_path, "run").values()
    assert run.logged("sft/loss") == run.logged("grpo/loss") == [1.0]
    assert "W&B" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("megabytes", "seconds"), [(60, 7), (0, 600)], ids=["large", "stalled"])
def test_an_artifact_gets_time_by_its_size(
    server, tmp_path, monkeypatch, caplog, megabytes, seconds
):
    monkeypatch.setattr("forkwise.launch.tracking.wandb._TO_FINISH", 3)
    (model := tmp_path / "model").mkdir()
    (model / "weights").write_bytes(bytes(1 + megabytes * 10**6))
    server.upload_seconds = seconds
    config = load_config("smoke", ["wandb.mode=online", "wandb.artifacts=true"])
    with tracking(config, RunFolder(tmp_path)) as tracker:
        tracker.log_model("sft", "sft", model, {})
        assert server.committed == bool(megabytes)  # so the run may now delete the model
        tracker.log_step("grpo", 1, {"loss": 1.0}, {})
    if not megabytes:
        assert f"wandb sync {next(tmp_path.glob('wandb/run-*'))}" in caplog.text
    assert [*wandb_runs(tmp_path)] == ([] if megabytes else ["grpo"])
    assert "W&B failed" not in caplog.text


def test_online_without_a_login_stays_offline_and_a_resumed_run_keeps_its_id(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("wandb.login", lambda prompt: False)
    config, folder = load_config("smoke", ["wandb.mode=online"]), RunFolder(tmp_path)
    for _ in range(2):
        with tracking(config, folder) as tracker:
            tracker.log_step("sft", 1, {"loss": 1.0}, {})
    assert "Not logged in" in caplog.text
    assert len({log.name for log in tmp_path.glob("wandb/offline-run-*/run-*.wandb")}) == 1
    assert len(folder.metrics.read_text().splitlines()) == 1  # the unfinished stage began again


@pytest.mark.slow
def test_a_wandb_that_cannot_be_reached_leaves_the_run_offline(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("forkwise.launch.tracking.wandb._PATIENCE", 2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        wandb.teardown()
        try:
            with tracking(load_config("smoke", ["wandb.mode=online"]), RunFolder(tmp_path)) as log:
                log.log_step("sft", 1, {"loss": 1.0}, {})
        finally:
            wandb.teardown()
    assert "so logging offline" in caplog.text
    assert list(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))


def test_a_wandb_that_fails_midway_loses_no_metrics(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise BrokenPipeError

    monkeypatch.setattr("wandb.Run.log", fail)
    with tracking(load_config("smoke"), folder := RunFolder(tmp_path)) as tracker:
        for step in (1, 2):
            tracker.log_step("sft", step, {"loss": 1.0}, {})
    wandb.teardown()
    assert caplog.text.count("W&B failed") == 1
    assert len(folder.metrics.read_text().splitlines()) == 2


def test_a_pipeline_is_a_group_with_its_config_curves_samples_and_report(smoke):
    runs, stages = wandb_runs(smoke), read_stages(smoke)
    kinds = {name: run.head.job_type for name, run in runs.items()}
    assert kinds == {"sft": "sft", "grpo": "grpo", "stage-eval": "report"}
    assert len({run.head.run_group for run in runs.values()} - {""}) == 1
    for run in runs.values():
        config = {item.key: json.loads(item.value_json) for item in run.head.config.update}
        assert config["stages"]["grpo"]["kl"] == 0.1  # a default, which the recipe does not name
    losses = [*runs["sft"].logged("sft/loss"), *runs["grpo"].logged("grpo/loss")]
    assert losses == pytest.approx([row["loss"] for row in read_rows(smoke / "metrics.jsonl")])
    assert runs["grpo"].logged("eval-merged/latency") == [stages[-1]["eval"]["latency"]]
    last = runs["stage-eval"]
    assert last.logged("stage-eval/accuracy") == [stage["eval"]["accuracy"] for stage in stages]
    (page,), (table,) = (last.folder.glob(f"files/media/{kind}/*") for kind in ("html", "table"))
    assert page.read_text() == (smoke / "report.html").read_text()
    samples = json.loads(table.read_text())
    texts = {row["text"] for row in read_rows(smoke / "stages/grpo-merged/rollouts.jsonl")}
    assert {row[3] for row in samples["data"] if row[0] == "grpo-merged"} == texts
    assert not any(run.models() for run in runs.values())


def test_a_finished_run_sends_nothing_twice(smoke, tmp_path, forkwise):
    folder = shutil.copytree(smoke, tmp_path / "run", symlinks=True)
    assert forkwise("run", "smoke", f"run.dir={folder}").code == 0
    assert len(list(folder.glob("wandb/offline-run-*"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("online", [False, True])
def test_models_become_artifacts_that_name_their_parents(tmp_path, forkwise, monkeypatch, online):
    used = []
    if online:  # only as far as our own code can tell
        monkeypatch.setattr("wandb.Run.offline", False)
        monkeypatch.setattr(
            "wandb.Run.use_artifact", lambda run, name: used.append((run.name, name))
        )
    short = ["stages.sft.steps=2", "stages.grpo.steps=1", "eval.problems=2"]
    assert forkwise("run", "smoke", f"run.dir={tmp_path}", "wandb.artifacts=true", *short).code == 0
    runs = wandb_runs(tmp_path)
    models = [*runs["sft"].models(), *runs["grpo"].models()]
    names = [model.name for model in models]
    parents = [json.loads(model.metadata)["parents"] for model in models]
    assert parents == [[], names[:1], names[1:2], names[1:3]]
    assert all("model.safetensors" in {f.path for f in model.manifest.contents} for model in models)
    assert used == [("grpo", f"{names[1]}:latest")] * online
