"""Matching the braces of LaTeX, for whatever reads a boxed answer."""

import re

_BRACE = re.compile(r"\\.|[{}]")


def closing_brace(text: str, start: int, stop: int) -> int | None:
    """The index of the brace that closes the one just before `start`, if it is before `stop`."""
    depth = 1
    for brace in _BRACE.finditer(text, start, stop):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None
