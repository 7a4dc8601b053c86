"""Attention tile by tile. Decoding and training both use it; they differ in where the keys live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from forkwise.models.attention.tiles import Tiles, TokenRange, by_width, cut, stack

# A wider tile keeps neither its mask nor its keys: memory would grow with the square of a trace.
_WIDEST_KEPT = 512

# Stores a layer's new keys and values [N, H, D], and returns those of all slots.
Store = Callable[[Tensor], Tensor]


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
    cache: Store | None = None  # with none, the slots are this pass's own tokens
    _masks: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        _, heads, tokens, size = query.shape
        shared, height = key.shape[1], self.groups[0].positions.shape[1]
        pairs = paired(key, value)
        if self.cache is not None:
            pairs = self.cache(pairs)
        # The heads that share a key count as more queries, so that each key is read once.
        grid = query.transpose(1, 2).reshape(-1, height, shared, heads // shared, size)
        if self.order is None:
            output = self._attend(0, grid, pairs, variant)
        else:
            parts = grid.index_select(0, self.order).split([len(t.keys) for t in self.groups])
            outputs = [self._attend(i, part, pairs, variant) for i, part in enumerate(parts)]
            output = torch.cat(outputs).index_select(0, self.order.argsort())
        return output.reshape(1, tokens, heads, -1)

    def _attend(self, group: int, grid: Tensor, pairs: Tensor, variant: Variant) -> Tensor:
        tiles, copies = self.groups[group], grid.shape[3]
        if tiles.keys.shape[1] > _WIDEST_KEPT and pairs.requires_grad:
            output: Tensor = checkpoint(
                _attend_tiles, tiles, grid, pairs, variant, None, use_reentrant=False
            )
            return output
        name = group, copies, variant.window
        if name not in self._masks and (self.cache or tiles.keys.shape[1] <= _WIDEST_KEPT):
            self._masks[name] = _mask(tiles, variant.window, copies, grid.dtype)
        return _attend_tiles(tiles, grid, pairs, variant, self._masks.get(name))


def paired(key: Tensor, value: Tensor) -> Tensor:
    """[1, H, N, D] each -> [N, H, D + D]"""
    return torch.cat([key.transpose(1, 2), value.transpose(1, 2)], 3).squeeze(0)


def tiled(
    runs: Sequence[TokenRange], height: int, device: torch.device, cache: Store | None = None
) -> TiledAttention:
    """Of runs that hold a multiple of `height` tokens."""
    tiles = cut(runs, height)
    groups = by_width(tiles, height)
    order = [index for group in groups for index in group]
    return TiledAttention(
        [stack([tiles[index] for index in group], device) for group in groups],
        torch.tensor(order, device=device) if len(groups) > 1 else None,
        cache,
    )


def _mask(tiles: Tiles, window: int | None, copies: int, dtype: torch.dtype) -> Tensor:
    """Additive, [T, 1, copies * Q, K]. Every query sees at least itself."""
    allowed = tiles.allowed(window)
    mask = torch.full_like(allowed, -torch.inf, dtype=dtype).masked_fill_(allowed, 0)
    return mask[:, None].repeat(1, 1, copies, 1) if copies > 1 else mask[:, None]


def _attend_tiles(
    tiles: Tiles, grid: Tensor, pairs: Tensor, variant: Variant, mask: Tensor | None
) -> Tensor:
    """[T, Q, key heads, copies, D] -> the same"""
    count, height, shared, copies, size = grid.shape
    if mask is None:
        mask = _mask(tiles, variant.window, copies, grid.dtype)
    query = grid.permute(0, 2, 3, 1, 4).reshape(count, shared, -1, size)
    seen = pairs.index_select(0, tiles.keys.view(-1)).view(count, -1, *pairs.shape[1:])
    key, value = (x.transpose(1, 2) for x in seen.split([size, pairs.shape[2] - size], 3))
    if variant.softcap is None and variant.sinks is None:
        output = scaled_dot_product_attention(query, key, value, mask, scale=variant.scale)
    else:
        output = _weights(query, key, mask, variant, height) @ value
    return output.view(count, shared, copies, height, -1).permute(0, 3, 1, 2, 4)


def _weights(query: Tensor, key: Tensor, mask: Tensor, variant: Variant, height: int) -> Tensor:
    """For what the fused kernel lacks."""
    scores = query @ key.mT * (variant.scale or query.shape[-1] ** -0.5)
    if variant.softcap is not None:
        scores = torch.tanh(scores / variant.softcap) * variant.softcap
    scores = scores + mask
    if variant.sinks is not None:
        sinks = variant.sinks.repeat_interleave(height).view(1, key.shape[1], -1, 1)
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(len(scores), -1, -1, -1)], 3)
    return scores.softmax(-1)[..., : key.shape[2]]
