"""Choosing the problems that `eval` scores, and the task that judges them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from forkwise.configs.schema import Eval, Reward, TaskConfig
from forkwise.configs.validate import check_values
from forkwise.console import console
from forkwise.data import tool_calls
from forkwise.data.loaders.problems import read_problems
from forkwise.data.loaders.rows import GivenRows, names_rows
from forkwise.data.loaders.tool_rows import holds_tool_calls
from forkwise.data.problems import Problem
from forkwise.errors import UserError, suggest
from forkwise.launch.overrides import ModelAndTask
from forkwise.models.metadata import read_metadata
from forkwise.tasks.held_out import ProblemSet
from forkwise.tasks.plugins import guard_task
from forkwise.tasks.registry import BUILT_IN, load_task
from forkwise.tasks.splits import Split, choose_subset, sample_problems
from forkwise.tasks.task import ProceduralTask, Task, reader_of

# A task's name, a file, a Hub dataset, or the problems or rows themselves.
Problems = str | Path | Iterable[Problem] | Iterable[Mapping[str, Any]]


@dataclass
class _Subset:
    subset: Literal["sample", "first"] = Eval.subset


@dataclass
class _Limits:
    timeout: float = Reward.timeout
    concurrency: int = Reward.concurrency


@dataclass
class EvalSettings(ModelAndTask):
    eval: _Subset = field(default_factory=_Subset)
    reward: _Limits = field(default_factory=_Limits)  # on the calls of the user's own checker


@dataclass(frozen=True)
class ProblemChooser:
    model: str
    task: str | Task | None  # with none, the model's latest
    settings: EvalSettings
    limit: int | None
    seed: int

    def choose(self, problems: Problems, name: str) -> ProblemSet:
        """Load a task's own problems, or else rows. `name` is what messages call rows in memory."""
        if not isinstance(problems, str | Path):
            return self._given(problems, name)
        source = os.path.expanduser(problems)  # noqa: PTH111
        has_rows = isinstance(problems, Path) or names_rows(source)
        if problems in BUILT_IN or (":" in source and not has_rows):
            return self._generated(source)
        if not has_rows:
            raise UserError(f"'{source}' is neither a file nor a task. {suggest(source, BUILT_IN)}")
        return self._read(Path(source) if isinstance(problems, Path) else source)

    def _generated(self, name: str) -> ProblemSet:
        if self.task not in (None, name):
            raise UserError(f"'{name}' judges its own problems: name a task only for a file")
        if not isinstance(task := self._load_task(name), ProceduralTask):
            raise UserError(f"the task '{name}' has no problems of its own: give a file")
        count = self.limit or Eval.problems
        return ProblemSet(task, sample_problems(task, Split.TEST, count, self.seed), [])

    def _given(self, problems: Iterable[Any], name: str) -> ProblemSet:
        items = list(problems) if isinstance(problems, Iterable) else [problems]
        if all(isinstance(item, Mapping) for item in items):
            return self._read(GivenRows(name, items))
        if not all(isinstance(item, Problem) for item in items):
            raise UserError(
                f"{name}: give a task's name, a file, or a list of either Problems or dicts. "
                "For several files, give a dict that maps a name to each"
            )
        for number, problem in enumerate(items, 1):
            if not isinstance(problem.question, str) or not isinstance(problem.answer, str):
                raise UserError(f"{name}, row {number}: a Problem's question and answer are text")
            if not problem.answer and self.task is None:
                raise UserError(f"{name}, row {number}: no gold answer to score by")
        placed = [replace(p, source=p.source or f"{name}, row {n}") for n, p in enumerate(items, 1)]
        return self._subset(self._load_task(self.task), placed)

    def _read(self, source: str | Path | GivenRows) -> ProblemSet:
        columns = self.settings.task.columns
        name = tool_calls.TASK if self.task is None and holds_tool_calls(source) else self.task
        if name is None and not Path(self.model).is_dir():
            read_problems(source, None, columns, need_gold=True)  # a bad row, before the Hub
        task = self._load_task(name)
        return self._subset(task, read_problems(source, reader_of(task), columns, need_gold=True))

    def _subset(self, task: Task, rows: list[Problem]) -> ProblemSet:
        chosen = choose_subset(rows, self.limit or len(rows), self.seed, self.settings.eval.subset)
        return ProblemSet(task, chosen, [], len(rows))

    def _load_task(self, name: str | Task | None) -> Task:
        """Load the named task, or else the model's latest, with the options it was trained with.

        A model folder must never cause code to be imported or run.
        """
        check_values(limits := Reward(**vars(self.settings.reward)), "reward.")
        if not isinstance(name, str | None):
            return guard_task(type(name).__name__, name, limits)
        trained_on = read_metadata(self.model).tasks
        if name is None:
            name = next(reversed(trained_on), "math")
            if name not in BUILT_IN:
                raise UserError(
                    f"the model was trained on '{name}': name the task that judges its answers, "
                    "with --task, or with task= in Python"
                )
        stored = trained_on.get(TaskConfig(name).stored_name(), {})
        options = {key: value for key, value in stored.items() if key != "execute"}
        task = load_task(name, options := options | self.settings.task.options, limits)
        console.print(f"task: {name}, with {options or 'its default options'}")
        return task
