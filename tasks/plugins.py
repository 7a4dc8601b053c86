"""Importing a user's own task or reward, and turning its errors into short messages."""

import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from types import ModuleType
from typing import Any

from forkwise.configs.schema import Reward, Threads
from forkwise.data.answers.reply import reply_of
from forkwise.data.problems import Problem, Turn
from forkwise.errors import UserError
from forkwise.rewards.calls import Call, Caller, Failure, check_failures, describe, one_for_each
from forkwise.rewards.own import OwnReward, RewardFunction
from forkwise.tasks.task import ProceduralTask, Task, judge_reply, reader_of

_METHODS = ("draw", "trace", "final_answer", "read")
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
    return OwnReward([RewardFunction(name, import_named(name), limits or Reward())])


def guard_task(name: str, task: object, limits: Reward | None = None) -> Task:
    """Wrap a user's task, so that its results are checked and its errors are reported briefly."""
    if not isinstance(task, Task):
        raise UserError(f"the task '{name}' needs the methods trace and is_correct")
    for method in _METHODS:
        if inspect.iscoroutinefunction(getattr(task, method, None)):
            raise UserError(f"the method {method} of the task '{name}' {_NOT_ASYNC}")
    guarded = _GuardedProcedural if isinstance(task, ProceduralTask) else _Guarded
    return guarded(name, task, limits or Reward())


@contextmanager
def blamed(name: str, action: str) -> Iterator[None]:
    """Report an exception or an exit from the user's code with the place where it was raised."""
    try:
        yield
    except (UserError, KeyboardInterrupt):
        raise
    except BaseException as error:  # sys.exit(0) would end an unfinished run as a success
        raise UserError(describe(name, action, error)) from error


class _Guarded:
    def __init__(self, name: str, task: Any, limits: Reward) -> None:
        self._name = name
        self._task = task
        self._checker = Caller(name, task.is_correct, limits)
        parameters = inspect.signature(task.is_correct).parameters
        self._takes_batch = parameters.keys() >= {"responses", "problems"}
        if hasattr(task, "final_answer"):
            self.final_answer = self._final_answer

    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        with blamed(self._name, f"trace, on {problem.place()}"):
            return _text(self._task.trace(problem, rng, limits))

    def is_correct(self, response: str, problem: Problem) -> bool:
        return judge_reply(self, problem, response)

    @property
    def judges_side_by_side(self) -> bool:
        return self._takes_batch or self._checker.width > 1

    def judge_together(
        self, replies: Sequence[tuple[str, Problem]], *, strict: bool
    ) -> list[bool | Failure]:
        """Judge replies side by side, or in batches of `reward.concurrency`."""
        caller, verdicts = self._checker, list[bool | Failure]()
        size = caller.limits.concurrency if self._takes_batch else max(len(replies), 1)
        for start in range(0, len(replies), size):
            piece = replies[start : start + size]
            if self._takes_batch:
                call_for = partial(self._call_on_batch, piece)
                verdicts += caller.run_batch(call_for, len(piece), 1, strict=strict)
            else:
                calls = [self._call_on_one(*pair) for pair in piece]
                verdicts += caller.run(calls, strict=strict)
            if strict:
                failures = [each.message for each in verdicts[start:] if isinstance(each, Failure)]
                check_failures(failures, len(verdicts), strict=True)
        return verdicts

    def _call_on_one(self, reply: str, problem: Problem) -> Call[bool]:
        invoke = partial(self._checker.function, reply, problem)
        return Call(f"is_correct, on the response {reply[-60:]!r}", invoke, _verdict)

    def _call_on_batch(
        self, replies: Sequence[tuple[str, Problem]], part: range
    ) -> Call[list[bool]]:
        texts, problems = zip(*replies[part.start : part.stop], strict=True)
        return Call(
            f"is_correct, on a batch that starts with {texts[0][-60:]!r}",
            partial(self._checker.function, responses=[*texts], problems=[*problems]),
            lambda result: [*map(_verdict, one_for_each(result, len(part)))],
        )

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


def _verdict(result: Any) -> bool:
    # bool() would take a score of 0.05, NaN or (False, "why") for a right answer.
    if isinstance(verdict := _plain(result), int | float) and verdict in (0, 1):
        return bool(verdict)
    raise TypeError(f"it must return True or False, not {verdict!r:.60}")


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
            if type(problem) is Problem and problem.columns:  # a run's cache holds it as JSON
                problem = replace(problem, columns=json.loads(json.dumps(dict(problem.columns))))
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
