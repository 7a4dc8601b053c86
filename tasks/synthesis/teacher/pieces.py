"""Cutting a sequential trace into the pieces that the teacher rewrites one at a time."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

THINK_TAG = re.compile("</?think>", re.IGNORECASE)

_SHORTEST_HALF = 200  # characters, in which there is still room for two threads
_SURROUNDINGS = 1 / 8  # of a piece's length, shown on each side of it

# Each matches up to a place where a piece may begin. The best come first.
_BORDERS = [
    re.compile(pattern)
    for pattern in (
        # A paragraph, unless the one before announces it, or it is a formula or a list's next item.
        r"(?<![:\s])[^\S\n]*+\n\s*?\n\s*+(?!\$\$|\\\[|```|[-*] |(?!1\.)\d+\. )",
        r"\n[^\S\n]*+\n\s*+",
        r"\n\s*+",
        r"[.!?]\s++|[\u3002\uff01\uff1f]",
        r"\s++",
    )
]
_LOOKAHEAD = 8  # characters after a border that its pattern may read
_BLOCK = re.compile(r"```.{0,4000}?```|\$\$.{0,2000}?\$\$|(?<!\\)\\\[.{0,2000}?\\\]", re.DOTALL)


@dataclass(frozen=True)
class Piece:
    """A stretch of a trace's text."""

    trace: str = field(repr=False)
    start: int
    end: int
    is_follow_up: bool = False  # the teacher has failed at a larger piece that holds this one

    @classmethod
    def whole(cls, trace: str) -> "Piece":
        return cls(trace, 0, len(trace))

    @property
    def text(self) -> str:
        return self.trace[self.start : self.end]

    def is_whole(self) -> bool:
        return self.end - self.start == len(self.trace)

    def surroundings(self) -> tuple[str, str]:
        """A little of the text before the piece and after it, up to the nearest think tag."""
        size = int(_SURROUNDINGS * (self.end - self.start))
        before = THINK_TAG.split(self.trace[max(self.start - size, 0) : self.start])[-1]
        after = THINK_TAG.split(self.trace[self.end : self.end + size])[0]
        return before.strip(), after.strip()

    def halves(self) -> list["Piece"]:
        """Cut the piece at its best border near the middle, or return nothing if it is short."""
        if (size := self.end - self.start) < 2 * _SHORTEST_HALF:
            return []
        near_middle = range(self.start + size // 3, self.end - size // 3)
        middle = _border(self.trace, near_middle, self.start + size // 2, _blocks(self))
        piece = replace(self, is_follow_up=True)
        return _stripped([replace(piece, end=middle), replace(piece, start=middle)])


def cut(trace: str, limit: int) -> list[Piece]:
    """Cut a trace's work into pieces of about equal size, with at most `limit` characters each.

    The work of a trace that thinks is its thinking. No piece holds a think tag, which a teacher's
    server would take for the teacher's own.
    """
    if not (tags := list(THINK_TAG.finditer(trace))):
        whole = Piece.whole(trace)
        return [whole] if len(trace) <= limit else _stripped(_within(whole, limit))
    thinking = Piece(trace, tags[-2].end() if tags[1:] else 0, tags[-1].start())
    work = thinking if thinking.text.strip() else Piece(trace, tags[-1].end(), len(trace))
    return _stripped(_within(work, limit))


def assemble(trace: str, rewrites: Iterable[tuple[Piece, str]]) -> str:
    """Put each text in the place of its piece. The pieces are in order."""
    parts, done = [], 0
    for piece, text in rewrites:
        parts += [trace[done : piece.start], text]
        done = piece.end
    return "".join([*parts, trace[done:]])


def _within(rest: Piece, limit: int) -> Iterator[Piece]:
    blocks = _blocks(rest)
    while (size := rest.end - rest.start) > limit:
        even = size // math.ceil(size / limit)
        allowed = range(rest.start + even // 2, rest.start + min(limit, size - even // 2) + 1)
        border = _border(rest.trace, allowed, rest.start + even, blocks)
        yield replace(rest, end=border)
        rest = replace(rest, start=border)
    yield rest


def _blocks(piece: Piece) -> list[int]:
    """Where the piece's code blocks and displayed formulas start and end, in one sorted list."""
    found = _BLOCK.finditer(piece.trace, piece.start, piece.end)
    return [edge for block in found for edge in (block.start(), block.end() - 1)]


def _border(trace: str, allowed: range, wanted: int, blocks: list[int]) -> int:
    """Find the best kind of border that is `allowed`, and the one of that kind nearest `wanted`."""
    # A line inside a block is a better border than a word outside it.
    for patterns, avoided in ((_BORDERS[:-1], blocks), (_BORDERS, [])):
        for pattern in patterns:
            found = pattern.finditer(trace, allowed.start, allowed.stop + _LOOKAHEAD)
            ends = (match.end() for match in found if match.end() in allowed)
            if borders := [at for at in ends if bisect_left(avoided, at) % 2 == 0]:
                return min(borders, key=lambda at: abs(at - wanted))
    return wanted


def _stripped(pieces: Iterable[Piece]) -> list[Piece]:
    """Leave the white space around each piece to the trace, since a reply would not keep it."""
    return [
        replace(piece, start=piece.end - len(text.lstrip()), end=piece.start + len(text.rstrip()))
        for piece in pieces
        if (text := piece.text).strip()
    ]
