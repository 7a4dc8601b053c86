"""Tree attention for training on a GPU: block-sparse, by PyTorch's flex_attention.

Lengths are padded to powers of two, so that few kernels are compiled. Empty blocks cost nothing.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from forkwise.data.packing import Layout
from forkwise.models.attention.sdpa import TiledAttention, Variant
from forkwise.models.attention.tiles import power_of_two

BLOCK = 128
_MIN_PADDED = 1024  # for the number of tokens, and for that of segments
_MIN_HEAD_DIM = 16  # that the kernel takes
_RECOMPILE_LIMIT = 256  # past this limit, torch.compile would fall back to a dense mask


class FlexAttention:
    """The attention of one packed batch. A layer that the kernel cannot run goes to `fallback`."""

    def __init__(
        self, layout: Layout, fallback: Callable[[], TiledAttention], device: torch.device
    ) -> None:
        self._fallback = cache(fallback)
        self._masks: dict[int | None, BlockMask] = {}
        numbers = {segment: number for number, segment in enumerate(layout.segments.values())}
        self._length = power_of_two(len(layout.ids), _MIN_PADDED)
        count = power_of_two(len(numbers) + 1, _MIN_PADDED)
        sees = np.zeros((count, count), dtype=np.bool_)
        segments = np.full(self._length, count - 1)  # padding sees nothing, and is not seen
        positions = np.zeros(self._length, dtype=np.int64)
        covers = np.zeros((count, self._length // BLOCK), dtype=np.bool_)
        self._blocks = np.zeros((self._length // BLOCK,) * 2, dtype=np.bool_)
        for segment, number in numbers.items():
            first, stop = segment.slots[0], segment.slots[-1] + 1
            segments[first:stop] = number
            positions[first:stop] = segment.position + np.arange(stop - first)
            own = slice(first // BLOCK, (stop - 1) // BLOCK + 1)
            covers[number, own] = True
            seen = [number, *(numbers[other] for other in segment.sees)]
            sees[number, seen] = True
            self._blocks[own] |= covers[seen].any(0)
        self._tables = [torch.from_numpy(x).to(device) for x in (sees, segments, positions)]

    def block_mask(self, window: int | None) -> BlockMask:
        if window not in self._masks:
            sees, segments, positions = self._tables
            oldest = positions - (window or self._length)

            def allowed(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                in_reach = (key <= query) & (positions[key] > oldest[query])
                return sees[segments[query], segments[key]] & in_reach

            blocks = torch.from_numpy(np.tril(self._blocks)).to(sees.device)[None, None].int()
            self._masks[window] = BlockMask.from_kv_blocks(
                blocks.sum(3, dtype=torch.int32),
                blocks.argsort(dim=3, descending=True, stable=True).int(),
                BLOCK_SIZE=BLOCK,
                mask_mod=allowed,
            )
        return self._masks[window]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        if variant.sinks is not None or min(key.shape[3], value.shape[3]) < _MIN_HEAD_DIM:
            return self._fallback().attend(query, key, value, variant)
        tokens = query.shape[2]
        padding = 0, 0, 0, self._length - tokens
        padded = [pad(x, padding).contiguous() for x in (query, key, value)]
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            output: Tensor = _kernel()(
                *padded,
                score_mod=_softcap_mod(variant.softcap) if variant.softcap else None,
                block_mask=self.block_mask(variant.window),
                scale=variant.scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
        return output[:, :, :tokens].transpose(1, 2).contiguous()


@cache
def _kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)


def _softcap_mod(cap: float) -> Callable[..., Tensor]:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    return capped
