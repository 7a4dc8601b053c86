"""Finding a task by its name or its import path."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from forkwise.configs.errors import UserError, suggest
from forkwise.tasks.maths import Maths
from forkwise.tasks.powers import Powers
from forkwise.tasks.task import Task

BUILT_IN: dict[str, type[Task]] = {"powers": Powers, "math": Maths}


def load_task(name: str, options: Mapping[str, Any]) -> Task:
    """`name` is built in, `file.py:Class` or `module:Class`. The options go to the constructor."""
    factory = BUILT_IN.get(name) or _import(name)
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no options"
        raise UserError(f"task.options: {error}; the task '{name}' takes {takes}") from None
    task = factory(**options)
    if not isinstance(task, Task):
        raise UserError(f"the task '{name}' needs the methods trace and is_correct")
    return task


def _import(name: str) -> Any:
    where, colon, attribute = name.rpartition(":")
    if not colon or not where:
        raise UserError(
            f"unknown task '{name}'. {suggest(name, BUILT_IN)} Your own is named file.py:Class."
        )
    try:
        module = _run_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (ImportError, OSError, SyntaxError) as error:
        raise UserError(f"cannot import the task '{name}': {error}") from None
    if not callable(factory := getattr(module, attribute, None)):
        raise UserError(f"cannot import the task '{name}': {where} has no class '{attribute}'")
    return factory


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"forkwise_task_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    # Dataclasses look their module up by name.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
