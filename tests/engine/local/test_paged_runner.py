"""The decoder as it runs on a GPU. A CPU runs its kernels in Triton's interpreter."""

import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from forkwise.bench.replay import ForcedDecoder, logprobs
from forkwise.configs.schema import Engine, Threads
from forkwise.data.text import render
from forkwise.data.trace import Status, sampled_spans
from forkwise.engine.decoder import CacheFull, Request
from forkwise.engine.local import cuda_graphs
from forkwise.engine.local import decoder as decoder_module
from forkwise.engine.local.cuda_graphs import CudaGraphs
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.scheduler import Scheduler
from forkwise.models.cpu import library
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.world import World
from forkwise.rl.engines.local import LocalRollouts
from tests.engine.trees import KINDS, MODES, WORDS, assert_invariant, decode, nest
from tests.plans import Plan
from tests.support import as_tree_model, plain_model
from tests.triton_tools import interpreted

# isort: split
from forkwise.engine.local import paged_runner
from forkwise.models.attention import paged

TILES = Engine(compile=False)
EPISODES = [(f"q{index % 2}", nest(kinds)) for index, kinds in enumerate(KINDS[2:8])]
# A race, in which one child gives up, one is cancelled, and the winner spawns two.
INNER = Plan("", [("", "spawn", [Plan("", [], "c", "1"), Plan("", [], "", "")])], "", "2")
RACE = Plan(
    "", [("", "race", [Plan("", [], "", None), INNER, Plan("", [], "e" * 20, "")])], "f", ""
)
SLOT_BYTES = 2 * 2 * 8 * 4  # of `small_model`


def small_model(family="llama"):
    """The interpreter takes milliseconds for each head of each token."""
    return as_tree_model(plain_model(family, num_attention_heads=2, num_key_value_heads=1))


def assert_same(actual, expected):
    assert [render(t.root, WORDS) for t in actual] == [render(t.root, WORDS) for t in expected]
    torch.testing.assert_close(logprobs(actual), logprobs(expected), atol=1e-4, rtol=0)


@pytest.fixture
def as_on_gpu(monkeypatch):
    """With `engine.compile`, a decoder is a GPU's, whose cache and slot lists soon have to move."""
    monkeypatch.setattr(decoder_module, "_uses_graphs", lambda engine, _: engine.compile)
    monkeypatch.setattr(decoder_module, "_INITIAL_GPU_SLOTS", 8)
    monkeypatch.setattr(paged_runner, "_MIN_LISTED", 1)
    monkeypatch.setattr(paged_runner, "_free_bytes", lambda _: 2**30)
    monkeypatch.setattr(paged, "_MAX_SPLITS", 1)
    monkeypatch.setattr(CudaGraphs, "_capture", lambda _, run: run)
    with interpreted():
        yield


@pytest.fixture
def no_attention(as_on_gpu, monkeypatch):
    """Skip the kernels, and list the shapes of the tables that they would get."""
    shapes = []

    def attend(query, kv, address, tokens, spans, *variant):
        shapes.append((len(tokens), len(spans)))
        return torch.zeros_like(query)

    monkeypatch.setattr(paged, "_attend", attend)
    return shapes


@pytest.fixture
def recorded(as_on_gpu, monkeypatch):
    """Like a CUDA graph, a recording repeats operations on fixed tensors, and runs no Python.

    Making one fails if the pass reads a value back, which on a GPU would wait for the device.
    """
    graphs = []

    def capture(_, run):
        graphs.append(make_fx(run)())
        return graphs[-1]

    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    opaque = torch.library.custom_op("forkwise_tests::attend", paged._attend, mutates_args=())
    monkeypatch.setattr(paged, "_attend", opaque)
    monkeypatch.setattr(library, "native", None)
    return graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "context", "join"),
    [
        ("llama", "inherit", "full"),
        ("gpt_oss", "isolated", "results"),
        ("gemma2", "inherit", "cache"),
    ],
)
def test_a_nested_race_gets_the_logprobs_of_the_cpu_path(family, context, join, as_on_gpu):
    model, rules = small_model(family), Threads(context=context, join=join)
    expected = decode(model, [("q", RACE)], rules, decoder=ForcedDecoder(model, WORDS, 1.0, TILES))
    assert_same(decode(model, [("q", RACE)], rules), expected)


def sample(decoder, prompts, tokens):
    scheduler = Scheduler(decoder, WORDS, Threads(max_tokens=tokens, max_depth=0), mask_limits=True)
    return scheduler.run([WORDS.prompt(prompt) for prompt in prompts])


def test_samples_are_the_cpu_paths_through_chunked_prefills_and_evictions(as_on_gpu, monkeypatch):
    monkeypatch.setattr(paged_runner.PagedRunner, "max_forward_tokens", 7)
    monkeypatch.setattr("forkwise.engine.local.kv_cache._HEADROOM", 0)
    monkeypatch.setattr(paged_runner, "_MAX_GRAPH_TOKENS", 4)
    monkeypatch.setattr(paged_runner, "_PREFILL_MULTIPLE", 4)
    model, prompts = small_model(), ["2 2 2", "2 2 2", "1"]
    expected = sample(roomy := LocalDecoder(model, WORDS, 1.0, TILES), prompts, 6)
    small = Engine(cache_tokens=roomy.cache.peak - 4)
    assert_same(sample(LocalDecoder(model, WORDS, 1.0, small), prompts, 6), expected)


def test_a_prompt_starts_from_the_slots_of_an_earlier_one(as_on_gpu):
    model, prompts = small_model(), [WORDS.prompt("b" * 9 + end) for end in ("cc", "e")]
    rules, decoders = (
        Threads(max_tokens=2),
        [LocalDecoder(model, WORDS, 1.0, e) for e in (None, TILES)],
    )
    assert_same(*(Scheduler(d, WORDS, rules, mask_limits=True).run(prompts, 1) for d in decoders))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_graphs_serve_later_grpo_steps_with_new_weights_and_a_new_cache(device, request):
    if device == "cpu":
        request.getfixturevalue("recorded")
    model, calls = small_model().to(device), []
    model.register_forward_hook(lambda *_: calls.append(1))  # a copy of the model keeps it
    spec = SimpleNamespace(engine=Engine(dtype="float32"), stage=SimpleNamespace(temperature=1))
    rollouts = LocalRollouts(
        InferenceModel(model, World()), spec, WORDS, model.device, LocalDecoder
    )
    counts, samples = [], []
    for _ in range(2):
        calls.clear()
        with rollouts.decoder() as decoder:
            samples.append(sample(decoder, ["q"], 5))
        counts.append(len(calls))
        assert_same(samples[-1], sample(LocalDecoder(model, WORDS, 1.0, TILES), ["q"], 5))
        assert not any(len(layer.kv) for layer in decoder._runner._layers)
        for parameter in model.parameters():
            parameter.data = parameter.data * 1.1  # elsewhere, as gathered weights are
    assert counts[0] > counts[1] == 0
    assert logprobs(samples[0]).tolist() != logprobs(samples[1]).tolist()
    rollouts.close()
    assert not any(parameter.numel() for parameter in decoder._runner._model.parameters())


def test_the_hosts_work_for_a_step_does_not_grow_with_the_keys(no_attention):
    def step(keys):
        decoder = LocalDecoder(small_model(), WORDS)
        for episode in range(3):
            decoder.submit(decoder.open((5,) * keys), Request((), 9, (), episode=episode))
        decoder.advance()
        tracemalloc.start()
        decoder.advance()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return no_attention[-1], peak

    (few_shapes, few_bytes), (shapes, peak) = step(10), step(6000)
    assert shapes == few_shapes
    assert peak < few_bytes + 6000  # a list of all keys would take 24 times that much


def test_prompts_of_any_length_take_few_shapes(no_attention):
    decoder = LocalDecoder(small_model(), WORDS)
    for length in range(1, 5000, 97):
        decoder.submit(context := decoder.open((5,) * length), Request((), 1, ()))
        decoder.advance()
        decoder.close(context)
    assert len(set(no_attention)) <= 10 + 6  # powers of two, and multiples of 256 above them


@pytest.mark.parametrize("cache_tokens", [20, 4096])
def test_an_episode_that_outgrows_the_free_memory_is_cut_and_the_others_go_on(
    cache_tokens, no_attention, monkeypatch, caplog
):
    monkeypatch.setattr(paged_runner, "_free_bytes", lambda _: 100 * SLOT_BYTES)
    decoder = ForcedDecoder(small_model(), WORDS, 1.0, Engine(cache_tokens=cache_tokens))
    sizes, resize = [], paged.PagedLayer.resize
    monkeypatch.setattr(paged.PagedLayer, "resize", lambda s, n: (sizes.append(n), resize(s, n)))
    plans = [("q", Plan("", [], "b" * tokens, None)) for tokens in (50, 200, 60)]
    done = decode(None, plans, Threads(), decoder=decoder)

    assert [t.status for t in done] == [Status.COMPLETE, Status.CONTEXT_FULL, Status.COMPLETE]
    assert len(done[1].prompt) + len(sampled_spans(done[1].root)[0].ids) == 75 + 1
    assert max(sizes) == 75
    assert "cut short" in caplog.text
    assert decoder.cache.capacity == cache_tokens


def test_the_decoder_names_the_episode_that_does_not_fit(no_attention, monkeypatch):
    monkeypatch.setattr(paged_runner, "_free_bytes", lambda _: 100 * SLOT_BYTES)
    decoder = LocalDecoder(small_model(), WORDS)
    decoder.submit(long := decoder.open((5,) * 76), Request((), 1, (), episode=3))
    decoder.submit(short := decoder.open((5,) * 75), Request((), 1, (), episode=4))
    with pytest.raises(CacheFull) as raised:
        decoder.advance()
    assert raised.value.episode == 3
    decoder.close(long)
    assert [context for context, _ in decoder.advance()] == [short]


def test_only_a_host_sync_rules_out_a_graph_and_other_errors_are_raised(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", (modes := []).append)

    def fail(error):
        raise error

    assert cuda_graphs._synchronizes(lambda: fail(RuntimeError(cuda_graphs._SYNC_ERROR)))
    with pytest.raises(torch.OutOfMemoryError):
        cuda_graphs._synchronizes(lambda: fail(torch.OutOfMemoryError("CUDA out of memory")))
    assert modes == ["error", 0] * 2


@pytest.mark.gpu
def test_a_real_host_sync_is_recognized():
    ones = torch.ones(2, device="cuda")
    assert cuda_graphs._synchronizes(ones.nonzero)
    assert not cuda_graphs._synchronizes(ones.sum)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "mode"), [*(("llama", m) for m in MODES), ("gemma2", MODES[2]), ("qwen3", MODES[4])]
)
def test_cuda_graphs_keep_the_invariant_while_the_cache_grows_and_is_freed(
    family, mode, monkeypatch
):
    monkeypatch.setattr(decoder_module, "_INITIAL_GPU_SLOTS", 8)
    model, calls = as_tree_model(plain_model(family)).cuda(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    rules = Threads(max_depth=3, context=mode[0], join=mode[1])
    decoder = ForcedDecoder(model, WORDS, 1.0, Engine(cache_tokens=400))
    for _ in range(2):
        calls.clear()
        assert_invariant(family, decode(model, EPISODES, rules, decoder=decoder), rules)
    assert not calls  # the second time, every pass was a replay


@pytest.mark.gpu
def test_a_model_with_experts_and_sinks_keeps_the_invariant_on_a_gpu():
    model, rules = as_tree_model(plain_model("gpt_oss")).cuda(), Threads(max_depth=3)
    assert_invariant("gpt_oss", decode(model, EPISODES[:2], rules), rules)
