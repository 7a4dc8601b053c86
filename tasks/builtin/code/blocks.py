"""Markdown code blocks: how a program is asked for, written and found."""

import re
from textwrap import dedent

REQUEST = "Answer with the whole program in one Python code block."

# Possessive, so that a long run of backticks takes linear time.
_OPENING = re.compile(r"(?<!`)(`{3,}+) *+([\w+#-]*+)\s*+$")
_PYTHON = ("python", "python3", "py")


def fenced(program: str, language: str = "python") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", program))])
    return f"{fence}{language}\n{program}\n{fence}"


def as_response(solution: str) -> str:
    """Put a reference solution in a code block, unless it is prose that has one already."""
    if last_program(solution) is not None:
        try:
            # Source may hold a block too, in a docstring. Compiling runs nothing.
            compile(solution, "<solution>", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return solution
    return fenced(solution)


def last_program(response: str) -> str | None:
    """The last block marked as Python, or else the last unmarked one. None if it is left open."""
    last: dict[str, str | None] = {}
    lines = iter(response.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if not (opening := _OPENING.search(line)):
            continue
        fence, language = opening[1], opening[2].lower()
        language = "python" if language in _PYTHON else language
        last[language] = None
        body: list[str] = []
        for inner in lines:
            if inner.strip().startswith(fence) and not inner.strip().strip("`"):
                last[language] = dedent("\n".join(body))
                break
            body.append(inner)
    return last.get("python", last.get(""))
