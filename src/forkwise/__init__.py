"""Teach a language model when to split its reasoning into threads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forkwise.data.markup import Branch, escape, race, spawn
    from forkwise.data.problems import Problem
    from forkwise.data.response import Response
    from forkwise.engine.reasoner import Reasoner
    from forkwise.errors import UserError

__all__ = ["Branch", "Problem", "Reasoner", "Response", "UserError", "escape", "race", "spawn"]

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "Branch": "data.markup",
    "Problem": "data.problems",
    "Reasoner": "engine.reasoner",
    "Response": "data.response",
    "UserError": "errors",
    "escape": "data.markup",
    "race": "data.markup",
    "spawn": "data.markup",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'forkwise' has no attribute '{name}'")
    return getattr(import_module(f"forkwise.{_MODULES[name]}"), name)
