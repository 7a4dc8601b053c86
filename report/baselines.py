"""What a model is compared with: itself under other rules, or another checkpoint."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from forkwise.configs.errors import UserError
from forkwise.configs.schema import MAX_WIDTH, Usage
from forkwise.data.latency import latency
from forkwise.data.response import Row, thread_of
from forkwise.data.trace import Fork, Status, Tag, Thread
from forkwise.engine.episode import FixedFork
from forkwise.tasks.task import Task, answer_of

_NO_FORKS = ("threads.max_depth=0",)
_FIXED = {"width": Tag.SPAWN, "race": Tag.RACE}


@dataclass(frozen=True)
class Baseline:
    model: str | None = None  # with none, the one that is evaluated
    settings: tuple[str, ...] = ()
    fixed: FixedFork | None = None
    votes: int = 0


def read_baseline(name: str) -> Baseline:
    if name == "sequential":
        return Baseline(settings=_NO_FORKS)
    if not (found := re.fullmatch(r"(width|race|vote)(?:=(.*))?", name)):
        return Baseline(model=name)
    kind, number = found.groups("")
    if not re.fullmatch(r"\d{1,3}", number) or not 2 <= (count := int(number)) <= MAX_WIDTH:
        raise UserError(f"--baseline {kind}=N takes an N from 2 to {MAX_WIDTH}")
    if kind == "vote":
        return Baseline(settings=_NO_FORKS, votes=count)
    limits = f"threads.max_width={count}", "threads.max_depth=1"
    return Baseline(settings=limits, fixed=FixedFork(_FIXED[kind], count))


def vote(rows: Sequence[Row], task: Task, usage: Usage) -> Row:
    """Samples of one problem, run side by side, as one answer. The earliest wins a tie."""
    cast = [(answer_of(task, r["conclusion"]), r) for r in rows if r["status"] is Status.COMPLETE]
    tally = Counter(answer for answer, _ in cast if answer).most_common(1)
    chosen = next((row for answer, row in cast if tally and answer == tally[0][0]), rows[0])
    together = Thread((Fork(tuple(thread_of(row["ids"], usage.threads) for row in rows)),))
    return {
        **chosen,
        "sample": 0,
        **{key: max(r[key] for r in rows) for key in ("critical_path", "peak_context", "seconds")},
        "total_tokens": sum(row["total_tokens"] for row in rows),
        "latency": latency(together, usage.latency),
    }
