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
from forkwise.data.trace import Trace, critical_path, total_tokens

_QUESTION, _LEAD, _THREADS, _TAIL = 64, 12, (64, 40, 56, 48), 16


def measure(subject: Subject) -> Result:
    """Time a whole forked answer, with prompt, headers and join, against a sequence as long."""
    both = trees(subject)
    decoder = ForcedDecoder(subject.ours(), subject.vocabulary, engine=subject.engine)
    sides = {name: partial(ours, decoder, subject, tree) for name, tree in both.items()}
    seconds, computed = run_in_turn(subject, sides)
    plain = subject.stock()
    for name, given in both.items():
        with torch.no_grad():
            expected = stock.scores(plain, subject.vocabulary, calls([given]))
        check_same(computed[name], expected, subject.dtype)
    gains = [slow / fast for slow, fast in zip(seconds["sequence"], seconds["forked"], strict=True)]
    root = both["forked"].root
    return result(gains, [total_tokens(root) / critical_path(root)], "speed-up", costs=False)


def trees(subject: Subject) -> dict[str, Trace]:
    """Make the `forked` answer, and a `sequence` of as many sampled tokens."""
    rng = Random(0)
    question = subject.text(_QUESTION, rng)
    tree = trace(subject, question, forked(subject, rng, _LEAD, _THREADS, _TAIL))
    text = subject.text(total_tokens(tree.root) - 1, rng)
    return {"forked": tree, "sequence": trace(subject, question, text)}


def ours(decoder: ForcedDecoder, subject: Subject, tree: Trace) -> tuple[float, Tensor]:
    """Decode one whole answer, and return its seconds and its logprobs."""
    start = clock()
    done = decode(decoder, subject, [tree])
    return clock() - start, logprobs(done)
