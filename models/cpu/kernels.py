"""The C kernels for one layer's product and attention, which serve any architecture in decoding."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from forkwise.models.attention.sdpa import KVWriter, TiledAttention, Variant, build_tiled, concat_kv
from forkwise.models.attention.tiles import TokenRange
from forkwise.models.cpu import library

PANEL_ROWS = 32  # the kernels pad the rows of a product to a multiple of this, or of a divisor
MAX_HEAD_DIM = 256


def address(values: "array[int]") -> int:
    return values.buffer_info()[0]


def matrix(weight: Tensor, bias: Tensor | None = None) -> library.Matrix:
    """Describe a contiguous weight in float32 or bfloat16, and its bias in float32."""
    pointers = weight.data_ptr(), None if bias is None else bias.data_ptr()
    return library.Matrix(*pointers, *weight.shape, weight.dtype is torch.bfloat16)


def supports_linear(x: Tensor, weight: Tensor) -> bool:
    """Say whether `linear` can multiply these two contiguous CPU tensors."""
    inner = weight.shape[1]
    return bool(library.native and x.shape[-1] == inner and library.native.instruction_set(inner))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply x, in float32, by the transpose of a weight."""
    assert library.native
    outer, inner = weight.shape
    rows = x.numel() // inner
    y, packed = x.new_empty(*x.shape[:-1], outer), x.new_empty(rows + PANEL_ROWS, inner)
    if rows:
        call = library.LinearCall(
            matrix=matrix(weight),
            x=x.data_ptr(),
            y=y.data_ptr(),
            packed=packed.data_ptr(),
            rows=rows,
        )
        function = f"linear_{library.native.instruction_set(inner)}"
        library.native.run(function, call, rows * weight.numel())
    return y


class TokenTable:
    """The tokens of a forward pass, and the spans of KV slots that each attends to.

    It points into the segments' arrays of slots, which must not change while it is used.
    """

    def __init__(self, ranges: Sequence[TokenRange]) -> None:
        tokens: list[int] = []
        spans: list[int] = []
        for segment, start, stop in ranges:
            first = len(spans) // 3
            seen: Any
            for seen in (*segment.sees, segment):
                spans += *seen.slots.buffer_info(), seen.position
            for index in range(start, stop):
                tokens += segment.position + index, segment.slots[index], first, len(spans) // 3
        self._tokens, self._spans = array("q", tokens), array("q", spans)
        self.count = len(tokens) // 4
        self.keys = sum(spans[1::3])  # that the last tokens of the ranges see

    def batch(self, cache: Tensor) -> library.Batch:
        """Describe the tokens to the kernels, for layers whose KV cache is laid out as this is."""
        tables = address(self._tokens), address(self._spans)
        return library.Batch(*tables, self.count, *cache.stride()[:2])


class InPlaceAttention:
    """Attention that reads keys and values in place in the KV cache, with no mask or copy."""

    def __init__(self, ranges: Sequence[TokenRange], height: int, cache: KVWriter) -> None:
        self._ranges = ranges
        self._height = height  # of the tiles, for a layer that the kernel does not take
        self._cache = cache
        self._table = TokenTable(ranges)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        assert library.native
        _, heads, tokens, head_dim = query.shape
        kv_heads, table = key.shape[1], self._table
        plain = variant.softcap is None and variant.sinks is None and query.dtype is torch.float32
        shaped = key.shape == value.shape == (1, kv_heads, tokens, head_dim)
        fits = tokens == table.count and head_dim <= MAX_HEAD_DIM and not heads % kv_heads
        instruction_set = library.native.instruction_set(head_dim)
        if not (plain and shaped and fits and instruction_set):
            return self._tiled.attend(query, key, value, variant)
        kv = self._cache(concat_kv(key, value))
        query = query.transpose(1, 2).contiguous()
        output = torch.empty_like(query)
        scale = head_dim**-0.5 if variant.scale is None else variant.scale
        call = library.AttendCall(
            batch=table.batch(kv),
            attention=library.Attention(heads, kv_heads, head_dim, variant.window or 0, scale),
            query=query.data_ptr(),
            cache=kv.data_ptr(),
            output=output.data_ptr(),
        )
        work = 2 * table.keys * heads * head_dim
        library.native.run(f"attend_{instruction_set}", call, work)
        return output

    @cached_property
    def _tiled(self) -> TiledAttention:
        return build_tiled(self._ranges, self._height, torch.device("cpu"), self._cache)
