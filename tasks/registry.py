"""Finding a task by its name or its import path."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin, get_type_hints

from forkwise.configs.schema import Reward
from forkwise.errors import UserError, suggest
from forkwise.tasks.builtin.arithmetic import Arithmetic
from forkwise.tasks.builtin.code.task import Code
from forkwise.tasks.builtin.countdown.task import Countdown
from forkwise.tasks.builtin.maths import Maths
from forkwise.tasks.builtin.powers import Powers
from forkwise.tasks.builtin.search import Search
from forkwise.tasks.builtin.tool_calls import ToolCalls
from forkwise.tasks.plugins import blamed, guard_task, import_named
from forkwise.tasks.task import Task

BUILT_IN: dict[str, type[Task]] = {
    "powers": Powers,
    "search": Search,
    "countdown": Countdown,
    "arithmetic": Arithmetic,
    "math": Maths,
    "code": Code,
    "calls": ToolCalls,
}


def load_task(name: str, options: Mapping[str, Any], limits: Reward | None = None) -> Task:
    """Construct a task, named as a built-in, `file.py:Class` or `module:Class`, from options.

    A checker that waits keeps to the time-out and the concurrency of `limits`.
    """
    if name not in BUILT_IN and ":" not in name:
        hint = suggest(name, BUILT_IN)
        raise UserError(f"unknown task '{name}'. {hint} Your own is named file.py:Class.")
    factory = BUILT_IN.get(name) or import_named(name)
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "none: set task.options={}"
        raise UserError(f"task.options: {error}; the task '{name}' takes {takes}") from None
    if name in BUILT_IN:
        task = factory(**options)
        if isinstance(task, Code) and limits:
            task.concurrency = limits.concurrency
        return task
    with blamed(name, "its constructor"):
        return guard_task(name, factory(**options), limits)


def choices_of(name: str, option: str) -> tuple[str, ...]:
    """List the words that an option of a built-in task takes, if it takes only a few."""
    hint = get_type_hints(BUILT_IN[name]).get(option) if name in BUILT_IN else None
    return get_args(hint) if get_origin(hint) is Literal else ()
