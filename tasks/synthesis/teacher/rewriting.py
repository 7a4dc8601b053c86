"""Having the teacher mark the threads of sequential traces, piece by piece."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from forkwise.configs.schema import Teacher, Threads
from forkwise.console import progress_bar
from forkwise.data.problems import Problem
from forkwise.tasks.synthesis.teacher.checks import verify
from forkwise.tasks.synthesis.teacher.client import TeacherClient
from forkwise.tasks.synthesis.teacher.judging import judge_traces
from forkwise.tasks.synthesis.teacher.pieces import Piece, assemble, cut
from forkwise.tasks.synthesis.teacher.prompts import TeacherRequest, instructions, rewriting_request
from forkwise.tasks.synthesis.teacher.replies import Fault, TeacherReply
from forkwise.tasks.task import Task

_HALVINGS = 2  # of a piece that is cut off: a teacher that never stops would be paid without end
_QUICK = 1000  # so many pieces are checked in seconds, with no progress bar


@dataclass
class Rewrite:
    """What came of each piece of one problem's trace. A piece that failed stays sequential."""

    problem: Problem
    forked: dict[Piece, str] = field(default_factory=dict)  # with the text that takes its place
    unchanged: int = 0  # pieces with nothing independent in them
    faults: list[Fault] = field(default_factory=list)
    rejected: str = ""  # the last reply that had a fault

    def add(self, piece: Piece, reply: TeacherReply, verified: str | Fault) -> None:
        if isinstance(verified, Fault):
            self.faults.append(verified)
            self.rejected = reply.error or reply.text
        elif verified == piece.text:
            self.unchanged += 1
        else:
            self.forked[piece] = verified

    def text(self) -> str:
        pieces = sorted(self.forked.items(), key=lambda item: item[0].start)
        return assemble(self.problem.text, pieces)

    def fault(self) -> Fault | None:
        """The commonest fault, if every piece has failed."""
        if self.forked or self.unchanged:
            return None
        return max(self.faults, key=self.faults.count, default=None)


class Rewriter:
    def __init__(self, client: TeacherClient, teacher: Teacher, rules: Threads) -> None:
        self._client, self._teacher, self._rules = client, teacher, rules
        self._system = instructions(rules)

    def rewrite(self, task: Task, problems: Sequence[Problem], stage: str) -> list[Rewrite]:
        """Rewrite the `text` of each problem, which is a correct sequential trace."""
        rewrites = [Rewrite(problem) for problem in problems]
        pieces = [(each, piece) for each in rewrites for piece in self._pieces(each.problem)]
        for halvings in range(_HALVINGS + 1):
            title = f"{stage} halves" if halvings else f"{stage} threads"
            pieces = self._ask(pieces, title, may_halve=halvings < _HALVINGS)
        _keep_answers(task, rewrites)
        return rewrites

    def _pieces(self, problem: Problem) -> list[Piece]:
        """Cut a trace into pieces, unless the cache has a sound rewrite of all of it."""
        whole, pieces = Piece.whole(problem.text), cut(problem.text, self._teacher.piece_chars)
        if pieces == [whole] or not (reply := self._client.cached(self._request(problem, whole))):
            return pieces
        if isinstance(self._verify(problem, whole, reply), Fault):
            return [replace(piece, is_follow_up=True) for piece in pieces]
        return [whole]

    def _ask(
        self, pieces: Sequence[tuple[Rewrite, Piece]], title: str, *, may_halve: bool
    ) -> list[tuple[Rewrite, Piece]]:
        """Record what comes of each piece, and return the halves of those that are cut off."""
        halves: list[tuple[Rewrite, Piece]] = []

        def halve(rewrite: Rewrite, piece: Piece, reply: TeacherReply | None) -> bool:
            is_too_long = may_halve and reply and reply.fault() is Fault.CUT_OFF
            halves.extend(found := [(rewrite, p) for p in piece.halves()] if is_too_long else [])
            return bool(found)

        # A piece that was cut off before is not paid for again: its halves have taken its place.
        asked = [
            (rewrite, piece, request)
            for rewrite, piece in pieces
            for request in [self._request(rewrite.problem, piece)]
            if not halve(rewrite, piece, self._client.cached(request))
        ]
        replies = self._client.ask((request for *_, request in asked), title)
        with progress_bar("checking pieces") if len(asked) > _QUICK else nullcontext() as update:
            for done, (rewrite, piece, request) in enumerate(asked, 1):
                if not halve(rewrite, piece, reply := replies[request]):
                    rewrite.add(piece, reply, self._verify(rewrite.problem, piece, reply))
                if update:
                    update(done, len(asked))
        return halves

    def _request(self, problem: Problem, piece: Piece) -> TeacherRequest:
        return rewriting_request(problem, piece, self._system)

    def _verify(self, problem: Problem, piece: Piece, reply: TeacherReply) -> str | Fault:
        return verify(problem, piece, reply, self._rules, self._teacher.max_change)


def _keep_answers(task: Task, rewrites: Sequence[Rewrite]) -> None:
    """Undo forks from the end of each trace, until it is valid and ends in the right answer.

    The answer is read after the last join, so the last fork is the one that can hide it.
    """
    while rewrites := [rewrite for rewrite in rewrites if rewrite.forked]:
        traces = [(rewrite.problem, rewrite.text()) for rewrite in rewrites]
        faults = judge_traces(task, traces, Fault.WRONG, Fault.MALFORMED)
        failed = [(each, fault) for each, fault in zip(rewrites, faults, strict=True) if fault]
        for rewrite, fault in failed:
            last = max(rewrite.forked, key=lambda piece: piece.start)
            rewrite.rejected = rewrite.forked.pop(last)
            rewrite.faults.append(fault)
        rewrites = [rewrite for rewrite, _ in failed]
