"""A model and its tokenizer as one GGUF file, in float32, for llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from forkwise.configs.errors import UserError
from forkwise.data.vocabulary import ModelVocabulary

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
# llama.cpp knows a way of splitting text by a name. Each is told by a piece of its description.
_SPLITTERS = {"{1,3}": "llama-bpe", "p{N}|": "qwen2", "Digits": "smollm", "ByteLevel": "gpt-2"}


def check_gguf(config: PreTrainedConfig) -> None:
    if (kind := config.model_type) not in _ARCHITECTURES:
        raise UserError(f"GGUF is written for {', '.join(_ARCHITECTURES)} models, not {kind}")
    rope = config.rope_parameters["rope_type"]
    if rope != "default" and (kind, rope) != ("llama", "llama3"):
        raise UserError(f"GGUF is not written for positions that are scaled by {rope}")
    if getattr(config, "sliding_window", None) or config.hidden_act != "silu":
        raise UserError(
            "GGUF is not written for a sliding window, or an activation other than SiLU"
        )


def write_gguf(model: PreTrainedModel, vocabulary: ModelVocabulary, path: Path) -> None:
    check_gguf(config := model.config)
    architecture = _ARCHITECTURES[config.model_type]
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    base = config.rope_parameters["rope_theta"]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_freq_base(base)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, vocabulary, config.vocab_size)
    if config.rope_parameters["rope_type"] != "default":
        scaled = model.get_buffer("model.rotary_emb.inv_freq").cpu()
        writer.add_tensor(
            "rope_freqs.weight", (base ** (-torch.arange(0, head, 2) / head) / scaled).numpy()
        )
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().cpu().float()
        # For Llama alone, llama.cpp rotates neighbours, and not halves.
        if architecture is gguf.MODEL_ARCH.LLAMA and ("q_proj" in name or "k_proj" in name):
            tensor = tensor.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(name, (".weight", ".bias"))), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, vocabulary: ModelVocabulary, rows: int) -> None:
    tokenizer: Any = vocabulary.tokenizer
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    spelled = {row: token for token, row in tokenizer.get_vocab().items()}
    tokens = [spelled.get(row, f"[unused {row}]") for row in range(rows)]
    kinds = [
        gguf.TokenType.NORMAL if row in spelled else gguf.TokenType.UNUSED for row in range(rows)
    ]
    for row, added in tokenizer.added_tokens_decoder.items():
        kinds[row] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    splitter = json.dumps(described["pre_tokenizer"])
    if "ByteLevel" in splitter:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(
            next(name for sign, name in _SPLITTERS.items() if sign in splitter)
        )
        writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    elif described["model"].get("byte_fallback"):  # SentencePiece, whose earlier tokens merge first
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(row) for row in range(rows)])
        for row in (tokenizer.convert_tokens_to_ids(f"<0x{byte:02X}>") for byte in range(256)):
            kinds[row] = gguf.TokenType.BYTE
    else:  # whole words, as a model from scratch has: this kind takes the longest that matches
        writer.add_tokenizer_model("rwkv")
        tokens = [
            repr(token.encode())[2:-1] if kind is gguf.TokenType.NORMAL else token
            for token, kind in zip(tokens, kinds, strict=True)
        ]
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_eos_token_id(vocabulary.end)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_add_bos_token(bool(vocabulary.text_start()))
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
