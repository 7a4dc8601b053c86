"""Everything that a run reads, gathered and checked before any model loads."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Config, GrpoStage, SftStage
from forkwise.data.problem_files import read_problems
from forkwise.data.problems import Problem
from forkwise.launch.console import console, progress_bar
from forkwise.tasks.held_out import HeldOut, ProblemSet, digest_of, keep_apart, retention_set
from forkwise.tasks.own import load_reward
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import Problems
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


@dataclass(frozen=True)
class _Source:
    problems: Problems
    held_out: ProblemSet


def check_inputs(config: Config) -> tuple[dict[str, _Source], dict[str, HeldOut]]:
    """The quick part of `gather_inputs`: the tasks, and all that is scored, by label."""
    if config.model.name is not None:
        check_model_name(config.model.name)
    if config.reward.function:
        load_reward(config.reward.function)
    test, validation = config.eval.problems, config.validation_size()
    sources, retention = {}, {}
    for label, settings in config.all_tasks().items():
        with _under(f"tasks.{label}" if label in config.tasks else None):
            task = load_task(settings.name, settings.options)
            problems = Problems(task, settings, validation)
            held_out = ProblemSet(
                task, problems.test(test, config.seed), problems.validation(validation, config.seed)
            )
        sources[label] = _Source(problems, held_out)
    for label, kept in config.retention.items():
        with _under(f"retention.{label}"):
            retention[label] = retention_set(kept, test, validation, config.seed)
    sets = {label: source.held_out for label, source in sources.items()}
    held: dict[str, HeldOut] = {**sets, **retention}
    if validation:
        keep_apart(held)
    return sources, held


def sample_texts(config: Config) -> list[str]:
    """Some of the questions and traces of a run."""
    found: list[Problem] = []
    for source in check_inputs(config)[0].values():
        drawn = source.problems.train(_SAMPLE, str(config.seed))[:_SAMPLE]
        made = synthesize(source.held_out.task, drawn, 0.5, config.threads, Random(config.seed))
        found += [*drawn, *made.traces]
    return [text for problem in found for text in (problem.question, problem.text)]


def gather_inputs(config: Config, finished: Mapping[str, Path]) -> Inputs:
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


@contextmanager
def _under(key: str | None) -> Iterator[None]:
    """A task's messages name the keys of `task`, which are not those of a labelled one."""
    try:
        yield
    except UserError as error:
        if key is None:
            raise
        message = re.sub(r"\btask\.(?=options|train|test|columns)", f"{key}.", str(error))
        raise UserError(message if key in message else f"{key}: {message}") from None


def check_model_name(name: str, marks: tuple[str, ...] = ("config.json",)) -> None:
    """Catch a mistyped folder at once, without asking the Hub for it."""
    path = Path(name)
    if path.exists():
        if not any((path / mark).is_file() for mark in marks):
            hint = f" Did you mean '{path / 'model'}'?" if (path / "model").is_dir() else ""
            raise UserError(f"{name} is not a model folder: it has no config.json.{hint}")
    elif (
        name.startswith((".", "/")) or name.count("/") > 1 or ("/" in name and path.parent.is_dir())
    ):
        raise UserError(f"{name}: no such model folder")
