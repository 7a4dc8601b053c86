"""Reading the `key=value` overrides of the commands that take a model and no recipe."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from forkwise.configs.load import override
from forkwise.configs.schema import Columns, InferenceConfig, Server
from forkwise.engine.remote.client import Connection
from forkwise.errors import UserError


@dataclass
class TaskSettings:
    options: dict[str, Any] = field(default_factory=dict)
    columns: Columns = field(default_factory=Columns)


@dataclass
class ModelAndTask(InferenceConfig):
    task: TaskSettings = field(default_factory=TaskSettings)


def check_strings(settings: Sequence[object]) -> None:
    """Refuse a setting from Python that is a dict, a list or a number in the wrong place."""
    for setting in settings:
        if not isinstance(setting, str):
            raise UserError(f'give each setting as a string "key=value", not {setting!r:.60}')


def model_overrides(overrides: Sequence[str] | None) -> list[str]:
    """Keep the overrides that are for the model, and leave out those of the problems."""
    return [each for each in overrides or () if not re.match(r"(task|eval|reward)[.=]", each)]


def server_settings(overrides: Sequence[str] | None, url: str | None) -> Server:
    """Check each `key=value`, and return the `server` section with `--server` as its address."""
    server = override(InferenceConfig(), overrides or ()).server
    server.url = url or server.url
    if server.url is not None or url is not None:
        Connection(server, "server").read_key()
    return server
