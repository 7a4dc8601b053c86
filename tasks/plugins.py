"""Importing a user's own task or reward, and turning its errors into short messages."""

import importlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random
from types import ModuleType
from typing import Any, SupportsFloat

from forkwise.configs.schema import Reward, Threads
from forkwise.data.answers.reply import reply_of
from forkwise.data.problems import Problem, Turn
from forkwise.data.response import Response
from forkwise.errors import UserError
from forkwise.rewards.own import OwnReward
from forkwise.tasks.task import ProceduralTask, Task, judge_reply, reader_of

_METHODS = ("draw", "trace", "is_correct", "final_answer", "read")
_NOT_ASYNC = "must not be async; make it a plain function that calls asyncio.run"


def import_named(name: str) -> Any:
    where, _, attribute = name.rpartition(":")
    with blamed(name, "its import"):
        module = _run_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
        factory = getattr(module, attribute, None)
    if not callable(factory):
        raise UserError(f"'{name}': {where} has no class or function '{attribute}'")
    return factory


def load_reward(name: str, limits: Reward | None = None) -> OwnReward:
    if ":" not in name:
        raise UserError(f"reward.function is named file.py:function, not '{name}'")
    function = import_named(name)
    if inspect.iscoroutinefunction(function):
        raise UserError(f"the reward '{name}' {_NOT_ASYNC}")
    with blamed(name, "taking (response, problem, default)"):
        inspect.signature(function).bind(None, None, None)

    def guarded(response: Response, problem: Problem, default: float) -> float:
        with blamed(name, f"rewarding {problem.place()}"):
            reward = _plain(function(response, problem, default))
            if isinstance(reward, SupportsFloat) and math.isfinite(reward):
                return float(reward)
            raise TypeError(f"it must return a finite number, not {reward!r:.60}")

    return guarded


def guard_task(name: str, task: object, limits: Reward | None = None) -> Task:
    """Wrap a user's task, so that its results are checked and its errors are reported briefly."""
    if not isinstance(task, Task):
        raise UserError(f"the task '{name}' needs the methods trace and is_correct")
    for method in _METHODS:
        if inspect.iscoroutinefunction(getattr(task, method, None)):
            raise UserError(f"the method {method} of the task '{name}' {_NOT_ASYNC}")
    return (_GuardedProcedural if isinstance(task, ProceduralTask) else _Guarded)(name, task)


@contextmanager
def blamed(name: str, action: str) -> Iterator[None]:
    """Report an exception or an exit from the user's code with the place where it was raised."""
    try:
        yield
    except (UserError, KeyboardInterrupt):
        raise
    except BaseException as error:  # sys.exit(0) would end an unfinished run as a success
        *_, frame = (  # W&B puts a function of its own in place of sys.exit
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.name != "exit"
        )
        ours = frame.filename == __file__ or frame.filename.startswith("<")
        place = "" if ours else f" ({frame.filename}, line {frame.lineno})"
        cause = f"{type(error).__name__}: {error}{place}"
        raise UserError(f"'{name}' failed in {action}: {cause}") from error


class _Guarded:
    def __init__(self, name: str, task: Any) -> None:
        self._name = name
        self._task = task
        if hasattr(task, "final_answer"):
            self.final_answer = self._final_answer

    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        with blamed(self._name, f"trace, on {problem.place()}"):
            return _text(self._task.trace(problem, rng, limits))

    def is_correct(self, response: str, problem: Problem) -> bool:
        with blamed(self._name, f"is_correct, on the response {response[-60:]!r}"):
            verdict = _plain(judge_reply(self._task, problem, response))
            # bool() would take a score of 0.05, NaN or (False, "why") for a right answer.
            if isinstance(verdict, int | float) and verdict in (0, 1):
                return bool(verdict)
            raise TypeError(f"it must return True or False, not {verdict!r:.60}")

    def _final_answer(self, response: str) -> str:
        with blamed(self._name, "final_answer"):
            return _text(self._task.final_answer(reply_of(response))) or ""

    def read(self, columns: Mapping[str, Any]) -> Problem | None:
        read_row = reader_of(self._task)
        with blamed(self._name, "read"):
            problem = read_row(columns) if read_row else None
            return None if problem is None else _checked(problem)


class _GuardedProcedural(_Guarded):
    def draw(self, rng: Random) -> Problem:
        with blamed(self._name, "draw"):
            return _checked(self._task.draw(rng))


def _plain(result: Any) -> Any:
    """Unwrap a NumPy or PyTorch scalar that the user's code returned, and refuse a coroutine."""
    if inspect.iscoroutine(result):  # a decorator or a lambda hides that a function is async
        result.close()
        raise TypeError(f"it {_NOT_ASYNC}")
    return result.item() if hasattr(result, "item") else result


def _text(result: object) -> str | None:
    if (text := _plain(result)) is None or isinstance(text, str):
        return text
    raise TypeError(f"it must return text or None, not {type(text).__name__}")


def _turn(turn: object) -> Turn:
    match turn:
        case (str(role), str(text)) | {"role": str(role), "content": str(text)}:
            return role, text
    raise TypeError(f"a turn of `history` must be a pair (role, text), not {turn!r:.60}")


def _checked(problem: object) -> Problem:
    match problem := _plain(problem):
        case Problem(question=str(), answer=str(), solution=str(), text=str()):
            history = tuple(map(_turn, problem.history))
            return replace(problem, history=history, difficulty=str(problem.difficulty))
    raise TypeError("it must return a Problem whose question, answer and solution are text")


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"forkwise_task_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # for the file's own imports; last, so that it shadows nothing
    # Dataclasses look their module up by name.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
