"""`forkwise.run`, which runs a recipe in a process of its own.

Training seeds the global generators, sets variables, holds a GPU, opens W&B runs and starts ranks
that import the main module again. None of that may touch the script or notebook that calls it.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from forkwise.configs.load import read_config
from forkwise.console import show_warnings
from forkwise.errors import Paused, RankFailure, UserError, explain
from forkwise.launch.overrides import check_strings
from forkwise.launch.run import PAUSED, run_recipe
from forkwise.launch.run_result import RunResult

_INSIDE = "FORKWISE_INSIDE_RUN"
_RELAY_SECONDS = 0.2
_REFUSED = 2  # the exit code of a command after a mistake in its input


def run(recipe: str | Path, *settings: str) -> RunResult:
    """Run or resume a recipe, as `forkwise run` does, with each setting as `key=value`.

    It raises `UserError` for a mistake in the input, `RankFailure` if a process of the run dies,
    and `Paused` if the run is asked to stop. After the last two, the same call goes on.
    """
    check_strings(settings)
    _check_caller(settings)
    recipe = os.path.expanduser(recipe)  # noqa: PTH111
    folder = read_config(recipe, settings).run.dir
    with tempfile.TemporaryDirectory() as scratch:
        failure = Path(scratch, "failure.pickle")
        code = _run_child([str(failure), recipe, *settings], Path(scratch, "log"))
        if failure.exists():
            raise pickle.loads(failure.read_bytes())
    if code == PAUSED:
        raise Paused(f"the run in {folder} has paused. The same call goes on from here.")
    if code == _REFUSED:
        raise UserError("rank 0 has refused the run, with the error above")
    if code:
        cause = f"was killed by signal {-code}" if code < 0 else "failed with the error above"
        raise RankFailure(f"the run {cause}")
    return RunResult.load(folder)


def _check_caller(settings: tuple[str, ...]) -> None:
    if _INSIDE in os.environ:
        raise UserError(
            "a file that the run imports for its task or reward calls forkwise.run itself. "
            'Put that call under `if __name__ == "__main__":`'
        )
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(
            "forkwise.run starts its own ranks. Call it from one process, with launch.ranks or "
            "launch.hostfile, or have the launcher start `python -m forkwise run`"
        )
    for setting in settings:
        if "=__main__:" in setting:
            raise UserError(f"{setting}: the run has a process of its own. Name a file.py:name")


def _run_child(arguments: list[str], log: Path) -> int:
    """Run `_main`, and return its exit code. Whatever it prints goes to `sys.stderr`."""
    # With this path, the child finds the modules of the user's tasks where the caller does.
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    with log.open("wb") as sink, log.open(encoding="utf-8", errors="replace") as source:
        # A terminal gets the progress bars. A notebook's stream has no descriptor to inherit.
        output = sys.stderr if sys.stderr.isatty() and sys.stderr is sys.__stderr__ else sink
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | {_INSIDE: "1", "PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,  # so that Ctrl-C reaches it once, from here
        ) as child:
            try:
                return _wait(child, source.read)
            except BaseException:
                child.send_signal(signal.SIGINT)
                _wait(child, source.read)
                raise
            finally:
                child.kill()  # after a second Ctrl-C


def _wait(child: subprocess.Popen[bytes], read: Callable[[], str]) -> int:
    while True:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_RELAY_SECONDS)
        if text := read():
            print(text, end="", file=sys.stderr, flush=True)
        if child.returncode is not None:
            return child.returncode


def _main(failure: str, recipe: str, *settings: str) -> int:
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may ignore it
    show_warnings()
    try:
        return run_recipe(recipe, settings, lambda _: None)
    except KeyboardInterrupt:
        return 1
    except Exception as error:
        Path(failure).write_bytes(pickle.dumps(_for_caller(error)))
        return 1


def _exit_with_caller() -> None:
    """Wait on standard input, which closes when the caller ends, even if it is killed."""
    os.read(0, 1)
    os._exit(1)


def _for_caller(error: Exception) -> Exception:
    """Turn an error into one that survives pickling. A bug keeps its traceback, as text."""
    if isinstance(error, RankFailure):
        return error
    if (message := explain(error)) is not None:
        return UserError(message)
    return RuntimeError("the run failed:\n" + "".join(traceback.format_exception(error)))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
