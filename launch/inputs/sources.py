"""A run's sources of problems, and what it holds out of each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import filterfalse, product

from forkwise.configs.schema import Config
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.models.files import check_model_name
from forkwise.tasks.held_out import HeldOut, ProblemSet, keep_apart, retention_set
from forkwise.tasks.plugins import load_reward
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import Problems, Split, split_of


@dataclass(frozen=True)
class Source:
    problems: Problems
    held_out: ProblemSet


def check_inputs(config: Config) -> tuple[dict[str, Source], dict[str, HeldOut]]:
    """The quick part of `gather_inputs`: the tasks, and all that is scored, by label."""
    if config.model.name is not None:
        check_model_name(config.model.name)
    if config.reward.function:
        load_reward(config.reward.function)
    test, validation = config.eval.problems, config.validation_size()
    seed, subset = config.seed, config.eval.subset
    sources: dict[str, Source] = {}
    held: dict[str, HeldOut] = {}
    for label, settings in config.all_tasks().items():
        with _under(f"tasks.{label}" if label in config.tasks else None):
            task = load_task(settings.name, settings.options)
            problems = Problems(task, settings, validation, seed=seed, subset=subset)
            held[label] = own = ProblemSet(
                task,
                problems.test(test, seed),
                problems.validation(validation, seed),
                problems.available(),
                problems.test_rows,
                problems.tests_on_training_rows(),
            )
        sources[label] = Source(problems, own)
    for label, kept in config.retention.items():
        with _under(f"retention.{label}"):
            held[label] = retention_set(kept, test, validation, seed, subset)
    if validation:
        keep_apart(held)
    names = {label: kept.task for label, kept in config.retention.items()}
    names |= {label: settings.name for label, settings in config.all_tasks().items()}
    for (trained, source), (label, held_out) in product(sources.items(), held.items()):
        if isinstance(held_out, ProblemSet):
            _exclude(source, label, held_out, same_task=names[trained] == names[label])
    return sources, held


def _exclude(source: Source, label: str, held_out: ProblemSet, *, same_task: bool) -> None:
    """Keep what one set holds out from being trained on through one source."""
    own = held_out is source.held_out
    same_draws = same_task and source.problems.draws_training_problems()

    def is_apart_already(problem: Problem) -> bool:
        if problem.source:
            return own  # `Problems` keeps the rows of its own files apart
        # The hash parts a task's draws. One with too few to part shares them, and says so.
        return same_draws and not problem.history and (own or split_of(problem) is not Split.TRAIN)

    for kind, problems in {"test": held_out.tested(), "validation": held_out.validation}.items():
        source.problems.exclude(
            f"{kind} problems of {label}", filterfalse(is_apart_already, problems)
        )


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
