"""Traces for SFT: written by the task, and checked before anything trains on them."""

import logging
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
from forkwise.data.vocabulary import CHARACTERS, Stretches
from forkwise.errors import UserError
from forkwise.tasks.task import Task, checker_waits, judge_replies, try_judging

UNJUDGED = "that the checker failed on"

_FIRST_BATCH = 64  # drafts, which show whether the checker waits
_FEW_ERRORS = 3  # so many of the checker's never stop the work, however few the traces are

_log = logging.getLogger(__name__)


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


class Draft(NamedTuple):
    problem: Problem
    text: str  # the problem's own trace, or the one that the task wrote
    may_fork: bool


class Verdict(NamedTuple):
    reason: str  # to drop the draft, if there is one
    has_fork: bool = False
    error: str = ""  # what the checker raised, if that is the reason


def synthesize(
    task: Task,
    problems: Sequence[Problem],
    spawn_share: float,
    rules: Threads,
    rng: Random,
    load_task: Callable[[], Task] | None = None,
) -> Synthesis:
    """Have the task write a trace for each problem that has none, and drop the unusable ones."""
    drafts = write_drafts(task, problems, spawn_share, rules, rng)
    traces, forked, left_out = [], 0, LeftOut()
    for draft, verdict in zip(drafts, check_drafts(task, drafts, rules, load_task), strict=True):
        if verdict.reason:
            left_out.add(draft.problem, verdict.reason)
        else:
            traces.append(replace(draft.problem, text=draft.text))
            forked += verdict.has_fork
    return Synthesis(traces, forked, left_out.report())


def write_drafts(
    task: Task, problems: Sequence[Problem], spawn_share: float, rules: Threads, rng: Random
) -> list[Draft]:
    """Take each problem's own trace or have the task write one, in order, from the one `rng`."""
    drafts, sequential = [], replace(rules, max_width=1)
    for problem in problems:
        limits = rules if rng.random() < spawn_share and rules.max_depth > 0 else sequential
        text = "" if problem.fault else problem.text or task.trace(problem, rng, limits)
        drafts.append(Draft(problem, text or escape(problem.bare_reply), limits.max_width > 1))
    return drafts


def check_drafts(
    task: Task,
    drafts: Sequence[Draft],
    rules: Threads,
    load_task: Callable[[], Task] | None = None,
    *,
    strict: bool = True,
) -> list[Verdict]:
    """Parse and judge each draft. Unless `strict`, the checker may fail on a few.

    Given `load_task`, which must pickle and make the task anew, this may use all cores.
    """
    check = _Checker(task, rules, load_task, strict)
    verdicts, rest = check.together(drafts[:_FIRST_BATCH]), drafts[_FIRST_BATCH:]
    _stop_if_most_failed([each.error for each in verdicts if each.error], len(verdicts))
    if load_task and not checker_waits(task):
        verdicts += parallel_map(check, rest, "checking traces")
    else:
        verdicts += check.together(rest)
    report_checker_errors([each.error for each in verdicts if each.error], len(verdicts))
    return verdicts


def report_checker_errors(errors: Sequence[str], traces: int) -> None:
    """Warn of the first error that the checker raised, or stop if it failed on most `traces`."""
    _stop_if_most_failed(errors, traces)
    if errors:
        _log.warning("%s", errors[0])


def _stop_if_most_failed(errors: Sequence[str], traces: int) -> None:
    if len(errors) > max(traces / 2, _FEW_ERRORS):
        raise UserError(f"{errors[0]}. The checker failed on {len(errors)} of {traces} traces")


@dataclass(frozen=True)
class _Checker:
    """Checks drafts. In another process it loads the task again, since a user's may not pickle."""

    task: Task
    rules: Threads
    load_task: Callable[[], Task] | None
    strict: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_checker, (self.load_task, self.rules, self.strict)

    def __call__(self, draft: Draft) -> Verdict:
        return self.together([draft])[0]

    def together(self, drafts: Sequence[Draft]) -> list[Verdict]:
        """Check drafts in one batch, in which the calls of a checker that waits can overlap."""
        read = [self._read(draft) for draft in drafts]
        verdicts = [verdict for verdict, _ in read]
        asked = [i for i, d in enumerate(drafts) if d.problem.has_gold() and not verdicts[i].reason]
        if not asked:
            return verdicts
        judge = judge_replies if self.strict else try_judging
        judged = judge(self.task, [drafts[i].problem for i in asked], [read[i][1] for i in asked])
        for index, correct in zip(asked, judged, strict=True):
            if isinstance(correct, str):
                verdicts[index] = Verdict(UNJUDGED, error=correct)
            elif not correct:
                verdicts[index] = Verdict("with a wrong answer")
        return verdicts

    def _read(self, draft: Draft) -> tuple[Verdict, str]:
        """Return the verdict on a draft's form, and the conclusion that is left to judge."""
        problem, vocabulary = draft.problem, Stretches()
        if problem.fault or not draft.text:
            return Verdict(problem.fault or "with no worked solution"), ""
        try:
            root = parse(draft.text, vocabulary, self.rules)
            split_thinking(draft.text)
        except UserError as error:
            if not (problem.source and problem.text):  # the task's own code is at fault
                raise UserError(f"{problem.place()}: {error}") from None
            return Verdict(f"that cannot be read ({error})"), ""
        if (has_fork := bool(forks(root))) and not (draft.may_fork or problem.text):
            raise UserError(f"{problem.place()}: the task forked when asked for a sequential trace")
        return Verdict("", has_fork), conclusion(root, vocabulary)


def _load_checker(load_task: Callable[[], Task], rules: Threads, strict: bool) -> _Checker:
    return _Checker(load_task(), rules, load_task, strict)


def thin_sequential(synthesis: Synthesis, keep_sequential: float, rng: Random) -> Synthesis:
    """Keep only a share of the traces that have no fork."""
    kept = [p for p in synthesis.traces if Tag.THREAD in p.text or rng.random() < keep_sequential]
    left_out = Counter({"without a fork (keep_sequential)": len(synthesis.traces) - len(kept)})
    return Synthesis(kept, synthesis.forked, synthesis.dropped + left_out)
