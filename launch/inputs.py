"""Everything that a run reads, gathered and checked before any model loads."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Config, GrpoStage, SftStage
from forkwise.data.problem_files import read_problems
from forkwise.data.problems import Problem
from forkwise.launch.console import console, progress_bar
from forkwise.launch.sources import check_inputs
from forkwise.tasks.held_out import HeldOut, ProblemSet, digest_of
from forkwise.tasks.synthesis import Synthesis, synthesize, thin
from forkwise.tasks.task import Task
from forkwise.tasks.teacher import rewrite

_SAMPLE = 500


@dataclass(frozen=True)
class Inputs:
    held_out: dict[str, HeldOut]  # by label: every task of the run, and its retention sets
    own: dict[str, dict[str, ProblemSet]]  # by stage: those of the tasks that it trains on
    train: dict[str, list[Problem]]  # by stage; with traces for an SFT stage, but for self-training
    syntheses: dict[str, Synthesis]  # of the stages that have their traces

    def digest(self, stage: str) -> str:
        """Of what a stage is trained and tested on."""
        tested = [problem for own in self.own[stage].values() for problem in own.test]
        return digest_of([*self.train[stage], *tested])


def sample_texts(config: Config) -> list[str]:
    """Some of the questions and traces of a run."""
    found: list[Problem] = []
    for source in check_inputs(config)[0].values():
        drawn = source.problems.train(_SAMPLE, str(config.seed))[:_SAMPLE]
        made = synthesize(source.held_out.task, drawn, 0.5, config.threads, Random(config.seed))
        found += [*drawn, *made.traces]
    return list(texts_of(found))


def texts_of(problems: Iterable[Problem]) -> Iterator[str]:
    """Every turn and trace of the problems, for a new tokenizer to learn from."""
    for problem in problems:
        yield from (text for _, text in problem.turns())
        yield problem.text


def gather_inputs(
    config: Config, finished: Mapping[str, Path], unset: Collection[str] = ()
) -> Inputs:
    """`finished` has the trace file of each stage that is finished or has a checkpoint."""
    sources, held_out = check_inputs(config)
    own, train, syntheses = {}, {}, {}
    for name, stage in config.stages.items():
        seed = f"{config.seed}/{name}"
        own[name] = {label: sources[label].held_out for label in config.tasks_of(name)}
        used = [sources[label] for label in own[name]]
        if isinstance(stage, GrpoStage):
            train[name] = used[0].problems.train(stage.steps * stage.prompts, seed)
            continue
        assert isinstance(stage, SftStage)
        if stage.traces == "self":  # they are sampled when the stage comes
            pool = used[0].problems.train(stage.prompts, seed)
            train[name] = Random(seed).sample(pool, min(stage.prompts, len(pool)))
            continue
        if stage.traces == "teacher" and name in finished:  # asked again, it might differ
            train[name] = read_problems(finished[name])
            continue
        count, rng = -(-stage.steps * stage.batch_size // len(used)), Random(seed)
        parts = [
            _write_traces(config, name, s.held_out.task, s.problems.train(count, seed), rng)
            for s in used
        ]
        syntheses[name] = sum(parts, Synthesis([], 0, Counter()))
        train[name] = accept(name, syntheses[name])
    return Inputs(held_out, own, train, syntheses)


def accept(stage: str, synthesis: Synthesis) -> list[Problem]:
    """Say what was kept and dropped."""
    if not synthesis.traces:
        raise UserError(f"stages.{stage} has nothing to train on: {synthesis}")
    console.print(f"{stage}: {synthesis}")
    return synthesis.traces


def _write_traces(
    config: Config, name: str, task: Task, pool: list[Problem], rng: Random
) -> Synthesis:
    stage = config.stages[name]
    assert isinstance(stage, SftStage)
    if stage.traces == "task":
        made = synthesize(task, pool, stage.spawn_share, config.threads, rng)
    else:
        sequential = synthesize(task, pool, 0, config.threads, rng)
        with progress_bar(f"{name} teacher") as update:
            made = rewrite(task, sequential.traces, config.teacher, config.threads, update)
        made = replace(made, dropped=sequential.dropped + made.dropped)
    return thin(made, stage.keep_sequential, rng)
