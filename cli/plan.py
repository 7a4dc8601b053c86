"""The `plan` command."""

import json
from typing import Annotated

import rich
from typer import Option

from forkwise.cli.options import Json, Overrides, Recipe
from forkwise.configs.load import load_config
from forkwise.console import quiet_libraries
from forkwise.report.terminal.plan import plan_pages
from forkwise.stdout import result_stream


def plan(
    recipe: Recipe,
    overrides: Overrides = None,
    as_json: Json = False,
    memory: Annotated[float | None, Option(min=0.001, max=1e6, help="GiB per GPU.")] = None,
) -> None:
    """Estimate a recipe's memory, disk space and hours, and recommend how to shard it."""
    config = load_config(recipe, overrides or ())
    from forkwise.launch.planner.search import model_config, plan_run, target_gpu

    quiet_libraries()
    result = plan_run(config, model_config(config), target_gpu(config, memory))
    if as_json:
        print(json.dumps(result), file=result_stream())
    else:
        rich.print(*plan_pages(result), sep="\n", file=result_stream())
