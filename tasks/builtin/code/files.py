"""Rows in the layouts of MBPP and HumanEval, as problems whose answer is their unit tests."""

import re
from collections.abc import Mapping
from typing import Any

from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.rewards.code.execution import check_tests
from forkwise.tasks.builtin.code.blocks import REQUEST, fenced


def read_row(columns: Mapping[str, Any]) -> Problem | None:
    if "test_list" in columns:
        problem = _mbpp(columns)
    elif "entry_point" in columns and "test" in columns:
        problem = _human_eval(columns)
    else:
        return None
    check_tests(problem.answer)
    return problem


def _mbpp(columns: Mapping[str, Any]) -> Problem:
    description = _required(columns, "prompt" if columns.get("text") is None else "text").strip()
    if not (asserts := _lines(columns, "test_list")):
        raise UserError("the column 'test_list' is empty")
    setup = [*_lines(columns, "test_imports"), _text(columns, "test_setup_code").strip()]
    setup = [code for code in setup if code]
    # Only the tests name the function. One is shown, so that a table of answers cannot pass.
    example = fenced("\n".join([*setup, asserts[0]]))
    question = f"{description}\nIt must pass tests such as:\n{example}\n{REQUEST}"
    return Problem(question, "\n".join(setup + asserts), _text(columns, "code").strip())


def _human_eval(columns: Mapping[str, Any]) -> Problem:
    prompt, name = _required(columns, "prompt"), _required(columns, "entry_point").strip()
    stub = re.search(rf"^(?:@.*\n)*+def {re.escape(name)}\s*\(", prompt, re.MULTILINE)
    if not stub:
        raise UserError(f"the prompt defines no function named {name[:40]!r}, its entry_point")
    # Some tests call functions that the prompt defines above the stub.
    parts = [prompt[: stub.start()], _required(columns, "test"), f"check({name})"]
    if not re.search(r"^def check\s*\(", parts[1], re.MULTILINE):
        raise UserError("the column 'test' must define check(candidate)")
    body = _text(columns, "canonical_solution")
    question = f"Complete the function {name}.\n{fenced(prompt.strip())}\n{REQUEST}"
    tests = "\n\n".join(part.strip() for part in parts if part.strip())
    return Problem(question, tests, (prompt + body).strip() if body.strip() else "")


def _text(columns: Mapping[str, Any], name: str) -> str:
    value = columns.get(name)
    if not isinstance(value, str | None):
        raise UserError(f"the column '{name}' must hold text")
    return (value or "").replace("\r\n", "\n")


def _required(columns: Mapping[str, Any], name: str) -> str:
    if not (text := _text(columns, name)).strip():
        raise UserError(f"the column '{name}' is missing or empty")
    return text


def _lines(columns: Mapping[str, Any], name: str) -> list[str]:
    value = columns.get(name)
    if value is None:
        return []
    if not isinstance(value, list | tuple) or not all(isinstance(line, str) for line in value):
        raise UserError(f"the column '{name}' must hold a list of Python statements")
    return [line.strip() for line in value if line.strip()]
