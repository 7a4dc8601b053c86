"""Triton kernels that write a KV cache, and attend to it in place, a page being one slot.

Libraries' paged kernels take one run of whole pages for each sequence. A thread sees several
segments that end anywhere and, after a `cache` join, overlap in their positions.

The kernels find the cache by an address that they read from memory. So a CUDA graph that holds them
stays valid when the cache grows or is freed. `paged.py` describes the two tables that they read.
"""

# mypy: ignore-errors
# Triton reads annotations as its own types, and has no stubs.

import triton
import triton.language as tl

# The columns of a token's row, and then those of a span's.
ID, POSITION, SLOT, ENTRY, INDEX, LEFT, FIRST_SPAN, END_SPAN, TOKEN_COLUMNS = map(
    tl.constexpr, range(9)
)
SLOTS, LENGTH, START, SPAN_COLUMNS = map(tl.constexpr, range(4))

_LOWEST = tl.constexpr(-1e30)  # finite, so that a row with no key yet has no inf - inf


@triton.jit
def store(new, address, tokens, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Copy each token's keys and values to its slot, and add the slot to its segment's list."""
    token = tl.program_id(0)
    slot = tl.load(tokens + token * TOKEN_COLUMNS + SLOT)
    if slot >= 0:
        entry = tl.load(tokens + token * TOKEN_COLUMNS + ENTRY)
        tl.store(entry.to(tl.pointer_type(tl.int64)), slot)
        cache = tl.multiple_of(tl.load(address).to(tl.pointer_type(new.dtype.element_ty)), 16)
        columns = tl.arange(0, BLOCK)
        row = tl.load(new + token * WIDTH + columns, mask=columns < WIDTH)
        tl.store(cache + slot * WIDTH + columns, row, mask=columns < WIDTH)


@triton.jit
def attend_split(
    query,  # [N, heads, KEY_DIM]
    address,  # of the cache, [slots, KV_HEADS, KEY_DIM + VALUE_DIM]
    tokens,
    spans,
    sums,  # [N, heads, splits, VALUE_DIM], of the values times their weights
    peaks,  # [N, heads, splits], the highest score, which the weights are relative to
    totals,  # [N, heads, splits], of the weights
    scale,
    window,
    softcap,
    CAPPED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the heads that share a KV head
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attend from a few tokens of one thread, with one KV head, to one split of their keys."""
    token, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    row = tokens + token * TOKEN_COLUMNS
    # The first token of a tile works for all of it, so the tables need not know a tile's height.
    if tl.load(row + INDEX) % (ROWS // GROUP) == 0:
        height = tl.minimum(tl.load(row + LEFT).to(tl.int32), ROWS // GROUP)
        position = tl.load(row + POSITION).to(tl.int32)
        offsets = tl.arange(0, ROWS) // GROUP
        real = (offsets < height)[:, None]
        heads = ((token + offsets) * KV_HEADS + kv_head) * GROUP + tl.arange(0, ROWS) % GROUP
        key_dims, value_dims = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
        in_key, in_value = key_dims < KEY_DIM, value_dims < VALUE_DIM
        q = tl.load(query + heads[:, None] * KEY_DIM + key_dims, mask=real & in_key, other=0.0)
        cache = tl.multiple_of(tl.load(address).to(tl.pointer_type(query.dtype.element_ty)), 16)

        peak = tl.full([ROWS], _LOWEST, tl.float32)
        total = tl.full([ROWS], 0, tl.float32)
        weighted = tl.full([ROWS, VALUE_BLOCK], 0, tl.float32)
        first_span = tl.load(row + FIRST_SPAN).to(tl.int32)
        for number in range(first_span, tl.load(row + END_SPAN).to(tl.int32)):
            span = spans + number * SPAN_COLUMNS
            slots = tl.load(span + SLOTS).to(tl.pointer_type(tl.int64))
            here = position - tl.load(span + START).to(tl.int32)  # as an index into the span
            stop = tl.minimum(tl.load(span + LENGTH).to(tl.int32), here + height)
            # The splits take blocks in turn. Each span begins with another, as many are short.
            turn = (split + number - first_span) % splits
            for block in range(tl.maximum(here - window + 1, 0) + turn * KEYS, stop, splits * KEYS):
                indices = block + tl.arange(0, KEYS)
                inside = indices < stop
                slot = tl.load(slots + indices, mask=inside, other=0)
                keys = cache + (slot[:, None] * KV_HEADS + kv_head) * (KEY_DIM + VALUE_DIM)
                k = tl.load(keys + key_dims, mask=inside[:, None] & in_key, other=0.0)
                v = tl.load(keys + KEY_DIM + value_dims, mask=inside[:, None] & in_value, other=0.0)

                scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
                if CAPPED:
                    scores = softcap * (2 / (1 + tl.exp(-2 * scores / softcap)) - 1)  # tanh
                ages = (here + offsets)[:, None] - indices[None, :]
                seen = inside[None, :] & (ages >= 0) & (ages < window)
                scores = tl.where(seen, scores, float("-inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
                total = total * fade + tl.sum(weights, 1)
                weighted = tl.dot(
                    weights.to(v.dtype), v, weighted * fade[:, None], input_precision="ieee"
                )
                peak = higher

        parts = heads * splits + split
        tl.store(sums + parts[:, None] * VALUE_DIM + value_dims, weighted, mask=real & in_value)
        tl.store(peaks + parts, peak, mask=offsets < height)
        tl.store(totals + parts, total, mask=offsets < height)


@triton.jit
def merge_splits(
    sums,
    peaks,
    totals,
    sinks,  # [HEADS] or None: a score that takes a share of the weight, and has no value
    output,  # [N, HEADS, VALUE_DIM]
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    """Finish the softmax of one token and head. Padding, which sees no key, gets zeros."""
    head = tl.program_id(0)
    parts, dims = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, VALUE_BLOCK)
    own_peaks = tl.load(peaks + parts)
    peak = tl.max(own_peaks, 0)
    if sinks is not None:
        sink = tl.load(sinks + head % HEADS).to(tl.float32)
        peak = tl.maximum(peak, sink)
    shares = tl.exp(own_peaks - peak)
    total = tl.sum(shares * tl.load(totals + parts), 0)
    if sinks is not None:
        total += tl.exp(sink - peak)
    pointers = sums + parts[:, None] * VALUE_DIM + dims[None, :]
    weighted = tl.load(pointers, mask=dims[None, :] < VALUE_DIM, other=0.0) * shares[:, None]
    mean = tl.sum(weighted, 0) / tl.where(total == 0, 1.0, total)
    tl.store(output + head * VALUE_DIM + dims, mean, mask=dims < VALUE_DIM)
