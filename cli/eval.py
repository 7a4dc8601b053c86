"""The `eval` command."""

import json
from pathlib import Path
from typing import Annotated

import rich
from typer import Argument, Option

from forkwise.cli.options import (
    Json,
    Model,
    Overrides,
    Seed,
    ServerUrl,
    TaskName,
    choose_problems,
    model_settings,
    split_settings,
    split_subset,
)
from forkwise.configs.schema import Eval
from forkwise.console import quiet_libraries
from forkwise.errors import UserError
from forkwise.evals.baselines import read_baseline
from forkwise.launch.inputs.sources import check_model_name
from forkwise.report.terminal.table import evaluation_pages
from forkwise.stdout import result_stream
from forkwise.storage.ownership import Output

_BASELINE = "sequential, width=N, race=N, vote=N or another model. It may be given several times."


def evaluate_model(
    model: Model,
    problems: Annotated[str, Argument(help="A task's name, a file or a Hub dataset.")],
    overrides: Overrides = None,
    as_json: Json = False,
    limit: Annotated[int | None, Option(min=1, help="Score a sample of this many.")] = None,
    seed: Seed = 0,
    task: TaskName = None,
    rollouts: Annotated[Path | None, Option(dir_okay=False, help="Save every response.")] = None,
    temperature: Annotated[
        float | None, Option(min=0, help="By default 0, and 1 for samples and votes.")
    ] = None,
    samples: Annotated[int, Option(min=1, max=1024, help="Of each problem, for pass@k.")] = 1,
    baseline: Annotated[list[str] | None, Option(help=_BASELINE)] = None,
    batch_size: Annotated[int, Option(min=1, help="Answers decoded together.")] = Eval.batch_size,
    server: ServerUrl = None,
) -> None:
    """Measure a model's accuracy, critical path and use of threads, and compare it with others."""
    baselines = {name: read_baseline(name) for name in baseline or ()}
    for name in [model, *(other.model for other in baselines.values() if other.model)]:
        check_model_name(name)
    others, subset = split_subset(overrides or ())
    usage, given = split_settings(others)
    settings = model_settings(usage, server)
    chosen = choose_problems(model, problems, task, given, limit, seed, subset)
    if rollouts and rollouts.resolve() == Path(problems).resolve():
        raise UserError(f"--rollouts would overwrite the problems in {problems}")
    from forkwise.evals.comparison import Measurement

    quiet_libraries()
    measurement = Measurement(chosen, seed, temperature, samples, batch_size)
    result = measurement.run(model, settings, baselines, Output(rollouts) if rollouts else None)
    if as_json:
        print(json.dumps(result), file=result_stream())
    else:
        rich.print(*evaluation_pages("this model", result), file=result_stream())
