"""A model that answers questions with threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Usage
from forkwise.data.latency import latency
from forkwise.data.layout import pack, pack_within
from forkwise.data.problems import Problem
from forkwise.data.text import conclusion, parse, render
from forkwise.data.trace import (
    Span,
    Status,
    Thread,
    Trace,
    critical_path,
    depth,
    total_tokens,
    widths,
)
from forkwise.engine.folder import load_model
from forkwise.engine.local import LocalDecoder
from forkwise.engine.precision import best_device, compute_dtype, place
from forkwise.engine.scheduler import Scheduler
from forkwise.engine.scoring import collate, score
from forkwise.engine.settings import read_settings
from forkwise.engine.support import check_prompts, context_length, enable_trees

_SCORED_TOKENS = 1024  # in one pass, and of one passage


@dataclass(frozen=True)
class Response:
    question: str
    text: str  # the whole trace in its text form
    conclusion: str  # the plain text after the last join
    status: Status
    critical_path: int
    latency: float
    total_tokens: int
    widths: list[int]
    depth: int
    trace: Trace


class Reasoner:
    """A model folder or Hub id, loaded with the settings that it carries, and then `settings`."""

    def __init__(self, model: str | Path, *settings: str, seed: int = 0) -> None:
        self._name = model
        self._settings = _overridden(read_settings(model).usage, settings)
        self._rng = Random(seed)
        self._load()

    def using(self, *settings: str) -> Reasoner:
        """The same weights under other settings, each as `key=value`."""
        other = copy(self)
        other._settings = _overridden(self._settings, settings)
        if other._settings.engine != self._settings.engine:
            other._idle = []
        if compute_dtype(other._settings.engine) != self._model.dtype:
            other._load()
        return other

    def check_prompts(self, problems: Sequence[Problem]) -> None:
        check_prompts(problems, self._model, self._vocabulary)

    def trace_loss(self, problems: Sequence[Problem]) -> float:
        """SFT's loss on the problems' traces. Those that overflow the context are left out."""
        vocabulary, rules = self._vocabulary, self._settings.threads
        traces = [
            Trace(vocabulary.prompt(p.question), parse(p.text, vocabulary, rules)) for p in problems
        ]
        room = context_length(self._model.config)
        return self._loss([trace for trace in traces if pack(trace).extent() <= room])

    def text_loss(self, passages: Sequence[str]) -> float:
        """The log-perplexity of the passages' beginnings, each given its first token."""
        room = min(context_length(self._model.config), _SCORED_TOKENS)
        start = self._vocabulary.text_start()
        texts = [(*start, *self._vocabulary.encode(passage))[:room] for passage in passages]
        return self._loss(
            [Trace(ids[:1], Thread((Span(ids[1:], sampled=True),))) for ids in texts if ids[1:]]
        )

    @torch.inference_mode()
    def _loss(self, traces: Sequence[Trace]) -> float:
        total, tokens = 0.0, 0
        for _, layout in pack_within(traces, _SCORED_TOKENS):
            batch = collate(layout, self._model.device)
            total -= float(batch.chosen(score(self._model, batch, self._vocabulary)).sum())
            tokens += len(layout.targets)
        return total / max(tokens, 1)

    def generate(self, question: str, *, temperature: float = 0.0) -> Response:
        """Answer one question. Temperature 0 is greedy."""
        return self.generate_batch([question], temperature=temperature)[0]

    def generate_batch(
        self,
        questions: Sequence[str],
        *,
        temperature: float = 0.0,
        batch_size: int | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[Response]:
        """Answer several questions, all or `batch_size` at a time, their threads in one batch."""
        if batch_size is not None and batch_size < 1:
            raise UserError(f"the batch size must be 1 or more, not {batch_size}")
        if not 0 <= temperature < float("inf"):
            raise UserError(f"the temperature must be 0 or more, not {temperature}")
        vocabulary, engine = self._vocabulary, self._settings.engine
        decoder = (
            self._idle.pop() if self._idle else LocalDecoder(self._model, vocabulary, 0, engine)
        )
        decoder.temperature = temperature
        prompts = [vocabulary.prompt(question) for question in questions]
        rules, hardware = self._settings.threads, self._settings.latency
        scheduler = Scheduler(
            decoder, vocabulary, rules, workers=hardware.workers, mask_limits=True
        )
        seeds = [self._rng.getrandbits(60) for _ in prompts]
        traces = scheduler.run(prompts, batch_size, progress, seeds)
        self._idle.append(decoder)  # not after an interruption, which leaves requests in it
        return [
            Response(
                question=question,
                text=render(trace.root, vocabulary),
                conclusion=conclusion(trace.root, vocabulary),
                status=trace.status,
                critical_path=critical_path(trace.root),
                latency=latency(trace.root, hardware),
                total_tokens=total_tokens(trace.root),
                widths=widths(trace.root),
                depth=depth(trace.root),
                trace=trace,
            )
            for question, trace in zip(questions, traces, strict=True)
        ]

    def _load(self) -> None:
        self._model, self._vocabulary = load_model(self._name)
        self._idle: list[LocalDecoder] = []  # kept between calls, for their CUDA graphs
        enable_trees(self._model)
        place(self._model, compute_dtype(self._settings.engine), best_device())


def _overridden(usage: Usage, settings: Sequence[str]) -> Usage:
    if not settings:
        return usage
    from forkwise.configs.recipe import override  # the engine itself runs without OmegaConf

    return override(usage, settings)
