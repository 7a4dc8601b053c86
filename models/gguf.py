"""A model and its tokenizer as one GGUF file, in float32, for llama.cpp."""

from pathlib import Path

import gguf
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError
from forkwise.models.gguf_tokenizer import GgufTokenizer, gguf_tokenizer

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


def check_gguf(config: PreTrainedConfig) -> None:
    """Refuse a model that llama.cpp would compute differently."""
    if (kind := config.model_type) not in _ARCHITECTURES:
        raise UserError(f"GGUF is written for {', '.join(_ARCHITECTURES)} models, not {kind}")
    rope = config.rope_parameters["rope_type"]
    if rope != "default" and (kind, rope) != ("llama", "llama3"):
        raise UserError(f"GGUF is not written for positions that are scaled by {rope}")
    if getattr(config, "sliding_window", None) or config.hidden_act != "silu":
        raise UserError(
            "GGUF is not written for a sliding window, or an activation other than SiLU"
        )
    if kind == "qwen3" and config.attention_bias:
        raise UserError("GGUF is not written for Qwen3 with attention_bias: llama.cpp has none")


def write_gguf(
    model: PreTrainedModel, vocabulary: ModelVocabulary, path: Path, *, ids_only: bool = False
) -> None:
    """Write a GGUF file. With `ids_only`, it is for prompts of token ids, so any tokenizer does."""
    check_gguf(config := model.config)
    tokenizer = GgufTokenizer(vocabulary, "rwkv", []) if ids_only else gguf_tokenizer(vocabulary)
    architecture = _ARCHITECTURES[config.model_type]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    base = config.rope_parameters["rope_theta"]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_freq_base(base)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    tokenizer.write(writer, config.vocab_size)
    if isinstance(template := vocabulary.tokenizer.chat_template, str):
        writer.add_chat_template(template)
    if config.rope_parameters["rope_type"] != "default":
        scaled = model.get_buffer("model.rotary_emb.inv_freq").cpu()
        factors = base ** (-torch.arange(0, head_dim, 2) / head_dim) / scaled
        writer.add_tensor("rope_freqs.weight", factors.numpy())
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach().cpu().float()
        # For Llama alone, llama.cpp's RoPE pairs neighbouring dimensions, not the two halves.
        if architecture is gguf.MODEL_ARCH.LLAMA and ("q_proj" in name or "k_proj" in name):
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(name, (".weight", ".bias"))), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
