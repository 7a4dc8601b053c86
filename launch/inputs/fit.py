"""Fitting a run's join and limits to its traces, or refusing those that cannot fit them."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from forkwise.configs.schema import Threads
from forkwise.console import console
from forkwise.data.left_out import list_places
from forkwise.data.problems import Problem
from forkwise.data.tokenization import TraceTokenizer
from forkwise.data.trace import End, Thread, critical_path, depth, forks, widths
from forkwise.errors import UserError
from forkwise.tasks.synthesis.synthesize import read_trace

_OUTLIERS = 0.05  # up to this share of the traces is dropped, and changes no setting
_HEADROOM = 1.25  # the ratio of `max_tokens` to the longest critical path
_SAMPLED_TRACES = 200  # how many of a stage's generated traces are tokenized
_FORK_LIMITS = {"max_width": lambda root: max(widths(root), default=0), "max_depth": depth}

_log = logging.getLogger(__name__)


class ThreadsMismatch(UserError):
    """A setting of `threads` does not fit a stage's traces."""


def fit_forks(rules: Threads, pools: Sequence[Sequence[Problem]], unset: Collection[str]) -> None:
    """Change the `unset` join, width and depth to what each pool's own traces need."""
    for pool in pools if unset else ():
        roots = _trees(pool).values()
        forked = [root for root in roots if forks(root)]
        empty = sum(map(_returns_nothing, forked)) if rules.join == "results" else 0
        if "threads.join" in unset and empty > _OUTLIERS * len(forked):
            _set(rules, "join", "full", f"the threads of {empty} traces return no results")
        for key, measure in _FORK_LIMITS.items():
            over = [size for size in map(measure, roots) if size > getattr(rules, key)]
            is_common = len(over) > max(1, _OUTLIERS * len(roots)) or len(over) == len(roots) > 0
            if f"threads.{key}" in unset and is_common:
                _set(rules, key, max(over), f"{len(over)} traces need more")


def mark_misfits(
    stage: str, problems: Sequence[Problem], rules: Threads, *, begun: bool
) -> list[Problem]:
    """Return the problems, with a `fault` on each whose trace does not fit the rules.

    If such traces are common, the rules are wrong, and a stage that has not `begun` is refused.
    """
    trees, faults = _trees(problems), dict[int, str]()
    forked = [index for index, root in trees.items() if forks(root)]
    empty = [i for i in forked if rules.join == "results" and _returns_nothing(trees[i])]
    if len(empty) <= _OUTLIERS * len(forked):
        faults = dict.fromkeys(empty, "whose threads return nothing to threads.join=results")
    elif not begun:
        raise ThreadsMismatch(
            f"stages.{stage}: in {len(empty)} of {len(forked)} forked traces no thread returns a "
            "result, so with threads.join=results the parent would see none of their work "
            f"({_places(problems, empty)}). Set threads.join=full or cache"
        )
    for key, measure in _FORK_LIMITS.items():
        limit = getattr(rules, key)
        over = {index: size for index, root in trees.items() if (size := measure(root)) > limit}
        if 2 * len(over) > len(trees):
            raise ThreadsMismatch(
                f"stages.{stage}: {len(over)} of {len(trees)} traces are past "
                f"threads.{key}={limit} ({_places(problems, over)}). Set it to {max(over.values())}"
            )
        faults |= dict.fromkeys(over, f"past threads.{key}={limit}")
    return [replace(p, fault=faults[i]) if i in faults else p for i, p in enumerate(problems)]


def fit_max_tokens(
    rules: Threads,
    traces: Mapping[str, Sequence[Problem]],
    tokenizer: Callable[[], TraceTokenizer],
    unset: Collection[str],
) -> None:
    """Measure each stage's traces in the model's tokens, and make `max_tokens` hold them.

    A limit that the recipe sets is checked against the rows of files alone.
    """
    sampled = _SAMPLED_TRACES if "threads.max_tokens" in unset else 0
    for stage, problems in traces.items():
        measured = [p for number, p in enumerate(problems) if p.source or number < sampled]
        examples = tokenizer().examples(measured, f"stages.{stage}")[0] if measured else []
        paths = [critical_path(example.trace.root) for example in examples]
        if not (long := [path for path in paths if path > rules.max_tokens]):
            continue
        enough = min(math.ceil(_HEADROOM * max(long)), tokenizer().context_length)
        finding = f"{len(long)} of {len(paths)} traces have a critical path of over"
        finding += f" threads.max_tokens={rules.max_tokens} tokens"
        if "threads.max_tokens" in unset:
            _set(rules, "max_tokens", enough, f"the longest critical path has {max(long)} tokens")
        elif 2 * len(long) > len(paths):
            raise ThreadsMismatch(
                f"stages.{stage}: {finding}, so most answers would be cut short. "
                f"Set it to {enough}, or leave it out"
            )
        else:
            _log.warning("stages.%s: %s. Answers as long are cut short.", stage, finding)


def _trees(problems: Sequence[Problem]) -> dict[int, Thread]:
    """Parse the problems that have a readable trace, and return their trees by index."""
    trees = {}
    for index, problem in enumerate(problems):
        with suppress(UserError):  # synthesis names the row
            if problem.text and not problem.fault:
                trees[index] = read_trace(problem)
    return trees


def _returns_nothing(root: Thread) -> bool:
    """Whether a trace spawns threads and marks no result, as imported ones do."""
    found = forks(root)
    returns = any(child.end is End.RETURNED for fork in found for child in fork.children)
    return not returns and any(not fork.race for fork in found)


def _set(rules: Threads, key: str, value: object, reason: str) -> None:
    setattr(rules, key, value)
    console.print(f"threads.{key}={value}, since {reason}")


def _places(problems: Sequence[Problem], indices: Collection[int]) -> str:
    return list_places([problems[index].place() for index in indices])
