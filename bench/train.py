"""Forward and backward over groups of trees, against one row for each request."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from forkwise.bench import stock
from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, clock, compare_times
from forkwise.bench.workload import Call, calls, rollouts
from forkwise.configs.schema import Stage
from forkwise.data.packing import Layout, pack_within
from forkwise.models.logprobs import collate
from forkwise.models.precision import autocast
from forkwise.models.scores import token_scores

_SAMPLED = 4096  # entries of each gradient that are compared


def measure(subject: Subject) -> Result:
    traces, words = rollouts(subject), subject.vocabulary
    model, plain = subject.ours(torch.float32), subject.stock(torch.float32)

    def ours() -> tuple[float, Tensor]:
        model.zero_grad()
        start = clock()
        for _, layout in pack_within(traces, Stage.micro_tokens):
            train_on(layout, model, subject)
        return clock() - start, gradient(model)

    def baseline() -> tuple[float, Tensor]:
        plain.zero_grad()
        start = clock()
        for batch in _microbatches(calls(traces), Stage.micro_tokens):
            with autocast(subject.engine, plain.device):
                loss = -stock.scores(plain, words, batch).sum()
            loss.backward()
        return clock() - start, gradient(plain)

    return compare_times(subject, ours, baseline)


def train_on(layout: Layout, model: nn.Module, subject: Subject) -> None:
    device = next(model.parameters()).device
    batch = collate(layout, device, subject.engine)
    with autocast(subject.engine, device):
        loss = -token_scores(model, batch, subject.vocabulary).logprobs.sum()
    loss.backward()


def gradient(model: nn.Module) -> Tensor:
    """Collect gradient entries that are spread evenly over each parameter."""
    flat = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return torch.cat([values[:: len(values) // _SAMPLED + 1] for values in flat])


def _microbatches(requests: Sequence[Call], budget: int) -> Iterator[list[Call]]:
    """Group calls of similar length within a token budget, so that little is padding."""
    rows = sorted(requests, key=lambda call: len(call.context + call.sampled))
    while rows:
        count = max(budget // len(rows[-1].context + rows[-1].sampled), 1)
        yield rows[-count:]
        del rows[-count:]
