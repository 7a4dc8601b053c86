"""Scoring how likely a local model finds given traces or text."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from forkwise.data.packing import pack_within
from forkwise.data.problems import Problem
from forkwise.data.tokenization import TraceTokenizer
from forkwise.data.trace import Fork, Span, Tag, Thread, Trace, sampled_spans, total_tokens
from forkwise.engine.reasoner import Reasoner
from forkwise.models.context import context_length
from forkwise.models.logprobs import collate
from forkwise.models.precision import compute_dtype
from forkwise.models.scores import Statistic, TokenScores, token_scores
from forkwise.models.upcast import in_float32

_SCORED_TOKENS = 1024  # the limit for one forward pass, and for one passage


def tokenized(reasoner: Reasoner, rows: Sequence[Problem | str]) -> list[Trace]:
    """Tokenize problems' traces as SFT would, and the start of passages as plain text.

    Those that SFT could not train on, or that have nothing to predict, are left out.
    """
    limit, vocabulary = context_length(reasoner.config), reasoner.vocabulary
    tokenizer = TraceTokenizer(limit, vocabulary, reasoner.inference.threads)

    def passage(text: str) -> Trace | None:
        ids = (*vocabulary.text_start(), *vocabulary.encode(text))[: min(limit, _SCORED_TOKENS)]
        return Trace(ids[:1], Thread((Span(ids[1:], sampled=True),))) if ids[1:] else None

    results = (passage(r) if isinstance(r, str) else tokenizer.trace_or_reason(r) for r in rows)
    return [result for result in results if isinstance(result, Trace)]


def trace_loss(reasoner: Reasoner, problems: Sequence[Problem]) -> float:
    """Compute the SFT loss on the problems' traces, but for those that SFT could not train on."""
    return _loss(reasoner, tokenized(reasoner, problems))


def text_loss(reasoner: Reasoner, passages: Sequence[str]) -> float:
    """Compute the log-perplexity of the start of each passage, given its first token."""
    return _loss(reasoner, tokenized(reasoner, passages))


def token_logprobs(reasoner: Reasoner, traces: Sequence[Trace]) -> list[list[tuple[int, float]]]:
    """List each trace's sampled tokens in reading order, with their logprobs."""
    found: dict[int, list[tuple[int, float]]] = {}
    for indices, scores in _scored(reasoner, traces):
        logprobs = iter(scores.logprobs.tolist())
        for index in indices:
            spans = sampled_spans(traces[index].root)
            found[index] = [(token, next(logprobs)) for span in spans for token in span.ids]
    return [found[index] for index in range(len(traces))]


def greedy_gaps(reasoner: Reasoner, traces: Sequence[Trace], tokens: int) -> list[float]:
    """Measure how many nats each trace's first sampled `tokens` lie below the greedy choices."""
    ids = reasoner.vocabulary.ids
    # The sampler masks these tags at the width and depth limits, so they are no alternatives.
    masked = [ids[tag] for tag in (Tag.SPAWN, Tag.RACE, Tag.TASK) if tag in ids]
    prefixes = [replace(trace, root=_prefix(trace.root, tokens)) for trace in traces]

    def best(log_probs: Tensor) -> Tensor:
        columns = log_probs.new_tensor(masked, dtype=torch.long)
        return log_probs.index_fill(1, columns, -torch.inf).amax(1)

    scored = _scored(reasoner, prefixes, best)
    return [gap for _, s in scored for gap in (s.statistic - s.logprobs).clamp(min=0).tolist()]


def _prefix(thread: Thread, tokens: int) -> Thread:
    """Cut a thread to its first sampled `tokens` in reading order, which see nothing later."""
    parts: list[Span | Fork] = []
    for part in thread.parts:
        if tokens <= 0:
            break
        if isinstance(part, Span):
            parts.append(Span(part.ids[:tokens], sampled=True) if part.sampled else part)
            tokens -= len(part.ids) * part.sampled
            continue
        children = []
        for child in part.children:
            children.append(_prefix(child, tokens))
            tokens -= total_tokens(child)
        parts.append(replace(part, children=tuple(children)))
    return replace(thread, parts=tuple(parts))


def _loss(reasoner: Reasoner, traces: Sequence[Trace]) -> float:
    sums = [(float(s.logprobs.sum()), len(s.logprobs)) for _, s in _scored(reasoner, traces)]
    return -sum(total for total, _ in sums) / max(sum(count for _, count in sums), 1)


@torch.inference_mode()
def _scored(
    reasoner: Reasoner, traces: Sequence[Trace], statistic: Statistic | None = None
) -> Iterator[tuple[list[int], TokenScores]]:
    """Score micro-batches of traces, and yield each with the indices of those that it holds."""
    weights = reasoner.weights
    assert weights is not None
    widened = weights.dtype != compute_dtype(reasoner.inference.engine)
    for indices, layout in pack_within(traces, _SCORED_TOKENS):
        batch = collate(layout, weights.device)
        with in_float32(weights) if widened else nullcontext():
            scores = token_scores(weights, batch, reasoner.vocabulary, statistic=statistic)
        yield indices, scores
