"""The forward passes of one decoding step: tokens in, keys into the cache, logits out."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from forkwise.engine.local.cuda_graphs import CudaGraphs
from forkwise.engine.local.kv_cache import CachedSegment, KVCache
from forkwise.models.attention.interface import Attention, tree_logits
from forkwise.models.attention.sdpa import TiledAttention, tiled
from forkwise.models.attention.tiles import (
    Tiles,
    TokenRange,
    chunks,
    cut,
    padded,
    positions,
    power_of_two,
    size,
    stack,
)
from forkwise.models.cpu import kernels

_LARGEST_PASS = 2048  # tokens, which bounds the activations of long prompts
_LARGEST_GRAPH = 512  # a larger pass keeps a GPU busy without one
# Tokens in a tile. Threads share few keys with each other, and the tokens of a prompt nearly all.
_THREADS_HEIGHT, _PROMPT_HEIGHT = 16, 128
_LEAST_KEYS, _LEAST_SEGMENTS = 512, 256  # of a graph

_HOST = torch.device("cpu")


class ModelRunner:
    """With `graphs`, small passes are padded to a few fixed shapes and replayed."""

    def __init__(self, model: PreTrainedModel, cache: KVCache, *, graphs: bool) -> None:
        self._model = model
        self._device = model.device
        self._cache = cache
        self._use_graphs = graphs
        self._graphs: dict[int, CudaGraphs] = {}  # by the cache's size, as growing moves it

    def read(
        self, due: Mapping[CachedSegment, TokenRange], wanted: Sequence[CachedSegment]
    ) -> Tensor:
        """[len(wanted), vocabulary]: the logits after the last token of each, which must be due."""
        rows: dict[CachedSegment, int] = {}
        asked, found = set(wanted), []
        for runs in chunks(list(due.values()), _LARGEST_PASS):
            ends, offset = [], 0
            for segment, start, stop in cast(list[tuple[CachedSegment, int, int]], runs):
                offset += stop - start
                if segment in asked and stop == len(segment.tokens):
                    rows[segment] = len(rows)
                    ends.append(offset - 1)
            fixed = self._use_graphs and size(runs) <= _LARGEST_GRAPH
            found.append((self._replay if fixed else self._run)(runs, ends))
        logits = torch.cat(found) if len(found) > 1 else found[0]
        order = [rows[segment] for segment in wanted]
        return logits if order == list(range(len(logits))) else logits[order]

    def _run(self, runs: list[TokenRange], ends: list[int]) -> Tensor:
        tokens = size(runs)
        threads = tokens < _THREADS_HEIGHT * len(runs)
        count = -(-tokens // (_THREADS_HEIGHT if threads else _PROMPT_HEIGHT))
        height = -(-tokens // count)
        runs = padded(runs, count * height)
        ids, places, slots = _table(runs).to(self._device).unbind()
        wanted = torch.tensor(ends or [0], device=self._device)
        store = self._cache.writer(slots)
        attention: Attention
        if threads and kernels.native and self._device.type == "cpu":
            attention = kernels.InPlace(runs, height, store)
        else:
            attention = tiled(runs, height, self._device, store)
        return tree_logits(self._model, ids, places, attention, wanted)[: len(ends)]

    def _replay(self, runs: list[TokenRange], ends: list[int]) -> Tensor:
        tokens = power_of_two(size(runs), _THREADS_HEIGHT)
        runs = padded(runs, tokens)
        tiles = cut(runs, _THREADS_HEIGHT)
        keys = power_of_two(max(tile.width for tile in tiles), _LEAST_KEYS)
        segments = power_of_two(max(len(tile.lengths) for tile in tiles) + 1, _LEAST_SEGMENTS)
        wanted = torch.tensor(ends + [0] * (tokens - len(ends)))
        if (allocated := self._cache.allocated()) not in self._graphs:
            function = partial(_forward_fixed, self._model, self._cache)
            self._graphs = {allocated: CudaGraphs(function, self._device)}
        graphs = self._graphs[allocated]
        return graphs([_table(runs), wanted, *stack(tiles, _HOST, keys, segments)])[: len(ends)]


def _table(runs: list[TokenRange]) -> Tensor:
    """[3, N]: each token's id, position and slot."""
    ids: list[int] = []
    slots: list[int] = []
    for segment, start, stop in cast(list[tuple[CachedSegment, int, int]], runs):
        ids += segment.tokens[start:stop]
        slots += segment.slots[start:stop]
    return torch.from_numpy(np.array([ids, positions(runs), slots]))


def _forward_fixed(
    model: PreTrainedModel, cache: KVCache, table: Tensor, wanted: Tensor, *tiles: Tensor
) -> Tensor:
    ids, places, slots = table.unbind()
    pattern = TiledAttention([Tiles(*tiles)], cache=cache.writer(slots))
    return tree_logits(model, ids, places, pattern, wanted)
