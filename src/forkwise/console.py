"""Progress and messages, all on standard error."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

# No markup: paths and questions are printed as they are. A notebook gets plain lines, as a pipe
# does: it sets FORCE_COLOR, but would store every frame of a bar.
console = Console(
    stderr=True,
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
    force_jupyter=False,
    force_terminal=None if sys.stderr.isatty() else False,
)

_LINES_WHEN_PIPED = 10
_SILENT_SECONDS = 60  # after which a pipe gets a line, whatever the share that is done
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[..., None]]:
    """Show a bar, and yield `update(done, total, note="")`. A pipe gets a line now and then."""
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
    last_line = time.monotonic()

    def update(done: int, total: int, note: str = "") -> None:
        nonlocal last_line
        bar.update(task, completed=done, total=total, note=note)
        is_due = bool(note) and done % max(total // _LINES_WHEN_PIPED, 1) == 0
        is_due = is_due or time.monotonic() - last_line > _SILENT_SECONDS
        if is_due and not console.is_terminal and done < total:
            console.print(f"{title} {done}/{total} {note}".rstrip())
            last_line = time.monotonic()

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


@contextmanager
def libraries_quieted() -> Iterator[None]:
    """Call `quiet_libraries` for the length of a block, in a process that is the user's."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars
    from transformers.utils import logging as transformers_logging

    level, bars = (
        transformers_logging.get_verbosity(),
        transformers_logging.is_progress_bar_enabled(),
    )
    hub_is_quiet = are_progress_bars_disabled()  # transformers switches these along with its own
    quiet_libraries()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
        if bars:
            transformers_logging.enable_progress_bar()
        if hub_is_quiet:
            disable_progress_bars()


def printable(text: str) -> str:
    """Escape control characters, so that no model or file can steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
