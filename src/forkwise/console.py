"""Progress and messages, all on standard error."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

# No markup: paths and questions are printed as they are.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_LINES_WHEN_PIPED = 10
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[..., None]]:
    """Show a bar, and yield `update(done, total, note="")`. A pipe gets a line for each tenth."""
    bar = progress.Progress(
        progress.TextColumn("{task.description:<16}", markup=False),
        progress.BarColumn(bar_width=12),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=console,
    )
    task = bar.add_task(title, total=None, note="")

    def update(done: int, total: int, note: str = "") -> None:
        bar.update(task, completed=done, total=total, note=note)
        every = max(total // _LINES_WHEN_PIPED, 1)
        if note and not console.is_terminal and done % every == 0 and done < total:
            console.print(f"{title} {done}/{total} {note}")

    with bar:
        yield update


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(f"{record.levelname.lower()}: {printable(record.getMessage())}")


def show_warnings() -> None:
    logging.getLogger("forkwise").handlers = [_Handler()]


def quiet_libraries() -> None:
    """Silence transformers' progress bars and notices, which would garble ours."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()


def printable(text: str) -> str:
    """Escape control characters, so that no model or file can steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
