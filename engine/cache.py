"""A decoder's keys and values: one pool of slots, shared by all threads."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from forkwise.engine.tiles import power_of_two


class Cache:
    """Memory is allocated for `first` slots, by default for all, and doubles when they run out."""

    def __init__(self, capacity: int, first: int | None = None) -> None:
        self.capacity = capacity
        self._first = first or capacity
        self.peak = 0  # the most slots in use at once; no later slot has been touched
        self._free: list[int] = []
        self._layers: list[Tensor] = []  # each [allocated, H, D of keys + D of values]

    def room(self) -> int:
        return self.capacity - self.peak + len(self._free)

    def take(self) -> int:
        if self._free:
            return self._free.pop()
        assert self.peak < self.capacity
        self.peak += 1
        return self.peak - 1

    def release(self, slots: list[int]) -> None:
        self._free += slots

    def allocated(self) -> int:
        """In the next pass. When this changes, the keys move."""
        enough = self._first if self.peak <= self._first else power_of_two(self.peak, 1)
        return min(self.capacity, enough)

    def writer(self, slots: Tensor) -> Callable[[Tensor], Tensor]:
        """For one forward pass: a function that each attention layer calls in turn."""
        order, rows = count(), self.allocated()

        def write(new: Tensor) -> Tensor:
            index = next(order)
            if index == len(self._layers):
                # Left unwritten, so that on a CPU a slot takes memory only once it is used.
                self._layers.append(new.new_empty(rows, *new.shape[1:]))
            elif more := rows - len(layer := self._layers[index]):
                self._layers[index] = torch.cat([layer, new.new_empty(more, *new.shape[1:])])
            return self._layers[index].index_copy_(0, slots, new)

        return write
