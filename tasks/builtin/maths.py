"""`math`: problems from files, judged by the answer checker.

A solution in GSM8K's style marks each calculation as `<<48/2=24>>`. Steps that use none of each
other's results become threads.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from random import Random

from forkwise.configs.schema import Threads
from forkwise.data.markup import Branch, escape, spawn
from forkwise.data.problems import Problem
from forkwise.rewards import is_correct

_MARK = re.compile(r"<<([^<>=]*)=([^<>]*)>>")
_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+")


@dataclass(frozen=True)
class _Step:
    text: str
    expression: str  # of its first mark; empty if it has none
    results: tuple[str, ...]
    mentions: frozenset[Decimal]

    def uses(self, earlier: "_Step") -> bool:
        """Whether this step mentions a result of an earlier one. A coincidence counts too."""
        return any(_numbers(result) & self.mentions for result in earlier.results)


class Maths:
    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        steps = [_step(line) for line in problem.solution.splitlines() if line.strip()]
        if not steps:
            return None
        text = ""
        while steps:
            # The last step stays with the parent, which gives the answer.
            chains = _chains(steps[:-1], limits.max_width)
            if len(chains) > 1:
                steps = steps[sum(map(len, chains)) :]
                text += spawn([_branch(chain, steps) for chain in chains])
            else:
                text += escape(steps.pop(0).text) + "\n"
        return text + escape(f"The answer is \\boxed{{{problem.answer}}}.")

    def is_correct(self, response: str, problem: Problem) -> bool:
        return is_correct(response, problem.answer, problem.choices)


def _numbers(text: str) -> frozenset[Decimal]:
    return frozenset(Decimal(number.replace(",", "")) for number in _NUMBER.findall(text))


def _step(line: str) -> _Step:
    marks = _MARK.findall(line)
    results = tuple(result.strip() for _, result in marks)
    text = _MARK.sub("", line).strip()
    inputs = _numbers(" ".join(expression for expression, _ in marks))
    mentions = inputs | (_numbers(text) - _numbers(" ".join(results)))
    return _Step(text, marks[0][0] if marks else "", results, mentions)


def _chains(steps: Sequence[_Step], max_width: int) -> list[list[_Step]]:
    """Sort the leading steps into independent chains, up to one that needs two or has no mark."""
    chains: list[list[_Step]] = []
    for step in steps:
        needed = [chain for chain in chains if any(step.uses(earlier) for earlier in chain)]
        if not step.results or len(needed) > 1 or (not needed and len(chains) == max_width):
            break
        if needed:
            needed[0].append(step)
        else:
            chains.append([step])
    return chains


def _branch(chain: Sequence[_Step], later: Sequence[_Step]) -> Branch:
    """Write a chain as a thread. The parent sees only results, so it returns all used later."""
    needed = [s for s in chain if s is chain[-1] or any(step.uses(s) for step in later)]
    results = ", ".join(result for step in needed for result in step.results)
    return Branch(chain[0].expression, "\n".join(step.text for step in chain), results)
