"""The forward passes of a decoding step on a GPU: paged attention, in a few fixed shapes."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from forkwise.engine.local.cuda_graphs import CudaGraphs
from forkwise.engine.local.kv_cache import CachedSegment, KVCache
from forkwise.engine.local.model_runner import ModelRunner
from forkwise.models.attention.interface import tree_logits
from forkwise.models.attention.paged import (
    PagedAttention,
    PagedLayer,
    PagedRange,
    PagedSpan,
    build_tables,
)
from forkwise.models.attention.tiles import TokenRange, power_of_two, token_count

_MAX_GRAPH_TOKENS = 512  # a larger pass keeps a GPU busy without a graph
_PREFILL_MULTIPLE = 256  # that such a pass is padded to
_MIN_LISTED = 64  # slots that a segment's list on the device has room for
_CACHE_SHARE = 0.75  # of the free memory. The rest is for activations, logits and graphs.


class PagedRunner(ModelRunner):
    """Replays small passes as CUDA graphs. They stay valid while the weights keep their place."""

    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel, cache: KVCache) -> None:
        super().__init__(model, cache)
        self._layers: list[PagedLayer] = []
        self._slots = 0  # that each layer has allocated
        self._forward = partial(_forward, model, self._layers)
        # One pass finds the shapes of the layers and of the logits.
        logits = self._run_eager([*build_tables([], 1), torch.tensor([0])])
        shared = logits.new_empty(_MAX_GRAPH_TOKENS, logits.shape[1])
        self._graphs = CudaGraphs(partial(_forward_into, shared, self._forward), self._device)

    def max_slots(self) -> int:
        slot_bytes = sum(layer.slot_bytes for layer in self._layers)
        fitting = int(_CACHE_SHARE * _free_bytes(self._device)) // slot_bytes
        # A GPU that is too full for even the first slots should fail, not cut every answer short.
        return max(fitting, self._cache.allocated())

    def release(self) -> None:
        self._resize(0)
        self._cache.reset()

    def _run(self, ranges: list[TokenRange], ends: list[int]) -> Tensor:
        self._resize(self._cache.allocated())
        pieces = [self._paged(piece) for piece in ranges]
        if (tokens := token_count(ranges)) <= _MAX_GRAPH_TOKENS:
            size = rows = power_of_two(tokens, 1)
        else:
            size, rows = tokens + -tokens % _PREFILL_MULTIPLE, power_of_two(len(ends), 1)
        inputs = [*build_tables(pieces, size), torch.tensor(ends + [0] * (rows - len(ends)))]
        run = self._graphs if size <= _MAX_GRAPH_TOKENS else self._run_eager
        return run(inputs)[: len(ends)]

    def _run_eager(self, inputs: list[Tensor]) -> Tensor:
        return self._forward(*(tensor.to(self._device) for tensor in inputs))

    @torch.inference_mode()
    def _resize(self, slots: int) -> None:
        if slots != self._slots:
            for layer in self._layers:
                layer.resize(slots)
            self._slots = slots

    def _paged(self, piece: TokenRange) -> PagedRange:
        segment, start, stop = cast(tuple[CachedSegment, int, int], piece)
        sees = cast(tuple[CachedSegment, ...], segment.sees)
        spans = [PagedSpan(self._listed(seen), len(seen.slots), seen.position) for seen in sees]
        spans.append(PagedSpan(self._listed(segment), stop, segment.position))
        return PagedRange(segment.tokens[start:stop], segment.slots[start:stop], spans)

    def _listed(self, segment: CachedSegment) -> Tensor:
        """Return a segment's list of slots on the device, with room for those of this step."""
        old = segment.device_slots
        if old is not None and old.numel() >= len(segment.slots):
            return old
        room = power_of_two(len(segment.slots), _MIN_LISTED)
        segment.device_slots = torch.empty(room, dtype=torch.int64, device=self._device)
        if old is not None:
            segment.device_slots[: len(old)] = old
        return segment.device_slots


def _forward(
    model: PreTrainedModel, layers: list[PagedLayer], tokens: Tensor, spans: Tensor, wanted: Tensor
) -> Tensor:
    attention = PagedAttention(tokens, spans, layers)
    return tree_logits(model, attention.ids, attention.positions, attention, wanted)


def _forward_into(out: Tensor, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Put the logits in a buffer that all graphs share. Each would keep its own output for good."""
    logits = forward(*inputs)
    return out[: len(logits)].copy_(logits)


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
