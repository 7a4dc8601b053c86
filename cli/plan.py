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
    memory: Annotated[float | None, Option(min=0.001, max=1e6, help="Of one GPU, in GiB.")] = None,
) -> None:
    """Work out what a recipe needs on each device, and the best way to shard it."""
    config = load_config(recipe, overrides or ())
    from forkwise.launch.planner.search import gpu, model_config, whole_plan

    quiet_libraries()
    found = whole_plan(config, model_config(config), gpu(config, memory))
    if as_json:
        print(json.dumps(found), file=result_stream())
    else:
        rich.print(*plan_pages(found), sep="\n", file=result_stream())
