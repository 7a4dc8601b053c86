"""The whole forward pass in C, against transformers' own in float64."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from forkwise import Reasoner
from forkwise.bench.replay import logprobs
from forkwise.configs.schema import Threads
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.engine.scheduler import Scheduler
from forkwise.evals import likelihood
from forkwise.models.cpu import library
from forkwise.models.cpu.transformer import runs_natively
from forkwise.models.load import load_model, save_model
from forkwise.models.metadata import read_metadata
from forkwise.models.precision import move_to_device
from tests.engine.trees import WORDS, decode, nest
from tests.support import as_tree_model, plain_model, plain_policy

pytestmark = pytest.mark.skipif(library.native is None, reason="the kernels are not built")

SHAPE = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
SHAPE |= {"intermediate_size": 656, "initializer_range": 0.1}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
WINDOW = {"use_sliding_window": True, "sliding_window": 31, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "num_key_value_heads": 1}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 50}),
    "qwen2": ("qwen2", WINDOW),
    "qwen2 without its window": ("qwen2", WINDOW | {"use_sliding_window": False}),
    "qwen3": ("qwen3", {"head_dim": 48, "rope_parameters": {"rope_type": "yarn", **SCALED}}),
}
EPISODES = [("add 12 " * 20, nest(("spawn", "race"))), ("q", nest(("race", "spawn")))] * 2


def model_of(family, changes):
    """Its norms and biases are random too, which transformers starts at 1 and 0."""
    model = plain_model(family, **SHAPE | changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def assert_as_transformers(plain, traces):
    exact = copy.deepcopy(plain).double()
    expected = [row[i] for t in traces for i, row in plain_policy(exact, t.prompt, t.root)]
    torch.testing.assert_close(logprobs(traces), torch.tensor(expected).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_weights_in_either_format_give_float32s_logprobs(name, dtype, each_library):
    move_to_device(plain := model_of(*MODELS[name]), dtype, torch.device("cpu"))
    model = as_tree_model(plain)
    assert runs_natively(model)
    assert_as_transformers(plain, decode(model, EPISODES, Threads(max_depth=2)))


def test_no_python_runs_for_a_layer(monkeypatch):
    model = as_tree_model(model_of("llama", {}))
    monkeypatch.setattr(LlamaDecoderLayer, "forward", None)
    assert len(logprobs(decode(model, EPISODES, Threads(max_depth=2))))


def test_the_number_of_threads_changes_no_bit():
    model, results = as_tree_model(model_of("llama", {})), []
    for threads in (1, 2, 5, 3):
        torch.set_num_threads(threads)
        results.append(logprobs(decode(model, EPISODES, Threads(max_depth=2))).tolist())
    assert results[1:] == results[:1] * 3


def halve_the_first_mlp(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output / 2)


def add_an_adapter(model):
    inject_adapter_in_model(LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model)


@pytest.mark.parametrize(
    ("changes", "alter"),
    [
        ({"hidden_act": "gelu"}, None),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, None),
        ({"intermediate_size": 50}, None),
        ({}, halve_the_first_mlp),
        ({}, add_an_adapter),
    ],
    ids=["activation", "rope", "odd size", "hook", "adapter"],
)
def test_a_model_that_computes_something_else_takes_the_general_path(changes, alter):
    plain = model_of("llama", changes)
    if alter:
        alter(plain)
    model = as_tree_model(plain)
    assert not runs_natively(model)
    assert_as_transformers(plain, decode(model, EPISODES[:2], Threads(max_depth=2)))


def test_a_model_that_transformers_has_trained_still_runs_in_one_call():
    model = as_tree_model(model_of("llama", {}))
    model.enable_input_require_grads()
    assert model.get_input_embeddings()._forward_hooks
    assert runs_natively(model)


def test_a_decoder_that_was_idle_reads_the_new_weights():
    model = as_tree_model(model_of("llama", {}))
    decoder = LocalDecoder(model, WORDS)
    scheduler = Scheduler(decoder, WORDS, Threads(max_tokens=5, max_depth=0), mask_limits=True)
    prompts = [WORDS.prompt("add 12 " * 5)]
    before = logprobs(scheduler.run(prompts))
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.1
    after = logprobs(scheduler.run(prompts))
    fresh = Scheduler(LocalDecoder(model, WORDS), WORDS, scheduler._rules, mask_limits=True)
    assert before.tolist() != after.tolist() == logprobs(fresh.run(prompts)).tolist()


def test_a_token_outside_the_embedding_is_not_read():
    decoder = LocalDecoder(as_tree_model(model_of("llama", {})), WORDS)
    with pytest.raises(IndexError, match="embedding"):
        Scheduler(decoder, WORDS, Threads(), mask_limits=True).run([(1, 128)])


@pytest.fixture
def stored_in_bfloat16(smoke, tmp_path):
    save_model(
        tmp_path, *load_model(smoke / "model", torch.bfloat16), read_metadata(smoke / "model")
    )
    return tmp_path


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU computes in bfloat16")
def test_a_model_stored_in_bfloat16_is_read_as_that_with_float32s_results(stored_in_bfloat16):
    stored = Reasoner(stored_in_bfloat16)
    widened = stored.using("engine.dtype=float32")
    traces = [[r.generate("Sum A 6^7 B 9^6 mod 11").trace] for r in (stored, widened)]
    torch.testing.assert_close(*map(logprobs, traces), atol=1e-6, rtol=0)
    losses = [likelihood._loss(reasoner, traces[0]) for reasoner in (stored, widened)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)
    assert (stored.weights.dtype, widened.weights.dtype) == (torch.bfloat16, torch.float32)
    assert runs_natively(stored.weights)
    assert stored.using("threads.max_depth=0").weights is stored.weights


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU computes in bfloat16")
def test_nothing_is_rounded_and_pytorch_gets_no_bfloat16(smoke, stored_in_bfloat16, monkeypatch):
    rounded = Reasoner(smoke / "model", "engine.dtype=bfloat16")
    assert rounded.using("engine.dtype=auto").weights.dtype == torch.float32
    monkeypatch.setattr(library, "native", None)
    assert Reasoner(stored_in_bfloat16).weights.dtype == torch.float32
