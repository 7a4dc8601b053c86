"""The forward passes of one decoding step: they fill the KV cache, and return logits."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from forkwise.engine.local.cuda_graphs import CudaGraphs
from forkwise.engine.local.kv_cache import CachedSegment, KVCache
from forkwise.models.attention import tiles
from forkwise.models.attention.interface import Attention, tree_logits
from forkwise.models.attention.sdpa import TiledAttention, build_tiled
from forkwise.models.attention.tiles import Tiles, TokenRange, positions, power_of_two
from forkwise.models.cpu import kernels

_MAX_FORWARD_TOKENS = 2048  # it bounds the activations of long prompts
_MAX_GRAPH_TOKENS = 512  # a larger pass keeps a GPU busy without one
# Tokens in a tile. Threads share few keys with each other, and the tokens of a prompt nearly all.
_THREADS_HEIGHT, _PROMPT_HEIGHT = 16, 128
_MIN_KEYS, _MIN_SEGMENTS = 512, 256  # that a graph is padded to

_HOST = torch.device("cpu")


class ModelRunner:
    """Runs the model. With `graphs`, small batches are padded and replayed as CUDA graphs."""

    def __init__(self, model: PreTrainedModel, cache: KVCache, *, graphs: bool) -> None:
        self._model = model
        self._device = model.device
        self._cache = cache
        self._use_graphs = graphs
        self._graphs: dict[int, CudaGraphs] = {}  # by the cache's size, as growing moves it

    def forward(
        self, unread: Mapping[CachedSegment, TokenRange], wanted: Sequence[CachedSegment]
    ) -> Tensor:
        """Read `unread`, and return the logits after the last token of each `wanted` segment.

        Those tokens must be in `unread`. The result is [len(wanted), vocabulary].
        """
        rows: dict[CachedSegment, int] = {}
        asked, found = set(wanted), []
        for ranges in tiles.chunks(list(unread.values()), _MAX_FORWARD_TOKENS):
            ends, offset = [], 0
            for segment, start, stop in cast(list[tuple[CachedSegment, int, int]], ranges):
                offset += stop - start
                if segment in asked and stop == len(segment.tokens):
                    rows[segment] = len(rows)
                    ends.append(offset - 1)
            as_graph = self._use_graphs and tiles.token_count(ranges) <= _MAX_GRAPH_TOKENS
            found.append((self._run_graph if as_graph else self._run_eager)(ranges, ends))
        logits = torch.cat(found) if len(found) > 1 else found[0]
        order = [rows[segment] for segment in wanted]
        return logits if order == list(range(len(logits))) else logits[order]

    def _run_eager(self, ranges: list[TokenRange], ends: list[int]) -> Tensor:
        tokens = tiles.token_count(ranges)
        decoding = tokens < _THREADS_HEIGHT * len(ranges)
        count = -(-tokens // (_THREADS_HEIGHT if decoding else _PROMPT_HEIGHT))
        height = -(-tokens // count)
        ranges = tiles.padded(ranges, count * height)
        ids, position_ids, slots = _token_table(ranges).to(self._device).unbind()
        wanted = torch.tensor(ends or [0], device=self._device)
        write_kv = self._cache.writer(slots)
        attention: Attention
        if decoding and kernels.native and self._device.type == "cpu":
            attention = kernels.InPlaceAttention(ranges, height, write_kv)
        else:
            attention = build_tiled(ranges, height, self._device, write_kv)
        return tree_logits(self._model, ids, position_ids, attention, wanted)[: len(ends)]

    def _run_graph(self, ranges: list[TokenRange], ends: list[int]) -> Tensor:
        tokens = power_of_two(tiles.token_count(ranges), _THREADS_HEIGHT)
        ranges = tiles.padded(ranges, tokens)
        cut = tiles.cut_into_tiles(ranges, _THREADS_HEIGHT)
        keys = power_of_two(max(tile.width for tile in cut), _MIN_KEYS)
        segments = power_of_two(max(len(tile.lengths) for tile in cut) + 1, _MIN_SEGMENTS)
        wanted = torch.tensor(ends + [0] * (tokens - len(ends)))
        if (allocated := self._cache.allocated()) not in self._graphs:
            function = partial(_forward_fixed, self._model, self._cache)
            self._graphs = {allocated: CudaGraphs(function, self._device)}
        inputs = [_token_table(ranges), wanted, *tiles.stack(cut, _HOST, keys, segments)]
        return self._graphs[allocated](inputs)[: len(ends)]


def _token_table(ranges: list[TokenRange]) -> Tensor:
    """Stack each token's id, position and KV slot: [3, N]."""
    ids: list[int] = []
    slots: list[int] = []
    for segment, start, stop in cast(list[tuple[CachedSegment, int, int]], ranges):
        ids += segment.tokens[start:stop]
        slots += segment.slots[start:stop]
    return torch.from_numpy(np.array([ids, positions(ranges), slots]))


def _forward_fixed(
    model: PreTrainedModel, cache: KVCache, table: Tensor, wanted: Tensor, *stacked: Tensor
) -> Tensor:
    ids, position_ids, slots = table.unbind()
    attention = TiledAttention([Tiles(*stacked)], cache=cache.writer(slots))
    return tree_logits(model, ids, position_ids, attention, wanted)
