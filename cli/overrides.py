"""Reading the `key=value` overrides of the commands that take a model and no recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from forkwise.configs.load import override
from forkwise.configs.schema import Columns, InferenceConfig, Server
from forkwise.engine.remote.client import Connection


@dataclass
class TaskSettings:
    options: dict[str, Any] = field(default_factory=dict)
    columns: Columns = field(default_factory=Columns)


@dataclass
class ModelAndTask(InferenceConfig):
    task: TaskSettings = field(default_factory=TaskSettings)


def model_overrides(overrides: Sequence[str] | None) -> list[str]:
    """Keep the overrides that are for the model, and leave out those of `task` and `eval`."""
    others = ("task.", "task=", "eval.", "eval=")
    return [setting for setting in overrides or () if not setting.startswith(others)]


def server_settings(overrides: Sequence[str] | None, url: str | None) -> Server:
    """Check each `key=value`, and return the `server` section with `--server` as its address."""
    server = override(InferenceConfig(), overrides or ()).server
    server.url = url or server.url
    if server.url is not None or url is not None:
        Connection(server, "server").read_key()
    return server
