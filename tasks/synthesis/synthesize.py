"""Traces for SFT: written by the task, and checked before anything trains on them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from forkwise.configs.schema import Threads
from forkwise.data.left_out import LeftOut
from forkwise.data.markup import escape
from forkwise.data.problems import Problem
from forkwise.data.text import ANY_SHAPE, conclusion, parse
from forkwise.data.tokenization import split_thinking
from forkwise.data.trace import Tag, Thread, forks
from forkwise.data.vocabulary import CHARACTERS
from forkwise.errors import UserError
from forkwise.tasks.task import Task, judge_reply


@dataclass(frozen=True)
class Synthesis:
    traces: list[Problem]  # each with its `text`
    forked: int
    dropped: Counter[str]  # by reason

    def __add__(self, other: "Synthesis") -> "Synthesis":
        traces, forked = self.traces + other.traces, self.forked + other.forked
        return Synthesis(traces, forked, self.dropped + other.dropped)

    def __str__(self) -> str:
        dropped = "".join(f"; dropped {n} {reason}" for reason, n in self.dropped.items())
        return f"{len(self.traces)} traces, {self.forked} with a fork{dropped}"

    def counts(self) -> dict[str, Any]:
        return {"kept": len(self.traces), "forked": self.forked, "dropped": dict(self.dropped)}


def read_trace(problem: Problem, rules: Threads = ANY_SHAPE) -> Thread:
    """Parse a problem's `text` into a tree with one token per character. Errors name the row."""
    try:
        return parse(problem.text, CHARACTERS, rules)
    except UserError as error:
        raise UserError(f"{problem.place()}: {error}") from None


def is_solved(task: Task, root: Thread, problem: Problem) -> bool:
    """Whether a tree from `read_trace` ends in the problem's answer, if that is known."""
    return not problem.has_gold() or judge_reply(task, problem, conclusion(root, CHARACTERS))


def synthesize(
    task: Task, problems: Sequence[Problem], spawn_share: float, rules: Threads, rng: Random
) -> Synthesis:
    """Have the task write a trace for each problem that has none, and drop the unusable ones."""
    traces, forked, left_out = [], 0, LeftOut()
    for problem in problems:
        may_fork = rng.random() < spawn_share and rules.max_depth > 0
        limits = rules if may_fork else replace(rules, max_width=1)
        text = "" if problem.fault else problem.text or task.trace(problem, rng, limits)
        if problem.fault or not (text := text or escape(problem.bare_reply)):
            left_out.add(problem, problem.fault or "with no worked solution")
            continue
        try:
            root = parse(text, CHARACTERS, rules)
            split_thinking(text)
        except UserError as error:
            if not (problem.source and problem.text):  # the task's own code is at fault
                raise UserError(f"{problem.place()}: {error}") from None
            left_out.add(problem, f"that cannot be read ({error})")
            continue
        found = forks(root)
        if found and limits.max_width == 1 and not problem.text:
            raise UserError(f"{problem.place()}: the task forked when asked for a sequential trace")
        if not is_solved(task, root, problem):
            left_out.add(problem, "with a wrong answer")
            continue
        traces.append(replace(problem, text=text))
        forked += bool(found)
    return Synthesis(traces, forked, left_out.report())


def thin_sequential(synthesis: Synthesis, keep_sequential: float, rng: Random) -> Synthesis:
    """Keep only a share of the traces that have no fork."""
    kept = [p for p in synthesis.traces if Tag.THREAD in p.text or rng.random() < keep_sequential]
    left_out = Counter({"without a fork (keep_sequential)": len(synthesis.traces) - len(kept)})
    return Synthesis(kept, synthesis.forked, synthesis.dropped + left_out)
