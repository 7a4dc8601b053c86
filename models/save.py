"""Writing a model's weights as they are gathered, so that the whole model is never in memory."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain, groupby
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from forkwise.storage.shards import write_weights

Weights = Iterable[tuple[str, Tensor]]


def save_in_pieces(folder: Path, skeleton: PreTrainedModel, parameters: Weights) -> None:
    """Write what `save_pretrained` would, for float32 `parameters` and the rest of `skeleton`."""
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(_as_stored(skeleton, parameters), folder)
    config = deepcopy(skeleton.config)
    for part in (config, *(getattr(config, key) for key in config.sub_configs)):
        if part is not None:
            part.dtype = torch.float32
    config.architectures = [type(skeleton).__name__]
    config.save_pretrained(folder)
    skeleton.generation_config.save_pretrained(folder)


def _as_stored(skeleton: PreTrainedModel, parameters: Weights) -> Iterator[tuple[str, Tensor]]:
    """Add the buffers, and undo what transformers renamed or fused on loading, layer by layer."""
    state, tied = skeleton.state_dict(), skeleton.all_tied_weights_keys
    buffers = [(name, buffer) for name, buffer in skeleton.named_buffers() if name in state]
    for _, layer in groupby(chain(parameters, buffers), lambda entry: _layer_of(entry[0])):
        tensors = {tied.get(name, name): tensor.cpu() for name, tensor in layer}
        yield from revert_weight_conversion(skeleton, tensors).items()


def _layer_of(name: str) -> str:
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else name
