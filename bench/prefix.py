"""Forward and backward over problems with one system prompt, against a copy of it for each."""

from collections.abc import Callable
from functools import partial
from random import Random

import torch
from torch import Tensor

from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, clock, compare_times
from forkwise.bench.train import gradient, train_on
from forkwise.bench.workload import trace
from forkwise.configs.schema import Stage
from forkwise.data.packing import Layout, pack_within
from forkwise.data.trace import Trace, length

_PROBLEMS, _SYSTEM, _QUESTION, _REPLY = 16, 400, 20, 40


def measure(subject: Subject) -> Result:
    rng, model = Random(0), subject.ours(torch.float32)
    system = subject.text(_SYSTEM, rng)
    traces = [
        trace(subject, f"{system} {subject.text(_QUESTION, rng)}", subject.text(_REPLY - 1, rng))
        for _ in range(_PROBLEMS)
    ]

    def step(pack: Callable[[list[Trace]], list[Layout]]) -> tuple[float, Tensor]:
        model.zero_grad()
        start = clock()
        for layout in pack(traces):
            train_on(layout, model, subject)
        return clock() - start, gradient(model)

    return compare_times(subject, partial(step, _shared), partial(step, _unshared))


def _shared(traces: list[Trace]) -> list[Layout]:
    return [layout for _, layout in pack_within(traces, Stage.micro_tokens)]


def _unshared(traces: list[Trace]) -> list[Layout]:
    """Pack equally long traces with each prompt in one piece."""
    count = Stage.micro_tokens // (len(traces[0].prompt) + length(traces[0].root))
    layouts = []
    for index, each in enumerate(traces):
        if not index % count:
            layouts.append(Layout({other.prompt: [other.prompt] for other in traces}))
        layouts[-1].add(each)
    return layouts
