"""Sampling groups of trees, against batched `generate` with one request for each thread."""

from functools import partial

import torch
from torch import Tensor

from forkwise.bench import stock
from forkwise.bench.replay import ForcedDecoder, logprobs
from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, Side, clock, compare_times
from forkwise.bench.workload import calls, decode, rollouts


def measure(subject: Subject) -> Result:
    plain, requests = subject.stock(), calls(rollouts(subject))

    def baseline() -> tuple[float, Tensor]:
        start, found = clock(), dict[int, Tensor]()
        for wave in sorted({call.wave for call in requests}):
            batch = {index: call for index, call in enumerate(requests) if call.wave == wave}
            rows, _ = stock.generate(plain, subject.vocabulary, [*batch.values()], sample=True)
            found |= zip(batch, rows, strict=True)
        return clock() - start, torch.cat([found[index] for index in sorted(found)])

    return compare_times(subject, _ours(subject), baseline)


def _ours(subject: Subject) -> Side:
    """Build forkwise's side of the comparison. As in training, only CUDA graphs outlive a batch."""
    traces = rollouts(subject)
    new = partial(ForcedDecoder, subject.ours(), subject.vocabulary, 1.0, subject.engine)
    kept = new()

    def side() -> tuple[float, Tensor]:
        start = clock()
        done = decode(kept if kept.uses_graphs else new(), subject, traces)
        return clock() - start, logprobs(done)

    return side
