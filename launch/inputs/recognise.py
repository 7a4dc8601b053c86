"""Choosing the `calls` task for rows of tool calls, which `math` could only refuse."""

from collections.abc import Collection, Iterable
from pathlib import Path

from forkwise.configs.schema import Benchmark, Config, Retention, TaskConfig
from forkwise.console import console
from forkwise.data.loaders.tool_rows import holds_tool_calls, offers_tools
from forkwise.data.tool_calls import LIST_TOOLS, TASK
from forkwise.launch.run_folder.folder import RunFolder


def recognise_tasks(config: Config, given: Collection[str]) -> None:
    """Let the rows decide each task that is `math` or unnamed. A begun run keeps its decisions."""
    folder = RunFolder(Path(config.run.dir))
    stored = _tasks(folder.stored_config()) if folder.begun() else None
    for key, task in _tasks(config).items():
        is_open = task.name == "math" or f"{key}.name" not in given
        if not task.train or not (is_open or task.name == TASK):
            continue
        if stored is None:
            _follow_rows(key, task, task.train)
        elif key in stored and stored[key].name == TASK:
            task.name, task.options = TASK, stored[key].options | task.options
    if trained := next((task for task in _tasks(config).values() if task.name == TASK), None):
        _score_as_trained([*config.benchmarks.values(), *config.retention.values()], trained)


def _score_as_trained(scored: Iterable[Benchmark | Retention], trained: TaskConfig) -> None:
    for each in scored:
        if each.task == "math" and each.problems and holds_tool_calls(each.problems):
            each.task = TASK
        if each.task == TASK:
            each.options = trained.options | each.options


def _follow_rows(key: str, task: TaskConfig, source: str) -> None:
    if task.name != TASK and holds_tool_calls(source):
        console.print(f"{key}.name={TASK}, as the rows hold tool calls")
        task.name = TASK
    # A model that never saw a list of tools would be thrown by the one that a client sends.
    if task.name == TASK and LIST_TOOLS not in task.options and not offers_tools(source):
        task.options[LIST_TOOLS] = False


def _tasks(config: Config) -> dict[str, TaskConfig]:
    return {"task": config.task} | {f"tasks.{label}": each for label, each in config.tasks.items()}
