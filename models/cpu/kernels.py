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

from forkwise.models.attention.sdpa import Store, TiledAttention, Variant, paired, tiled
from forkwise.models.attention.tiles import TokenRange

_NAME = "forkwise.models.cpu._kernels"
_LANES = 8
_CAPABILITY = torch.backends.cpu.get_cpu_capability()
AVX512 = _CAPABILITY == "AVX512"

native = import_module(_NAME) if _CAPABILITY in ("AVX2", "AVX512") and find_spec(_NAME) else None


def multiplies(x: Tensor, weight: Tensor) -> bool:
    """Whether `linear` takes these, which must be contiguous float32 on the CPU."""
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


class InPlace:
    """Attention that reads each token's keys where they lie in the cache, with no mask or copy."""

    def __init__(self, runs: Sequence[TokenRange], height: int, cache: Store) -> None:
        self._runs = runs
        self._height = height  # of the tiles, for a layer that the kernel does not take
        self._cache = cache
        self._slots, self._spans = array("q"), array("q")
        for segment, start, stop in runs:
            first = len(self._slots)
            for seen in segment.sees:
                self._slots.extend(seen.slots)
            before = len(self._slots) - first
            self._slots.extend(segment.slots)
            for own in range(start + 1, stop + 1):
                self._spans.extend((first, before + own))
        self._most = max(self._spans[1::2])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        assert native
        _, heads, tokens, width = query.shape
        shared = key.shape[1]
        plain = variant.window is None and variant.softcap is None and variant.sinks is None
        fits = key.shape == value.shape == (1, shared, len(self._spans) // 2, width) and not (
            width % _LANES or heads % shared or tokens != key.shape[2]
        )
        if not (plain and fits and query.dtype is torch.float32):
            return self._tiled.attend(query, key, value, variant)
        pairs = self._cache(paired(key, value))
        query = query.transpose(1, 2).contiguous()
        output = torch.empty_like(query)
        native.attend(
            *(query.data_ptr(), pairs.data_ptr()),
            *(self._slots.buffer_info()[0], self._spans.buffer_info()[0], output.data_ptr()),
            *(tokens, heads, shared, width, self._most),
            width**-0.5 if variant.scale is None else variant.scale,
            torch.get_num_threads(),
        )
        return output

    @cached_property
    def _tiled(self) -> TiledAttention:
        return tiled(self._runs, self._height, torch.device("cpu"), self._cache)
