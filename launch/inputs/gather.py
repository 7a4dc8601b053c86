"""Everything that a run reads, gathered and checked before any model loads."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from random import Random

from forkwise.configs.schema import Config, GrpoStage, SftStage
from forkwise.console import console, progress_bar, quiet_libraries
from forkwise.data.left_out import LeftOut
from forkwise.data.loaders.problems import read_problems
from forkwise.data.problems import Problem, texts_of
from forkwise.data.tokenization import TraceTokenizer
from forkwise.errors import UserError
from forkwise.launch.inputs.fit import ThreadsMismatch, fit_forks, fit_max_tokens, mark_misfits
from forkwise.launch.inputs.inherit import inherit_from_model
from forkwise.launch.inputs.sources import check_inputs
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.tasks.held_out import HeldOut, ProblemSet, digest_of
from forkwise.tasks.synthesis.synthesize import Synthesis, synthesize, thin_sequential
from forkwise.tasks.synthesis.teacher import rewrite
from forkwise.tasks.task import Task

_SAMPLE = 500  # problems of each task, for estimating a new model's vocabulary


@dataclass(frozen=True)
class Inputs:
    held_out: dict[str, HeldOut]  # by label: every task of the run, and its retention sets
    own: dict[str, dict[str, ProblemSet]]  # by stage and label: the held-out sets of its own tasks
    train: dict[str, list[Problem]]  # by stage; an SFT stage's have traces, unless it self-trains
    syntheses: dict[str, Synthesis]  # by stage, for those whose traces are already written
    tokenizer: Callable[[], TraceTokenizer]  # loaded on first use, since it needs torch

    def digest(self, stage: str) -> str:
        """Hash the problems that a stage is trained and tested on."""
        tested = [problem for own in self.own[stage].values() for problem in own.test]
        return digest_of([*self.train[stage], *tested])


def sample_texts(config: Config) -> list[str]:
    """Sample some of the questions and traces of a run."""
    found: list[Problem] = []
    for source in check_inputs(config)[0].values():
        sample = source.problems.train(_SAMPLE, str(config.seed))[:_SAMPLE]
        made = synthesize(source.held_out.task, sample, 0.5, config.threads, Random(config.seed))
        found += [*sample, *made.traces]
    return list(texts_of(found))


def gather_inputs(config: Config, begun: Mapping[str, Path], unset: Collection[str] = ()) -> Inputs:
    """Read or generate the problems and traces that each stage trains on.

    `begun` has the trace file of each stage that is finished or has a checkpoint. The settings
    in `unset` are changed in `config`, to follow the model and to fit the traces.
    """
    sources, held_out = check_inputs(config)
    unset = inherit_from_model(config, unset)
    own, train, syntheses = {}, {}, {}
    pools: dict[str, list[tuple[Task, list[Problem]]]] = {}  # by stage, if it needs traces
    for name, stage in config.stages.items():
        seed = f"{config.seed}/{name}"
        own[name] = {label: sources[label].held_out for label in config.tasks_of(name)}
        used = [sources[label] for label in own[name]]
        if isinstance(stage, GrpoStage):
            pool = used[0].problems.train(stage.steps * stage.prompts, seed)
            train[name] = _with_gold(name, pool)
            continue
        assert isinstance(stage, SftStage)
        if stage.traces == "self":  # its traces are sampled when the stage starts
            pool = _with_gold(name, used[0].problems.train(stage.prompts, seed))
            train[name] = Random(seed).sample(pool, min(stage.prompts, len(pool)))
        elif stage.traces == "teacher" and name in begun:  # a second request might differ
            train[name] = read_problems(begun[name])
        else:
            count = -(-stage.steps * stage.batch_size // len(used))
            pools[name] = [(s.held_out.task, s.problems.train(count, seed)) for s in used]
    tokenizer = cache(lambda: _load_tokenizer(config, [p for s in config.stages for p in train[s]]))
    fit_forks(config.threads, [pool for parts in pools.values() for _, pool in parts], unset)
    try:
        for name, parts in pools.items():
            rng, syntheses[name] = Random(f"{config.seed}/{name}"), Synthesis([], 0, Counter())
            for task, pool in parts:
                marked = mark_misfits(name, pool, config.threads, begun=name in begun)
                syntheses[name] += _synthesize(config, name, task, marked, rng)
            train[name] = accept_traces(name, syntheses[name])
        new = {name: train[name] for name in pools if name not in begun}
        fit_max_tokens(config.threads, new, tokenizer, unset)
    except ThreadsMismatch as error:
        if not begun:
            raise
        raise UserError(
            f"{error}. The run in {config.run.dir} has begun, and keeps its settings: do so in a "
            "new run.dir, with model.name set to this run's last model"
        ) from None
    in_order = {name: train[name] for name in config.stages}
    return Inputs(held_out, own, in_order, syntheses, tokenizer)


def _load_tokenizer(config: Config, problems: list[Problem]) -> TraceTokenizer:
    """Load the tokenizer of the run's first model, or make it, if the run has not begun."""
    from forkwise.models.context import context_length
    from forkwise.models.init import starting_vocabulary, tagged_vocabulary

    quiet_libraries()
    if (folder := RunFolder(Path(config.run.dir))).begun() and folder.initial_model.is_dir():
        model, vocabulary = tagged_vocabulary(str(folder.initial_model), {})
    else:
        model, vocabulary = starting_vocabulary(config, texts_of(problems))
    return TraceTokenizer(context_length(model), vocabulary, config.threads)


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


def accept_traces(stage: str, synthesis: Synthesis) -> list[Problem]:
    """Print how many traces a stage kept and dropped, and return them. Having none is an error."""
    if not synthesis.traces:
        raise UserError(f"stages.{stage} has nothing to train on: {synthesis}")
    console.print(f"{stage}: {synthesis}")
    return synthesis.traces


def _synthesize(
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
    return thin_sequential(made, stage.keep_sequential, rng)
