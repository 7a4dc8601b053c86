"""A decoder's keys and values: one pool of slots, allocated once and shared by all threads."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor


class Cache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.peak = 0  # the most slots in use at once; no later slot has been touched
        self._free: list[int] = []
        self._layers: list[Tensor] = []  # each [capacity, H, D of keys + D of values]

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

    def grow(self, more: int) -> None:
        self.capacity += more
        for index, layer in enumerate(self._layers):
            self._layers[index] = torch.cat([layer, layer.new_empty(more, *layer.shape[1:])])

    def writer(self, slots: Tensor) -> Callable[[Tensor], Tensor]:
        """For one forward pass: a function that each attention layer calls in turn."""
        order = count()

        def write(new: Tensor) -> Tensor:
            index = next(order)
            if index == len(self._layers):
                # Left unwritten, so that on a CPU a slot takes memory only once it is used.
                self._layers.append(new.new_empty(self.capacity, *new.shape[1:]))
            return self._layers[index].index_copy_(0, slots, new)

        return write
