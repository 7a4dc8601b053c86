"""What a model is compared with: itself under other rules, or another checkpoint."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from forkwise.configs.schema import MAX_WIDTH, Latency
from forkwise.data.latency import latency
from forkwise.data.rollout import Rollout
from forkwise.data.trace import Fork, Status, Tag, Thread
from forkwise.engine.episode import FixedFork
from forkwise.errors import UserError
from forkwise.tasks.task import Task, answer_of, same_answer

NO_FORKS: Mapping[str, Any] = {"max_depth": 0}
_FIXED = {"width": Tag.SPAWN, "race": Tag.RACE}
_KINDS = ("sequential", "vote", *_FIXED)


@dataclass(frozen=True)
class Baseline:
    model: str | None = None  # None means the evaluated model itself
    limits: Mapping[str, Any] = field(default_factory=dict)  # changes to the `threads` settings
    fixed: FixedFork | None = None
    votes: int = 0


def read_baseline(name: str) -> Baseline:
    if name == "sequential":
        return Baseline(limits=NO_FORKS)
    if not (match := re.fullmatch(r"(width|race|vote)(?:=(.*))?", name)):
        near = get_close_matches(name.partition("=")[0], _KINDS, cutoff=0.7)
        if near and "/" not in name and not Path(name).exists():
            raise UserError(f"the baseline '{name}' is no folder. Did you mean '{near[0]}'?")
        return Baseline(model=name)
    kind, number = match.groups("")
    if not re.fullmatch(r"\d{1,3}", number) or not 2 <= (count := int(number)) <= MAX_WIDTH:
        raise UserError(f"the baseline {kind}=N takes an N from 2 to {MAX_WIDTH}")
    if kind == "vote":
        return Baseline(limits=NO_FORKS, votes=count)
    limits = {"max_width": count, "max_depth": 1}
    return Baseline(limits=limits, fixed=FixedFork(_FIXED[kind], count))


def vote(samples: Sequence[Rollout], task: Task, hardware: Latency) -> Rollout:
    """Combine one problem's samples, run side by side, by majority. The earliest wins a tie."""
    by_answer: dict[str, list[Rollout]] = {}
    for sample in samples:
        response, choices = sample.response, sample.problem.choices
        is_complete = response.status is Status.COMPLETE
        if is_complete and (answer := answer_of(task, response.conclusion, choices)):
            same = (other for other in by_answer if same_answer(task, answer, other))
            by_answer.setdefault(next(same, answer), []).append(sample)
    chosen = max(by_answer.values(), key=len)[0] if by_answer else samples[0]
    responses = [sample.response for sample in samples]
    fork = Fork(tuple(response.trace.root for response in responses))
    combined = replace(
        chosen.response,
        critical_path=max(response.critical_path for response in responses),
        peak_context=max(response.peak_context for response in responses),
        seconds=max(response.seconds for response in responses),
        total_tokens=sum(response.total_tokens for response in responses),
        latency=latency(Thread((fork,)), hardware),
    )
    return replace(chosen, response=combined, sample=0)
