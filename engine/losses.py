"""How likely a local model finds given traces or text."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from forkwise.data.layout import pack, pack_within
from forkwise.data.problems import Problem
from forkwise.data.text import parse
from forkwise.data.trace import Span, Tag, Thread, Trace
from forkwise.engine.reasoner import Reasoner
from forkwise.engine.scoring import collate, score
from forkwise.engine.support import context_length

_SCORED_TOKENS = 1024  # in one pass, and of one passage


def trace_loss(reasoner: Reasoner, problems: Sequence[Problem]) -> float:
    """SFT's loss on the problems' traces. Those that overflow the context are left out."""
    vocabulary, rules = reasoner.vocabulary, reasoner.usage.threads
    traces = [
        Trace(vocabulary.conversation(p.turns()), parse(p.text, vocabulary, rules))
        for p in problems
    ]
    room = context_length(reasoner.config)
    return _loss(reasoner, [trace for trace in traces if pack(trace).extent() <= room])


def text_loss(reasoner: Reasoner, passages: Sequence[str]) -> float:
    """The log-perplexity of the passages' beginnings, each given its first token."""
    room = min(context_length(reasoner.config), _SCORED_TOKENS)
    start = reasoner.vocabulary.text_start()
    texts = [(*start, *reasoner.vocabulary.encode(passage))[:room] for passage in passages]
    traces = [Trace(ids[:1], Thread((Span(ids[1:], sampled=True),))) for ids in texts if ids[1:]]
    return _loss(reasoner, traces)


def greedy_gap(reasoner: Reasoner, traces: Sequence[Trace]) -> float:
    """How far, in nats, a token of the traces is at most from being the model's first choice."""
    ids = reasoner.vocabulary.ids
    masked = [ids[tag] for tag in (Tag.SPAWN, Tag.RACE, Tag.TASK) if tag in ids]  # at a limit
    gap = 0.0
    for log_probs, chosen in _scored(reasoner, traces):
        others = log_probs.index_fill(1, chosen.new_tensor(masked, dtype=torch.long), -torch.inf)
        gap = max(gap, float((others.amax(1) - chosen).max()))
    return gap


def _loss(reasoner: Reasoner, traces: Sequence[Trace]) -> float:
    sums = [(float(chosen.sum()), len(chosen)) for _, chosen in _scored(reasoner, traces)]
    return -sum(total for total, _ in sums) / max(sum(count for _, count in sums), 1)


@torch.inference_mode()
def _scored(reasoner: Reasoner, traces: Sequence[Trace]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pass by pass: the policy at each sampled token, and that token's entry."""
    assert reasoner.weights is not None
    for _, layout in pack_within(traces, _SCORED_TOKENS):
        batch = collate(layout, reasoner.weights.device)
        log_probs = score(reasoner.weights, batch, reasoner.vocabulary)
        yield log_probs, batch.chosen(log_probs)
