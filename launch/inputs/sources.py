"""Loading a run's sources of problems, and keeping held-out problems out of training."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import filterfalse, product

from forkwise.configs.sampling import benchmark_sampling, sampling_of
from forkwise.configs.schema import Config
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.models.files import check_model_name
from forkwise.tasks.held_out import (
    BenchmarkSet,
    HeldOut,
    ProblemSet,
    benchmark_problems,
    decontaminate_validation,
    retention_set,
)
from forkwise.tasks.plugins import load_reward
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import ProblemSource, Split, split_of


@dataclass(frozen=True)
class Source:
    problems: ProblemSource
    held_out: ProblemSet


def load_benchmarks(config: Config) -> dict[str, BenchmarkSet]:
    """Read the run's benchmarks, and check how they and its test problems are to be sampled."""
    sampling_of(config.eval)
    benchmarks = {}
    for label, settings in config.benchmarks.items():
        with _errors_under(f"benchmarks.{label}"):
            problems = benchmark_problems(
                settings, config.eval.problems, config.seed, config.reward
            )
        benchmarks[label] = BenchmarkSet(problems, benchmark_sampling(config, label))
    return benchmarks


def check_inputs(
    config: Config, benchmarks: Mapping[str, BenchmarkSet] | None = None
) -> tuple[dict[str, Source], dict[str, HeldOut]]:
    """Load the tasks and the held-out sets, by label, with no trace written or checked.

    The run's `benchmarks` are loaded here unless they are given, to be kept out of the rest.
    """
    check_model_and_reward(config)
    benchmarks = load_benchmarks(config) if benchmarks is None else benchmarks
    test, validation = config.eval.problems, config.validation_size()
    seed, subset = config.seed, config.eval.subset
    sources: dict[str, Source] = {}
    sets: dict[str, HeldOut] = {}
    for label, settings in config.all_tasks().items():
        with _errors_under(f"tasks.{label}" if label in config.tasks else None):
            task = load_task(settings.name, settings.options, config.reward)
            count = config.validation_problems(settings)
            problems = ProblemSource(task, settings, count, seed=seed, subset=subset)
            sets[label] = own = ProblemSet(
                task,
                problems.test(test, seed),
                problems.validation(count, seed),
                problems.available(),
                problems.test_rows,
                problems.tests_on_training_rows(),
            )
        sources[label] = Source(problems, own)
    for label, retention in config.retention.items():
        with _errors_under(f"retention.{label}"):
            sets[label] = retention_set(retention, test, validation, seed, subset, config.reward)
    scored = {f"benchmarks.{label}": each.problems for label, each in benchmarks.items()}
    decontaminate_validation(sets, scored.values())
    names = {label: retention.task for label, retention in config.retention.items()}
    names |= {label: settings.name for label, settings in config.all_tasks().items()}
    names |= {f"benchmarks.{label}": each.task for label, each in config.benchmarks.items()}
    for (trained, source), (label, held_out) in product(sources.items(), (sets | scored).items()):
        if isinstance(held_out, ProblemSet):
            same_task, chooses = names[trained] == names[label], bool(validation)
            _exclude(source, label, held_out, same_task=same_task, chooses_merges=chooses)
    return sources, sets


def data_sources(config: Config) -> list[str]:
    """List the files, folders, globs and Hub datasets that a run reads problems or text from."""
    sources = [each for task in config.all_tasks().values() for each in (task.train, task.test)]
    sources += [task.validation for task in config.all_tasks().values()]
    sources += [each for kept in config.retention.values() for each in (kept.text, kept.problems)]
    sources += [benchmark.problems for benchmark in config.benchmarks.values()]
    return [source for source in sources if source]


def check_model_and_reward(config: Config) -> None:
    if config.model.name is not None:
        check_model_name(config.model.name)
    if config.reward.function:
        load_reward(config.reward.function)


def _exclude(
    source: Source, label: str, held_out: ProblemSet, *, same_task: bool, chooses_merges: bool
) -> None:
    """Keep a held-out set's problems out of one source's training problems."""
    own = held_out is source.held_out
    generated = same_task and source.problems.draws_training_problems()

    def is_separate(problem: Problem) -> bool:
        if problem.source:
            return own  # `ProblemSource` keeps the rows of its own files apart
        # A hash splits generated problems. A task with too few to split shares them, and warns.
        return generated and not problem.history and (own or split_of(problem) is not Split.TRAIN)

    # Problems that are generated only for `eval_every` must not change what is trained on.
    validation = [problem for problem in held_out.validation if problem.source or chooses_merges]
    for kind, problems in {"test": held_out.tested(), "validation": validation}.items():
        source.problems.exclude(f"{kind} problems of {label}", filterfalse(is_separate, problems))


@contextmanager
def _errors_under(key: str | None) -> Iterator[None]:
    """Make a task's errors name the keys under `key`, in place of those under `task`."""
    try:
        yield
    except UserError as error:
        if key is None:
            raise
        message = re.sub(
            r"\btask\.(?=options|train|test|validation|columns)", f"{key}.", str(error)
        )
        raise UserError(message if key in message else f"{key}: {message}") from None
