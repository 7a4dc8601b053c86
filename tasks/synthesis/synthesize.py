"""Traces for SFT: written by the task, and checked before anything trains on them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple

from forkwise.configs.schema import Threads
from forkwise.data.left_out import LeftOut
from forkwise.data.markup import escape
from forkwise.data.parallel import parallel_map
from forkwise.data.problems import Problem
from forkwise.data.text import ANY_SHAPE, conclusion, parse
from forkwise.data.tokenization import split_thinking
from forkwise.data.trace import Tag, Thread, forks
from forkwise.data.vocabulary import CHARACTERS, Stretches, Vocabulary
from forkwise.errors import UserError
from forkwise.tasks.task import Task, judge_reply


@dataclass(frozen=True)
class Synthesis:
    traces: Sequence[Problem]  # each with its `text`
    forked: int
    dropped: Counter[str]  # by reason

    def __add__(self, other: "Synthesis") -> "Synthesis":
        traces, forked = [*self.traces, *other.traces], self.forked + other.forked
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


def is_solved(
    task: Task, root: Thread, problem: Problem, vocabulary: Vocabulary = CHARACTERS
) -> bool:
    """Whether a tree from `read_trace` ends in the problem's answer, if that is known."""
    return not problem.has_gold() or judge_reply(task, problem, conclusion(root, vocabulary))


def synthesize(
    task: Task,
    problems: Sequence[Problem],
    spawn_share: float,
    rules: Threads,
    rng: Random,
    load_task: Callable[[], Task] | None = None,
) -> Synthesis:
    """Have the task write a trace for each problem that has none, and drop the unusable ones.

    The traces are written in order, from the one `rng`. Given `load_task`, which must pickle and
    make the task anew, they are checked on all cores.
    """
    drafts, sequential = [], replace(rules, max_width=1)
    for problem in problems:
        limits = rules if rng.random() < spawn_share and rules.max_depth > 0 else sequential
        text = "" if problem.fault else problem.text or task.trace(problem, rng, limits)
        drafts.append(_Draft(problem, text or escape(problem.bare_reply), limits.max_width > 1))
    check = _Checker(task, rules, load_task)
    verdicts = parallel_map(check, drafts, "checking traces") if load_task else map(check, drafts)
    traces, forked, left_out = [], 0, LeftOut()
    for draft, (reason, has_fork) in zip(drafts, verdicts, strict=True):
        if reason:
            left_out.add(draft.problem, reason)
        else:
            traces.append(replace(draft.problem, text=draft.text))
            forked += has_fork
    return Synthesis(traces, forked, left_out.report())


class _Draft(NamedTuple):
    problem: Problem
    text: str  # the problem's own trace, or the one that the task wrote
    may_fork: bool


@dataclass(frozen=True)
class _Checker:
    """Checks drafts. In another process it loads the task again, since a user's may not pickle."""

    task: Task
    rules: Threads
    load_task: Callable[[], Task] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_checker, (self.load_task, self.rules)

    def __call__(self, draft: _Draft) -> tuple[str, bool]:
        """Return the reason to drop a draft, if there is one, and whether it forks."""
        problem, vocabulary = draft.problem, Stretches()
        if problem.fault or not draft.text:
            return problem.fault or "with no worked solution", False
        try:
            root = parse(draft.text, vocabulary, self.rules)
            split_thinking(draft.text)
        except UserError as error:
            if not (problem.source and problem.text):  # the task's own code is at fault
                raise UserError(f"{problem.place()}: {error}") from None
            return f"that cannot be read ({error})", False
        if (has_fork := bool(forks(root))) and not (draft.may_fork or problem.text):
            raise UserError(f"{problem.place()}: the task forked when asked for a sequential trace")
        solved = is_solved(self.task, root, problem, vocabulary)
        return "" if solved else "with a wrong answer", has_fork


def _load_checker(load_task: Callable[[], Task], rules: Threads) -> _Checker:
    return _Checker(load_task(), rules, load_task)


def thin_sequential(synthesis: Synthesis, keep_sequential: float, rng: Random) -> Synthesis:
    """Keep only a share of the traces that have no fork."""
    kept = [p for p in synthesis.traces if Tag.THREAD in p.text or rng.random() < keep_sequential]
    left_out = Counter({"without a fork (keep_sequential)": len(synthesis.traces) - len(kept)})
    return Synthesis(kept, synthesis.forked, synthesis.dropped + left_out)
