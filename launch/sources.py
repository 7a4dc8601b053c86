"""A run's sources of problems, and what it holds out of each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Config
from forkwise.tasks.held_out import HeldOut, ProblemSet, keep_apart, retention_set
from forkwise.tasks.own import load_reward
from forkwise.tasks.registry import load_task
from forkwise.tasks.splits import Problems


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
    sources, retention = {}, {}
    for label, settings in config.all_tasks().items():
        with _under(f"tasks.{label}" if label in config.tasks else None):
            task = load_task(settings.name, settings.options)
            problems = Problems(task, settings, validation)
            held_out = ProblemSet(
                task, problems.test(test, config.seed), problems.validation(validation, config.seed)
            )
        sources[label] = Source(problems, held_out)
    for label, kept in config.retention.items():
        with _under(f"retention.{label}"):
            retention[label] = retention_set(kept, test, validation, config.seed)
    sets = {label: source.held_out for label, source in sources.items()}
    held: dict[str, HeldOut] = {**sets, **retention}
    if validation:
        keep_apart(held)
    return sources, held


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
