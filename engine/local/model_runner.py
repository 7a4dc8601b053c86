"""The forward passes of one decoding step: they fill the KV cache, and return logits."""

import sys
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from forkwise.engine.local.kv_cache import CachedSegment, KVCache
from forkwise.models.attention import tiles
from forkwise.models.attention.interface import Attention, tree_logits
from forkwise.models.attention.sdpa import build_tiled
from forkwise.models.attention.tiles import TokenRange, positions
from forkwise.models.cpu import kernels, library

# Tokens in a tile. Threads share few keys with each other, and the tokens of a prompt nearly all.
_THREADS_HEIGHT, _PROMPT_HEIGHT = 16, 128


class ModelRunner:
    """Runs any model through transformers, on any device."""

    max_forward_tokens = 2048  # it bounds the activations of long prompts

    def __init__(self, model: PreTrainedModel, cache: KVCache) -> None:
        self._model = model
        self._device = model.device
        self._cache = cache

    def max_slots(self) -> int:
        """Count the KV slots that the device has memory for. A host gives no such figure."""
        return sys.maxsize

    def release(self) -> None:
        """Free what is needed only while a context is open."""

    def forward(
        self, unread: Mapping[CachedSegment, TokenRange], wanted: Sequence[CachedSegment]
    ) -> Tensor:
        """Read `unread`, and return the logits after the last token of each `wanted` segment.

        Those tokens must be in `unread`. The result is [len(wanted), vocabulary].
        """
        rows: dict[CachedSegment, int] = {}
        asked, found = set(wanted), []
        for ranges in tiles.chunks(list(unread.values()), self.max_forward_tokens):
            ends, offset = [], 0
            for segment, start, stop in cast(list[tuple[CachedSegment, int, int]], ranges):
                offset += stop - start
                if segment in asked and stop == len(segment.tokens):
                    rows[segment] = len(rows)
                    ends.append(offset - 1)
            found.append(self._run(ranges, ends))
        logits = torch.cat(found) if len(found) > 1 else found[0]
        order = [rows[segment] for segment in wanted]
        return logits if order == list(range(len(logits))) else logits[order]

    def _run(self, ranges: list[TokenRange], ends: list[int]) -> Tensor:
        tokens = tiles.token_count(ranges)
        decoding = tokens < _THREADS_HEIGHT * len(ranges)
        count = -(-tokens // (_THREADS_HEIGHT if decoding else _PROMPT_HEIGHT))
        height = -(-tokens // count)
        ranges = tiles.padded(ranges, count * height)
        ids, position_ids, slots = _token_table(ranges).to(self._device).unbind()
        wanted = torch.tensor(ends or [0], device=self._device)
        write_kv = self._cache.writer(slots)
        attention: Attention
        if decoding and library.native and self._device.type == "cpu":
            attention = kernels.InPlaceAttention(ranges, height, write_kv)
        else:
            attention = build_tiled(ranges, height, self._device, write_kv)
        return tree_logits(self._model, ids, position_ids, attention, wanted)[: len(ends)]


def _token_table(ranges: list[TokenRange]) -> Tensor:
    """Stack each token's id, position and KV slot: [3, N]."""
    ids: list[int] = []
    slots: list[int] = []
    for segment, start, stop in cast(list[tuple[CachedSegment, int, int]], ranges):
        ids += segment.tokens[start:stop]
        slots += segment.slots[start:stop]
    return torch.from_numpy(np.array([ids, positions(ranges), slots]))
