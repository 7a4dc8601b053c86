"""The sizes that a plan starts from: a device's, and a model's as its config gives them."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from forkwise.configs.deepspeed import split_axis
from forkwise.data.trace import Tag

FLOAT32 = 4  # bytes


@dataclass(frozen=True)
class Device:
    memory: int  # bytes
    dtype_bytes: int  # the size of the compute dtype
    cpu: bool = False


@dataclass(frozen=True)
class ModelSizes:
    shapes: dict[str, tuple[int, ...]]  # by parameter name; a tied parameter counts once
    embeddings: frozenset[str]  # the names of the input and output embeddings
    layers: int
    hidden: int
    mlp: int
    query_width: int  # summed over the heads, as is kv_width
    kv_width: int
    vocabulary: int
    head_norms: bool  # whether queries and keys are normalized, as in Qwen3

    def parameter_sizes(self, tensor: int) -> list[int]:
        """Count the elements of each parameter on one rank of a tensor group."""
        return [
            prod(shape) // (1 if split_axis(name) is None else tensor)
            for name, shape in self.shapes.items()
        ]

    def elements(self, tensor: int = 1) -> int:
        return sum(self.parameter_sizes(tensor))

    def kv_elements(self) -> int:
        """Count the elements that one token takes in the KV cache."""
        return 2 * self.layers * self.kv_width

    def matrices(self) -> list[tuple[int, ...]]:
        """List the shapes of the hidden matrices, which Muon and LoRA act on."""
        return [s for name, s in self.shapes.items() if len(s) == 2 and name not in self.embeddings]

    def matrix_elements(self) -> int:
        return sum(map(prod, self.matrices()))

    def adapter(self, rank: int) -> list[int]:
        """Count the elements of each LoRA parameter."""
        factors = [rank * side for shape in self.matrices() for side in reversed(shape)]
        tags = [len(Tag) * self.hidden] * len(self.embeddings)
        return [*tags[:1], *factors, *tags[1:]]


def sizes_of(config: Any) -> ModelSizes:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    text = config.get_text_config()
    heads = text.num_attention_heads
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // heads
    embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return ModelSizes(
        shapes={name: tuple(p.shape) for name, p in model.named_parameters()},
        embeddings=frozenset(name for name, p in model.named_parameters() if p in embeddings),
        layers=text.num_hidden_layers,
        hidden=text.hidden_size,
        mlp=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
        query_width=heads * head_dim,
        kv_width=(getattr(text, "num_key_value_heads", None) or heads) * head_dim,
        vocabulary=text.vocab_size,
        head_norms=any(".q_norm." in name for name, _ in model.named_parameters()),
    )
