"""The arguments that several commands take."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from forkwise.configs.load import override
from forkwise.configs.schema import Columns, Eval, TaskConfig, Usage
from forkwise.console import console
from forkwise.data.loaders.problems import read_problems
from forkwise.data.loaders.rows import names_rows
from forkwise.engine.remote.client import Connection
from forkwise.errors import UserError, suggest
from forkwise.models.metadata import read_settings
from forkwise.tasks.held_out import ProblemSet
from forkwise.tasks.registry import BUILT_IN, load_task
from forkwise.tasks.splits import Split, choose_subset, draw_problems
from forkwise.tasks.task import ProceduralTask, Task, reader_of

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
class _Subset:
    subset: Literal["sample", "first"] = Eval.subset


@dataclass
class _Settings(Usage):
    task: TaskSettings = field(default_factory=TaskSettings)


@dataclass
class _EvalSettings(_Settings):
    eval: _Subset = field(default_factory=_Subset)


def model_settings(settings: Sequence[str] | None, server: str | None) -> list[str]:
    """Each `key=value`, checked, and `--server` as one more."""
    given = [*(settings or ()), *([f"server.url={json.dumps(server)}"] if server else [])]
    if (usage := override(Usage(), given)).server.url is not None or server is not None:
        Connection(usage.server, "server").read_key()
    return given


def split_settings(settings: Sequence[str]) -> tuple[list[str], TaskSettings]:
    """Check each `key=value`. Returns those for the model, and the task's."""
    task = override(_Settings(), settings).task
    return [setting for setting in settings if not setting.startswith(("task.", "task="))], task


def split_subset(settings: Sequence[str]) -> tuple[list[str], str]:
    """Check each `key=value` of `eval`. Returns the others, and the value of `eval.subset`."""
    subset = override(_EvalSettings(), settings).eval.subset
    return [setting for setting in settings if not setting.startswith(("eval.", "eval="))], subset


def choose_problems(
    model: str,
    source: str,
    name: str | None,
    given: TaskSettings,
    limit: int | None,
    seed: int,
    subset: str,
) -> ProblemSet:
    """`source` is a task, a file or a Hub dataset. `name` is the task that reads rows."""
    has_rows = names_rows(source)
    if source in BUILT_IN or (":" in source and not has_rows):
        if name not in (None, source):
            raise UserError(f"--task is for files; '{source}' judges its own problems")
        task = _task_for_model(model, source, given.options)
        if not isinstance(task, ProceduralTask):
            raise UserError(f"the task '{source}' has no problems of its own: give a file")
        return ProblemSet(task, draw_problems(task, Split.TEST, limit or Eval.problems, seed), [])
    if not has_rows:
        raise UserError(f"'{source}' is neither a file nor a task. {suggest(source, BUILT_IN)}")
    if name is None and not Path(model).is_dir():  # name a bad row before asking the Hub
        read_problems(source, None, given.columns, need_gold=True)
    task = _task_for_model(model, name, given.options)
    rows = read_problems(source, reader_of(task), given.columns, need_gold=True)
    return ProblemSet(task, choose_subset(rows, limit or len(rows), seed, subset), [], len(rows))


def _task_for_model(model: str, name: str | None, given: Mapping[str, Any]) -> Task:
    """The named task, or else the model's latest, with the options that it was trained with.

    A model folder must never cause code to be imported or run.
    """
    trained_on = read_settings(model).tasks
    if name is None:
        name = next(reversed(trained_on), "math")
        if name not in BUILT_IN:
            raise UserError(f"the model was trained on '{name}': name the checker with --task")
    stored = trained_on.get(TaskConfig(name).stored_name(), {})
    options = {**{key: value for key, value in stored.items() if key != "execute"}, **given}
    task = load_task(name, options)
    console.print(f"task: {name}, with {options or 'its default options'}")
    return task
