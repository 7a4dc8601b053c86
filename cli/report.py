"""The `report` command."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from forkwise.console import console, printable
from forkwise.errors import UserError
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.loading import load_run, with_benchmarks
from forkwise.launch.run_folder.migrate import adopt_run
from forkwise.stdout import result_stream
from forkwise.storage.ownership import Output

_DOCTYPE = b"<!doctype html>"

Runs = Annotated[list[Path], Argument(help="A run's folder, or several to compare.")]
Out = Annotated[
    Path | None, Option(dir_okay=False, help="The HTML file to write, in place of RUN/report.html.")
]


def report(runs: Runs, out: Out = None) -> None:
    """Write a run's report as far as the run has come, or compare runs, and print the path."""
    folders = {run.resolve(): RunFolder(run) for run in runs}
    if len(folders) < len(runs):
        raise UserError("a run is named twice. Name each run once.")
    first, chosen = RunFolder(runs[0]), _chosen_output([*folders.values()], out)
    if len(runs) > 1:
        page = _compare(folders)
    else:
        from forkwise.report.html.page import report_page

        page = report_page(load_run(first))
    path = chosen.path if chosen else first.report
    try:
        if chosen:
            chosen.write_text(page)
        else:
            adopt_run(first)
            first.write_report(page)
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}. Give --out a file somewhere else."
        ) from error
    print(path, file=result_stream())


def _compare(folders: Mapping[Path, RunFolder]) -> str:
    """Show the paired differences on standard error, and return the comparison's page."""
    from forkwise.report.comparison import label_runs, pair_runs
    from forkwise.report.html.comparison_page import comparison_page
    from forkwise.report.terminal.comparison import differences_table

    runs = label_runs({path: with_benchmarks(f, load_run(f)) for path, f in folders.items()})
    if pairs := pair_runs(runs):
        console.print(printable("\n".join(f"{run.tag}: {run.name}" for run in runs)))
        console.print(differences_table(pairs), soft_wrap=False)
    return comparison_page(runs, pairs)


def _chosen_output(folders: Sequence[RunFolder], out: Path | None) -> Output | None:
    """Check `--out` before any work. Returns None where it stands for the run's own report."""
    if out is None or out.resolve() in [folder.report.resolve() for folder in folders]:
        if len(folders) > 1:
            raise UserError("a comparison needs --out FILE, which may not be a run's report.html.")
        return None
    (output := Output(out)).check()
    if out.exists():  # forkwise wrote it, but it may be a file of rollouts
        with out.open("rb") as file:
            if file.read(len(_DOCTYPE)) != _DOCTYPE:
                raise UserError(f"{out} is not a report, and would be replaced. Name another file.")
    return output
