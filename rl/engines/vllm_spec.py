"""What a rank asks of vLLM, in either mode, and how large an engine that takes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from heapq import nlargest
from pathlib import Path
from typing import Protocol

from torch import Tensor
from transformers import PreTrainedConfig

from forkwise.configs.schema import Engine, Threads, Vllm
from forkwise.data.problems import Problem
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.remote.decoder import Backend
from forkwise.errors import UserError
from forkwise.models.context import context_length

_MEASURED_PROMPTS = 100

Gather = Callable[[], Iterator[tuple[str, Tensor]]]  # yields every weight, and is a collective
Weights = Path | Gather  # a model folder, or a model that is being trained


@dataclass(frozen=True)
class VllmSpec:
    vllm: Vllm
    engine: Engine
    model: Path  # a folder with the shape and the tokenizer of all later weights
    context: int
    sequences: int  # that one rank may have under way
    logprobs: bool  # whether spans need them


class VllmEngine(Protocol):
    def serving(self, weights: Weights, *, changed: bool = True) -> AbstractContextManager[Backend]:
        """Lend a backend with these weights, `changed` since the last call. It is a collective."""

    def close(self) -> None: ...


def context_needed(
    problems: Iterable[Problem],
    threads: Threads,
    config: PreTrainedConfig,
    vocabulary: ModelVocabulary,
) -> int:
    """Bound the context of any thread: the longest prompt, and then a whole tree's budget.

    Only the prompts with the most bytes are tokenized. Should another have more tokens still, the
    longest tree that it can get is shorter by the difference.
    """

    def size(problem: Problem) -> int:
        return sum(len(text.encode(errors="replace")) for _, text in problem.turns())

    def tokens(problem: Problem) -> int:
        try:
            return len(vocabulary.conversation(problem.turns()))
        except UserError:  # such a problem is left out or refused elsewhere
            return 0

    prompt = max(map(tokens, nlargest(_MEASURED_PROMPTS, problems, key=size)), default=0)
    return min(prompt + threads.token_budget() + 1, context_length(config))


def sequences_needed(episodes: int, threads: Threads, workers: int | None) -> int:
    """Count the threads that this many episodes can have running at once."""
    widest: int = threads.max_width**threads.max_depth
    return episodes * min(widest, workers or widest)
