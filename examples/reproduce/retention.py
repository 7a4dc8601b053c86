"""How much general text a model has forgotten, for smollm2.py and merge_cost.py."""

import inspect
import statistics
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from forkwise import Reasoner
from forkwise.data.loaders.passages import read_passages
from forkwise.evals.likelihood import token_logprobs, tokenized

Values = NDArray[np.float64]

_RESAMPLES = 10_000
_PASSAGE_CHARACTERS, _PYTHON_PASSAGES = 700, 24


def held_out_texts() -> dict[str, list[str]]:
    """Return the passages of each kind of text. The other half of the prose is for validation."""
    functions = inspect.getmembers(statistics, inspect.isfunction)
    sources = [inspect.getsource(each) for _, each in functions if each.__module__ == "statistics"]
    python = [source[-_PASSAGE_CHARACTERS:].partition("\n")[2] for source in sources]
    return {"prose": read_passages("prose")[1::2], "python": python[:_PYTHON_PASSAGES]}


def passage_losses(reasoner: Reasoner, passages: Sequence[str]) -> list[float]:
    """Measure each passage's loss, scaled so that their mean is the text's log-perplexity."""
    rows = token_logprobs(reasoner, tokenized(reasoner, passages))
    mean_length = sum(map(len, rows)) / len(rows)
    return [-sum(logprob for _, logprob in row) / mean_length for row in rows]


def share_of_way(origin: float, reached: float, goal: float) -> float:
    return (reached - origin) / (goal - origin) + 0.0  # which a table would else show as -0


def paired(statistic: Callable[..., float], *columns: Sequence[float]) -> tuple[float, list[float]]:
    """Compute a statistic of the columns' means, and its 95% interval from resampling the rows."""
    table: Values = np.array(columns, dtype=float)
    drawn = np.random.default_rng(0).integers(table.shape[1], size=(_RESAMPLES, table.shape[1]))
    interval = np.quantile(statistic(*table[:, drawn].mean(2)), [0.025, 0.975])
    return float(statistic(*table.mean(1))), interval.tolist()
