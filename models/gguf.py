"""A model and its tokenizer as one GGUF file for llama.cpp, with matrices in the model's dtype."""

from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor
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
_TYPES = {
    torch.float32: gguf.GGMLQuantizationType.F32,
    torch.bfloat16: gguf.GGMLQuantizationType.BF16,
    torch.float16: gguf.GGMLQuantizationType.F16,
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
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = {
        str(names.get_name(name, (".weight", ".bias"))): parameter.detach()
        for name, parameter in model.named_parameters()
    }
    if config.rope_parameters["rope_type"] != "default":
        scaled = model.get_buffer("model.rotary_emb.inv_freq").cpu()
        factors = base ** (-torch.arange(0, head_dim, 2) / head_dim) / scaled
        tensors = {"rope_freqs.weight": factors, **tensors}
    for name, tensor in tensors.items():
        dtype = _stored_dtype(tensor)
        size = tensor.numel() * dtype.itemsize
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.void), size, _TYPES[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors.items():
        # For Llama alone, llama.cpp's RoPE pairs neighbouring dimensions, not the two halves.
        if architecture is gguf.MODEL_ARCH.LLAMA and ("attn_q." in name or "attn_k." in name):
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = tensor.to("cpu", _stored_dtype(tensor)).contiguous()
        writer.write_tensor_data(stored.view(torch.uint8).numpy())  # numpy has no bfloat16
    writer.close()


def _stored_dtype(tensor: Tensor) -> torch.dtype:
    """llama.cpp takes norms and biases in float32 alone."""
    return tensor.dtype if tensor.ndim > 1 else torch.float32
