"""How much of one forked answer's speed-up in tokens is kept in wall-clock time."""

from functools import partial
from random import Random

import torch
from torch import Tensor

from forkwise.bench import stock
from forkwise.bench.replay import ForcedDecoder, logprobs
from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, check_same, clock, result, run_in_turn
from forkwise.bench.workload import calls, decode, forked, trace
from forkwise.data.trace import critical_path, total_tokens

_QUESTION, _LEAD, _THREADS, _TAIL = 64, 12, (64, 40, 56, 48), 16


def measure(subject: Subject) -> Result:
    """Time a whole forked answer, with prompt, headers and join, against a sequence as long."""
    rng = Random(0)
    question = subject.text(_QUESTION, rng)
    tree = trace(subject, question, forked(subject, rng, _LEAD, _THREADS, _TAIL))
    tokens = total_tokens(tree.root)
    trees = {"forked": tree, "sequence": trace(subject, question, subject.text(tokens - 1, rng))}
    decoder = ForcedDecoder(subject.ours(), subject.vocabulary, engine=subject.engine)

    def answer(name: str) -> tuple[float, Tensor]:
        start = clock()
        done = decode(decoder, subject, [trees[name]])
        return clock() - start, logprobs(done)

    seconds, computed = run_in_turn(subject, {name: partial(answer, name) for name in trees})
    plain = subject.stock()
    for name, given in trees.items():
        with torch.no_grad():
            expected = stock.scores(plain, subject.vocabulary, calls([given]))
        check_same(computed[name], expected, subject.dtype)
    gains = [slow / fast for slow, fast in zip(seconds["sequence"], seconds["forked"], strict=True)]
    return result(gains, [tokens / critical_path(tree.root)], "speed-up", costs=False)
