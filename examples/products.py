"""A task and a reward of your own. In this folder: forkwise run products.yaml"""

import re
from random import Random

from forkwise import Branch, Problem, Response, spawn


class Products:
    def __init__(self, largest: int = 5) -> None:  # takes task.options
        self.largest = largest

    def draw(self, rng: Random) -> Problem:  # leave this out to read files
        count = rng.randint(1, 3)
        pairs = [(rng.randint(1, self.largest), rng.randint(7, 12)) for _ in range(count)]
        question = "Multiply" + "".join(f" {a}*{b}" for a, b in pairs)
        return Problem(question, " ".join(str(a * b) for a, b in pairs), difficulty=str(count))

    def trace(self, problem: Problem, rng: Random, limits) -> str | None:
        branches = []
        for a, b in re.findall(r"(\d+)\*(\d+)", problem.question):
            sums = "".join(f" +{a} ={int(a) * n}" for n in range(1, int(b) + 1))
            branches.append(Branch(f" {a}*{b}", f" {a}*{b}{sums}", f" {int(a) * int(b)}"))
        forks = 1 < len(branches) <= limits.max_width
        work = spawn(branches) if forks else "".join(branch.work for branch in branches)
        return f"{work} so {problem.answer}"

    def is_correct(self, response: str, problem: Problem) -> bool:
        return response.rpartition("so")[2].split() == problem.answer.split()


def reward(response: Response, problem: Problem, default: float) -> float:
    """The built-in reward, less a fee for each thread."""
    return default * 0.98 ** sum(response.widths)
