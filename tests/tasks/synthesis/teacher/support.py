import re
from dataclasses import replace
from random import Random

from forkwise.configs.schema import Threads
from forkwise.data.markup import Branch, spawn
from forkwise.data.problems import Problem
from forkwise.tasks.synthesis.synthesize import write_drafts
from forkwise.tasks.synthesis.teacher.teaching import teach

RULES = Threads(max_width=2, max_depth=1)
KEY = "sk-made-up-for-this-test"
NEVER = 600  # seconds

PENS = Branch("pens", "The pens cost 3*4 = 12.", "12")
PADS = Branch("pads", "The pads cost 2*5 = 10.", "10")
TOTAL = "In all, 12+10 = 22"
SHOP = Problem("What do they cost?", "22", text=f"{PENS.work}\n{PADS.work}\n{TOTAL}")
GOOD = spawn([PENS, PADS]) + TOTAL
PADDING = " Let me think about that once more." * 5


class LastNumber:
    def trace(self, problem, rng, limits):
        return None

    def is_correct(self, response, problem):
        return re.findall(r"\d+", response)[-1:] == [problem.answer]


TASK = LastNumber()


def shops(count):
    return [replace(SHOP, question=str(n), source=f"row {n}") for n in range(count)]


def taught(problems, teacher, task=TASK):
    return teach(task, write_drafts(task, problems, 0, RULES, Random(0)), teacher, RULES, "sft")
