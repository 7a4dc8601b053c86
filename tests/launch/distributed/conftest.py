import os
import signal
import subprocess

import pytest

from tests.commands import call
from tests.launch.distributed.launching import losses_in


@pytest.fixture(scope="session")
def recipe(smoke, tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "one.yaml"
    path.write_text(
        f"model: {{name: {smoke / 'model'}}}\n"
        "stages: {sft: {kind: sft, steps: 40, batch_size: 4, learning_rate: 1e-4}}\n"
        "threads: {max_tokens: 48}\neval: {problems: 2}\nwandb: {mode: disabled}\n"
    )
    return path


@pytest.fixture(scope="session")
def losses(recipe):
    assert call("run", recipe, f"run.dir={recipe.parent / 'alone'}") == 0
    return pytest.approx(losses_in(recipe.parent / "alone"), abs=1e-4)


@pytest.fixture
def start(tmp_path):
    """Starts a command in the test's folder, and ends whatever is left of it afterwards."""
    started = []

    def start(*command):
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with (tmp_path / "log").open("w") as log:
            options = {"stdout": log, "stderr": log, "cwd": tmp_path, "start_new_session": True}
            started.append(subprocess.Popen([*map(str, command)], env=env, **options))
        return started[-1]

    yield start
    print((tmp_path / "log").read_text())
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
