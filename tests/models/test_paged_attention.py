"""The Triton kernels, against attention written out over each token's own list of keys."""

from contextlib import nullcontext
from random import Random

import pytest
import torch

from forkwise.models.attention.sdpa import Variant
from tests.triton_tools import SHARED_MEMORY, compiled_for, interpreted

# isort: split
from forkwise.models.attention import paged

VARIANTS = {
    "plain": (None, None, None, False),
    "window": (0.3, 37, None, False),
    "softcap": (0.5, None, 2.0, False),
    "sinks": (None, 5, None, True),
}
# Heads, KV heads, and the widths of a key and of a value.
SHAPES = [(4, 2, 8, 8), (7, 1, 64, 64), (2, 2, 24, 16)]


def plain_attention(query, keys, values, ages, variant):
    """One token's query [H, D], with its keys and values [K, KV heads, D], in float64."""
    keys, values = (x.repeat_interleave(len(query) // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("hd,khd->hk", query, keys) * (variant.scale or query.shape[1] ** -0.5)
    if variant.softcap:
        scores = torch.tanh(scores / variant.softcap) * variant.softcap
    scores[:, (ages < 0) | (ages >= (variant.window or 10**9))] = -torch.inf
    if variant.sinks is not None:
        scores = torch.cat([scores, variant.sinks.double().cpu()[:, None]], 1)
    return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values)


def check(shape, name, dtype, device, size=32, tolerance=1e-5, prompt=200):
    """Three threads share a prompt. One has joined the caches of two children of one position."""
    heads, kv_heads, key_dim, value_dim = shape
    torch.manual_seed(0)
    room = prompt + 500
    free = Random(0).sample(range(room), room)
    # Each segment: its first position, its tokens, and how many of them this pass reads.
    segments = [(0, prompt, 0), (prompt, 70, 0), (prompt, 3, 0), (prompt + 70, 21, 19)]
    segments += [(prompt, 1, 1), (prompt, 131, 1)]
    threads = [(0, 1, 2, 3), (0, 4), (0, 5)]
    slots = [[free.pop() for _ in range(length)] for _, length, _ in segments]
    everything = torch.randn(room, kv_heads, key_dim + value_dim).to(dtype)
    layer = paged.PagedLayer(everything.to(device))
    layer.resize(room)
    layer.kv.fill_(torch.nan)  # a slot that is not in use may hold anything
    spans = []
    for (position, length, new), own in zip(segments, slots, strict=True):
        old = own[: length - new]
        layer.kv[old] = everything[old].to(device)
        spans.append(paged.PagedSpan(torch.tensor(old + [0] * new).to(device), length, position))
    read = [slots[thread[-1]][-segments[thread[-1]][2] :] for thread in threads]
    ranges = [
        paged.PagedRange(own, own, [spans[i] for i in thread])
        for own, thread in zip(read, threads, strict=True)
    ]
    tables = [table.to(device) for table in paged.build_tables(ranges, size)]
    written = [slot for own in read for slot in own]
    kv = everything[written + [0] * (size - len(written))].to(device).transpose(0, 1)[None]
    query = torch.randn(1, heads, size, key_dim).to(device, dtype)
    *settings, has_sinks = VARIANTS[name]
    variant = Variant(*settings, torch.randn(heads).to(device, dtype) if has_sinks else None)

    attention = paged.PagedAttention(*tables, [layer])
    with interpreted() if device == "cpu" else nullcontext():
        actual = attention.attend(query, *kv.split([key_dim, value_dim], 3), variant)[0].cpu()

    expected = torch.zeros(size, heads, value_dim, dtype=torch.float64)
    for own, thread in zip(read, threads, strict=True):
        seen = [slot for i in thread for slot in slots[i]]
        positions = torch.cat([segments[i][0] + torch.arange(segments[i][1]) for i in thread])
        keys, values = everything[seen].double().split([key_dim, value_dim], 2)
        for slot in own:
            row, ages = written.index(slot), positions[seen.index(slot)] - positions
            own_query = query[0, :, row].double().cpu()
            expected[row] = plain_attention(own_query, keys, values, ages, variant)
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=0)
    assert [span.slots.tolist() for span in spans] == slots
    assert layer.kv[free].isnan().all()  # padding has written nothing


@pytest.mark.parametrize(
    ("shape", "name", "splits"),
    [
        (SHAPES[0], "plain", 2),
        (SHAPES[1], "window", 4),
        (SHAPES[2], "softcap", 1),
        (SHAPES[0], "sinks", 2),
    ],
)
def test_the_interpreted_kernels_equal_plain_attention(shape, name, splits, monkeypatch):
    monkeypatch.setattr(paged, "_MAX_SPLITS", splits)
    check(shape, name, torch.float32, "cpu", size=23)


def test_the_tall_tiles_of_a_prefill_equal_plain_attention_in_half_precision(monkeypatch):
    """The interpreter cannot multiply bfloat16."""
    monkeypatch.setattr(paged, "_MAX_SPLITS", 1)
    monkeypatch.setattr(paged, "_TALL_FROM", 0)
    check((4, 1, 128, 128), "window", torch.float16, "cpu", size=21, tolerance=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(
    ("shape", "name", "size"),
    [
        ((32, 8, 128, 128), "plain", 32),
        ((32, 8, 128, 128), "plain", 512),
        ((8, 4, 256, 256), "softcap", 512),
        (SHAPES[1], "sinks", 32),
        (SHAPES[2], "window", 32),
    ],
)
def test_the_compiled_kernels_equal_plain_attention(shape, name, size, dtype, tolerance):
    check(shape, name, dtype, "cuda", size, tolerance)


@pytest.mark.gpu
def test_a_long_context_in_many_splits_equals_plain_attention():
    check((4, 1, 128, 128), "plain", torch.float32, "cuda", prompt=20_000)


def compile_kernels(capability, dtype, head_dim, size):
    query, kv = (torch.empty(1, heads, size, head_dim, dtype=dtype) for heads in (32, 8))
    variant = Variant(None, 4096, 50.0, torch.empty(32, dtype=dtype))
    with compiled_for(capability) as kernels:
        paged.PagedAttention(*paged.build_tables([], size), []).attend(query, kv, kv, variant)
    return kernels


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("dtype", "head_dim", "size"),
    [(torch.bfloat16, 128, 1), (torch.bfloat16, 128, 512), (torch.float32, 256, 512)],
)
def test_each_kernel_compiles_within_a_gpus_shared_memory(capability, dtype, head_dim, size):
    kernels = compile_kernels(capability, dtype, head_dim, size)
    assert [kernel.name for kernel in kernels] == ["store", "attend_split", "merge_splits"]
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability]
