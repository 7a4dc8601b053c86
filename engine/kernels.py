"""Decoding with the C kernels of `_kernels.c`. Whatever they do not take is left to PyTorch.

They are built at installation where there is a compiler with OpenMP, and need x86-64 with AVX2.
"""

from array import array
from collections.abc import Sequence
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from forkwise.engine.pattern import Pattern, Store, Variant, paired, tiled
from forkwise.engine.tiles import Run

_NAME = "forkwise.engine._kernels"
_LANES = 8
_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_AVX512 = _CAPABILITY == "AVX512"
_MOST_ROWS = 64 if _AVX512 else 128  # from here on, repacking the weights pays, and BLAS is as fast

native = import_module(_NAME) if _CAPABILITY in ("AVX2", "AVX512") and find_spec(_NAME) else None


def use_fast_products(model: nn.Module) -> None:
    """They apply in inference mode, which only the decoder enters."""
    for module in model.modules():
        if native and type(module) is nn.Linear and module.in_features % _LANES == 0:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(module: nn.Linear, x: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    if not (native and torch.is_inference_mode_enabled() and _is_plain(x) and _is_plain(weight)):
        return nn.Linear.forward(module, x)
    outer, inner = weight.shape
    rows = x.numel() // inner
    if not 0 < rows <= _MOST_ROWS or x.shape[-1] != inner:
        return linear(x, weight, bias)
    y = x.new_empty(*x.shape[:-1], outer)
    addresses = x.data_ptr(), weight.data_ptr(), y.data_ptr()
    wide = _AVX512 and inner % (2 * _LANES) == 0
    native.linear(*addresses, rows, inner, outer, torch.get_num_threads(), wide)
    return y if bias is None else y.add_(bias)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()


class InPlace:
    """Attention that reads each token's keys where they lie in the cache, with no mask or copy."""

    def __init__(self, runs: Sequence[Run], height: int, cache: Store) -> None:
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
    def _tiled(self) -> Pattern:
        return tiled(self._runs, self._height, torch.device("cpu"), self._cache)
