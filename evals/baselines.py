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

_NO_FORKS = {"max_depth": 0}
_FIXED = {"width": Tag.SPAWN, "race": Tag.RACE}


@dataclass(frozen=True)
class Baseline:
    model: str | None = None  # with none, the one that is evaluated
    limits: Mapping[str, Any] = field(default_factory=dict)  # changes to the `threads` settings
    fixed: FixedFork | None = None
    votes: int = 0


def read_baseline(name: str) -> Baseline:
    if name == "sequential":
        return Baseline(limits=_NO_FORKS)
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
        return Baseline(limits=_NO_FORKS, votes=count)
    limits = {"max_width": count, "max_depth": 1}
    return Baseline(limits=limits, fixed=FixedFork(_FIXED[kind], count))


def vote(samples: Sequence[Rollout], task: Task, hardware: Latency) -> Rollout:
    """Combine one problem's samples, run side by side, by majority. The earliest wins a tie."""
    camps: dict[str, list[Rollout]] = {}
    for sample in samples:
        response, choices = sample.response, sample.problem.choices
        is_complete = response.status is Status.COMPLETE
        if is_complete and (answer := answer_of(task, response.conclusion, choices)):
            same = (other for other in camps if same_answer(task, answer, other))
            camps.setdefault(next(same, answer), []).append(sample)
    chosen = max(camps.values(), key=len)[0] if camps else samples[0]
    responses = [sample.response for sample in samples]
    together = replace(
        chosen.response,
        critical_path=max(response.critical_path for response in responses),
        peak_context=max(response.peak_context for response in responses),
        seconds=max(response.seconds for response in responses),
        total_tokens=sum(response.total_tokens for response in responses),
        latency=latency(Thread((Fork(tuple(r.trace.root for r in responses)),)), hardware),
    )
    return replace(chosen, response=together, sample=0)
