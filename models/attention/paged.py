"""Tree attention for decoding on a GPU, which reads keys and values where they lie in the cache.

Two tables of int64 describe a pass. Neither grows with the number of keys:

- `spans` has a row for each segment that a range of tokens sees. It holds the address of the
  segment's list of slots on the device, how many of them are seen, and the first one's position.
- `tokens` has a row for each token: its id, position and slot, the address at which its segment
  lists that slot, its index in its range, the tokens from it to the range's end, and its spans.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forkwise.models.attention import paged_kernels
from forkwise.models.attention.sdpa import Variant
from forkwise.models.attention.tiles import power_of_two

_PADDING = (0, 0, -1, 0, 0, 1, 0, 0)  # a token that has no slot and sees nothing
_SPAN_COLUMNS = 3
_MIN_SPANS, _SPANS_PER_TOKEN = 512, 16  # of padding, so that the table's size seldom changes

# A token's keys are split until a pass has about this many programs: several for each processor.
_PROGRAMS, _MAX_SPLITS = 1024, 64
_MIN_SIDE = 16  # of a matrix that Triton multiplies
_TALL_FROM = 512  # tokens. So large a pass is mostly prompts, whose tokens share their keys.
_MAX_ROWS = _MAX_KEYS = 64
_QUERY_BYTES, _KV_BYTES = 2**14, 2**15  # of a tile, to fit the shared memory of any card
_NO_WINDOW = 2**30


class PagedSpan(NamedTuple):
    """The part of a segment that a range of tokens sees."""

    slots: Tensor  # on the device. The kernels fill in each token's as they read it.
    length: int
    position: int


class PagedRange(NamedTuple):
    """Successive tokens of one thread. They are the last ones of the last of its spans."""

    ids: Sequence[int]
    slots: Sequence[int]
    spans: Sequence[PagedSpan]


def build_tables(ranges: Iterable[PagedRange], size: int) -> tuple[Tensor, Tensor]:
    """Describe a pass on the host, padded to `size` tokens. Return `tokens` and `spans`."""
    tokens, spans = array("q"), array("q")
    for ids, slots, seen in ranges:
        first = len(spans) // _SPAN_COLUMNS
        for listed, length, position in seen:
            spans.extend((listed.data_ptr(), length, position))
        own, count, end = seen[-1], len(ids), first + len(seen)
        position = own.position + own.length - count
        entry = own.slots.data_ptr() + tokens.itemsize * (own.length - count)
        for i, (token, slot) in enumerate(zip(ids, slots, strict=True)):
            at = entry + tokens.itemsize * i
            tokens.extend((token, position + i, slot, at, i, count - i, first, end))
    tokens += array("q", _PADDING) * (size - len(tokens) // len(_PADDING))
    rows = power_of_two(len(spans) // _SPAN_COLUMNS, max(_MIN_SPANS, _SPANS_PER_TOKEN * size))
    spans += array("q", [0]) * (rows * _SPAN_COLUMNS - len(spans))
    return (
        torch.frombuffer(tokens, dtype=torch.int64).view(size, -1),
        torch.frombuffer(spans, dtype=torch.int64).view(rows, -1),
    )


class PagedLayer:
    """One layer's keys and values, and a tensor that holds their address wherever they move."""

    def __init__(self, kv: Tensor) -> None:
        self.kv = kv.new_empty(0, *kv.shape[1:])  # [slots, KV heads, D of keys + D of values]
        self.address = torch.zeros(1, dtype=torch.int64, device=kv.device)
        self.slot_bytes = kv[0].nbytes

    def resize(self, slots: int) -> None:
        old, self.kv = self.kv, self.kv.new_empty(slots, *self.kv.shape[1:])
        self.kv[: len(old)] = old[:slots]
        self.address.fill_(self.kv.data_ptr())


class PagedAttention:
    """The attention of one pass. It adds the layers that `layers` lacks, with no slot yet."""

    def __init__(self, tokens: Tensor, spans: Tensor, layers: list[PagedLayer]) -> None:
        self.ids, self.positions = tokens[:, 0], tokens[:, 1]
        self._tokens, self._spans = tokens, spans
        self._layers = layers
        self._done = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        kv = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], 2).contiguous()
        if self._done == len(self._layers):
            self._layers.append(PagedLayer(kv))
        address = self._layers[self._done].address
        self._done += 1
        query = query[0].transpose(0, 1).contiguous()
        return _attend(query, kv, address, self._tokens, self._spans, *variant)[None]


def _attend(
    query: Tensor,
    kv: Tensor,
    address: Tensor,
    tokens: Tensor,
    spans: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Store `kv` [N, KV heads, D + D] in the cache at `address`, and attend from [N, H, D]."""
    kernels: Any = paged_kernels
    (count, heads, key_dim), (_, kv_heads, both) = query.shape, kv.shape
    group, value_dim, width = heads // kv_heads, both - key_dim, kv_heads * both
    key_block, value_block = power_of_two(key_dim, _MIN_SIDE), power_of_two(value_dim, _MIN_SIDE)
    row_bytes = max(key_block, value_block) * kv.element_size()
    tall = count >= _TALL_FROM and kv.dtype != torch.float32  # which would spill registers
    rows = min(_MAX_ROWS, _QUERY_BYTES // row_bytes) if tall else 0
    splits = min(_MAX_SPLITS, power_of_two(max(_PROGRAMS // (count * kv_heads), 1), 1))

    sums = query.new_empty(count, heads, splits, value_dim, dtype=torch.float32)
    peaks, totals = sums.new_empty(sums.shape[:3]), sums.new_empty(sums.shape[:3])
    output = query.new_empty(count, heads, value_dim)
    kernels.store[(count,)](kv, address, tokens, WIDTH=width, BLOCK=power_of_two(width, 1))
    kernels.attend_split[count, kv_heads, splits](
        *(query, address, tokens, spans, sums, peaks, totals),
        scale=float(key_dim**-0.5 if scale is None else scale),
        window=window or _NO_WINDOW,
        softcap=float(softcap or 0),
        CAPPED=bool(softcap),
        KV_HEADS=kv_heads,
        GROUP=group,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_BLOCK=key_block,
        VALUE_BLOCK=value_block,
        ROWS=power_of_two(max(rows, group), _MIN_SIDE),
        KEYS=max(_MIN_SIDE, min(_MAX_KEYS, _KV_BYTES // (2 * row_bytes))),
        num_stages=3,
    )
    kernels.merge_splits[(count * heads,)](
        *(sums, peaks, totals, sinks, output),
        HEADS=heads,
        SPLITS=splits,
        VALUE_DIM=value_dim,
        VALUE_BLOCK=value_block,
    )
    return output
