"""Exports through llama.cpp's own server."""

import json
from urllib.request import Request, urlopen

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from forkwise import Reasoner, UserError
from forkwise.data.loaders.passages import read_passages
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.gguf import check_gguf, write_gguf
from forkwise.models.init import add_tag_tokens
from tests.commands import needs_llama, read_rows
from tests.engine.local.test_filters import warped
from tests.engine.server import test_serve
from tests.llama_server import serving
from tests.support import GROUPED, plain_model, vocabulary

EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1)


@needs_llama
def test_an_export_spawns_there_and_gives_the_local_answers(run, tmp_path, forkwise, monkeypatch):
    assert forkwise("export", run, "--gguf").code == 0
    (model := run / "export").joinpath("model.safetensors").unlink()  # the server has the weights
    local = read_rows(run / "stages/grpo-merged/rollouts.jsonl")
    assert any(row["widths"] for row in local)
    with serving(model / "model.gguf", *EXACT) as server:
        monkeypatch.setenv("KEY", server.key)
        remote = ["--server", server.url, "server.key_variable=KEY"]
        saved = tmp_path / "rollouts.jsonl"
        assert (
            forkwise("eval", model, "powers", "--limit", 16, "--rollouts", saved, *remote).code == 0
        )
        assert read_rows(saved) == local
        assert (
            forkwise("generate", model, local[0]["question"], *remote).out
            == local[0]["text"] + "\n"
        )
        alone = forkwise("generate", model, local[0]["question"], "threads.max_depth=0", *remote)
        assert "<spawn>" not in alone.out
        with test_serve.serving(model, f"server.url={server.url}", remote[-1]) as (client, _):
            chunks = test_serve.ask(client, local[1]["question"], stream=True)
            assert test_serve.streamed(chunks) == local[1]["text"]


@needs_llama
def test_top_p_cuts_the_distribution_after_the_temperature_there(tmp_path, monkeypatch):
    model, words = plain_model("llama"), vocabulary()
    model.config.save_pretrained(tmp_path)
    words.tokenizer.save_pretrained(tmp_path)
    write_gguf(model, words, tmp_path / "model.gguf")
    logits = model(torch.tensor([words.prompt("q")])).logits[0, -1].detach()
    logits[words.never_sampled(len(logits))] = -torch.inf
    with serving(tmp_path / "model.gguf", *EXACT) as server:
        monkeypatch.setenv("KEY", server.key)
        settings = f"server.url={server.url}", "server.key_variable=KEY", "threads.max_tokens=1"
        reasoner = Reasoner(tmp_path, *settings)
        for temperature, top_k, top_p in [(0.5, 0, 0.7), (2.0, 6, 0.6)]:
            sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
            responses = reasoner.generate_batch(["q"] * 100, **sampling)
            drawn = {response.trace.root.parts[0].ids[0] for response in responses}
            assert drawn == {*warped(logits, temperature, top_k, top_p).nonzero()[:, 0].tolist()}


LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@needs_llama
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", GROUPED),
        ("qwen3", {"use_sliding_window": False}),
    ],
    ids=["tied", "llama3", "mistral", "qwen2", "qwen3"],
)
def test_each_family_has_the_probabilities_of_transformers(tmp_path, family, changes):
    model, prompt = plain_model(family, **changes), list(range(20, 60))
    write_gguf(model, vocabulary(), tmp_path / "model.gguf")
    with serving(tmp_path / "model.gguf", *EXACT) as server:
        reply = server.complete(prompt=prompt, n_predict=1, n_probs=10, temperature=0)
    theirs = {t["id"]: t["logprob"] for t in reply["completion_probabilities"][0]["top_logprobs"]}
    ours = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).tolist()
    assert theirs == pytest.approx({token: ours[token] for token in theirs}, abs=1e-3)


@needs_llama
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_has_those_probabilities_within_its_rounding(tmp_path, dtype):
    model, prompt = plain_model("llama", attention_bias=True), list(range(20, 60))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    write_gguf(model, vocabulary(), tmp_path / "model.gguf")
    with serving(tmp_path / "model.gguf", *EXACT) as server:
        reply = server.complete(prompt=prompt, n_predict=1, n_probs=10, temperature=0)
    theirs = {t["id"]: t["logprob"] for t in reply["completion_probabilities"][0]["top_logprobs"]}
    ours = model.float()(torch.tensor([prompt])).logits[0, -1].log_softmax(0).tolist()
    assert theirs == pytest.approx({token: ours[token] for token in theirs}, abs=0.05)


@needs_llama
def test_a_byte_level_tokenizer_splits_text_alike_there(tmp_path):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["</s>"], initial_alphabet=alphabet
    )
    backend.train_from_iterator(read_passages("prose"), trainer)
    add_tag_tokens(tokenizer := PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))
    model, text = plain_model("llama", vocab_size=420), "The café's 12 tables.\n<spawn><task> then"
    write_gguf(model, ModelVocabulary(tokenizer), tmp_path / "model.gguf")
    with serving(tmp_path / "model.gguf") as server:
        body, key = (
            json.dumps({"content": text}).encode(),
            {"Authorization": f"Bearer {server.key}"},
        )
        with urlopen(Request(server.url.replace("v1", "tokenize"), body, key)) as reply:
            assert json.load(reply)["tokens"] == tokenizer.encode(text)


@pytest.mark.parametrize(("family", "cause"), [("gpt2", "not gpt2"), ("mistral", "sliding window")])
def test_other_models_are_refused(family, cause):
    with pytest.raises(UserError, match=cause):
        check_gguf(plain_model(family).config)


def test_a_cache_join_is_refused_on_a_server(smoke):
    settings = "server.url=http://127.0.0.1:1", "server.model=any", "threads.join=cache"
    with pytest.raises(UserError, match="a server cannot"):
        Reasoner(smoke / "model", *settings).generate("q")
