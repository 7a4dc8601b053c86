"""A model's sizes, from its config alone."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from forkwise.configs.deepspeed import split_axis
from forkwise.data.trace import Tag


@dataclass(frozen=True)
class Sizes:
    shapes: dict[str, tuple[int, ...]]  # of each parameter; a tied one counts once
    tables: frozenset[str]  # of tokens
    layers: int
    hidden: int
    mlp: int
    queries: int  # the width of all heads together
    keys: int
    vocabulary: int

    def parts(self, tensor: int) -> list[int]:
        """The elements of each parameter, on one rank of a tensor group."""
        return [
            prod(shape) // (1 if split_axis(name) is None else tensor)
            for name, shape in self.shapes.items()
        ]

    def elements(self, tensor: int = 1) -> int:
        return sum(self.parts(tensor))

    def matrices(self) -> list[tuple[int, ...]]:
        """The hidden ones, which Muon and LoRA act on."""
        return [s for name, s in self.shapes.items() if len(s) == 2 and name not in self.tables]

    def adapter(self, rank: int) -> list[int]:
        """The elements of each of LoRA's parameters."""
        factors = [rank * side for shape in self.matrices() for side in reversed(shape)]
        tags = [len(Tag) * self.hidden] * len(self.tables)
        return [*tags[:1], *factors, *tags[1:]]


def sizes_of(config: Any) -> Sizes:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    text = config.get_text_config()
    heads = text.num_attention_heads
    head = getattr(text, "head_dim", None) or text.hidden_size // heads
    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return Sizes(
        shapes={name: tuple(p.shape) for name, p in model.named_parameters()},
        tables=frozenset(name for name, p in model.named_parameters() if p in tables),
        layers=text.num_hidden_layers,
        hidden=text.hidden_size,
        mlp=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
        queries=heads * head,
        keys=(getattr(text, "num_key_value_heads", None) or heads) * head,
        vocabulary=text.vocab_size,
    )
