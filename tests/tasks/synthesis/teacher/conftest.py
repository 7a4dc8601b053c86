import pytest

from forkwise.configs.schema import Teacher
from tests.tasks.synthesis.mock_teacher import (
    TeacherServer,
)
from tests.tasks.synthesis.teacher.support import (
    TASK,
    taught,
)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with TeacherServer() as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def teaching(server, cache):
    def teaching(problems, task=TASK, **settings):
        settings = {"url": server.url, "model": "big", "cache": str(cache), **settings}
        return taught(problems, Teacher(**settings), task)

    return teaching


@pytest.fixture
def run(teaching):
    return lambda *arguments, **settings: teaching(*arguments, **settings).synthesis()
