"""Fitting a run's join and limits to its traces, or refusing those that cannot fit them."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from forkwise.configs.schema import Threads
from forkwise.console import console
from forkwise.data.left_out import list_places
from forkwise.data.parallel import parallel_map
from forkwise.data.problems import Problem
from forkwise.data.text import parse
from forkwise.data.trace import End, depth, forks, widths
from forkwise.data.vocabulary import Stretches
from forkwise.errors import UserError
from forkwise.launch.inputs.tokens import RunTokens

_OUTLIERS = 0.05  # up to this share of the traces is dropped, and changes no setting
_HEADROOM = 1.25  # the ratio of a limit of tokens to the most that a trace needs
_SAMPLED_TRACES = 200  # how many of a stage's generated traces decide `max_tokens`
_FORK_LIMITS = ("max_width", "max_depth")

_log = logging.getLogger(__name__)


class ThreadsMismatch(UserError):
    """A setting of `threads` does not fit a stage's traces."""


class _Shape(NamedTuple):
    """What one trace needs of the rules. A trace with no fork has a depth of 0."""

    max_width: int
    max_depth: int
    returns_nothing: bool  # it spawns threads and marks no result, as imported traces do


def fit_forks(rules: Threads, pools: Sequence[Sequence[Problem]], unset: Collection[str]) -> None:
    """Change the `unset` join, width and depth to what each pool's own traces need."""
    for pool in pools if unset else ():
        shapes = _shapes(pool).values()
        forked = [shape for shape in shapes if shape.max_depth]
        empty = sum(shape.returns_nothing for shape in forked) if rules.join == "results" else 0
        if "threads.join" in unset and empty > _OUTLIERS * len(forked):
            _set(rules, "join", "full", f"the threads of {empty} traces return no results")
        for key in _FORK_LIMITS:
            over = [size for shape in shapes if (size := getattr(shape, key)) > getattr(rules, key)]
            is_common = len(over) > max(1, _OUTLIERS * len(shapes)) or len(over) == len(shapes) > 0
            if f"threads.{key}" in unset and is_common:
                _set(rules, key, max(over), f"{len(over)} traces need more")


def mark_misfits(
    stage: str, problems: Sequence[Problem], rules: Threads, *, begun: bool
) -> list[Problem]:
    """Return the problems, with a `fault` on each whose trace does not fit the rules.

    If such traces are common, the rules are wrong, and a stage that has not `begun` is refused.
    """
    shapes, faults = _shapes(problems), dict[int, str]()
    forked = [index for index, shape in shapes.items() if shape.max_depth]
    empty = [i for i in forked if rules.join == "results" and shapes[i].returns_nothing]
    if len(empty) <= _OUTLIERS * len(forked):
        faults = dict.fromkeys(empty, "whose threads return nothing to threads.join=results")
    elif not begun:
        raise ThreadsMismatch(
            f"stages.{stage}: in {len(empty)} of {len(forked)} forked traces no thread returns a "
            "result, so with threads.join=results the parent would see none of their work "
            f"({_places(problems, empty)}). Set threads.join=full or cache"
        )
    for key in _FORK_LIMITS:
        limit = getattr(rules, key)
        over = {i: size for i, shape in shapes.items() if (size := getattr(shape, key)) > limit}
        if 2 * len(over) > len(shapes):
            raise ThreadsMismatch(
                f"stages.{stage}: {len(over)} of {len(shapes)} traces are past "
                f"threads.{key}={limit} ({_places(problems, over)}). Set it to {max(over.values())}"
            )
        faults |= dict.fromkeys(over, f"past threads.{key}={limit}")
    return [replace(p, fault=faults[i]) if i in faults else p for i, p in enumerate(problems)]


def fit_token_limits(
    rules: Threads,
    traces: Mapping[str, Sequence[Problem]],
    tokens: RunTokens,
    unset: Collection[str],
) -> None:
    """Measure each stage's traces in the model's tokens, and make the `unset` limits hold them."""
    # The default budget follows `max_tokens`, so it is fitted once that is known.
    fixed = None if "threads.max_total_tokens" in unset else rules.max_total_tokens
    lengths = {}
    for stage, problems in traces.items():
        lengths[stage] = tokens.traces(stage, budget=None)[0].column("length")
        if fixed:
            _check_budget(stage, lengths[stage], fixed)
        kept, left_out = tokens.traces(stage, fixed)
        left_out.refuse_most_of(problems, f"stages.{stage}")
        # A limit that the recipe sets is checked against the rows of files alone.
        sampled = _SAMPLED_TRACES if "threads.max_tokens" in unset else 0
        counted = [bool(p.source) or number < sampled for number, p in enumerate(problems)]
        counted = [counts for number, counts in enumerate(counted) if number not in kept.skipped]
        paths = [*compress(kept.column("critical_path"), counted)]
        _fit_max_tokens(stage, rules, paths, tokens.tokenizer().context_length, unset)
    for stage, sizes in lengths.items():
        if fixed or not (long := [size for size in sizes if size > rules.token_budget()]):
            continue
        if "threads.max_total_tokens" in unset:
            enough = math.ceil(_HEADROOM * max(long))
            _set(rules, "max_total_tokens", enough, f"the largest trace has {max(long)} tokens")
        else:  # the run has begun, and keeps both its settings and its traces
            _log.warning(
                "stages.%s: %d of %d traces have over %d tokens in all. "
                "Answers as large are cut short.",
                *(stage, len(long), len(sizes), rules.token_budget()),
            )


def _check_budget(stage: str, lengths: Sequence[int], budget: int) -> None:
    if 2 * len(long := [size for size in lengths if size > budget]) > len(lengths):
        raise ThreadsMismatch(
            f"stages.{stage}: {len(long)} of {len(lengths)} traces are past "
            f"threads.max_total_tokens={budget}. Set it to {max(long)}, or leave it out"
        )


def _fit_max_tokens(
    stage: str, rules: Threads, paths: Sequence[int], context_length: int, unset: Collection[str]
) -> None:
    if not (long := [path for path in paths if path > rules.max_tokens]):
        return
    enough = min(math.ceil(_HEADROOM * max(long)), context_length)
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


def _shapes(problems: Sequence[Problem]) -> dict[int, _Shape]:
    """Parse the problems that have a readable trace, and return their shapes by index."""
    texts = {index: p.text for index, p in enumerate(problems) if p.text and not p.fault}
    shapes = parallel_map(_shape, [*texts.values()], "parsing traces")
    return {index: shape for index, shape in zip(texts, shapes, strict=True) if shape}


def _shape(text: str) -> _Shape | None:
    try:
        root = parse(text, Stretches())
    except UserError:  # synthesis names the row
        return None
    found = forks(root)
    returns = any(child.end is End.RETURNED for fork in found for child in fork.children)
    spawns = any(not fork.race for fork in found)
    return _Shape(max(widths(root), default=0), depth(root), spawns and not returns)


def _set(rules: Threads, key: str, value: object, reason: str) -> None:
    setattr(rules, key, value)
    console.print(f"threads.{key}={value}, since {reason}")


def _places(problems: Sequence[Problem], indices: Collection[int]) -> str:
    return list_places([problems[index].place() for index in indices])
