"""The `eval` command."""

import json
import logging
import time
from pathlib import Path
from statistics import fmean
from typing import Annotated

import rich
from typer import Argument, Option

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Eval
from forkwise.data.response import Row
from forkwise.data.trace import Status
from forkwise.launch.arguments import Json, Model, Overrides, Seed, ServerUrl, TaskName
from forkwise.launch.console import progress_bar, quiet_libraries
from forkwise.launch.judging import choose_problems, model_settings, split_settings
from forkwise.launch.sources import check_model_name
from forkwise.report.baselines import Baseline, read_baseline, vote
from forkwise.report.table import evaluation_pages

_CUT_SHORT = 0.1
_BASELINE = "sequential, width=N, race=N, vote=N or another model. It may be given several times."

_log = logging.getLogger(__name__)


def evaluate_model(
    model: Model,
    problems: Annotated[str, Argument(help="A task's name, a file or a Hub dataset.")],
    overrides: Overrides = None,
    as_json: Json = False,
    limit: Annotated[int | None, Option(min=1, help="How many problems.")] = None,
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
    usage, given = split_settings(overrides or ())
    settings = model_settings(usage, server)
    checker, chosen = choose_problems(model, problems, task, given, limit, seed)
    if rollouts and rollouts.resolve() == Path(problems).resolve():
        raise UserError(f"--rollouts would overwrite the problems in {problems}")
    from forkwise.engine.folder import load_model_config
    from forkwise.engine.precision import release_device
    from forkwise.engine.reasoner import Reasoner
    from forkwise.report.evaluation import evaluate, write_rollouts

    quiet_libraries()
    # What would fail after the work fails now.
    for name in filter(None, (other.model for other in baselines.values())):
        load_model_config(name)
    if rollouts:
        rollouts.parent.mkdir(parents=True, exist_ok=True)
        rollouts.touch()

    def measure(title: str, reasoner: Reasoner, how: Baseline) -> tuple[list[Row], float]:
        heat = float(samples > 1) if temperature is None else temperature
        began = time.perf_counter()
        with progress_bar(title) as update:
            rows = evaluate(
                *(reasoner.using(*how.settings), checker, chosen),
                batch_size=batch_size,
                temperature=(temperature or 1.0) if how.votes else heat,
                samples=how.votes or samples,
                fixed=how.fixed,
                progress=update,
            )
        if how.votes:
            groups = (rows[at : at + how.votes] for at in range(0, len(rows), how.votes))
            rows = [vote(group, checker, reasoner.usage) for group in groups]
        cut_short = fmean(row["status"] is not Status.COMPLETE for row in rows)
        if baselines and cut_short > _CUT_SHORT:
            _log.warning(
                "%s: %.0f%% of the answers did not complete, so their lengths and any speed-up "
                "against them mean little.",
                *(title, 100 * cut_short),
            )
        return rows, time.perf_counter() - began

    reasoner = Reasoner(model, *settings, seed=seed)
    ours = measure("eval", reasoner, Baseline())
    if rollouts:
        write_rollouts(rollouts, ours[0])
    theirs = {
        name: measure(name, reasoner, how) for name, how in baselines.items() if not how.model
    }
    del reasoner
    for name, how in baselines.items():
        if how.model:  # a server has the first model only
            release_device()
            theirs[name] = measure(
                name, Reasoner(how.model, *usage, "server.url=null", seed=seed), how
            )
    result = _result(ours, {name: theirs[name] for name in baselines})
    if as_json:
        print(json.dumps(result))
    else:
        rich.print(*evaluation_pages("this model", result))


def _result(ours: tuple[list[Row], float], theirs: dict[str, tuple[list[Row], float]]) -> Row:
    """Each has its rows and the seconds that they took in all."""
    from forkwise.report.figures import summarize
    from forkwise.report.intervals import compare

    everyones = [row for rows, _ in (ours, *theirs.values()) for row in rows]

    def figures(rows: list[Row], seconds: float) -> Row:
        clock = {"seconds": fmean(row["seconds"] for row in rows), "total_seconds": seconds}
        return summarize(rows, everyones) | clock

    compared = {
        name: figures(*other) | {"comparison": compare(ours[0], other[0])}
        for name, other in theirs.items()
    }
    return figures(*ours) | ({"baselines": compared} if compared else {})
