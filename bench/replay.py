"""Putting given trees through the real decoder, so that a model need not have learned to fork."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from forkwise.data.trace import Fork, Thread, Trace, sampled_spans
from forkwise.engine.local.decoder import LocalDecoder


class Script:
    """The tokens that a thread is to sample, with a list of children's scripts where it forks."""

    def __init__(self, tokens: Iterable[int | list[Script]]) -> None:
        self._tokens = deque(tokens)
        self.children: deque[Script] = deque()

    @classmethod
    def of(cls, thread: Thread) -> Script:
        """Build the script of a tree in which no thread is cancelled."""
        tokens: list[int | list[Script]] = []
        for part in thread.parts:
            if isinstance(part, Fork):
                tokens.append([cls.of(child) for child in part.children])
            elif part.sampled:
                tokens += part.ids
        return cls(tokens)

    def take(self) -> int:
        token = self._tokens.popleft()
        assert isinstance(token, int)
        if self._tokens and isinstance(children := self._tokens[0], list):
            self.children = deque(children)
            self._tokens.popleft()
        return token


class Scripted:
    """A mixin for decoders that hands the episodes' scripts to contexts as they are forked."""

    def follow(self, roots: Iterable[Script]) -> Self:
        self.roots = deque(roots)
        self.scripts: dict[int, Script] = {}
        self.steps: list[float] = []  # the time at which each step ended
        return self

    def assign(self, parent: int, child: int) -> int:
        waiting = self.scripts[parent].children if parent in self.scripts else self.roots
        self.scripts[child] = waiting.popleft()
        return child


class ForcedDecoder(Scripted, LocalDecoder):
    """A decoder that does all its work, sampling too, and then takes the script's token."""

    def fork(self, context: int, keep: int | None = None) -> int:
        return self.assign(context, super().fork(context, keep))

    def _choose(self, log_probs: Tensor, contexts: list[int]) -> Tensor:
        super()._choose(log_probs, contexts)
        tokens = [[self.scripts[context].take()] for context in contexts]
        chosen = torch.tensor(tokens, device=log_probs.device)  # waits for the device
        self.steps.append(time.perf_counter())
        return chosen


def logprobs(traces: Iterable[Trace]) -> Tensor:
    """Collect the sampler's logprob of every sampled token, in reading order."""
    spans = [span for trace in traces for span in sampled_spans(trace.root)]
    return torch.tensor([logprob for span in spans for logprob in span.logprobs])
