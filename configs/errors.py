"""The one exception that means "the input is wrong", and help in wording it."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake that the user can mend. The command line prints it and exits with 2."""


def suggest(name: str, known: Iterable[str], otherwise: Iterable[str] = ()) -> str:
    """A sentence that offers the nearest known name, or a list when none is near."""
    names = list(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(otherwise or names)}."
