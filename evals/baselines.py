"""What a model is compared with: itself under other rules, or another checkpoint."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from forkwise.configs.schema import MAX_WIDTH, InferenceConfig
from forkwise.data.latency import latency
from forkwise.data.response import Row, thread_of
from forkwise.data.trace import Fork, Status, Tag, Thread
from forkwise.engine.episode import FixedFork
from forkwise.errors import UserError
from forkwise.tasks.task import Task, answer_of, same_answer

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
        near = get_close_matches(
            name.partition("=")[0], ["sequential", "vote", *_FIXED], cutoff=0.7
        )
        if near and "/" not in name and not Path(name).exists():
            raise UserError(f"--baseline {name} is no folder. Did you mean '{near[0]}'?")
        return Baseline(model=name)
    kind, number = found.groups("")
    if not re.fullmatch(r"\d{1,3}", number) or not 2 <= (count := int(number)) <= MAX_WIDTH:
        raise UserError(f"--baseline {kind}=N takes an N from 2 to {MAX_WIDTH}")
    if kind == "vote":
        return Baseline(settings=_NO_FORKS, votes=count)
    limits = f"threads.max_width={count}", "threads.max_depth=1"
    return Baseline(settings=limits, fixed=FixedFork(_FIXED[kind], count))


def vote(
    rows: Sequence[Row], task: Task, usage: InferenceConfig, choices: Sequence[str] = ()
) -> Row:
    """Samples of one problem, run side by side, as one answer. The earliest wins a tie."""
    camps: dict[str, list[Row]] = {}
    for row in rows:
        is_complete = row["status"] is Status.COMPLETE
        if is_complete and (answer := answer_of(task, row["conclusion"], choices)):
            same = (other for other in camps if same_answer(task, answer, other))
            camps.setdefault(next(same, answer), []).append(row)
    chosen = max(camps.values(), key=len)[0] if camps else rows[0]
    together = Thread((Fork(tuple(thread_of(row["ids"], usage.threads) for row in rows)),))
    return {
        **chosen,
        "sample": 0,
        **{key: max(r[key] for r in rows) for key in ("critical_path", "peak_context", "seconds")},
        "total_tokens": sum(row["total_tokens"] for row in rows),
        "latency": latency(together, usage.latency),
    }
