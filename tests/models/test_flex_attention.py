"""Training attention on a GPU. A CPU checks its block masks, and compiles its kernels."""

import tracemalloc
from dataclasses import replace
from random import Random

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from forkwise.bench.replay import logprobs
from forkwise.configs.schema import Engine, Threads
from forkwise.data.packing import pack
from forkwise.data.trace import End, Fork, Span, Thread, Trace
from forkwise.models.attention import block_mask, flex
from forkwise.models.attention.block_mask import BLOCK, TreeMask, padded_length
from forkwise.models.attention.sdpa import Variant
from forkwise.models.logprobs import collate
from forkwise.models.scores import token_scores
from tests.engine.trees import KINDS, MODES, WORDS, decode, nest
from tests.support import as_tree_model, plain_model
from tests.triton_tools import SHARED_MEMORY

CPU = torch.device("cpu")
EPISODES = [(f"q{index % 2}", nest(kinds)) for index, kinds in enumerate(KINDS[2:8])]


def random_layout(seed, context, join):
    """Rollouts of two prompts, out of order, with spans both shorter and longer than a block."""
    rng = Random(seed)

    def thread(depth):
        def span():
            return Span((rng.randrange(2, 9),) * rng.choice([1, 7, 128, 300]), sampled=True)

        if not depth:
            return Thread((span(),), End.RETURNED)
        children = (thread(depth - 1), replace(thread(0), end=End.CANCELLED))
        fork = Fork(children, race=rng.random() < 0.3, context=context, join=join)
        return Thread((span(), fork, span()), End.RETURNED)

    return pack(*(Trace((1,) * n, thread(d)) for n, d in [(260, 2), (5, 1), (260, 1)]))


def brute_force(layout, length, window):
    allowed, positions = torch.zeros(length, length, dtype=torch.bool), torch.zeros(length)
    for segment in layout.segments.values():
        own = slice(segment.slots.start, segment.slots.stop)
        positions[own] = segment.position + torch.arange(len(segment.slots))
        allowed[own, own] = torch.ones_like(allowed[own, own]).tril()
        for seen in segment.sees:
            allowed[own, seen.slots.start : seen.slots.stop] = True
    return allowed & (positions[:, None] - positions < window) if window else allowed


def listed(counts, indices):
    chosen = torch.zeros(indices.shape[2:], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        chosen[row, indices[0, 0, row, :count]] = True
    return chosen


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize(("seed", "mode"), list(enumerate(MODES)))
def test_the_mask_and_its_blocks_equal_brute_force(seed, mode, window, monkeypatch):
    monkeypatch.setattr(block_mask, "_MIN_TABLE", 1)
    tree = TreeMask(layout := random_layout(seed, *mode), CPU)
    mask, expected = tree.blocks(window), brute_force(layout, tree.length, window)
    slots = torch.arange(tree.length)
    assert torch.equal(mask.mask_mod(slots[0], slots[0], slots[:, None], slots), expected)

    blocks = expected.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).transpose(1, 2).flatten(2)
    full = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    partial = listed(mask.kv_num_blocks, mask.kv_indices)
    assert torch.equal(full, blocks.all(2))
    assert full.any()
    needed = blocks.any(2) & ~full
    assert not (needed & ~partial).any()
    assert not (full & partial).any()
    assert partial.sum() <= needed.sum() * (1.5 if window else 1)


def test_nearly_all_blocks_of_a_long_trace_are_full():
    children = tuple(Thread((Span((n,) * 8000, sampled=True),)) for n in range(4))
    root = Thread((Span((9,) * 16000, sampled=True), Fork(children), Span((8,) * 16000, True)))
    mask = TreeMask(pack(Trace((1,) * 500, root)), CPU).blocks(None)
    assert mask.shape[2:] == (65536, 65536)
    assert mask.kv_num_blocks.sum() < 0.03 * mask.full_kv_num_blocks.sum()


def test_a_row_of_many_short_traces_needs_no_table_of_all_pairs_of_segments():
    traces = [Trace((n, 1), Thread((Span((2, 3), sampled=True),))) for n in range(2048)]
    layout = pack(*traces)
    tracemalloc.start()
    TreeMask(layout, CPU)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(layout.segments) ** 2 / 4


def test_rows_take_few_lengths_and_long_ones_little_padding():
    lengths = {tokens: padded_length(tokens) for tokens in range(1, 65537)}
    assert len(set(lengths.values())) == 11
    assert all(tokens <= length and not length % 256 for tokens, length in lengths.items())
    assert all(length < 1.5 * tokens for tokens, length in lengths.items() if tokens > 4096)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("family", "mode"), [("qwen3", MODES[4]), ("gemma2", MODES[2])])
@torch.no_grad()
def test_uncompiled_flex_attention_scores_as_the_sampler_did(family, mode, monkeypatch):
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention)
    model = as_tree_model(plain_model(family, head_dim=16))
    done = decode(model, EPISODES, Threads(max_depth=3, context=mode[0], join=mode[1]))
    blocks = flex.FlexAttention(layout := pack(*done), pytest.fail, CPU)
    batch = replace(collate(layout, CPU), attention=blocks)
    actual = token_scores(model, batch, WORDS).logprobs
    torch.testing.assert_close(actual, logprobs(done), atol=1e-4, rtol=0)


def flex_kernels(capability, dtype, head_dim):
    """Compile the forward and the backward kernel of a layer with a window and a soft cap."""
    from tests.models.flex_kernels import compile_for, generated_kernels

    def train():
        device = torch.device("meta")
        for mode in MODES[:3:2]:  # the second batch must need no new kernel
            inputs = (
                torch.empty(1, heads, 1000, head_dim, dtype=dtype, device=device).requires_grad_()
                for heads in (32, 8, 8)
            )
            attention = flex.FlexAttention(random_layout(0, *mode), pytest.fail, device)
            attention.attend(*inputs, Variant(None, 512, 50.0, None)).sum().backward()

    return [compile_for(kernel, capability) for kernel in generated_kernels(train, capability)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim"),
    [
        *((capability, torch.bfloat16, 128) for capability in SHARED_MEMORY),
        # The widest head of each other choice of tiles, on the card with the least room.
        (89, torch.bfloat16, 256),
        (89, torch.float32, 256),
    ],
)
def test_both_passes_compile_within_a_gpus_shared_memory(capability, dtype, head_dim):
    forward, backward = flex_kernels(capability, dtype, head_dim)
    assert max(forward.metadata.shared, backward.metadata.shared) <= SHARED_MEMORY[capability]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_dim", "window", "tolerance"),
    [
        (torch.float32, 64, None, 1e-4),
        (torch.bfloat16, 128, None, 0.02),
        (torch.bfloat16, 256, 300, 0.02),
    ],
)
def test_the_compiled_passes_equal_attention_with_a_dense_mask(dtype, head_dim, window, tolerance):
    layout, device = random_layout(2, "inherit", "cache"), torch.device("cuda")
    tokens = len(layout.ids)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, tokens, head_dim).to(device, dtype) for heads in (4, 2, 2)]
    exact = [x.double().requires_grad_() for x in inputs]
    inputs = [x.requires_grad_() for x in inputs]
    attention = flex.FlexAttention(layout, pytest.fail, device)
    actual = attention.attend(*inputs, Variant(None, window, None, None))

    mask = brute_force(layout, tokens, window).to(device)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(*exact, mask, enable_gqa=True).transpose(1, 2)
    weights = torch.randn_like(actual)
    for ours, plain in zip(
        [actual, *torch.autograd.grad(actual, inputs, weights)],
        [expected, *torch.autograd.grad(expected, exact, weights.double())],
        strict=True,
    ):
        assert (ours - plain).norm() < tolerance * plain.norm()


@pytest.mark.gpu
def test_compiled_flex_attention_keeps_the_invariant_and_the_tiles_gradient():
    model = as_tree_model(plain_model("gemma2", head_dim=16)).cuda()
    done = decode(model, EPISODES, Threads(max_depth=3, join="cache"))
    gradients = []
    for engine in (Engine(), Engine(compile=False)):
        actual = token_scores(model, collate(pack(*done), model.device, engine), WORDS).logprobs
        torch.testing.assert_close(actual.cpu(), logprobs(done), atol=1e-4, rtol=0)
        gradients.append(torch.autograd.grad(actual.mean(), list(model.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
