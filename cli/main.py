"""The command line. Each command checks its input before it imports torch."""

import json
import sys
from collections.abc import Callable
from typing import Annotated

import rich
import typer
from typer import Option

from forkwise.cli.bench import bench, calibrate
from forkwise.cli.eval import evaluate_model
from forkwise.cli.generate import generate
from forkwise.cli.inspect import inspect
from forkwise.cli.merge import merge
from forkwise.cli.options import Json, Overrides, Recipe
from forkwise.cli.report import report
from forkwise.cli.run import run, synth
from forkwise.cli.serve import serve
from forkwise.configs.load import load_config
from forkwise.console import console, quiet_libraries, show_warnings
from forkwise.errors import RankFailure, explain
from forkwise.launch.export.export import export
from forkwise.report.terminal.live import printable
from forkwise.report.terminal.plan import plan_pages
from forkwise.stdout import reserved_stdout, result_stream

app = typer.Typer(
    help="Teach a language model when to split its reasoning into threads.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run,
    "plan": plan,
    "synth": synth,
    "report": report,
    "eval": evaluate_model,
    "inspect": inspect,
    "generate": generate,
    "export": export,
    "serve": serve,
    "merge": merge,
    "bench": bench,
    "calibrate": calibrate,
}
for name, command in _COMMANDS.items():
    app.command(name)(reserved_stdout()(command))  # and not the whole app, whose help is a result


def main() -> None:
    show_warnings()
    if sys.argv[1:] and sys.argv[1].startswith("--local_rank="):  # from DeepSpeed's launcher
        del sys.argv[1]
    try:
        app()
    except RankFailure as error:
        console.print(f"error: {error}. The same command goes on from the last checkpoint.")
        sys.exit(1)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        console.print(f"error: {printable(message)}")
        sys.exit(2)
