import socket

import wandb

from forkwise.configs.recipe import load_config
from forkwise.launch.run_folder import RunFolder
from forkwise.launch.tracking import tracking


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


def test_a_wandb_that_cannot_be_reached_leaves_the_run_offline(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("forkwise.launch.tracking._PATIENCE", 2)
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
