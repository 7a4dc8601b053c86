"""The peak training memory for each token of a long trace, against that of a short one.

It always takes the `tiny` shape, whose activations are small enough for a dense mask to show.
"""

from dataclasses import replace
from itertools import accumulate
from random import Random

import torch
from torch.profiler import ProfilerActivity, profile

from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, result
from forkwise.bench.train import train_on
from forkwise.bench.workload import forked, trace
from forkwise.data.packing import pack

_SHORT, _LONG = 1600, 16000


def measure(subject: Subject) -> Result:
    tiny = replace(subject, name="tiny")
    sizes = [peak_bytes(tiny, tokens) / tokens for tokens in (_LONG, _SHORT)]
    subject.progress(1, 1)
    return result(sizes[:1], sizes[1:], "bytes/token", costs=True)


def peak_bytes(subject: Subject, tokens: int) -> int:
    """Measure the peak bytes of all tensors but the weights. Half of the trace is four threads."""
    rng, model = Random(0), subject.ours(torch.float32)
    text = forked(subject, rng, tokens // 4, [tokens // 8] * 4, tokens // 4)
    layout = pack(trace(subject, subject.text(8, rng), text))
    if model.device.type == "cuda":
        train_on(layout, model, subject)  # compiles
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train_on(layout, model, subject)
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train_on(layout, model, subject)
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return int(max(accumulate(change for _, change in changes)))
