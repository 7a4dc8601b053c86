"""The one record of a judged response, for GRPO, evaluation, reports and W&B alike."""

from dataclasses import dataclass, field
from typing import Self

from forkwise.configs.schema import Threads
from forkwise.data.problems import Problem
from forkwise.data.response import Response, Row

_SCORES = ("reward", "advantage", "reward_parts", "unscored")


@dataclass(frozen=True)
class Rollout:
    problem: Problem
    response: Response
    correct: bool | None  # None where the problem has no gold answer, or the checker failed
    sample: int = 0  # its number among the samples of this problem
    reward: float = 0.0  # GRPO sets this and the advantage
    advantage: float = 0.0
    plan_advantage: float = field(default=0.0, kw_only=True, compare=False)  # of its forks alone
    reward_parts: dict[str, float] = field(default_factory=dict)  # by name, of a user's reward
    unscored: str = ""  # why the checker or the reward gave no score; `reward` then means nothing

    def to_json(self) -> Row:
        """Return the rollout as a row of `rollouts.jsonl`."""
        return self.response.to_json() | {
            "sample": self.sample,
            "answer": self.problem.answer,
            "difficulty": self.problem.difficulty,
            "correct": self.correct,
        }

    def to_sample(self, step: int) -> Row:
        """Return the rollout as a row of a file in a stage's `samples/`."""
        scores = {name: getattr(self, name) for name in _SCORES}
        return {"step": step} | self.to_json() | scores

    @classmethod
    def from_json(cls, row: Row, rules: Threads) -> Self:
        """Read a row of `rollouts.jsonl` or of `samples/` that was sampled under `rules`."""
        response = Response.from_json(row, rules)
        problem = Problem(
            response.question, row["answer"], history=response.history, difficulty=row["difficulty"]
        )
        scores = {name: row[name] for name in _SCORES if name in row}
        return cls(problem, response, row["correct"], row["sample"], **scores)
