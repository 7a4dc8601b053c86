"""The keys and values of a decoding batch: one row for each prompt, shared by all its threads."""

from collections.abc import Callable, Sequence
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import pad


class Cache:
    def __init__(self, device: torch.device) -> None:
        self.positions = torch.zeros(0, 0, dtype=torch.long, device=device)  # [rows, slots]
        self._tensors: list[Tensor] = []  # keys and values by layer, each [rows, H, slots, D]

    def reserve(self, rows: int, slots: int) -> None:
        """Grow to at least this size, with half as many slots again to spare."""
        held_rows, held_slots = self.positions.shape
        more_rows = max(rows - held_rows, 0)
        more_slots = slots * 3 // 2 - held_slots if slots > held_slots else 0
        if more_rows or more_slots:
            self.positions = pad(self.positions, (0, more_slots, 0, more_rows))
            for index, tensor in enumerate(self._tensors):
                self._tensors[index] = pad(tensor, (0, 0, 0, more_slots, 0, 0, 0, more_rows))

    def keep(self, rows: Sequence[int]) -> None:
        """Drop every other row. Rows that were never reserved are passed over."""
        kept = [row for row in rows if row < len(self.positions)]
        self.positions = self.positions[kept]
        for index, tensor in enumerate(self._tensors):
            self._tensors[index] = tensor[kept]

    def writer(
        self, rows: Tensor, slots: Tensor, used: int
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """For one forward pass: a function that each attention layer calls in turn."""
        order = count()

        def write(new: Tensor) -> Tensor:
            index = next(order)
            if index == len(self._tensors):
                held_rows, held_slots = self.positions.shape
                _, heads, size = new.shape
                self._tensors.append(new.new_zeros(held_rows, heads, held_slots, size))
            self._tensors[index][rows, :, slots] = new
            return self._tensors[index][:, :, :used]

        return lambda keys, values: (write(keys), write(values))
