"""The arguments that several commands take."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from forkwise.configs.load import override
from forkwise.configs.schema import Columns, InferenceConfig, Server
from forkwise.engine.remote.client import Connection

Recipe = Annotated[str, Argument(help="A packaged recipe's name, or a YAML file.")]
Overrides = Annotated[list[str] | None, Argument(help="Settings, each as key=value.")]
Model = Annotated[str, Argument(help="A model folder or Hub id.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
TaskName = Annotated[str | None, Option("--task", help="The task that reads and judges a file.")]
RunDir = Annotated[Path, Argument(help="A run's folder.")]
ServerUrl = Annotated[
    str | None, Option("--server", help="Decode on this OpenAI-compatible completions server.")
]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
Seed = Annotated[int, Option(min=0, max=2**31, help="Chooses drawn problems and samples.")]


@dataclass
class TaskSettings:
    options: dict[str, Any] = field(default_factory=dict)
    columns: Columns = field(default_factory=Columns)


@dataclass
class _Settings(InferenceConfig):
    task: TaskSettings = field(default_factory=TaskSettings)


def server_settings(settings: Sequence[str] | None, url: str | None) -> Server:
    """Check each `key=value`, and return the `server` section with `--server` as its address."""
    server = override(InferenceConfig(), settings or ()).server
    server.url = url or server.url
    if server.url is not None or url is not None:
        Connection(server, "server").read_key()
    return server


def split_settings(settings: Sequence[str]) -> tuple[list[str], TaskSettings]:
    """Check each `key=value`. Returns those for the model, and the task's."""
    task = override(_Settings(), settings).task
    return [setting for setting in settings if not setting.startswith(("task.", "task="))], task
