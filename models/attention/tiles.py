"""Cutting a forward pass into tiles: neighbouring tokens, with only the keys that they can see.

No mask over all tokens is ever made. A tile's own comes from a table of segments, when it is due.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forkwise.data.packing import Segment

# Both count pairs of a query and a key. One more call costs about as much as this much padding.
_PADDING_WORTH_A_CALL = 2**15
_LARGEST_CALL = 2**20


class TokenRange(NamedTuple):
    """Those tokens of a segment that a pass reads."""

    segment: Segment
    start: int
    stop: int


@dataclass
class Tile:
    runs: list[TokenRange]
    lengths: dict[Segment, int] = field(default_factory=dict)  # how much it sees of each
    width: int = 0  # its keys


class Tiles(NamedTuple):
    """T tiles of Q tokens, padded to K keys in S segments, for one call of a kernel."""

    positions: Tensor  # [T, Q]
    sees: Tensor  # [T, Q, S], bool
    keys: Tensor  # [T, K], slots
    key_positions: Tensor  # [T, K]
    key_segments: Tensor  # [T, K], indices into S

    def allowed(self, window: int | None) -> Tensor:
        """[T, Q, K], bool. A sliding window counts positions, not slots."""
        columns = self.key_segments[:, None].expand(-1, self.sees.shape[1], -1)
        keys, queries = self.key_positions[:, None], self.positions[:, :, None]
        allowed = self.sees.gather(2, columns) & (keys <= queries)
        return allowed if window is None else allowed & (keys > queries - window)


def power_of_two(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())


def padded(runs: Sequence[TokenRange], tokens: int) -> list[TokenRange]:
    """With the last token repeated until there are this many. A copy computes the same again."""
    segment, _, stop = runs[-1]
    return [*runs, *[TokenRange(segment, stop - 1, stop)] * (tokens - size(runs))]


def size(runs: Sequence[TokenRange]) -> int:
    return sum(stop - start for _, start, stop in runs)


def positions(runs: Sequence[TokenRange]) -> list[int]:
    return [segment.position + i for segment, start, stop in runs for i in range(start, stop)]


def chunks(runs: Sequence[TokenRange], tokens: int) -> Iterator[list[TokenRange]]:
    """This many tokens at a time. The last chunk may be shorter."""
    chunk: list[TokenRange] = []
    room = tokens
    for run in runs:
        while run.stop - run.start > room:
            if room:
                chunk.append(run._replace(stop=run.start + room))
                run = run._replace(start=run.start + room)
            yield chunk
            chunk, room = [], tokens
        chunk.append(run)
        room -= run.stop - run.start
    yield chunk


def cut(runs: Sequence[TokenRange], height: int) -> list[Tile]:
    """A run must come after those that it sees."""
    tiles = [Tile(chunk) for chunk in chunks(runs, height)]
    for tile in tiles:
        lengths = tile.lengths
        for segment, _, stop in tile.runs:
            for seen in segment.sees:
                lengths[seen] = len(seen.slots)
            lengths[segment] = stop
        tile.width = sum(lengths.values())
    return tiles


def by_width(tiles: Sequence[Tile], height: int) -> list[list[int]]:
    """The indices of the tiles, in groups that are worth padding to one width."""
    groups: list[list[int]] = []
    widest = padding = 0
    for index in sorted(range(len(tiles)), key=lambda index: -tiles[index].width):
        padding += (widest - tiles[index].width) * height
        area = (len(groups[-1]) + 1) * widest * height if groups else 0
        if not groups or padding > _PADDING_WORTH_A_CALL or area > _LARGEST_CALL:
            groups.append([])
            widest, padding = tiles[index].width, 0
        groups[-1].append(index)
    return [sorted(group) for group in groups]


def stack(tiles: Sequence[Tile], device: torch.device, width: int = 0, segments: int = 0) -> Tiles:
    """Of tiles that hold equally many tokens. K and S are at least `width` and `segments`."""
    width = max(width, *(tile.width for tile in tiles))
    segments = max(segments, *(len(tile.lengths) + 1 for tile in tiles))
    keys = array("q")
    key_runs: list[int] = []  # three numbers each: column, first position, length
    runs: list[int] = []  # likewise, with the run's own number in place of a column
    seen: list[int] = []  # the true cells of a table [runs, S]
    for tile in tiles:
        columns = {}
        for column, (segment, length) in enumerate(tile.lengths.items()):
            columns[segment] = column
            keys.extend(segment.slots[:length])
            key_runs += column, segment.position, length
        # Padding is a segment that nobody sees. It repeats a key, as other slots may hold NaN.
        keys.extend(keys[-1:] * (width - tile.width))
        key_runs += len(columns), 0, width - tile.width
        for segment, start, stop in tile.runs:
            row = len(runs) // 3
            seen += [row * segments + columns[other] for other in (*segment.sees, segment)]
            runs += row, segment.position + start, stop - start

    table = np.zeros(len(runs) // 3 * segments, dtype=np.bool_)
    table[seen] = True
    rows, positions = _by_token(runs, len(tiles))
    key_segments, key_positions = _by_token(key_runs, len(tiles))
    slots = np.frombuffer(keys, dtype=np.int64).reshape(len(tiles), width)
    arrays = positions, table.reshape(-1, segments)[rows], slots, key_positions, key_segments
    return Tiles(*(torch.from_numpy(values).to(device) for values in arrays))


def _by_token(runs: list[int], tiles: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's label and position, [tiles, -1], from triples of label, position and length."""
    labels, firsts, lengths = np.array(runs).reshape(-1, 3).T
    shifts = np.repeat(firsts + lengths - lengths.cumsum(), lengths)
    positions = shifts + np.arange(len(shifts))
    return np.repeat(labels, lengths).reshape(tiles, -1), positions.reshape(tiles, -1)
