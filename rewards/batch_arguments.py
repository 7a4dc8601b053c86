"""The keyword arguments of a reward function that takes a batch. They include all of TRL's."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

from forkwise.data.loaders.cells import column_name
from forkwise.data.problems import Problem
from forkwise.data.rollout import Rollout
from forkwise.data.trace import sampled_spans
from forkwise.errors import UserError, suggest

_OF_TRL = ("prompts", "completions", "completion_ids")
_OF_FORKWISE = ("responses", "problems", "defaults")
_OF_TRAINER = ("trainer_state", "log_metric", "log_extra")
_GOLD = ("answer", "solution")  # each is the gold answer, where a row has no such column


class BatchArguments:
    """Builds the arguments that one function takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._named = {
            p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.names_a_batch = not self._named.keys().isdisjoint([*_OF_TRL, "responses"])
        # The functions of `trl.rewards` read messages alone.
        module = getattr(getattr(function, "func", function), "__module__", None) or ""
        self._needs_chat = module.startswith("trl.")

    def check(self, name: str, columns: Collection[str]) -> None:
        """Refuse a function that needs a column which no problem has."""
        known = [*_OF_TRL, *_OF_FORKWISE, *_OF_TRAINER, *_GOLD, *columns]
        for wanted, parameter in self._named.items():
            if parameter.default is parameter.empty and column_name(wanted) not in known:
                raise UserError(
                    f"the reward '{name}' takes '{wanted}', and the problems keep no such column. "
                    + suggest(wanted, known)
                )

    def of(
        self, rollouts: Sequence[Rollout], columns: Collection[str], trainer: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Make the arguments for rollouts whose `reward` is the built-in one."""
        problems = [rollout.problem for rollout in rollouts]
        spelled = {column_name(name): name for name in self._named}  # as in `testCases`
        cells = {
            spelled.get(name, name): [_cell(problem, name) for problem in problems]
            for name in dict.fromkeys([*_GOLD, *columns])
            if name not in ("prompt", "completion")
        }
        own = {
            "responses": [rollout.response for rollout in rollouts],
            "problems": problems,
            "defaults": [rollout.reward for rollout in rollouts],
        }
        # To a function that was written for TRL, `responses` can only be a column.
        offered = own | cells if "completions" in self._named else cells | own
        prompts, completions = zip(*map(self._texts, rollouts), strict=True)
        offered |= {"prompts": [*prompts], "completions": [*completions], **trainer}
        offered["completion_ids"] = [
            [token for span in sampled_spans(rollout.response.trace.root) for token in span.ids]
            for rollout in rollouts
        ]
        return {
            name: each for name, each in offered.items() if self.takes_any or name in self._named
        }

    def _texts(self, rollout: Rollout) -> tuple[Any, Any]:
        """A rollout's prompt and completion, as messages if its row held a conversation."""
        problem, text = rollout.problem, rollout.response.text
        if not (self._needs_chat or problem.is_chat or problem.history):
            return problem.question, text
        prompt = [{"role": role, "content": content} for role, content in problem.turns()]
        return prompt, [{"role": "assistant", "content": text}]


def _cell(problem: Problem, name: str) -> Any:
    """Copy a cell, since a group shares its problem, and TRL's functions may edit what they get."""
    cell = problem.columns.get(name)
    return problem.answer if cell is None and name in _GOLD else deepcopy(cell)
