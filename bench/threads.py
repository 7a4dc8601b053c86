"""Tokens a second from the threads of one episode, against a single thread and the limit."""

from collections.abc import Sequence
from functools import partial
from random import Random
from statistics import median

import torch
from torch import Tensor

from forkwise.bench import stock
from forkwise.bench.limits import Limits, probes
from forkwise.bench.replay import ForcedDecoder
from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, Side, check_same, result, run_in_turn
from forkwise.bench.workload import Call, calls, decode, forked, trace
from forkwise.data.trace import Trace, sampled_spans

_WIDTHS = (1, 2, 4, 8, 16)
_STEPS = 32  # that are timed


def measure(subject: Subject) -> Result:
    words, forks = subject.vocabulary, spawns(subject, _WIDTHS)
    model, plain = subject.ours(), subject.stock()
    decoder = ForcedDecoder(model, words, engine=subject.engine)

    def generate() -> tuple[float, Tensor]:
        rows, steps = stock.generate(plain, words, children(forks[1]), sample=False)
        return step_rate(steps), rows[0]

    sides: dict[int | str, Side] = {n: partial(ours, decoder, subject, forks[n]) for n in _WIDTHS}
    sides.update({"generate": generate, **probes(subject.dtype)}.items())
    rates, computed = run_in_turn(subject, sides)
    check_same(computed[1], computed["generate"], subject.dtype)
    for width in _WIDTHS:
        with torch.no_grad():
            expected = stock.scores(plain, words, children(forks[width])[-1:])
        check_same(computed[width], expected, subject.dtype)

    rate = {name: median(values) for name, values in rates.items()}
    limits = Limits(rate["bandwidth"], rate["matmul"])
    details = {
        "generate": rate["generate"],
        **{f"threads_{n}": rate[n] for n in _WIDTHS},
        "step_cost_8": 8 * rate[1] / rate[8],  # in steps of one thread
        **limits.details(),
        **{f"share_of_limit_{n}": rate[n] / limits.tokens_a_second(model, n) for n in _WIDTHS},
    }
    return result(rates[4], rates[1], "tokens/s", costs=False, **details)


def spawns(subject: Subject, widths: Sequence[int]) -> dict[int, Trace]:
    """Make a trace for each width, all with one prompt, that spawns equally long threads."""
    rng = Random(0)
    question = subject.text(subject.prompt_tokens, rng)
    return {n: trace(subject, question, forked(subject, rng, 0, [_STEPS] * n, 0)) for n in widths}


def children(tree: Trace) -> list[Call]:
    return calls([tree])[1:-1]


def step_rate(steps: list[float]) -> float:
    """Count the steps a second at the end of the threads, given when each step ended."""
    return _STEPS / (steps[-1] - steps[-1 - _STEPS])


def ours(decoder: ForcedDecoder, subject: Subject, tree: Trace) -> tuple[float, Tensor]:
    """Decode a spawn. Return its threads' tokens a second, and the last thread's logprobs."""
    spans = sampled_spans(decode(decoder, subject, [tree])[0].root)
    # The last step is the join's. The last thread has the most siblings before it.
    return len(children(tree)) * step_rate(decoder.steps[:-1]), torch.tensor(spans[-2].logprobs)
