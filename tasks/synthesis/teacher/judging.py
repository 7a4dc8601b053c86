"""Judging the traces that a teacher wrote, in one batch and past any that the checker fails on."""

from collections.abc import Sequence

from forkwise.data.markup import CANCELLED
from forkwise.data.problems import Problem
from forkwise.data.text import conclusion, parse
from forkwise.data.tokenization import split_thinking
from forkwise.data.trace import Tag
from forkwise.data.vocabulary import Stretches
from forkwise.errors import UserError
from forkwise.tasks.synthesis.synthesize import report_checker_errors
from forkwise.tasks.synthesis.teacher.replies import Fault
from forkwise.tasks.task import Task, try_judging


def judge_traces(
    task: Task, traces: Sequence[tuple[Problem, str]], wrong: Fault, unreadable: Fault
) -> list[Fault | None]:
    """Find the fault, if any, of each text as its problem's trace. The caller names two of them."""
    faults: list[Fault | None] = [None] * len(traces)
    asked: dict[int, str] = {}
    for index, (problem, text) in enumerate(traces):
        if (ending := _conclusion(text)) is None:
            faults[index] = unreadable
        # Threads' results would pass for a reply, but a teacher must leave the answer in words.
        elif not ending.strip() or text.rstrip().endswith((Tag.END_THREAD, CANCELLED)):
            faults[index] = wrong
        # A problem's own trace has been judged, and one that ends alike needs no second verdict.
        elif problem.has_gold() and ending != _conclusion(problem.text):
            asked[index] = ending
    problems = [traces[index][0] for index in asked]
    verdicts = try_judging(task, problems, [*asked.values()]) if asked else []
    report_checker_errors([each for each in verdicts if isinstance(each, str)], len(traces))
    for index, verdict in zip(asked, verdicts, strict=True):
        faults[index] = Fault.UNJUDGED if isinstance(verdict, str) else None if verdict else wrong
    return faults


def _conclusion(text: str) -> str | None:
    """The part of a trace that the checker reads, or None if SFT could not read the trace."""
    try:
        split_thinking(text)
        return conclusion(parse(text, vocabulary := Stretches()), vocabulary)
    except UserError:
        return None
