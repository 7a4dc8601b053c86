"""The `eval` command."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import rich
from typer import Argument, Option

from forkwise.cli.options import BatchSize, Json, Model, Overrides, Seed, ServerUrl, TaskName
from forkwise.cli.overrides import ModelAndTask, model_overrides, server_settings
from forkwise.configs.load import override
from forkwise.configs.schema import Eval, TaskConfig
from forkwise.console import console, quiet_libraries
from forkwise.data.loaders.problems import read_problems
from forkwise.data.loaders.rows import names_rows
from forkwise.errors import UserError, suggest
from forkwise.evals.baselines import read_baseline
from forkwise.models.files import check_model_name
from forkwise.models.metadata import read_metadata
from forkwise.report.terminal.table import evaluation_pages
from forkwise.stdout import result_stream
from forkwise.storage.ownership import Output
from forkwise.tasks.held_out import ProblemSet
from forkwise.tasks.registry import BUILT_IN, load_task
from forkwise.tasks.splits import Split, choose_subset, sample_problems
from forkwise.tasks.task import ProceduralTask, Task, reader_of

_BASELINE = "Compare with sequential, width=N, race=N, vote=N or another model. May be repeated."
_TEMPERATURE = "The sampling temperature. By default 0, or 1 for several samples and for votes."


@dataclass
class _Subset:
    subset: Literal["sample", "first"] = Eval.subset


@dataclass
class _EvalSettings(ModelAndTask):
    eval: _Subset = field(default_factory=_Subset)


def evaluate_model(
    model: Model,
    problems: Annotated[str, Argument(help="A task's name, a file or a Hub dataset.")],
    overrides: Overrides = None,
    as_json: Json = False,
    limit: Annotated[int | None, Option(min=1, help="Evaluate only this many problems.")] = None,
    seed: Seed = 0,
    task: TaskName = None,
    rollouts: Annotated[Path | None, Option(dir_okay=False, help="A file for all answers.")] = None,
    temperature: Annotated[float | None, Option(min=0, help=_TEMPERATURE)] = None,
    samples: Annotated[int, Option(min=1, max=1024, help="Answers per problem, for pass@k.")] = 1,
    baseline: Annotated[list[str] | None, Option(help=_BASELINE)] = None,
    batch_size: BatchSize = Eval.batch_size,
    server: ServerUrl = None,
) -> None:
    """Measure a model's accuracy, critical path and use of threads, and compare it with others."""
    baselines = {name: read_baseline(name) for name in baseline or ()}
    for name in [model, *(other.model for other in baselines.values() if other.model)]:
        check_model_name(name)
    given, settings = override(_EvalSettings(), overrides or ()), model_overrides(overrides)
    remote = server_settings(settings, server)
    chosen = _choose_problems(model, problems, task, given, limit, seed)
    if rollouts and rollouts.resolve() == Path(problems).resolve():
        raise UserError(f"--rollouts would overwrite the problems in {problems}")
    from forkwise.evals.comparison import Comparison

    quiet_libraries()
    comparison = Comparison(chosen, seed, temperature, samples, batch_size)
    output = Output(rollouts) if rollouts else None
    result = comparison.run(model, settings, remote, baselines, output)
    if as_json:
        print(json.dumps(result), file=result_stream())
    else:
        rich.print(*evaluation_pages("this model", result), file=result_stream())


def _choose_problems(
    model: str, source: str, name: str | None, given: _EvalSettings, limit: int | None, seed: int
) -> ProblemSet:
    """Load the problems of a task, or those of a file or Hub dataset as read by the task `name`."""
    has_rows = names_rows(source)
    if source in BUILT_IN or (":" in source and not has_rows):
        if name not in (None, source):
            raise UserError(f"--task is for files; '{source}' judges its own problems")
        task = _task_for_model(model, source, given.task.options)
        if not isinstance(task, ProceduralTask):
            raise UserError(f"the task '{source}' has no problems of its own: give a file")
        return ProblemSet(task, sample_problems(task, Split.TEST, limit or Eval.problems, seed), [])
    if not has_rows:
        raise UserError(f"'{source}' is neither a file nor a task. {suggest(source, BUILT_IN)}")
    if name is None and not Path(model).is_dir():  # report a bad row before asking the Hub
        read_problems(source, None, given.task.columns, need_gold=True)
    task = _task_for_model(model, name, given.task.options)
    rows = read_problems(source, reader_of(task), given.task.columns, need_gold=True)
    chosen = choose_subset(rows, limit or len(rows), seed, given.eval.subset)
    return ProblemSet(task, chosen, [], len(rows))


def _task_for_model(model: str, name: str | None, given: Mapping[str, Any]) -> Task:
    """Load the named task, or else the model's latest, with the options it was trained with.

    A model folder must never cause code to be imported or run.
    """
    trained_on = read_metadata(model).tasks
    if name is None:
        name = next(reversed(trained_on), "math")
        if name not in BUILT_IN:
            raise UserError(f"the model was trained on '{name}': name the checker with --task")
    stored = trained_on.get(TaskConfig(name).stored_name(), {})
    options = {**{key: value for key, value in stored.items() if key != "execute"}, **given}
    task = load_task(name, options)
    console.print(f"task: {name}, with {options or 'its default options'}")
    return task
