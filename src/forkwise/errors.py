"""The exceptions that the command line reports, and help in wording them."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake that the user can fix. The command line prints it and exits with 2."""


class RankFailure(RuntimeError):
    """A process of the run has died. The command line prints it and exits with 1."""


class Paused(Exception):
    """The run was asked to stop, and the same command will resume it."""


def explain(error: Exception) -> str | None:
    """Return a message for an error that the user can fix, and None for a bug."""
    # Libraries written in Rust report a full disk with exceptions of their own.
    if any(cause in str(error) for cause in ("No space left on device", "Disk quota exceeded")):
        return f"the disk is full ({error}). Make room, and give the same command again."
    return str(error) if isinstance(error, UserError | OSError) else None


def suggest(name: str, known: Iterable[str], otherwise: Iterable[str] = ()) -> str:
    """Write a sentence that suggests the nearest known name, or lists them if none is near."""
    names = list(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(otherwise or names)}."
