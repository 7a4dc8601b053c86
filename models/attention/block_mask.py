"""The mask of a packed row for flex_attention, in blocks that are empty, partial or full.

The kernel skips the empty ones, and looks the mask up only in the partial ones.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, and_masks

from forkwise.data.packing import Layout
from forkwise.models.attention.tiles import power_of_two

BLOCK = 128
# Each size of a tensor needs kernels of its own, so sizes are rounded up.
_MIN_TOKENS, _MIN_TABLE = 1024, 2**20
_FINER_ABOVE = 4096  # tokens


def padded_length(tokens: int) -> int:
    """Round up to a power of two or, for a long row, to one and a half times one."""
    whole = power_of_two(tokens, _MIN_TOKENS)
    return whole * 3 // 4 if _FINER_ABOVE < tokens <= whole * 3 // 4 else whole


class TreeMask:
    """Which tokens of a row see which. Padding sees nothing, and nothing sees it."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._device = device
        self.length = length = padded_length(len(layout.ids))
        numbers = {segment: number for number, segment in enumerate(layout.segments.values())}
        segments, rows, positions = np.zeros((3, length), dtype=np.int32)
        lowest = np.full(length, length, dtype=np.int32)  # the first slot that a token sees
        # A segment's row of the table runs from the first segment that it sees to itself.
        true_cells: list[int] = []
        cells = 0
        overlaps = np.zeros((len(numbers), length // BLOCK), dtype=np.uint8)  # in tokens
        self._some = np.zeros((length // BLOCK,) * 2, dtype=np.bool_)
        self._all = np.tri(length // BLOCK, k=-1, dtype=np.bool_)
        self._all[len(layout.ids) // BLOCK :] = False
        for segment, number in numbers.items():
            first, stop = segment.slots[0], segment.slots[-1] + 1
            prompt = (*segment.sees, segment)[0]
            seen = [*(numbers[other] for other in segment.sees), number]
            row = cells - seen[0]
            true_cells += [row + other for other in seen]
            cells = row + number + 1
            segments[first:stop], rows[first:stop] = number, row
            lowest[first:stop] = prompt.slots[0]
            positions[first:stop] = segment.position + np.arange(stop - first)
            own = slice(first // BLOCK, (stop - 1) // BLOCK + 1)
            overlaps[number, own] = np.bincount(np.arange(first, stop) // BLOCK - own.start)
            counts = overlaps[seen].sum(0)
            self._some[own] |= counts > 0
            self._all[own] &= counts == BLOCK
        positions[len(layout.ids) :] = positions[len(layout.ids) - 1]
        self._positions = positions.reshape(-1, BLOCK)
        # The kernel also looks up the pairs that it then masks, up to a whole row past the end.
        table = np.zeros(power_of_two(cells + len(numbers), _MIN_TABLE), dtype=np.bool_)
        table[true_cells] = True
        arrays = table, segments, rows, lowest, positions
        self._tables = [torch.from_numpy(values).to(device) for values in arrays]

    def blocks(self, window: int | None) -> BlockMask:
        """Build the mask of the layers with this sliding window, which counts positions."""
        table, segments, rows, lowest, positions = self._tables

        def in_tree(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return table[rows[query] + segments[key]] & (key >= lowest[query]) & (key <= query)

        def in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return positions[key] > too_old[query]

        some, full = np.tril(self._some), self._all
        if window:
            too_old = positions - window
            low, high = self._positions.min(1), self._positions.max(1)
            some = some & (high > low[:, None] - window)
            full = full & (low > high[:, None] - window)
        return BlockMask.from_kv_blocks(
            *self._listed(some & ~full),
            *self._listed(full),
            BLOCK_SIZE=BLOCK,
            mask_mod=and_masks(in_tree, in_window) if window else in_tree,
        )

    def _listed(self, chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        """Count each row's chosen blocks, and list them first."""
        blocks = torch.from_numpy(chosen).to(self._device)[None, None].int()
        order = blocks.argsort(dim=3, descending=True, stable=True)
        return blocks.sum(3, dtype=torch.int32), order.int()
