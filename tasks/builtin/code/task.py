"""`code`: Python functions to write or repair. A problem's answer is its unit tests.

Helpers do not depend on each other. So threads can write them side by side, or race to find the
one with the bug.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar

from forkwise.configs.schema import Reward, Threads
from forkwise.data.answers.reply import reply_of
from forkwise.data.markup import Branch, escape, race, spawn
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.rewards.code.execution import ExecutionResult, check_tests, run_side_by_side
from forkwise.tasks.builtin.code import puzzles
from forkwise.tasks.builtin.code.blocks import as_response, fenced, last_program
from forkwise.tasks.builtin.code.files import read_row
from forkwise.tasks.builtin.code.puzzles import Helper, Puzzle
from forkwise.tasks.builtin.common import check_range, check_share, random_cuts, split_at

_MAX_HELPERS = 8


@dataclass
class Code:
    execute: bool = False
    seconds: float = 3  # of CPU time, for a program and all its tests
    megabytes: int = 512
    helpers: Sequence[int] = (2, 4)  # an inclusive range
    repair_share: float = 0.5
    concurrency: int = field(default=Reward.concurrency, init=False)  # a setting, and no option
    judges_side_by_side: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # Exact types throughout: the text "false" is truthy, and a bool is an int.
        if type(self.execute) is not bool:
            raise UserError("task.options.execute must be true or false, without quotes")
        if type(self.seconds) not in (int, float) or not 0 < self.seconds <= 3600:
            raise UserError("task.options.seconds must be a number above 0, at most 3600")
        if type(self.megabytes) is not int or not 64 <= self.megabytes <= 1 << 20:
            raise UserError(f"task.options.megabytes must be a whole number, 64 to {1 << 20}")
        check_share("repair_share", self.repair_share)
        check_range("helpers", self.helpers, 2, _MAX_HELPERS)

    def draw(self, rng: Random) -> Problem:
        size, repair = rng.randint(*self.helpers), rng.random() < self.repair_share
        puzzle = puzzles.sample_puzzle(rng, size, repair)
        level = f"{len(puzzle.helpers)} helpers"
        return Problem(puzzle.question(), puzzles.sample_tests(puzzle, rng), difficulty=level)

    def read(self, columns: Mapping[str, Any]) -> Problem | None:
        """Read a row of MBPP or HumanEval. Returns None for any other layout."""
        return read_row(columns)

    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        puzzle = puzzles.recognise(problem.question)
        if puzzle is None:
            return escape(as_response(problem.solution)) if problem.solution.strip() else None
        widest = min(limits.max_width, len(puzzle.helpers)) if limits.max_depth else 1
        work = _search(puzzle, widest) if puzzle.bug else _write(puzzle, widest, rng)
        return work + escape(f"The whole program:\n{fenced(puzzles.program(puzzle.helpers))}")

    def is_correct(self, response: str, problem: Problem) -> bool:
        return self.judge_together([(response, problem)])[0]

    def judge_together(self, replies: Sequence[tuple[str, Problem]], **_: object) -> list[bool]:
        """Run the replies' programs side by side."""
        programs = {index: self._program(*pair) for index, pair in enumerate(replies)}
        jobs = {i: (code, replies[i][1].answer) for i, code in programs.items() if code is not None}
        results = run_side_by_side(
            [*jobs.values()], self.concurrency, seconds=self.seconds, megabytes=self.megabytes
        )
        outcomes = dict(zip(jobs, results, strict=True))
        return [outcomes.get(index) is ExecutionResult.PASSED for index in programs]

    def _program(self, response: str, problem: Problem) -> str | None:
        if self.execute is not True:
            raise UserError(
                "the task 'code' checks an answer by running it, which is turned off. The code"
                " would run with your rights to files and the network, in no security sandbox"
                " (see docs/code.md). To accept that risk, set task.options.execute=true"
            )
        try:
            check_tests(problem.answer)
        except UserError as error:
            raise UserError(f"{problem.place()}: {error}") from None
        return last_program(reply_of(response))

    def final_answer(self, response: str) -> str:
        return last_program(reply_of(response)) or ""


def _write(puzzle: Puzzle, widest: int, rng: Random) -> str:
    """Write a fork in which each thread returns the source of some neighbouring helpers."""

    def work(helpers: Sequence[Helper]) -> str:
        return "".join(
            f"{h.name} needs {h.meaning}. Try `{h.expression}`:"
            f" for {puzzle.example} it gives {h(puzzle.example)}, as it should.\n"
            for h in helpers
        )

    if widest == 1:
        return escape(work(puzzle.helpers))
    branches = []
    for group in split_at(puzzle.helpers, random_cuts(len(puzzle.helpers), widest, rng)):
        task = "Write " + " and ".join(helper.name for helper in group)
        branches.append(Branch(task, work(group), "\n\n".join(h.source() for h in group)))
    return spawn(branches)


def _search(puzzle: Puzzle, widest: int) -> str:
    """Write a search that checks helpers in order, `widest` at a time, until it finds the bug."""
    checks = [
        _check(right, given, puzzle.example)
        for right, given in zip(puzzle.helpers, puzzle.given(), strict=True)
    ]
    text = ""
    for start in range(0, len(checks), widest):
        batch = checks[start : start + widest]
        fix = next((check.result for check in batch if check.result), None)
        if len(batch) > 1:
            text += race(batch)
        else:
            text += escape(batch[0].work + (f"{fix}\n" if fix else ""))
        if fix:
            break
    return text


def _check(right: Helper, given: Helper, xs: list[int]) -> Branch:
    task = f"Check {right.name}"
    expected = f"For {xs}, {right.name} should return {right(xs)}."
    work = f"{expected} `{given.expression}` gives {given(xs)}."
    if given == right:
        return Branch(task, f"{work} It is fine.\n", None)
    return Branch(task, f"{work} That is the bug.\n", right.source())
