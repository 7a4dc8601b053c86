"""The `eval` command."""

import json
import re
from collections.abc import Sequence
from glob import glob
from pathlib import Path
from typing import Annotated

import rich
from typer import Argument, Option

from forkwise.cli.options import BatchSize, Json, Seed, ServerUrl, TaskName, TopK, TopP
from forkwise.configs.schema import Eval
from forkwise.errors import UserError
from forkwise.launch.evaluate import evaluate
from forkwise.stdout import result_stream

_MORE = "More problems, for one table of them all, and settings to override, each as key=value."
_BASELINE = "Compare with sequential, width=N, race=N, vote=N or another model. May be repeated."
_TEMPERATURE = "The temperature. By default 0, or 1 with several samples, votes, top-p or top-k."


def evaluate_model(
    model: Annotated[str, Argument(help="A model folder or Hub id, or a run's folder.")],
    problems: Annotated[str, Argument(help="A task's name, a file or a Hub dataset.")],
    more: Annotated[list[str] | None, Argument(help=_MORE)] = None,
    as_json: Json = False,
    limit: Annotated[int | None, Option(min=1, help="Evaluate only this many problems.")] = None,
    seed: Seed = 0,
    task: TaskName = None,
    rollouts: Annotated[Path | None, Option(dir_okay=False, help="A file for all answers.")] = None,
    temperature: Annotated[float | None, Option(min=0, help=_TEMPERATURE)] = None,
    top_p: TopP = 1.0,
    top_k: TopK = 0,
    samples: Annotated[int, Option(min=1, max=1024, help="Answers per problem, for avg@k.")] = 1,
    baseline: Annotated[list[str] | None, Option(help=_BASELINE)] = None,
    batch_size: BatchSize = Eval.batch_size,
    server: ServerUrl = None,
) -> None:
    """Measure a model's accuracy, critical path and use of threads, and compare it with others."""
    settings = [word for word in more or () if _is_setting(word)]
    others = [word for word in more or () if word not in settings]
    result = evaluate(
        model,
        _by_name([problems, *others]) if others else problems,
        *settings,
        limit=limit,
        samples=samples,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        baselines=baseline or (),
        task=task,
        seed=seed,
        batch_size=batch_size,
        server=server,
        rollouts=rollouts,
    )
    if as_json:
        print(json.dumps(result.to_json()), file=result_stream())
    else:
        rich.print(result, file=result_stream())


def _is_setting(word: str) -> bool:
    """Whether an argument is a key=value, and no path such as split=test/aime.parquet."""
    return bool(re.match(r"[\w.-]+=", word)) and not glob(word)  # noqa: PTH207


def _by_name(sources: Sequence[str]) -> dict[str, str]:
    """Name files without their folders and suffixes, if that still tells them apart."""
    names = [Path(each).stem if Path(each).is_file() else each for each in sources]
    named = dict(zip(names if len({*names}) == len(names) else sources, sources, strict=True))
    if len(named) < len(sources):
        raise UserError(f"the same problems are given twice: {' '.join(sources)}")
    return named
