"""Cutting a forward pass into tiles: neighbouring tokens, with only the keys that they can see.

No mask over all tokens is ever made. Each tile builds its own from a table of segments.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forkwise.data.packing import Segment

# Both count query-key pairs. One more kernel call costs about as much as this much padding.
_PADDING_WORTH_A_CALL = 2**15
_MAX_PAIRS_PER_CALL = 2**20


class TokenRange(NamedTuple):
    """The tokens of a segment that one forward pass reads."""

    segment: Segment
    start: int
    stop: int


@dataclass
class Tile:
    ranges: list[TokenRange]
    lengths: dict[Segment, int] = field(default_factory=dict)  # the tokens that it sees of each
    width: int = 0  # the number of keys that it sees


class Tiles(NamedTuple):
    """T tiles of Q tokens, padded to K keys in S segments, for one call of a kernel."""

    positions: Tensor  # [T, Q]
    sees: Tensor  # [T, Q, S], bool
    keys: Tensor  # [T, K], slots
    key_positions: Tensor  # [T, K]
    key_segments: Tensor  # [T, K], indices into S

    def allowed(self, window: int | None) -> Tensor:
        """Say which keys each query sees: [T, Q, K]. A window counts positions, not slots."""
        columns = self.key_segments[:, None].expand(-1, self.sees.shape[1], -1)
        keys, queries = self.key_positions[:, None], self.positions[:, :, None]
        allowed = self.sees.gather(2, columns) & (keys <= queries)
        return allowed if window is None else allowed & (keys > queries - window)


def power_of_two(size: int, minimum: int) -> int:
    return max(minimum, 1 << (size - 1).bit_length())


def padded(ranges: Sequence[TokenRange], tokens: int) -> list[TokenRange]:
    """Pad to `tokens` by repeating the last token. A repeat only computes the same values again."""
    segment, _, stop = ranges[-1]
    return [*ranges, *[TokenRange(segment, stop - 1, stop)] * (tokens - token_count(ranges))]


def token_count(ranges: Sequence[TokenRange]) -> int:
    return sum(stop - start for _, start, stop in ranges)


def positions(ranges: Sequence[TokenRange]) -> list[int]:
    return [segment.position + i for segment, start, stop in ranges for i in range(start, stop)]


def chunks(ranges: Sequence[TokenRange], tokens: int) -> Iterator[list[TokenRange]]:
    """Split ranges into chunks of `tokens` tokens. The last chunk may be shorter."""
    chunk: list[TokenRange] = []
    room = tokens
    for piece in ranges:
        while piece.stop - piece.start > room:
            if room:
                chunk.append(piece._replace(stop=piece.start + room))
                piece = piece._replace(start=piece.start + room)
            yield chunk
            chunk, room = [], tokens
        chunk.append(piece)
        room -= piece.stop - piece.start
    yield chunk


def cut_into_tiles(ranges: Sequence[TokenRange], height: int) -> list[Tile]:
    """Cut ranges into tiles of `height` tokens. A range must come after those that it sees."""
    tiles = [Tile(chunk) for chunk in chunks(ranges, height)]
    for tile in tiles:
        lengths = tile.lengths
        for segment, _, stop in tile.ranges:
            for seen in segment.sees:
                lengths[seen] = len(seen.slots)
            lengths[segment] = stop
        tile.width = sum(lengths.values())
    return tiles


def group_by_width(tiles: Sequence[Tile], height: int) -> list[list[int]]:
    """Sort the tiles' indices into groups that are worth padding to one width."""
    groups: list[list[int]] = []
    widest = padding = 0
    for index in sorted(range(len(tiles)), key=lambda index: -tiles[index].width):
        padding += (widest - tiles[index].width) * height
        area = (len(groups[-1]) + 1) * widest * height if groups else 0
        if not groups or padding > _PADDING_WORTH_A_CALL or area > _MAX_PAIRS_PER_CALL:
            groups.append([])
            widest, padding = tiles[index].width, 0
        groups[-1].append(index)
    return [sorted(group) for group in groups]


def stack(tiles: Sequence[Tile], device: torch.device) -> Tiles:
    """Turn tiles of equal height into tensors."""
    width = max(tile.width for tile in tiles)
    segments = max(len(tile.lengths) + 1 for tile in tiles)
    keys = array("q")
    key_spans: list[int] = []  # three numbers each: column, first position, length
    query_spans: list[int] = []  # likewise, with the range's row in place of a column
    seen: list[int] = []  # the true cells of a table [ranges, S]
    for tile in tiles:
        columns = {}
        for column, (segment, length) in enumerate(tile.lengths.items()):
            columns[segment] = column
            keys.extend(segment.slots[:length])
            key_spans += column, segment.position, length
        # Padding is a segment that nobody sees. It repeats a key, as other slots may hold NaN.
        keys.extend(keys[-1:] * (width - tile.width))
        key_spans += len(columns), 0, width - tile.width
        for segment, start, stop in tile.ranges:
            row = len(query_spans) // 3
            seen += [row * segments + columns[other] for other in (*segment.sees, segment)]
            query_spans += row, segment.position + start, stop - start

    table = np.zeros(len(query_spans) // 3 * segments, dtype=np.bool_)
    table[seen] = True
    rows, positions = _by_token(query_spans, len(tiles))
    key_segments, key_positions = _by_token(key_spans, len(tiles))
    slots = np.frombuffer(keys, dtype=np.int64).reshape(len(tiles), width)
    arrays = positions, table.reshape(-1, segments)[rows], slots, key_positions, key_segments
    return Tiles(*(torch.from_numpy(values).to(device) for values in arrays))


def _by_token(spans: list[int], tiles: int) -> tuple[np.ndarray, np.ndarray]:
    """Expand (label, position, length) triples to each token's label and position, [tiles, -1]."""
    labels, firsts, lengths = np.array(spans).reshape(-1, 3).T
    shifts = np.repeat(firsts + lengths - lengths.cumsum(), lengths)
    positions = shifts + np.arange(len(shifts))
    return np.repeat(labels, lengths).reshape(tiles, -1), positions.reshape(tiles, -1)
