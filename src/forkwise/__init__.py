"""Teach a language model when to split its reasoning into threads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forkwise.data.markup import Branch, escape, race, spawn
    from forkwise.data.problems import Problem
    from forkwise.data.response import Response
    from forkwise.data.rollout import Rollout
    from forkwise.engine.reasoner import Reasoner
    from forkwise.errors import Paused, RankFailure, UserError
    from forkwise.launch.evaluate import evaluate
    from forkwise.launch.results import Benchmarks, Evaluation
    from forkwise.launch.run_process import run
    from forkwise.launch.run_result import RunResult
    from forkwise.launch.trainers import GRPOTrainer, SFTTrainer

__all__ = [
    "Benchmarks",
    "Branch",
    "Evaluation",
    "GRPOTrainer",
    "Paused",
    "Problem",
    "RankFailure",
    "Reasoner",
    "Response",
    "Rollout",
    "RunResult",
    "SFTTrainer",
    "UserError",
    "escape",
    "evaluate",
    "race",
    "run",
    "spawn",
]

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "Benchmarks": "launch.results",
    "Branch": "data.markup",
    "Evaluation": "launch.results",
    "GRPOTrainer": "launch.trainers",
    "Paused": "errors",
    "Problem": "data.problems",
    "RankFailure": "errors",
    "Reasoner": "engine.reasoner",
    "Response": "data.response",
    "Rollout": "data.rollout",
    "RunResult": "launch.run_result",
    "SFTTrainer": "launch.trainers",
    "UserError": "errors",
    "escape": "data.markup",
    "evaluate": "launch.evaluate",
    "race": "data.markup",
    "run": "launch.run_process",
    "spawn": "data.markup",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'forkwise' has no attribute '{name}'")
    return getattr(import_module(f"forkwise.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
