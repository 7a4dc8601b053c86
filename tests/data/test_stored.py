import pickle
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forkwise.data.problems import Problem
from forkwise.data.stored import (
    StoredProblems,
    StoredTraces,
    TraceRow,
    trace_lengths,
    without,
    write_problems,
    write_traces,
)
from forkwise.data.text import ANY_SHAPE, parse
from forkwise.data.trace import Status, Trace
from forkwise.data.vocabulary import CHARACTERS
from tests.plans import traces

RULES = st.builds(
    replace,
    st.just(ANY_SHAPE),
    join=st.sampled_from(["results", "full", "cache"]),
    context=st.sampled_from(["inherit", "isolated"]),
)
TREES = st.builds(parse, traces(st.text(max_size=3)), st.just(CHARACTERS), RULES)
TRACES = st.builds(
    Trace, st.text(max_size=3).map(CHARACTERS.encode), TREES, st.sampled_from(Status)
)


@settings(max_examples=30)
@given(st.lists(TRACES, min_size=1, max_size=3))
def test_traces_come_back_as_they_were(tmp_path_factory, written):
    path = tmp_path_factory.mktemp("stored") / "traces.arrow"
    with path.open("wb") as file:
        write_traces(file, [TraceRow(reason="too long"), *map(TraceRow.of, written)])
    stored = pickle.loads(pickle.dumps(StoredTraces(path, frozenset([0]))))
    # The text shows that an enum is an enum again, which equality would not.
    assert repr([stored[index] for index in range(len(stored))]) == repr(written)
    assert list(stored) == stored[:] == written
    assert trace_lengths(stored) == trace_lengths(written)


def test_problems_come_back_with_every_field_and_pickle_as_a_path(tmp_path):
    odd = Problem(
        *("é?", "B", "steps", "text"),
        history=(("system", "s"),),
        choices=("a", "b"),
        difficulty="3",
        source="caf\udce9.csv, line 2",  # a file name that is not UTF-8
        bare_reply="B",
        fault="unclosed",
    )
    written = [*(Problem(f"{number}?", "1") for number in range(2500)), odd]
    with (path := tmp_path / "problems.arrow").open("wb") as file:
        write_problems(file, written)
    stored = without(StoredProblems(path), {1, 1500})
    assert list(stored) == without(written, {1, 1500})
    assert (len(stored), stored[1], vars(stored[-1])) == (2499, written[2], vars(odd))
    with pytest.raises(IndexError):
        stored[2499]
    assert len(pickle.dumps(stored)) < 500
