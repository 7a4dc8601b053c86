"""The `report` command."""

from forkwise.launch.adoption import adopt_run
from forkwise.launch.arguments import RunDir
from forkwise.launch.run_folder import RunFolder
from forkwise.launch.stdout import result_stream


def report(run: RunDir) -> None:
    """Write a run's report.html, as far as the run has come, and print its path."""
    record = (folder := RunFolder(run)).as_record()
    from forkwise.report.page import report_page

    adopt_run(folder)
    folder.output(folder.report).write_text(report_page(record))
    print(folder.report, file=result_stream())
