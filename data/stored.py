"""Traces and problems in Arrow files, which `datasets` maps into memory.

Each is a sequence that pickles as its path, so all ranks of a machine share one copy of the data.
"""

import json
from abc import abstractmethod
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, overload

from forkwise.data.problems import Problem
from forkwise.data.trace import (
    End,
    Fork,
    Ids,
    Span,
    Status,
    Thread,
    Trace,
    critical_path,
    forks,
    length,
    walk,
)

_Item = TypeVar("_Item")

_BATCH_ROWS = 1024


class TraceRow(NamedTuple):
    """One row of a file of traces. A trace that cannot be trained on has only a `reason`."""

    ids: Sequence[int] = ()  # of the prompt, and then of each span in reading order
    tree: str = ""  # in JSON: the status, and the threads with the length of each span
    prompt_length: int = 0
    length: int = 0  # of the tree
    critical_path: int = 0
    forked: bool = False
    reason: str = ""

    @staticmethod
    def of(trace: Trace) -> "TraceRow":
        """Flatten a trace. The sampler's log-probabilities, which SFT has no use for, are lost."""
        root, ids = trace.root, array("I", trace.prompt)
        for part in walk(root):
            ids.extend(part.ids if isinstance(part, Span) else ())
        tree = json.dumps([trace.status, _outline(root)], separators=(",", ":"))
        sizes = len(trace.prompt), length(root), critical_path(root)
        return TraceRow(ids, tree, *sizes, forked=bool(forks(root)))


@dataclass(frozen=True)
class _Stored(Sequence[_Item]):
    path: Path
    skipped: frozenset[int] = frozenset()  # the rows of the file that the sequence leaves out

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path.absolute(), self.skipped)

    def __len__(self) -> int:
        return len(self._kept)

    @overload
    def __getitem__(self, index: int) -> _Item: ...

    @overload
    def __getitem__(self, index: slice) -> list[_Item]: ...

    def __getitem__(self, index: int | slice) -> _Item | list[_Item]:
        if isinstance(index, slice):
            return [self._decode(self._dataset[row]) for row in self._kept[index]]
        return self._decode(self._dataset[self._kept[index]])

    def __iter__(self) -> Iterator[_Item]:
        rows = (row for batch in self._dataset.data.to_batches() for row in batch.to_pylist())
        return (self._decode(row) for at, row in enumerate(rows) if at not in self.skipped)

    def column(self, name: str) -> list[Any]:
        """Read one field of every item, without touching the others."""
        values = self._dataset.data.column(name).to_pylist()
        return [values[row] for row in self._kept]

    @cached_property
    def _dataset(self) -> Any:
        from datasets import Dataset

        return Dataset.from_file(str(self.path))

    @cached_property
    def _kept(self) -> list[int]:
        return [row for row in range(len(self._dataset)) if row not in self.skipped]

    @abstractmethod
    def _decode(self, row: dict[str, Any]) -> _Item: ...


class StoredTraces(_Stored[Trace]):
    """The traces of a file that `write_traces` wrote. Its columns are a `TraceRow`'s fields."""

    def _decode(self, row: dict[str, Any]) -> Trace:
        ids = iter(row["ids"])
        status, outline = json.loads(row["tree"])
        prompt = tuple(islice(ids, row["prompt_length"]))
        return Trace(prompt, _filled(outline, lambda n: tuple(islice(ids, n))), Status(status))


class StoredProblems(_Stored[Problem]):
    """The problems of a file that `write_problems` wrote."""

    def _decode(self, row: dict[str, Any]) -> Problem:
        return problem_from_json(json.loads(row["json"]))


def without(problems: Sequence[Problem], indices: Collection[int]) -> Sequence[Problem]:
    """Leave out the problems at these indices. Stored ones stay in their file."""
    if isinstance(problems, StoredProblems) and not problems.skipped:
        return StoredProblems(problems.path, frozenset(indices))
    return [problem for index, problem in enumerate(problems) if index not in indices]


def trace_lengths(traces: Sequence[Trace]) -> list[int]:
    """Count the tokens of each trace, with its prompt. A stored trace is not read for this."""
    if isinstance(traces, StoredTraces):
        sizes = zip(traces.column("prompt_length"), traces.column("length"), strict=True)
        return [prompt + tree for prompt, tree in sizes]
    return [len(trace.prompt) + length(trace.root) for trace in traces]


def write_traces(file: IO[bytes], rows: Iterable[TraceRow]) -> None:
    import numpy as np
    import pyarrow as pa

    types = pa.large_list(pa.uint32()), pa.string(), *[pa.int64()] * 3, pa.bool_(), pa.string()
    schema = pa.schema(zip(TraceRow._fields, types, strict=True))
    # Arrow copies a NumPy array at once, and any other sequence item by item.
    _write(file, schema, ((np.asarray(row.ids, np.uint32), *row[1:]) for row in rows))


def write_problems(file: IO[bytes], problems: Iterable[Problem]) -> None:
    import pyarrow as pa

    schema = pa.schema({"json": pa.large_string()})
    _write(file, schema, ((json.dumps(vars(problem)),) for problem in problems))


def problem_from_json(fields: dict[str, Any]) -> Problem:
    """Make a problem again from its fields, once they have been through JSON."""
    history, choices = tuple(map(tuple, fields["history"])), tuple(fields["choices"])
    return replace(Problem(**fields), history=history, choices=choices)


def _write(file: IO[bytes], schema: Any, rows: Iterator[tuple[Any, ...]]) -> None:
    import pyarrow as pa

    with pa.ipc.new_stream(file, schema) as writer:
        while batch := list(islice(rows, _BATCH_ROWS)):
            writer.write_batch(pa.record_batch([*zip(*batch, strict=True)], schema=schema))
    file.flush()


def _outline(thread: Thread) -> list[Any]:
    """Describe a thread as its end and its parts, with a length in place of each span's ids."""
    parts = [
        [len(part.ids), part.sampled]
        if isinstance(part, Span)
        else [[*map(_outline, part.children)], part.race, part.context, part.join]
        for part in thread.parts
    ]
    return [thread.end, *parts]


def _filled(outline: list[Any], take: Callable[[int], Ids]) -> Thread:
    """Build a thread from its outline. `take` returns the next ids in reading order."""
    end, *parts = outline
    built = [
        Span(take(first), *rest)
        if isinstance(first, int)
        else Fork(tuple(_filled(child, take) for child in first), *rest)
        for first, *rest in parts
    ]
    return Thread(tuple(built), end and End(end))
