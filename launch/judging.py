"""What `eval` and `inspect` need besides a model: a task, and its problems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forkwise.configs.errors import UserError, suggest
from forkwise.configs.recipe import override
from forkwise.configs.schema import Eval, TaskConfig, Usage
from forkwise.data.problems import Problem, read_problems
from forkwise.engine.settings import read_settings
from forkwise.launch.console import console
from forkwise.tasks.registry import BUILT_IN, load_task
from forkwise.tasks.splits import Split, draw_problems
from forkwise.tasks.task import ProceduralTask, Task, reader_of


@dataclass
class _Options:
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Settings(Usage):
    task: _Options = field(default_factory=_Options)


def split_settings(settings: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Check each `key=value`. Returns those for the model, and the task's options."""
    options = override(_Settings(), settings).task.options
    return [setting for setting in settings if not setting.startswith(("task.", "task="))], options


def choose_problems(
    model: str,
    source: str,
    name: str | None,
    options: Mapping[str, Any],
    limit: int | None,
    seed: int,
) -> tuple[Task, list[Problem]]:
    """`source` is a task or a file. `name` is the task that reads and judges a file."""
    if source in BUILT_IN or (":" in source and not Path(source).exists()):
        if name not in (None, source):
            raise UserError(f"--task is for files; '{source}' judges its own problems")
        task = _task_for_model(model, source, options)
        if not isinstance(task, ProceduralTask):
            raise UserError(f"the task '{source}' has no problems of its own: give a file")
        problems = draw_problems(task, Split.TEST, limit or Eval.problems, seed)
    elif Path(source).exists():
        if name is None and not Path(model).is_dir():
            read_problems(Path(source))  # a bad row is named before the Hub is asked for anything
        task = _task_for_model(model, name, options)
        problems = read_problems(Path(source), reader_of(task))[:limit]
    else:
        raise UserError(f"'{source}' is neither a file nor a task. {suggest(source, BUILT_IN)}")
    task.is_correct("", problems[0])  # a checker that cannot run should say so now
    return task, problems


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
