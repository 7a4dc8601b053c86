"""Collecting each stage's problems: reading or generating them, and synthesizing their traces."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from random import Random

from forkwise.configs.schema import Config, GrpoStage, SftStage
from forkwise.console import console, progress_bar
from forkwise.data.left_out import LeftOut
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.launch.inputs.fit import fit_forks, mark_misfits
from forkwise.launch.inputs.sources import Source
from forkwise.tasks.held_out import HeldOut, digest_of
from forkwise.tasks.registry import load_task
from forkwise.tasks.synthesis.synthesize import Synthesis, synthesize, thin_sequential
from forkwise.tasks.synthesis.teacher.rewriting import rewrite
from forkwise.tasks.task import Task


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
    pools: dict[str, dict[str, list[Problem]]] = {}  # by stage, if it needs traces, and by label
    for name, stage in config.stages.items():
        seed = f"{config.seed}/{name}"
        used = {label: sources[label].problems for label in config.tasks_of(name)}
        first = next(iter(used.values()))
        if isinstance(stage, GrpoStage):
            train[name] = _with_gold(name, first.train(stage.steps * stage.prompts, seed))
            continue
        assert isinstance(stage, SftStage)
        if stage.traces == "self":  # its traces are sampled when the stage starts
            pool = _with_gold(name, first.train(stage.prompts, seed))
            train[name] = Random(seed).sample(pool, min(stage.prompts, len(pool)))
        elif stage.traces == "teacher" and name in begun:  # a second request might differ
            train[name] = read_problems(begun[name])
        else:
            count = -(-stage.steps * stage.batch_size // len(used))
            pools[name] = {label: source.train(count, seed) for label, source in used.items()}
    fit_forks(config.threads, [pool for parts in pools.values() for pool in parts.values()], unset)
    syntheses, digests = {}, {}
    for name, parts in pools.items():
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
        sequential = synthesize(task, pool, 0, config.threads, rng, load)
        with progress_bar(f"{name} teacher") as update:
            made = rewrite(task, sequential.traces, config.teacher, config.threads, update)
        made = replace(made, dropped=sequential.dropped + made.dropped)
    return thin_sequential(made, stage.keep_sequential, rng)
