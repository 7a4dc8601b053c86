"""The command line. Each command checks its input before it imports torch."""

import sys
from collections.abc import Callable

import typer

from forkwise.cli.bench import bench, calibrate
from forkwise.cli.eval import evaluate_model
from forkwise.cli.export import export
from forkwise.cli.generate import generate
from forkwise.cli.inspect import inspect
from forkwise.cli.merge import merge
from forkwise.cli.plan import plan
from forkwise.cli.report import report
from forkwise.cli.run import run
from forkwise.cli.serve import serve
from forkwise.cli.synth import synth
from forkwise.console import console, printable, show_warnings
from forkwise.errors import RankFailure, explain
from forkwise.stdout import reserved_stdout

app = typer.Typer(
    help="Teach a language model when to split its reasoning into threads.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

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
    app.command(name)(reserved_stdout()(command))  # per command, so that --help stays on stdout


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
