"""Tree attention for training on a GPU: block-sparse, by PyTorch's flex_attention."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import pad

from forkwise.data.packing import Layout
from forkwise.models.attention.block_mask import TreeMask
from forkwise.models.attention.sdpa import TiledAttention, Variant

_MIN_HEAD_DIM = 16  # that the kernel takes
_RECOMPILE_LIMIT = 256  # past this limit, torch.compile would fall back to a dense mask
_ROOMY_GPUS = {(8, 0), (9, 0)}  # A100 and H100, which PyTorch's own tiles fit at heads of 128


class FlexAttention:
    """The attention of one packed batch. A layer that the kernel cannot run goes to `fallback`."""

    def __init__(
        self, layout: Layout, fallback: Callable[[], TiledAttention], device: torch.device
    ) -> None:
        self._fallback = cache(fallback)
        mask = TreeMask(layout, device)
        self._length, self._block_mask = mask.length, cache(mask.blocks)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        if variant.sinks is not None or min(key.shape[3], value.shape[3]) < _MIN_HEAD_DIM:
            return self._fallback().attend(query, key, value, variant)
        tokens = query.shape[2]
        # The output is laid out as the query is. Token by token, the next layer needs no copy.
        padding = 0, 0, 0, 0, 0, self._length - tokens
        padded = [pad(x.transpose(1, 2), padding).contiguous() for x in (query, key, value)]
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            output: Tensor = _kernel()(
                *(x.transpose(1, 2) for x in padded),
                score_mod=_softcap_mod(variant.softcap) if variant.softcap else None,
                block_mask=self._block_mask(variant.window),
                scale=variant.scale,
                enable_gqa=key.shape[1] != query.shape[1],
                kernel_options=_tiles(query, max(key.shape[3], value.shape[3])),
            )
        return output.transpose(1, 2)[:, :tokens].contiguous()


def _tiles(query: Tensor, head_dim: int) -> dict[str, int]:
    """Choose tiles that fit a 24 GB card. With our mask, most of PyTorch's overflow or spill."""
    if query.dtype == torch.float32 or head_dim > 256:
        rows, keys, short, long, stages = 32, 16, 16, 16, 1
    elif head_dim > 128:
        rows, keys, short, long, stages = 64, 32, 32, 32, 2
    elif head_dim < 128 or torch.cuda.get_device_capability(query.device) not in _ROOMY_GPUS:
        rows, keys, short, long, stages = 128, 32, 32, 64, 2
    else:
        return {}
    return {
        "fwd_BLOCK_M": rows,
        "fwd_BLOCK_N": keys,
        "fwd_num_warps": 8 if rows == 128 else 4,
        # The backward pass holds a long tile of keys for short ones of queries, then the reverse.
        "bwd_BLOCK_M1": short,
        "bwd_BLOCK_N1": long,
        "bwd_BLOCK_M2": long,
        "bwd_BLOCK_N2": short,
        "bwd_num_warps": 4,
        "num_stages": stages,
    }


@cache
def _kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)


def _softcap_mod(cap: float) -> Callable[..., Tensor]:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    return capped
