"""Decoding with the C kernels of `_kernels.c`. Whatever they do not take is left to PyTorch.

They are built at installation where there is a compiler with OpenMP, and need x86-64 with AVX2.
"""

from array import array
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from forkwise.models.attention.sdpa import KVWriter, TiledAttention, Variant, build_tiled, concat_kv
from forkwise.models.attention.tiles import TokenRange

_NAME = "forkwise.models.cpu._kernels"
_LANES = 8
_CAPABILITY = torch.backends.cpu.get_cpu_capability()
AVX512 = _CAPABILITY == "AVX512"

native = import_module(_NAME) if _CAPABILITY in ("AVX2", "AVX512") and find_spec(_NAME) else None


def supports_linear(x: Tensor, weight: Tensor) -> bool:
    """Say whether `linear` can multiply these two contiguous float32 CPU tensors."""
    return native is not None and x.shape[-1] == weight.shape[1] and not x.shape[-1] % _LANES


def linear(x: Tensor, weight: Tensor) -> Tensor:
    assert native
    outer, inner = weight.shape
    y = x.new_empty(*x.shape[:-1], outer)
    if rows := x.numel() // inner:
        addresses = x.data_ptr(), weight.data_ptr(), y.data_ptr()
        wide = AVX512 and inner % (2 * _LANES) == 0
        native.linear(*addresses, rows, inner, outer, torch.get_num_threads(), wide)
    return y


class InPlaceAttention:
    """Attention that reads keys and values in place in the KV cache, with no mask or copy."""

    def __init__(self, ranges: Sequence[TokenRange], height: int, cache: KVWriter) -> None:
        self._ranges = ranges
        self._height = height  # of the tiles, for a layer that the kernel does not take
        self._cache = cache
        self._slots, self._spans = array("q"), array("q")
        for segment, start, stop in ranges:
            first = len(self._slots)
            for seen in segment.sees:
                self._slots.extend(seen.slots)
            before = len(self._slots) - first
            self._slots.extend(segment.slots)
            for own in range(start + 1, stop + 1):
                self._spans.extend((first, before + own))
        self._max_keys = max(self._spans[1::2])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        assert native
        _, heads, tokens, head_dim = query.shape
        kv_heads = key.shape[1]
        plain = variant.window is None and variant.softcap is None and variant.sinks is None
        shaped = key.shape == value.shape == (1, kv_heads, len(self._spans) // 2, head_dim)
        fits = shaped and not (head_dim % _LANES or heads % kv_heads or tokens != key.shape[2])
        if not (plain and fits and query.dtype is torch.float32):
            return self._tiled.attend(query, key, value, variant)
        kv = self._cache(concat_kv(key, value))
        query = query.transpose(1, 2).contiguous()
        output = torch.empty_like(query)
        native.attend(
            *(query.data_ptr(), kv.data_ptr()),
            *(self._slots.buffer_info()[0], self._spans.buffer_info()[0], output.data_ptr()),
            *(tokens, heads, kv_heads, head_dim, self._max_keys),
            head_dim**-0.5 if variant.scale is None else variant.scale,
            torch.get_num_threads(),
        )
        return output

    @cached_property
    def _tiled(self) -> TiledAttention:
        return build_tiled(self._ranges, self._height, torch.device("cpu"), self._cache)
