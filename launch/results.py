"""What `forkwise.evaluate` returns. Printing a result gives the tables of the `eval` command."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import Self

from rich.console import Group

from forkwise.data.response import Row
from forkwise.data.rollout import Rollout
from forkwise.evals.metrics import complete_share, truncated_share
from forkwise.report.terminal.table import as_text, evaluation_pages, score_table

_COPIED = (
    "problems",
    "samples",
    "accuracy",
    "critical_path",
    "latency",
    "total_tokens",
    "spawn_rate",
)


@dataclass(frozen=True)
class Estimate:
    """A value, with its 95% interval if there was more than one problem."""

    value: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Gains:
    """How the model compares with one baseline. A higher value favours the model."""

    accuracy: Estimate  # a difference; the others are ratios
    speed_up: Estimate
    shortening: Estimate
    parallelism: Estimate
    latency: Estimate
    seconds: Estimate

    @classmethod
    def from_json(cls, comparison: Row) -> Self:
        rows = (comparison.get(each.name, {}) for each in fields(cls))
        pairs = ((row.get("value"), row.get("interval")) for row in rows)
        return cls(*(Estimate(value, bounds and tuple(bounds)) for value, bounds in pairs))


@dataclass(frozen=True, repr=False)
class Evaluation:
    """One model's score on one set of problems. Lengths are means, and rates are from 0 to 1."""

    problems: int
    samples: int
    accuracy: float | None  # avg@samples; None if the problems have no gold answers
    pass_at: dict[int, float]
    critical_path: float
    latency: float
    total_tokens: float
    spawn_rate: float
    complete_rate: float
    truncation_rate: float
    rollouts: Sequence[Rollout] = field(compare=False)  # `samples` for each problem in turn
    baselines: dict[str, "Evaluation"]
    comparison: Gains | None  # only a baseline has one
    _json: Row = field(compare=False)

    @classmethod
    def from_json(
        cls, row: Row, rollouts: Sequence[Rollout], theirs: Mapping[str, Sequence[Rollout]]
    ) -> Self:
        """Read an `eval` object, given the model's rollouts and those of each baseline."""
        return cls(
            **{key: row[key] for key in _COPIED},
            pass_at={int(k): share for k, share in row["pass_at"].items()},
            complete_rate=complete_share(row),
            truncation_rate=truncated_share(row),
            rollouts=rollouts,
            baselines={
                name: cls.from_json(row["baselines"][name], each, {})
                for name, each in theirs.items()
            },
            comparison=Gains.from_json(row["comparison"]) if "comparison" in row else None,
            _json=row,
        )

    def to_json(self) -> Row:
        """Return the `eval` object with every metric, as `forkwise eval --json` prints it."""
        return deepcopy(self._json)

    def __repr__(self) -> str:
        values = {key: getattr(self, key) for key in (*_COPIED, "truncation_rate")}
        shown = [f"{key}={value and round(value, 3)}" for key, value in values.items()]
        shown += [f"baselines={[*self.baselines]}"] * bool(self.baselines)
        return f"Evaluation({', '.join(shown)})"

    def __rich__(self) -> Group:
        return Group(*evaluation_pages("this model", self._json))

    def __str__(self) -> str:
        return as_text(self)


@dataclass(frozen=True, repr=False)
class Benchmarks(Mapping[str, Evaluation]):
    """One model's evaluations on several benchmarks, by name."""

    _evaluations: dict[str, Evaluation]

    def __getitem__(self, name: str) -> Evaluation:
        return self._evaluations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._evaluations)

    def __len__(self) -> int:
        return len(self._evaluations)

    def to_json(self) -> Row:
        """Return what `forkwise eval --json` prints for several sets of problems."""
        return {"benchmarks": {name: each.to_json() for name, each in self.items()}}

    def __rich__(self) -> Group:
        return score_table(self.to_json()["benchmarks"])

    def __repr__(self) -> str:
        return as_text(self) if self else "Benchmarks()"
