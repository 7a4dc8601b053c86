"""The C kernels and oneDNN against PyTorch in float64, and decoding without them."""

from array import array

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from forkwise.configs.schema import Threads
from forkwise.data.packing import Segment
from forkwise.models.attention.sdpa import Variant
from forkwise.models.attention.tiles import TokenRange
from forkwise.models.cpu import kernels, library, linear
from forkwise.models.cpu.linear import use_fast_linear
from tests.engine.trees import MODES, assert_invariant, decode, nest
from tests.support import FAMILIES, model_pair

built = pytest.mark.skipif(library.native is None, reason="the kernels are not built")


@given(
    rows=st.integers(0, 70) | st.sampled_from([97, 200]),
    inner=st.sampled_from([16, 48, 96, 576, 656, 1296]),
    outer=st.integers(1, 80),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_product_of_any_shape(each_library, rows, inner, outer, dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inner), (torch.randn(outer, inner) * inner**-0.5).to(dtype)
    expected = x.double() @ weight.double().T
    torch.testing.assert_close(kernels.linear(x, weight), expected.float(), atol=1e-5, rtol=0)


@given(inner=st.sampled_from([8, 12, 16, 24]), bias=st.booleans(), strided=st.booleans())
def test_a_layer_leaves_to_pytorch_what_the_kernel_does_not_take(inner, bias, strided):
    torch.manual_seed(0)
    layer, x = nn.Linear(inner, 7, bias), torch.randn(1, 5, inner * 2)[..., :inner]
    expected = x.double() @ layer.weight.double().T + (layer.bias if bias else 0)
    use_fast_linear(layer)
    with torch.inference_mode():
        actual = layer(x if strided else x.contiguous())
    torch.testing.assert_close(actual, expected.float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("inner", "outer"), [(256, 256), (100, 701), (701, 100)])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_large_product_and_its_gradients(inner, outer, frozen, monkeypatch):
    monkeypatch.setattr(linear, "AVX512", True)
    torch.manual_seed(0)
    layer, x = nn.Linear(inner, outer), torch.randn(2, 77, inner, requires_grad=True)
    layer.weight.requires_grad_(not frozen)
    inputs = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    expected = x.double() @ layer.weight.double().T + layer.bias
    use_fast_linear(layer)
    monkeypatch.delattr(nn.Linear, "forward")
    actual = layer(x)
    torch.testing.assert_close(actual, expected.float(), atol=1e-5, rtol=0)
    gradients = [torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("size", [8, 24, 48, 80, 256])
@pytest.mark.parametrize("seen", [0, 1, 6, 301])
@pytest.mark.parametrize("scale", [0.1, 30.0])
def test_attention_reads_scattered_slots_and_no_others(each_library, size, seen, scale):
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, seen + 3, size) for heads in (6, 2, 2))
    slots = torch.randperm(400)[: seen + 3]
    pool = torch.full((400, 2, 2 * size), torch.nan)
    pool[slots[:seen]] = torch.cat([key, value], 3)[0, :, :seen].transpose(0, 1)
    before = Segment(0, (), array("q", slots[:seen].tolist()))
    run = TokenRange(Segment(seen, (before,), array("q", slots[seen:].tolist())), 0, 3)
    attention = kernels.InPlaceAttention(
        [run], 3, lambda new: pool.index_copy_(0, slots[seen:], new)
    )
    new = [x[:, :, seen:] for x in (query, key, value)]

    expected = nn.functional.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), is_causal=True, scale=scale, enable_gqa=True
    )[:, :, seen:].transpose(1, 2)
    actual = attention.attend(*new, Variant(scale, None, None, None))
    torch.testing.assert_close(actual, expected.float(), atol=1e-5 * max(scale, 1), rtol=0)


@built
def test_another_architecture_decodes_through_both_kernels(monkeypatch):
    model, used, run = model_pair("stablelm")[1], set(), library.native.run
    monkeypatch.setattr(library.native, "run", lambda name, *a: used.add(name) or run(name, *a))
    decode(model, [("q", nest(("spawn",)))], Threads())
    assert {name.partition("_")[0] for name in used} == {"linear", "attend"}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_invariant_holds_without_them(family, monkeypatch):
    model = model_pair(family)[1]
    monkeypatch.setattr(library, "native", None)
    for context, join in MODES[::5]:
        rules = Threads(context=context, join=join)
        episodes = [("q", nest(("race", "spawn"))), ("add", nest(("spawn", "race")))] * 2
        assert_invariant(family, decode(model, episodes, rules), rules)
