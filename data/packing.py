"""Packing traces into one row, in which each token attends to what it saw when it was sampled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from forkwise.data.prefixes import split_prompts
from forkwise.data.trace import Fork, Ids, Thread, Trace, length, total_tokens


@dataclass(eq=False, slots=True)
class Segment:
    """Tokens at successive positions. Each attends to the earlier ones, and to all of `sees`."""

    position: int  # of the first token
    sees: tuple[Segment, ...]
    slots: Sequence[int]  # their indices in a packed row, or in a decoder's KV cache


Seen = tuple[Segment, ...]
# What a child's parent saw, and which child it is. A `cache` join sees equal children twice.
_Origin = tuple[Seen, int] | None


@dataclass
class Layout:
    """A packed row of traces. What they share, such as a system prompt, is placed only once."""

    pieces: dict[Ids, list[Ids]]  # of every prompt that may be added, from `split_prompts`
    ids: list[int] = field(default_factory=list)
    # Keyed by their thread, their context and their tokens, and kept in the order of their slots.
    segments: dict[tuple[_Origin, Seen, Ids], Segment] = field(default_factory=dict)
    # For each sampled token, in reading order: the slot that predicts it, and its token id.
    sources: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)

    def add(self, trace: Trace) -> None:
        question: Seen = ()
        for piece in self.pieces[trace.prompt]:
            question = self._place(piece, None, question)
        self._place_thread(trace.root, None, question, question)

    def extent(self) -> int:
        """The number of positions that the longest context takes."""
        return _end(tuple(self.segments.values()))

    def size_with(self, trace: Trace) -> int:
        """An upper bound on the slots after `add`, or on the logit rows, which are never shared."""
        placed: Seen = ()
        for piece in self.pieces[trace.prompt]:
            if (segment := self.segments.get((None, placed, piece))) is None:
                break
            placed += (segment,)
        slots = len(self.ids) + len(trace.prompt) - _end(placed) + length(trace.root)
        return max(slots, len(self.targets) + total_tokens(trace.root))

    def _place(self, ids: Ids, origin: _Origin, context: Seen) -> Seen:
        if (key := (origin, context, ids)) not in self.segments:
            slots = range(len(self.ids), len(self.ids) + len(ids))
            self.segments[key] = Segment(_end(context), context, slots)
            self.ids += ids
        return (*context, self.segments[key])

    def _place_thread(self, thread: Thread, origin: _Origin, context: Seen, question: Seen) -> Seen:
        """Pack a thread and its descendants, and return the segments that it sees at its end."""
        for part in thread.parts:
            if isinstance(part, Fork):
                start = question if part.context == "isolated" else context
                ends = [
                    self._place_thread(child, (context, index), start, question)
                    for index, child in enumerate(part.children)
                ]
                for index in part.joined() if part.join == "cache" else ():
                    context = tuple(dict.fromkeys(context + ends[index]))
                continue
            context = self._place(part.ids, origin, context)
            if part.sampled:
                self.sources += [context[-2].slots[-1], *context[-1].slots[:-1]]
                self.targets += part.ids
        return context


def pack(*traces: Trace) -> Layout:
    layout = Layout(split_prompts(trace.prompt for trace in traces))
    for trace in traces:
        layout.add(trace)
    return layout


def pack_within(traces: Sequence[Trace], budget: int) -> list[tuple[list[int], Layout]]:
    """Pack traces into rows of at most `budget` slots, each with the indices of its traces.

    Prompts that begin alike stay together as far as they fit. A trace over the budget goes alone.
    """
    rows: list[tuple[list[int], Layout]] = []
    pieces = split_prompts(trace.prompt for trace in traces)
    for index, trace in sorted(enumerate(traces), key=lambda entry: entry[1].prompt):
        if not rows or rows[-1][1].size_with(trace) > budget:
            rows.append(([], Layout(pieces)))
        rows[-1][0].append(index)
        rows[-1][1].add(trace)
    return rows


def _end(context: Seen) -> int:
    return max((segment.position + len(segment.slots) for segment in context), default=0)
