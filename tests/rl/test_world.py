from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from forkwise.data.trace import Span, Thread, Trace
from forkwise.rl.distributed.world import balance


def trace(prompt, tokens):
    return Trace(prompt, Thread((Span((1,) * tokens, sampled=True),)))


@given(st.lists(st.integers(1, 300), min_size=3, max_size=7), st.integers(2, 3))
def test_the_fullest_group_is_within_a_third_of_the_best_possible(sizes, groups):
    shares, loads = balance([trace((i,), size - 1) for i, size in enumerate(sizes)], groups)
    assert sorted(index for share in shares for index in share) == list(range(len(sizes)))
    assert all(shares)
    assert loads == [sum(sizes[index] for index in share) for share in shares]
    best = min(
        max(sum(s for s, g in zip(sizes, choice, strict=True) if g == n) for n in range(groups))
        for choice in product(range(groups), repeat=len(sizes))
    )
    assert max(loads) <= best * 4 / 3


def test_the_rollouts_of_a_long_prompt_stay_together():
    traces = [trace((n,) * 200, tokens) for n in range(2) for tokens in (30 - n, 20, 10, 10)]
    assert [sorted(share) for share in balance(traces, 2)[0]] == [[0, 1, 2, 3], [4, 5, 6, 7]]
