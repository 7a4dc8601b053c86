"""What a stage learned from, divided between its merge's fit and its merge's check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from forkwise.configs.schema import Config, Eval, SftStage
from forkwise.data.problems import Problem
from forkwise.launch.inputs.gather import Inputs
from forkwise.tasks.contamination import HeldOutIndex
from forkwise.tasks.splits import Split, sample_problems
from forkwise.tasks.synthesis.synthesize import synthesize
from forkwise.tasks.task import ProceduralTask, Task

Example = Problem | str  # a problem, with or without its trace, or a passage of plain text

MOST_SCORED = 16  # traces of a task: a loss needs far fewer rows than an accuracy does
_MOST_FITTED = 4096  # rows, of which a merge reads only as many as its tokens need


@dataclass(frozen=True)
class StageData:
    fitted: Sequence[Example]  # in random order. The stage answers a problem that has no trace
    scored: Sequence[Example]  # held out, for the loss. They need no trace either
    judged: Sequence[tuple[Task, Sequence[Problem]]]  # held-out problems, for accuracy and latency
    temperature: float = 1.0  # of the stage's own answers
    batch_size: int = Eval.batch_size  # the answers that a model decodes at once


def is_written(row: Example) -> bool:
    return isinstance(row, str) or bool(row.text)


def divide(rows: Sequence[Example], task: Task | None, checked: int, rng: Random) -> StageData:
    """Set up to `checked` rows aside for the check, and at most half. `task` judges them."""
    order = rng.sample(range(len(rows)), min(len(rows), checked + _MOST_FITTED))
    drawn = list(dict.fromkeys(rows[index] for index in order))
    held, fitted = drawn[: (count := min(checked, len(drawn) // 2))], drawn[count:]
    held = held or fitted  # a single row has to serve for both
    with_gold = [row for row in held if isinstance(row, Problem) and row.has_gold()]
    judged = [(task, with_gold)] if task and with_gold else []
    return StageData(fitted, ([*filter(is_written, held)] or held)[:MOST_SCORED], judged)


def data_of_stage(config: Config, inputs: Inputs, name: str) -> StageData:
    """Fit on a stage's training rows, and check on its validation problems if it has any."""
    stage, own, count = config.stages[name], inputs.own[name], config.merge.check.problems
    rng, judged = Random(f"{config.seed}/{name}/merge"), []
    for label, settings in config.tasks_of(name).items():
        task, problems = own[label].task, own[label].validation[:count]
        if not (problems or settings.train) and isinstance(task, ProceduralTask):
            problems = sample_problems(task, Split.VALIDATION, count, config.seed)
            problems = HeldOutIndex(own[label].test).partition(problems)[0]
        if problems:
            judged.append((task, problems))
    only_task = next(iter(own.values())).task if len(own) == 1 else None
    rows, at_once = divide(inputs.train[name], only_task, count, rng), config.eval.batch_size
    if not isinstance(stage, SftStage) or stage.traces == "self":
        held = [problem for _, problems in judged for problem in problems[:MOST_SCORED]]
        fitted, asked = (_prompts(each) for each in (rows.fitted, held or rows.scored))
        return StageData(fitted, asked, judged or rows.judged, stage.temperature, at_once)
    scored: list[Problem] = []
    for task, problems in judged:
        traced = problems[:MOST_SCORED]
        if stage.traces == "task" and not traced[0].source:
            traced = [*synthesize(task, traced, stage.spawn_share, config.threads, rng).traces]
        scored += [problem for problem in traced if problem.text]
    return StageData(rows.fitted, scored or rows.scored, judged or rows.judged, batch_size=at_once)


def _prompts(rows: Sequence[Example]) -> list[Problem]:
    return [replace(row, text="") for row in rows if isinstance(row, Problem)]
