"""Tree attention by SDPA, tile by tile: on a KV cache in decoding, and without one in training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from forkwise.models.attention.tiles import Tiles, TokenRange, cut_into_tiles, group_by_width, stack

# A wider tile recomputes its mask and keys, or memory would grow with the square of a trace.
_MAX_KEPT_WIDTH = 512

# Stores a layer's new keys and values [N, H, D], and returns those of all slots.
KVWriter = Callable[[Tensor], Tensor]


class Variant(NamedTuple):
    """How one layer departs from plain softmax attention."""

    scale: float | None
    window: int | None
    softcap: float | None  # Gemma 2
    sinks: Tensor | None  # gpt-oss, [H]


@dataclass
class TiledAttention:
    """Who attends to what in one forward pass of N tokens."""

    groups: list[Tiles]
    order: Tensor | None = None  # the tiles' indices, group by group; none with a single group
    cache: KVWriter | None = None  # with none, the slots are this pass's own tokens
    _masks: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        _, heads, tokens, head_dim = query.shape
        kv_heads, height = key.shape[1], self.groups[0].positions.shape[1]
        kv = concat_kv(key, value)
        if self.cache is not None:
            kv = self.cache(kv)
        # The heads that share a KV head count as more queries, so that each key is read once.
        grid = query.transpose(1, 2).reshape(-1, height, kv_heads, heads // kv_heads, head_dim)
        if self.order is None:
            output = self._attend(0, grid, kv, variant)
        else:
            parts = grid.index_select(0, self.order).split([len(t.keys) for t in self.groups])
            outputs = [self._attend(i, part, kv, variant) for i, part in enumerate(parts)]
            output = torch.cat(outputs).index_select(0, self.order.argsort())
        return output.reshape(1, tokens, heads, -1)

    def _attend(self, group: int, grid: Tensor, kv: Tensor, variant: Variant) -> Tensor:
        tiles, repeats = self.groups[group], grid.shape[3]
        if tiles.keys.shape[1] > _MAX_KEPT_WIDTH and kv.requires_grad:
            output: Tensor = checkpoint(
                _attend_tiles, tiles, grid, kv, variant, None, use_reentrant=False
            )
            return output
        name = group, repeats, variant.window
        if name not in self._masks and (self.cache or tiles.keys.shape[1] <= _MAX_KEPT_WIDTH):
            self._masks[name] = _mask(tiles, variant.window, repeats, grid.dtype)
        return _attend_tiles(tiles, grid, kv, variant, self._masks.get(name))


def concat_kv(key: Tensor, value: Tensor) -> Tensor:
    """Join keys and values, each [1, H, N, D], into the KV cache's layout [N, H, D + D]."""
    return torch.cat([key.transpose(1, 2), value.transpose(1, 2)], 3).squeeze(0)


def build_tiled(
    ranges: Sequence[TokenRange], height: int, device: torch.device, cache: KVWriter | None = None
) -> TiledAttention:
    """Build the attention for token ranges whose total length is a multiple of `height`."""
    tiles = cut_into_tiles(ranges, height)
    groups = group_by_width(tiles, height)
    order = [index for group in groups for index in group]
    return TiledAttention(
        [stack([tiles[index] for index in group], device) for group in groups],
        torch.tensor(order, device=device) if len(groups) > 1 else None,
        cache,
    )


def _mask(tiles: Tiles, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
    """Build the additive mask [T, 1, repeats * Q, K]. Every query sees at least itself."""
    allowed = tiles.allowed(window)
    mask = torch.full_like(allowed, -torch.inf, dtype=dtype).masked_fill_(allowed, 0)
    return mask[:, None].repeat(1, 1, repeats, 1) if repeats > 1 else mask[:, None]


def _attend_tiles(
    tiles: Tiles, grid: Tensor, kv: Tensor, variant: Variant, mask: Tensor | None
) -> Tensor:
    """Attend within each tile. `grid` and the result are [T, Q, KV heads, repeats, D]."""
    count, height, kv_heads, repeats, head_dim = grid.shape
    if mask is None:
        mask = _mask(tiles, variant.window, repeats, grid.dtype)
    query = grid.permute(0, 2, 3, 1, 4).reshape(count, kv_heads, -1, head_dim)
    seen = kv.index_select(0, tiles.keys.view(-1)).view(count, -1, *kv.shape[1:])
    key, value = (x.transpose(1, 2) for x in seen.split([head_dim, kv.shape[2] - head_dim], 3))
    # On a CPU, the fused kernel takes three times as long to train narrow tiles in bfloat16. The
    # reference model must take the policy's way, or their rounding would count as a KL.
    is_slow = kv.is_cpu and kv.dtype is torch.bfloat16 and key.shape[2] <= _MAX_KEPT_WIDTH
    is_slow = is_slow and not torch.is_inference_mode_enabled()
    if variant.softcap is None and variant.sinks is None and not is_slow:
        output = scaled_dot_product_attention(query, key, value, mask, scale=variant.scale)
    else:
        output = _softmax(query, key, mask, variant, height) @ value
    return output.view(count, kv_heads, repeats, height, -1).permute(0, 3, 1, 2, 4)


def _softmax(query: Tensor, key: Tensor, mask: Tensor, variant: Variant, height: int) -> Tensor:
    """Compute attention weights step by step, with any soft-capping or sinks."""
    scores = query @ key.mT * (variant.scale or query.shape[-1] ** -0.5)
    if variant.softcap is not None:
        scores = torch.tanh(scores / variant.softcap) * variant.softcap
    scores = scores + mask
    if variant.sinks is not None:
        sinks = variant.sinks.repeat_interleave(height).view(1, key.shape[1], -1, 1)
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(len(scores), -1, -1, -1)], 3)
    return scores.softmax(-1)[..., : key.shape[2]]
