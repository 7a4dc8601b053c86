"""A stage's traces from the teacher: each row is solved if it must be, and then forked."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from forkwise.configs.schema import Teacher, Threads
from forkwise.data.left_out import LeftOut
from forkwise.data.markup import escape
from forkwise.data.problems import Problem
from forkwise.data.trace import Tag
from forkwise.tasks.synthesis.synthesize import Draft, Synthesis, check_drafts
from forkwise.tasks.synthesis.teacher.client import TeacherClient
from forkwise.tasks.synthesis.teacher.rewriting import Rewrite, Rewriter
from forkwise.tasks.synthesis.teacher.service import Usage
from forkwise.tasks.synthesis.teacher.solving import Attempt, solve
from forkwise.tasks.task import Task


@dataclass
class TaughtRow:
    """What came of one problem."""

    problem: Problem  # with its trace in `text`, unless it is dropped
    dropped: str = ""  # the reason, if it is
    attempt: Attempt | None = None  # at solving it, if it had no solution
    rewrite: Rewrite | None = None

    def has_fork(self) -> bool:
        return not self.dropped and Tag.THREAD in self.problem.text


@dataclass(frozen=True)
class Teaching:
    rows: list[TaughtRow]
    sent: Usage
    saved: Usage  # of the replies that the cache had

    def synthesis(self) -> Synthesis:
        """Collect the traces that are kept, and name the other rows in warnings."""
        left_out = LeftOut()
        for row in self.rows:
            if row.dropped:
                left_out.add(row.problem, row.dropped)
        traces = [row.problem for row in self.rows if not row.dropped]
        return Synthesis(traces, sum(row.has_fork() for row in self.rows), left_out.report())

    def summary(self) -> Iterator[str]:
        """The yield of solving and of rewriting by reason, and the tokens that they took."""
        if attempts := [row.attempt for row in self.rows if row.attempt]:
            solved = Counter(attempt.number for attempt in attempts if not attempt.fault)
            by_attempt = "".join(f"; {solved[n]} at attempt {n + 1}" for n in sorted(solved))
            yield f"solved {solved.total()} of {len(attempts)} problems{by_attempt}"
        if rewrites := [row.rewrite for row in self.rows if row.rewrite]:
            yield count_pieces(rewrites)
        kept = [row.rewrite.fault() for row in self.rows if row.rewrite and not row.dropped]
        if faults := Counter(filter(None, kept)):
            reasons = "".join(f"; {count} {fault}" for fault, count in faults.items())
            yield f"kept {faults.total()} of its own solutions sequential{reasons}"
        yield f"{self.sent.replies} new replies took {self.sent}"
        if self.saved.replies:
            yield f"{self.saved.replies} cached replies had taken {self.saved}"


def count_pieces(rewrites: Sequence[Rewrite]) -> str:
    """Say how many pieces of these traces were forked, and why the others were not."""
    forked = sum(len(rewrite.forked) for rewrite in rewrites)
    others = Counter({"with nothing independent": sum(each.unchanged for each in rewrites)})
    others += Counter(str(fault) for rewrite in rewrites for fault in rewrite.faults)
    reasons = "".join(f"; {count} {reason}" for reason, count in others.items())
    return f"forked {forked} of {forked + others.total()} pieces{reasons}"


def teach(
    task: Task,
    drafts: Sequence[Draft],
    teacher: Teacher,
    rules: Threads,
    stage: str,
    load_task: Callable[[], Task] | None = None,
) -> Teaching:
    """Make a trace with threads of each sequential draft. One that forks already is kept."""
    client = TeacherClient(teacher)
    rewriter = Rewriter(client, teacher, rules)  # it checks the rules before anything is paid for
    rows = [TaughtRow(draft.problem) for draft in drafts]
    given = {index: draft for index, draft in enumerate(drafts) if not _is_bare(draft)}
    verdicts = check_drafts(task, [*given.values()], rules, load_task, strict=False)
    for (index, draft), verdict in zip(given.items(), verdicts, strict=True):
        rows[index] = TaughtRow(replace(draft.problem, text=draft.text), verdict.reason)

    bare = [row for index, row in enumerate(rows) if index not in given]
    attempts = solve(task, [row.problem for row in bare], client, teacher, stage)
    for row, attempt in zip(bare, attempts, strict=True):
        row.attempt, row.dropped = attempt, str(attempt.fault or "")
        row.problem = replace(row.problem, text=attempt.text)

    sequential = [row for row in rows if not row.dropped and not row.has_fork()]
    rewrites = rewriter.rewrite(task, [row.problem for row in sequential], stage)
    for row, rewrite in zip(sequential, rewrites, strict=True):
        row.rewrite, row.problem = rewrite, replace(row.problem, text=rewrite.text())
        if not row.attempt:  # a solution that was paid for is in no file of the user's, and stays
            row.dropped = str(rewrite.fault() or "")
    return Teaching(rows, client.sent, client.saved)


def _is_bare(draft: Draft) -> bool:
    """Whether a problem has no work that leads to its answer."""
    problem = draft.problem
    if problem.text or problem.fault:
        return False
    only_answer = bool(problem.answer) and problem.solution == problem.answer
    return only_answer or draft.text == escape(problem.bare_reply)
