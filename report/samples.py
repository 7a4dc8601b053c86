"""Choosing which of a stage's stored samples a report shows."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from forkwise.configs.schema import Threads
from forkwise.data.problems import Turn
from forkwise.data.rollout import Rollout
from forkwise.report.record import TrainingRecord
from forkwise.report.stored import StoredRollout, scan

_FILES = 64  # the most steps that are searched for a problem whose tree changes
_STEPS = 5  # evenly spaced trees of that problem, besides its first change and the best step
_GROUP = 16  # the most rollouts that are shown of one group

_log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_Answers = dict[int, StoredRollout]  # to one problem, by step


@dataclass(frozen=True)
class TreeHistory:
    """One problem's answers at several steps of a stage."""

    split: str  # validation or training
    answers: dict[int, Rollout]  # by step
    changes: bool  # whether its forks differ between any two steps


@dataclass(frozen=True)
class Group:
    """The rollouts of one problem in one step of GRPO, from the highest reward to the lowest."""

    step: int
    reason: str  # why it is shown
    rollouts: list[Rollout]
    size: int  # before any were left out

    def part_names(self) -> list[str]:
        return sorted({name for rollout in self.rollouts for name in rollout.reward_parts})


def tree_history(stage: TrainingRecord, rules: Threads) -> TreeHistory | None:
    """Follow the validation problem that changes most, or else a training problem that recurs."""
    split, problems = "validation", _answers(stage.validation_files, stage.best_step, rules)
    if not problems:
        split = "training"
        problems = [each for each in _answers(stage.train_files, None, rules) if len(each) > 1]
    if not problems:
        return None
    chosen = max(problems, key=_change)
    first = _forks(next(iter(chosen.values())))
    changed = [step for step, answer in chosen.items() if _forks(answer) != first]
    steps, answers = {*_spread([*chosen], _STEPS), *changed[:1], stage.best_step}, {}
    for step in filter(steps.__contains__, chosen):
        with _unless_unreadable(chosen[step].path):
            answers[step] = chosen[step].whole()
    return TreeHistory(split, answers, bool(changed)) if answers else None


def recent_groups(stage: TrainingRecord, rules: Threads) -> list[Group]:
    """Pick up to two groups of the latest stored step, where a hacked reward would show first."""
    for step, path in reversed(stage.train_files.items()):
        with _unless_unreadable(path):
            groups: list[list[StoredRollout]] = []
            for row in scan(path, rules):
                if not groups or row.outline.sample <= groups[-1][-1].outline.sample:
                    groups.append([])
                groups[-1].append(row)
            if groups:
                return [_group(step, reason, rows) for reason, rows in _telling(groups)]
    return []


def _telling(groups: list[list[StoredRollout]]) -> Iterator[tuple[str, list[StoredRollout]]]:
    def wrong_advantage(group: list[StoredRollout]) -> float:
        wrong = (row.outline.advantage for row in group if row.outline.correct is False)
        return max(wrong, default=0)

    def highest_reward(group: list[StoredRollout]) -> float:
        return max(map(_reward, group))

    def reward_range(group: list[StoredRollout]) -> float:
        advantages = [row.outline.advantage for row in group]  # 0 where there is no score
        return max(advantages) - min(advantages)

    if wrong_advantage(first := max(groups, key=wrong_advantage)) > 0:
        yield "the highest advantage of a wrong answer", first
    else:
        yield "the highest reward", (first := max(groups, key=highest_reward))
    if others := [group for group in groups if group is not first]:
        yield "the widest range of rewards among the others", max(others, key=reward_range)


def _group(step: int, reason: str, rows: list[StoredRollout]) -> Group:
    ranked = sorted(rows, key=_reward, reverse=True)
    wrong = [row for row in ranked if row.outline.correct is False]
    kept = {row.offset for row in [*wrong[:1], *_spread(ranked, _GROUP)]}
    return Group(step, reason, [row.whole() for row in ranked if row.offset in kept], len(rows))


def _reward(row: StoredRollout) -> float:
    return -math.inf if row.outline.unscored else row.outline.reward


def _answers(files: Mapping[int, Path], best: int | None, rules: Threads) -> list[_Answers]:
    """Collect each problem's first sample at every step that is searched."""
    problems: dict[tuple[Turn, ...], _Answers] = defaultdict(dict)
    for step in filter({*_spread([*files], _FILES), best}.__contains__, files):
        with _unless_unreadable(files[step]):
            for row in scan(files[step], rules):
                problems[row.outline.problem.turns()].setdefault(step, row)
    return [*problems.values()]


def _change(answers: _Answers) -> tuple[int, ...]:
    """Rank a problem by whether its forks change, then its length, then by how it ends."""
    rows = [*answers.values()]
    paths = [row.outline.response.critical_path for row in rows]
    return (
        len(set(map(_forks, rows))) > 1,
        _forks(rows[0]) != _forks(rows[-1]),
        len(set(paths)) > 1,
        bool(rows[-1].outline.correct),
        len(rows),
        abs(paths[0] - paths[-1]),
    )


def _forks(row: StoredRollout) -> tuple[int, ...]:
    return (row.outline.response.depth, *row.outline.response.widths)


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """Take up to `count` evenly spaced items, with the first and the last among them."""
    if len(items) <= count:
        return [*items]
    return [items[round(n * (len(items) - 1) / (count - 1))] for n in range(count)]


@contextmanager
def _unless_unreadable(path: Path) -> Iterator[None]:
    """Go on without a file that the stage has thinned away meanwhile, or that is damaged."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        if path.exists():
            _log.warning("%s cannot be read (%s), so the report does without it.", path, error)
