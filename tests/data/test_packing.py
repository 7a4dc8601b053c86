from hypothesis import given
from hypothesis import strategies as st

from forkwise.data.packing import pack, pack_within
from forkwise.data.prefixes import MIN_SHARED, common_length, distinct_tokens
from forkwise.data.trace import Span, Thread, Trace


def sequential(prompt, *ids):
    return Trace(prompt, Thread((Span(ids, sampled=True),)))


def test_a_groups_prompt_is_packed_once_and_predicts_each_first_token():
    layout = pack(sequential((1, 2), 3, 4), sequential((1, 2), 5), sequential((6,), 7))
    assert layout.ids == [1, 2, 3, 4, 5, 6, 7]
    assert [layout.ids[source] for source in layout.sources] == [2, 3, 2, 6]
    assert layout.targets == [3, 4, 5, 7]


def test_equal_rollouts_are_packed_once_and_scored_twice():
    layout = pack(*[sequential((1,), 2, 3)] * 2)
    assert (layout.ids, layout.sources, layout.targets) == ([1, 2, 3], [0, 1] * 2, [2, 3] * 2)


def test_equal_rollouts_count_against_the_budget_by_their_logits():
    rows = pack_within([sequential((1,), *range(10))] * 8, 40)
    assert [len(layout.targets) for _, layout in rows] == [40, 40]


@given(
    sizes=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 20)), min_size=1, max_size=12),
    budget=st.integers(1, 60),
)
def test_every_trace_is_in_one_row_and_only_a_lone_one_is_over_the_budget(sizes, budget):
    traces = [sequential((0,) * 5 * p, *[index] * n) for index, (p, n) in enumerate(sizes)]
    rows = pack_within(traces, budget)
    assert sorted(index for indices, _ in rows for index in indices) == list(range(len(traces)))
    for indices, layout in rows:
        assert len(layout.ids) <= budget or len(indices) == 1
        assert layout.targets == [index for index in indices for _ in range(sizes[index][1])]


def test_a_system_prompt_is_packed_once_for_all_problems_and_counts_once():
    traces = [sequential((*range(100, 500), n, *range(20)), *range(39)) for n in range(16)]
    ((indices, layout),) = pack_within(traces, 400 + 16 * 60)
    assert (len(indices), len(layout.ids)) == (16, 400 + 16 * 60)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=8))
def test_every_beginning_that_prompts_share_is_packed_once(words):
    prompts = [tuple(token for word in each for token in [word] * MIN_SHARED) for each in words]
    layout = pack(*(sequential(prompt, 9 + n) for n, prompt in enumerate(prompts)))
    beginnings = {prompt[:stop] for prompt in prompts for stop in range(1, len(prompt) + 1)}
    assert len(layout.ids) == len(beginnings) + len(prompts)
    assert distinct_tokens(prompts) == len(beginnings)


@given(st.integers(0, 200), st.sampled_from([(), (1,), (1,) * 70]), st.sampled_from([(), (2,)]))
def test_the_common_length_is_that_of_the_shared_beginning(length, first, second):
    shared = tuple(range(length))
    assert common_length(shared + first, shared + second) == length


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=30), min_size=1, max_size=8))
def test_each_reply_sees_its_own_prompt_at_its_own_positions(endings):
    prompts = [(5,) * 6 + tuple(ending) for ending in endings]
    layout = pack(*(sequential(prompt, 9 + n) for n, prompt in enumerate(prompts)))
    replies = [s for s in layout.segments.values() if layout.ids[s.slots[0]] >= 9]
    for prompt, reply in zip(prompts, replies, strict=True):
        seen = [(s.position + i, layout.ids[j]) for s in reply.sees for i, j in enumerate(s.slots)]
        assert (seen, reply.position) == ([*enumerate(prompt)], len(prompt))
