"""Collecting each stage's problems: reading or generating them, and synthesizing their traces."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from random import Random

from forkwise.configs.schema import Config, GrpoStage, SftStage
from forkwise.console import console
from forkwise.data.left_out import LeftOut
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.launch.inputs.fit import fit_forks, mark_misfits
from forkwise.launch.inputs.sources import Source
from forkwise.tasks.held_out import HeldOut, digest_of
from forkwise.tasks.registry import load_task
from forkwise.tasks.synthesis.synthesize import Synthesis, synthesize, thin_sequential, write_drafts
from forkwise.tasks.synthesis.teacher.teaching import teach
from forkwise.tasks.task import Task

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collected:
    held_out: dict[str, HeldOut]  # by label: every task of the run, and its retention sets
    train: dict[str, Sequence[Problem]]  # by stage; with traces for SFT, unless it self-trains
    syntheses: dict[str, Synthesis]  # by stage, for those whose traces are already written
    digests: dict[str, str]  # by stage: of the problems that it is trained and tested on


def collect_problems(
    config: Config,
    sources: Mapping[str, Source],
    held_out: dict[str, HeldOut],
    begun: Mapping[str, Path],
    unset: Collection[str],
) -> Collected:
    """Collect what each stage trains on, and fit the `unset` join, width and depth to that."""
    train: dict[str, Sequence[Problem]] = dict.fromkeys(config.stages, ())
    for name, stage in config.stages.items():
        seed = f"{config.seed}/{name}"
        first = sources[next(iter(config.tasks_of(name)))].problems
        if isinstance(stage, GrpoStage):
            train[name] = _with_gold(name, first.train(stage.steps * stage.prompts, seed))
            continue
        assert isinstance(stage, SftStage)
        if stage.traces == "self":  # its traces are sampled when the stage starts
            pool = _with_gold(name, first.train(stage.prompts, seed))
            train[name] = Random(seed).sample(pool, min(stage.prompts, len(pool)))
        elif stage.traces == "teacher" and name in begun:  # a second request might differ
            train[name] = read_problems(begun[name])
    syntheses, digests = {}, {}
    for name, parts in pools_to_trace(config, sources, begun, unset).items():
        rng, syntheses[name] = Random(f"{config.seed}/{name}"), Synthesis([], 0, Counter())
        for label, pool in parts.items():
            marked = mark_misfits(name, pool, config.threads, begun=name in begun)
            task = sources[label].held_out.task
            syntheses[name] += _synthesize(config, name, label, task, marked, rng)
        train[name] = accept_traces(name, syntheses[name])
    for name in config.stages:
        tests = [sources[label].held_out.test for label in config.tasks_of(name)]
        digests[name] = digest_of(chain(train[name], *tests))
    return Collected(held_out, train, syntheses, digests)


def pools_to_trace(
    config: Config, sources: Mapping[str, Source], begun: Collection[str], unset: Collection[str]
) -> dict[str, dict[str, list[Problem]]]:
    """Return the problems that need traces, by stage and label, and fit the `unset` limits."""
    pools = {}
    for name, stage in config.stages.items():
        if not isinstance(stage, SftStage) or stage.traces == "self":
            continue
        if stage.traces == "task" or name not in begun:
            labels, seed = config.tasks_of(name), f"{config.seed}/{name}"
            count = -(-stage.steps * stage.batch_size // len(labels))
            pools[name] = {label: sources[label].problems.train(count, seed) for label in labels}
    fit_forks(config.threads, [pool for parts in pools.values() for pool in parts.values()], unset)
    return pools


def _with_gold(stage: str, problems: list[Problem]) -> list[Problem]:
    """Keep the problems that have a gold answer, for a stage that learns from judged answers."""
    kept, left_out = [], LeftOut()
    for problem in problems:
        if problem.has_gold():
            kept.append(problem)
        else:
            left_out.add(problem, f"with no gold answer, which {stage} needs")
    left_out.report()
    if not kept:
        raise UserError(f"stages.{stage} has nothing to train on: no row has a gold answer")
    return kept


def accept_traces(stage: str, synthesis: Synthesis) -> Sequence[Problem]:
    """Print how many traces a stage kept and dropped, and return them. Having none is an error."""
    if not synthesis.traces:
        raise UserError(f"stages.{stage} has nothing to train on: {synthesis}")
    console.print(f"{stage}: {synthesis}")
    return synthesis.traces


def _synthesize(
    config: Config, name: str, label: str, task: Task, pool: list[Problem], rng: Random
) -> Synthesis:
    stage = config.stages[name]
    assert isinstance(stage, SftStage)
    settings = config.tasks_of(name)[label]
    load = partial(load_task, settings.name, settings.options, config.reward)
    if stage.traces == "task":
        made = synthesize(task, pool, stage.spawn_share, config.threads, rng, load)
    else:
        drafts = write_drafts(task, pool, 0, config.threads, rng)
        teaching = teach(task, drafts, config.teacher, config.threads, name, load)
        made = teaching.synthesis()
        for line in teaching.summary():
            console.print(f"{name} teacher: {line}")
        if made.traces and not made.forked:
            _log.warning("stages.%s: no trace has a fork, so it cannot teach forking.", name)
    return thin_sequential(made, stage.keep_sequential, rng)
