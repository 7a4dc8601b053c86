"""The `powers` task asks for a sum of powers modulo a small number.

A solution works out each power one multiplication at a time:

    Sum A 3^4 B 5^1 mod 11
     A =3 #4 *3 =9 #3 *3 =5 #2 *3 =4 :4 B =5 +4 :9 so :9

`#` counts the exponent down, `=` is the power so far, and `:` is the running sum. Terms do not
depend on each other, so a heavy term, which has a large exponent, is worth a thread of its own,
and a light term is not.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from string import ascii_uppercase

from forkwise.configs.schema import Threads
from forkwise.data.answers.reply import reply_of
from forkwise.data.markup import Branch, spawn
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.tasks.builtin.common import check_range, random_cuts, split_at

_HEAVY_SHARES = (0.0, 0.5, 1.0, 1.0)
_TERM = re.compile(r"([A-Z]) (\d{1,3})\^(\d{1,3})\b")


@dataclass(frozen=True)
class _Term:
    label: str
    base: int
    exponent: int


@dataclass(frozen=True)
class Powers:
    """A task that draws sums of powers and writes their solutions, with or without threads.

    Every option but `modulus` is an inclusive range: `terms` for the number of terms, `bases` for
    their bases, and `light` and `heavy` for the exponents of the two kinds of term.
    """

    modulus: int = 11
    terms: Sequence[int] = (1, 4)
    bases: Sequence[int] = (2, 9)
    light: Sequence[int] = (1, 2)
    heavy: Sequence[int] = (6, 12)

    def __post_init__(self) -> None:
        if not isinstance(self.modulus, int) or self.modulus < 2:
            raise UserError("task.options.modulus must be a whole number, at least 2")
        limits = {"terms": len(ascii_uppercase), "bases": 999, "light": 999, "heavy": 999}
        for name, limit in limits.items():
            check_range(name, getattr(self, name), 1, limit)

    def draw(self, rng: Random) -> Problem:
        heavy_share = rng.choice(_HEAVY_SHARES)
        terms = [
            _Term(
                label,
                rng.randint(*self.bases),
                rng.randint(*(self.heavy if rng.random() < heavy_share else self.light)),
            )
            for label in ascii_uppercase[: rng.randint(*self.terms)]
        ]
        spelled = " ".join(f"{term.label} {term.base}^{term.exponent}" for term in terms)
        answer = sum(pow(term.base, term.exponent, self.modulus) for term in terms) % self.modulus
        level = f"{sum(term.exponent > self.light[1] for term in terms)} heavy"
        return Problem(f"Sum {spelled} mod {self.modulus}", str(answer), difficulty=level)

    def trace(self, problem: Problem, rng: Random, limits: Threads) -> str | None:
        """Write a solution that groups the terms into threads at random.

        The grouping ignores how heavy the terms are, so only the reward can teach a good plan.
        """
        terms = _terms(problem)
        if not terms:
            return None
        widest = min(limits.max_width, len(terms))
        return self.trace_with_cuts(problem, random_cuts(len(terms), widest, rng))

    def is_correct(self, response: str, problem: Problem) -> bool:
        numbers = re.findall(r"-?\d+", reply_of(response))
        return bool(numbers) and numbers[-1] == problem.answer

    def trace_with_cuts(self, problem: Problem, cuts: Sequence[int]) -> str:
        """Write the solution that cuts the terms at these indices and gives each part a thread.

        With no cuts, the solution is sequential.
        """
        terms = _terms(problem)
        if not cuts:
            work, total = self._add([self._power(term) for term in terms])
            return f"{work} so :{total}"
        branches, results = [], []
        for run in split_at(terms, cuts):
            work, total = self._add([self._power(term) for term in run])
            results.append((f" ={total}", total))
            branches.append(Branch("".join(f" {t.label}" for t in run), work, f" ={total}"))
        # Results are added just as terms are. Spelled otherwise, a tiny model gets this sum wrong
        # so often that RL teaches it never to spawn.
        sums, total = self._add(results)
        return f"{spawn(branches)}{sums} so :{total}"

    def _power(self, term: _Term) -> tuple[str, int]:
        """Return the text that works out one power, and the value of that power."""
        value = term.base % self.modulus
        text = f" {term.label} ={value}"
        for countdown in range(term.exponent, 1, -1):
            value = value * term.base % self.modulus
            text += f" #{countdown} *{term.base} ={value}"
        return text, value

    def _add(self, values: Sequence[tuple[str, int]]) -> tuple[str, int]:
        """Return the values' texts, each followed by the running sum, and the final sum."""
        text, total = values[0]
        text += f" :{total}"
        for spelled, value in values[1:]:
            text += f"{spelled} +{total} :{(total + value) % self.modulus}"
            total = (total + value) % self.modulus
        return text, total


def _terms(problem: Problem) -> list[_Term]:
    return [_Term(label, int(b), int(e)) for label, b, e in _TERM.findall(problem.question)]
