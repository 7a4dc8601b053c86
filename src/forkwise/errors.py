"""The exceptions that the command line reports, and help in wording them."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake that the user can mend. The command line prints it and exits with 2."""


class RankFailure(RuntimeError):
    """A process of the run has died. The command line prints it and exits with 1."""


def explain(error: Exception) -> str | None:
    """A message for what the user can mend, and none for a fault of the program."""
    # Libraries written in Rust report a full disk with exceptions of their own.
    if any(cause in str(error) for cause in ("No space left on device", "Disk quota exceeded")):
        return f"the disk is full ({error}). Make room, and give the same command again."
    return str(error) if isinstance(error, UserError | OSError) else None


def suggest(name: str, known: Iterable[str], otherwise: Iterable[str] = ()) -> str:
    """A sentence that offers the nearest known name, or a list when none is near."""
    names = list(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(otherwise or names)}."


class Paused(Exception):
    """The run was asked to stop, and the same command will go on from here."""
