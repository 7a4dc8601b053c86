"""Everything that a run reads, gathered and checked before any model loads."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Config, GrpoStage, SftStage
from forkwise.data.problems import Problem, read_problems
from forkwise.launch.console import console, progress_bar
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import Problems
from forkwise.tasks.synthesis import Synthesis, synthesize, thin
from forkwise.tasks.task import Task
from forkwise.tasks.teacher import rewrite

_SAMPLE = 500


@dataclass(frozen=True)
class Inputs:
    task: Task
    train: dict[str, list[Problem]]  # by stage; with traces for an SFT stage, but for self-training
    test: list[Problem]
    syntheses: dict[str, Synthesis]  # of the stages that have their traces

    def digest(self, stage: str) -> str:
        """Of what a stage is trained and tested on, to notice a file that changed under a run."""
        rows = [(p.question, p.answer, p.text) for p in [*self.train[stage], *self.test]]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def check_inputs(config: Config) -> tuple[Task, Problems, list[Problem]]:
    """The quick part of `gather_inputs`, up to the test problems."""
    if config.model.name is not None:
        check_model_name(config.model.name)
    task = load_task(config.task.name, config.task.options)
    problems = Problems(task, config.task)
    test = problems.test(config.eval.problems, config.seed)
    task.is_correct("", test[0])  # a checker that fails on a bad response should do so now
    return task, problems, test


def sample_texts(config: Config) -> list[str]:
    """Some of the questions and traces of a run."""
    task, problems, _ = check_inputs(config)
    drawn = problems.train(_SAMPLE, str(config.seed))[:_SAMPLE]
    traces = synthesize(task, drawn, 0.5, config.threads, Random(config.seed)).traces
    return [text for problem in [*drawn, *traces] for text in (problem.question, problem.text)]


def gather_inputs(config: Config, finished: Mapping[str, Path]) -> Inputs:
    """`finished` has the trace file of each stage that is finished or has a checkpoint."""
    task, problems, test = check_inputs(config)
    train, syntheses = {}, {}
    for name, stage in config.stages.items():
        seed = f"{config.seed}/{name}"
        if isinstance(stage, GrpoStage):
            train[name] = problems.train(stage.steps * stage.prompts, seed)
            continue
        assert isinstance(stage, SftStage)
        if stage.traces == "self":  # they are sampled when the stage comes
            pool = problems.train(stage.prompts, seed)
            train[name] = Random(seed).sample(pool, min(stage.prompts, len(pool)))
            continue
        if stage.traces == "teacher" and name in finished:  # asked again, it might differ
            train[name] = read_problems(finished[name])
            continue
        pool = problems.train(stage.steps * stage.batch_size, seed)
        syntheses[name] = _write_traces(config, name, stage, task, pool, Random(seed))
        train[name] = accept(name, syntheses[name])
    return Inputs(task, train, test, syntheses)


def accept(stage: str, synthesis: Synthesis) -> list[Problem]:
    """Say what was kept and dropped."""
    if not synthesis.traces:
        raise UserError(f"stages.{stage} has nothing to train on: {synthesis}")
    console.print(f"{stage}: {synthesis}")
    return synthesis.traces


def _write_traces(
    config: Config, name: str, stage: SftStage, task: Task, pool: list[Problem], rng: Random
) -> Synthesis:
    if stage.traces == "task":
        made = synthesize(task, pool, stage.spawn_share, config.threads, rng)
    else:
        sequential = synthesize(task, pool, 0, config.threads, rng)
        with progress_bar(f"{name} teacher") as update:
            made = rewrite(task, sequential.traces, config.teacher, config.threads, update)
        made = replace(made, dropped=sequential.dropped + made.dropped)
    return thin(made, stage.keep_sequential, rng)


def check_model_name(name: str) -> None:
    """Catch a mistyped folder at once, without asking the Hub for it."""
    path = Path(name)
    if path.exists():
        if not (path / "config.json").is_file():
            hint = f" Did you mean '{path / 'model'}'?" if (path / "model").is_dir() else ""
            raise UserError(f"{name} is not a model folder: it has no config.json.{hint}")
    elif (
        name.startswith((".", "/")) or name.count("/") > 1 or ("/" in name and path.parent.is_dir())
    ):
        raise UserError(f"{name}: no such model folder")
