"""The `report` command."""

from forkwise.cli.options import RunDir
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.loading import load_run
from forkwise.launch.run_folder.migrate import adopt_run
from forkwise.stdout import result_stream


def report(run: RunDir) -> None:
    """Write a run's report.html, as far as the run has come, and print its path."""
    record = load_run(folder := RunFolder(run))
    from forkwise.report.html.page import report_page

    adopt_run(folder)
    folder.output(folder.report).write_text(report_page(record))
    print(folder.report, file=result_stream())
