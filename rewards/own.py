"""A user's own reward: functions of one rollout or of a batch, whose weighted results add up."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Protocol, SupportsFloat, TypeVar

from forkwise.configs.schema import Reward
from forkwise.data.problems import Problem
from forkwise.data.rollout import Rollout
from forkwise.errors import UserError
from forkwise.rewards.batch_arguments import BatchArguments
from forkwise.rewards.calls import Call, Caller, Failure, check_failures, one_for_each
from forkwise.rewards.waiting import on_thread

_Value = TypeVar("_Value")
_Parts = dict[str, float]  # a plain number is the part "", and no score has no parts

_MAX_BLANK_STEPS = 3


class Ranks(Protocol):
    rank: int
    size: int

    def gather(self, value: _Value) -> list[_Value]: ...


class RewardFunction:
    """One of the user's functions, in the form that its signature shows."""

    def __init__(self, name: str, function: Any, limits: Reward, weight: float = 1.0) -> None:
        if not callable(function) or hasattr(function, "save_pretrained"):
            raise UserError(f"the reward '{name}' must be a function; call a reward model from one")
        self.name, self.weight, self.caller = name, weight, Caller(name, function, limits)
        self.batch: BatchArguments | None = BatchArguments(function)
        try:
            if not self.batch.names_a_batch:
                inspect.signature(function).bind(None, None, None)
                self.batch = None
        except TypeError as error:
            if not (self.batch and self.batch.takes_any):
                forms = "(response, problem, default), or TRL's (prompts, completions, **kwargs)"
                raise UserError(f"'{name}' failed in taking {forms}: {error}") from None

    def score(
        self, rollouts: Sequence[Rollout], group: int, ranks: Ranks, **context: Any
    ) -> list[_Parts | Failure]:
        """Score this rank's share of a step's rollouts. A batch holds whole groups."""
        unit = group if self.batch else 1
        units = len(rollouts) // unit
        start, stop = (unit * (units * r // ranks.size) for r in (ranks.rank, ranks.rank + 1))
        own, function = rollouts[start:stop], self.caller.function

        def call_on_one(rollout: Rollout) -> Call[_Parts]:
            invoke = partial(function, rollout.response, rollout.problem, rollout.reward)
            return Call(f"rewarding {rollout.problem.place()}", invoke, _parts)

        def call_on_batch(part: range) -> Call[list[_Parts]]:
            assert self.batch
            batch = own[part.start : part.stop]
            return Call(
                f"rewarding a batch that starts with {batch[0].problem.place()}",
                partial(function, **self.batch.of(batch, **context)),
                lambda result: [*map(_optional_parts, one_for_each(result, len(batch)))],
            )

        if self.batch:
            return self.caller.run_batch(call_on_batch, len(own), unit, strict=False)
        return self.caller.run([*map(call_on_one, own)], strict=False)


class OwnReward:
    """Replaces the built-in rewards of each step."""

    def __init__(self, functions: Sequence[RewardFunction]) -> None:
        self._functions = functions
        self._columns: list[str] = []
        self._blank_steps = 0
        self.logged: dict[str, float] = {}  # by the functions, in the last step

    def prepare(self, problems: Sequence[Problem]) -> None:
        """Learn a stage's columns, so that each batch gets them all, and refuse a missing one."""
        if batches := [(f.name, f.batch) for f in self._functions if f.batch]:
            self._columns = sorted({name for problem in problems for name in problem.columns})
        for name, batch in batches:
            batch.check(name, self._columns)

    def __call__(
        self, rollouts: Sequence[Rollout], group: int, ranks: Ranks, trainer_state: Any = None
    ) -> list[Rollout]:
        """Reward a step's rollouts, which hold their built-in rewards. This is a collective."""
        logged: list[tuple[str, float]] = []
        trainer = {
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: logged.append((str(name), float(value))),
            "log_extra": lambda column, values: None,  # it fills a table that only TRL has
        }
        scorers = [
            partial(f.score, rollouts, group, ranks, columns=self._columns, trainer=trainer)
            for f in self._functions
        ]
        # As in TRL, the async functions wait together. They do so while the plain ones run.
        jobs = [
            on_thread(score).result if len(scorers) > 1 and function.caller.is_async else score
            for function, score in zip(self._functions, scorers, strict=True)
        ]
        shares, logs = zip(*ranks.gather(([job() for job in jobs], logged)), strict=True)
        self.logged = _means([entry for log in logs for entry in log])
        by_function = [[x for share in each for x in share] for each in zip(*shares, strict=True)]
        for outcomes in by_function:
            check_failures([x.message for x in outcomes if isinstance(x, Failure)], len(outcomes))
        rewarded = [*map(self._rewarded, rollouts, zip(*by_function, strict=True))]
        self._blank_steps = self._blank_steps + 1 if all(r.unscored for r in rewarded) else 0
        if self._blank_steps >= _MAX_BLANK_STEPS:
            raise UserError(
                f"{rewarded[0].unscored}. No rollout of {_MAX_BLANK_STEPS} steps has a score"
            )
        return rewarded

    def _rewarded(self, rollout: Rollout, outcomes: Sequence[_Parts | Failure]) -> Rollout:
        parts: _Parts = {}
        unscored = rollout.unscored
        for function, outcome in zip(self._functions, outcomes, strict=True):
            if isinstance(outcome, Failure):
                unscored = unscored or outcome.message
                continue
            prefix = [function.name] if len(self._functions) > 1 else []
            for name, value in outcome.items():
                parts["/".join(filter(None, [*prefix, name]))] = function.weight * value
        if unscored or not parts:
            blank = f"'{self._functions[0].name}' returned None for {rollout.problem.place()}"
            return replace(rollout, reward=0.0, unscored=unscored or blank)
        named = {name: value for name, value in parts.items() if name}
        return replace(rollout, reward=math.fsum(parts.values()), reward_parts=named)


def own_reward(
    functions: Sequence[Callable[..., Any]], limits: Reward, weights: Sequence[float] | None = None
) -> OwnReward:
    """Make the reward that is the weighted sum of these functions. Of several, each is a part."""
    weights = [1.0] * len(functions) if weights is None else weights
    if not functions or len(weights) != len(functions) or not all(map(math.isfinite, weights)):
        raise UserError(f"give one finite weight for each of {len(functions)} reward functions")
    named: dict[str, RewardFunction] = {}
    for number, (function, weight) in enumerate(zip(functions, weights, strict=True), 1):
        inner = function.func if isinstance(function, partial) else function
        name = getattr(inner, "__name__", type(inner).__name__).strip("<>_")
        name += f"_{number}" * (name in named)
        named[name] = RewardFunction(name, function, limits, weight)
    return OwnReward([*named.values()])


def _parts(result: Any) -> _Parts:
    """Read a number, or a dict of them by name, in which a part that is None does not apply."""
    if not isinstance(result, Mapping):
        return {"": _number(result)}
    if not all(isinstance(name, str) and name for name in result):
        raise TypeError(f"the names of its parts must be text, not {[*result]!r:.60}")
    return {name: _number(x) for name, x in result.items() if x is not None} or {"": 0.0}


def _optional_parts(result: Any) -> _Parts:
    """Read one item of a batch's result, where TRL takes None and NaN for no score."""
    is_nan = isinstance(result, SupportsFloat) and math.isnan(result)
    return {} if result is None or is_nan else _parts(result)


def _number(result: Any) -> float:
    number = result.item() if hasattr(result, "item") else result  # of NumPy or PyTorch
    if isinstance(number, SupportsFloat) and math.isfinite(number):
        return float(number)
    raise TypeError(f"it must return a finite number, not {number!r:.60}")


def _means(entries: Sequence[tuple[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in entries:
        values[name].append(value)
    return {name: mean for name, each in values.items() if math.isfinite(mean := fmean(each))}
