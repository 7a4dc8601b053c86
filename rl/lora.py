"""LoRA on every hidden matrix, with the control tags' rows trained in full."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from forkwise.configs.schema import Lora

_ADAPTER = "default"


def add_lora(model: PreTrainedModel, lora: Lora, tags: Sequence[int]) -> None:
    """Add LoRA adapters in place. The model still computes what it did before."""
    inputs, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [inputs] if inputs.weight is head.weight else [inputs, head]
    rows = {name: list(tags) for name, module in model.named_modules() if module in tables}
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules="all-linear",
        trainable_token_indices=rows if tags else None,
    )
    inject_adapter_in_model(config, model, _ADAPTER)


def merged_lora_weight(
    model: nn.Module, name: str, gather: Callable[[nn.Parameter], Tensor]
) -> Tensor:
    """Return the parameter that had this name before LoRA, with its adapter's update added."""
    path, _, kind = name.rpartition(".")
    module: Any = model.get_submodule(path)
    if isinstance(module, TrainableTokensWrapper):
        tokens: Any = module.token_adapter
        table = gather(getattr(tokens.base_layer, kind))
        if kind != "weight":
            return table
        rows = torch.tensor(tokens.token_indices[_ADAPTER], device=table.device)
        return table.index_copy(0, rows, gather(tokens.trainable_tokens_delta[_ADAPTER]))
    if not isinstance(module, LoraLayer):
        return gather(getattr(module, kind))
    layer: Any = module
    base = gather(getattr(layer.base_layer, kind))
    if kind != "weight":
        return base
    update = gather(layer.lora_B[_ADAPTER].weight) @ gather(layer.lora_A[_ADAPTER].weight)
    return base.add(update.T if layer.fan_in_fan_out else update, alpha=layer.scaling[_ADAPTER])


@contextmanager
def lora_disabled(model: nn.Module) -> Iterator[None]:
    """Turn the adapters off, which gives the stage's first weights with no second copy."""
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    try:
        for layer in layers:
            layer.enable_adapters(False)
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
