"""Tokens a second from the threads of one episode, against a single thread."""

from functools import partial
from random import Random
from statistics import median

import torch
from torch import Tensor

from forkwise.bench import stock
from forkwise.bench.replay import ForcedDecoder
from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, check_same, result, run_in_turn
from forkwise.bench.workload import PROMPT_TOKENS, calls, decode, forked, trace
from forkwise.data.trace import sampled_spans

_WIDTHS = (1, 2, 4, 8, 16)
_STEPS = 48


def measure(subject: Subject) -> Result:
    rng, words = Random(0), subject.vocabulary
    question = subject.text(PROMPT_TOKENS, rng)
    trees = {n: trace(subject, question, forked(subject, rng, 0, [_STEPS] * n, 0)) for n in _WIDTHS}
    children = {width: calls([tree])[1:-1] for width, tree in trees.items()}
    decoder = ForcedDecoder(subject.ours(), words, engine=subject.engine)
    plain = subject.stock()

    def rate(steps: list[float]) -> float:
        return _STEPS / (steps[-1] - steps[-1 - _STEPS])

    def ours(width: int) -> tuple[float, Tensor]:
        spans = sampled_spans(decode(decoder, subject, [trees[width]])[0].root)
        # The last step is the join's. The last thread has the most siblings before it.
        return width * rate(decoder.steps[:-1]), torch.tensor(spans[-2].logprobs)

    def generate() -> tuple[float, Tensor]:
        rows, steps = stock.generate(plain, words, children[1], sample=False)
        return rate(steps), rows[0]

    rates, computed = run_in_turn(subject, {0: generate, **{n: partial(ours, n) for n in _WIDTHS}})
    check_same(computed[1], computed[0], subject.dtype)
    for width in _WIDTHS:
        with torch.no_grad():
            expected = stock.scores(plain, words, children[width][-1:])
        check_same(computed[width], expected, subject.dtype)
    details = {f"threads_{width}": median(rates[width]) for width in _WIDTHS}
    details["step_cost_8"] = 8 * median(rates[1]) / median(rates[8])  # in steps of one thread
    return result(rates[4], rates[1], "tokens/s", costs=False, generate=median(rates[0]), **details)
