"""Fitting the `latency` settings to this machine, by timing one episode at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from random import Random
from statistics import median

import numpy as np

from forkwise.bench.replay import ForcedDecoder
from forkwise.bench.subject import Subject
from forkwise.bench.workload import RULES, decode, forked, trace
from forkwise.configs.schema import MAX_WIDTH, Latency, Threads
from forkwise.data.latency import latency
from forkwise.data.trace import Thread

# The latency model assumes that workers decode as fast as a lone thread. This slowdown is allowed.
_SLOWDOWN = 1.5
_TRACES = 16  # to fit, and as many again to check
_SPAWN_COSTS = [0.0, *np.geomspace(0.05, 50, 40).round(2).tolist()]
_PREFILL_COSTS = [0.0, *np.geomspace(0.002, 1, 30).round(3).tolist()]


@dataclass(frozen=True)
class Calibration:
    workers: int
    spawn_cost: float
    prefill_cost: float
    step_seconds: float  # what one unit of latency takes
    median_error: float  # of the predicted seconds, as a share, on traces that the fit never saw


def calibrate(subject: Subject, threads: Threads) -> Calibration:
    """Fit the latency settings, under the context mode, join and limits of `threads`."""
    rng = Random(0)
    rules = replace(RULES, context=threads.context, join=threads.join)
    decoder = ForcedDecoder(subject.ours(), subject.vocabulary, engine=subject.engine)
    longest = min(
        subject.prompt_tokens, decoder.context_length // 8
    )  # the most tokens in a question

    def run(text: str, workers: int | None = None) -> Thread:
        given = trace(subject, subject.text(rng.randint(1, longest), rng), text)
        for _ in range(1 + (decoder.device.type == "cuda")):  # a GPU first captures its graphs
            (done,) = decode(decoder, subject, [given], rules, workers)
        return done.root

    def step_seconds(width: int) -> float:
        run(forked(subject, rng, 0, [24] * width, 0, result=1))
        return float(np.median(np.diff(decoder.steps[-25:-1])))

    step_seconds(1)  # the first passes are slow
    alone, workers = step_seconds(1), 1
    most = min(threads.max_width**threads.max_depth, MAX_WIDTH)  # that an episode runs at once
    while workers < most:
        wider = min(2 * workers, most)
        if step_seconds(wider) > _SLOWDOWN * alone:
            break
        workers = wider

    timed: list[tuple[Thread, float]] = []
    for done in range(1, 2 * _TRACES + 1):
        width = 0 if rng.random() < 0.2 else rng.randint(1, min(threads.max_width, 2 * workers))
        lengths = [rng.randint(4, 32) for _ in range(width)]
        lead, tail, result = rng.randint(2, 16), rng.randint(2, 16), rng.choice([1, 3, 12])
        root = run(forked(subject, rng, lead, lengths, tail, result), workers)
        # The first step prefills the prompt, which is no part of the latency.
        timed.append((root, decoder.steps[-1] - decoder.steps[0] + alone))
        subject.progress(done, 2 * _TRACES)

    hardware, unit = fit(timed[::2], workers)
    errors = [abs(unit * latency(root, hardware) / seconds - 1) for root, seconds in timed[1::2]]
    return Calibration(workers, hardware.spawn_cost, hardware.prefill_cost, unit, median(errors))


def fit(timed: Sequence[tuple[Thread, float]], workers: int) -> tuple[Latency, float]:
    """Find the costs and step time that minimise the absolute error in the logarithm of time.

    Costs change which thread is the slowest, so this is a search and no regression.
    """

    def units(hardware: Latency) -> np.ndarray:
        return np.log([seconds / latency(root, hardware) for root, seconds in timed])

    def error(hardware: Latency) -> float:
        logs = units(hardware)
        return float(np.abs(logs - np.median(logs)).sum())

    best = min((Latency(workers, *c) for c in product(_SPAWN_COSTS, _PREFILL_COSTS)), key=error)
    return best, float(np.exp(np.median(units(best))))
