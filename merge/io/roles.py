"""What each tensor of a checkpoint is for, read from the modules of its architecture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import torch
import transformers
from torch import nn

from forkwise.errors import UserError
from forkwise.merge.io.configuration import Configuration, read_configuration


class Role(Enum):
    LINEAR = auto()  # (d_out, d_in)
    TRANSPOSED = auto()  # (d_in, d_out), as GPT-2's Conv1D stores it
    TOKENS = auto()  # one row for each token: embeddings, head, head bias
    PLAIN = auto()  # any other parameter
    EXTRA = auto()  # not a known parameter, so a checkpoint may lack it


MATRICES = (Role.LINEAR, Role.TRANSPOSED)


@dataclass(frozen=True)
class Architecture:
    model_type: str
    prefix: str  # a checkpoint of the bare body, such as the Hub's gpt2, leaves this out
    roles: Mapping[str, Role]  # by name without the prefix
    tied: tuple[str, ...]  # names of the one tensor that is both embedding and head, if any
    token_rows: int
    head: str  # the name of its weight
    configuration: Configuration

    def role(self, key: str, shape: Sequence[int]) -> Role:
        if key in self.roles:
            return self.roles[key]
        # transformers renames or fuses some tensors as it loads them, such as the matrices of a
        # mixture of experts, so no module has their stored name.
        if len(shape) != 2 or not key.endswith(".weight"):
            return Role.EXTRA
        if "embed" in key or "lm_head" in key:
            return Role.TOKENS if shape[0] == self.token_rows else Role.PLAIN
        return Role.LINEAR


def read_architecture(folder: Path) -> Architecture:
    model = meta_model(folder)
    prefix = f"{model.base_model_prefix}."
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()

    roles: dict[str, Role] = {}
    table = embedding.get_parameter("weight")
    table_names: list[str] = []
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix=path, recurse=False):
            key = name.removeprefix(prefix)
            roles[key] = Role.TOKENS if module in (embedding, head) else _role(module, parameter)
            if parameter is table:
                table_names.append(key)
    tied = tuple(table_names) if len(table_names) > 1 else ()
    (head_path,) = (path for path, module in model.named_modules() if module is head)
    head_name = f"{head_path}.weight".removeprefix(prefix)
    model_type, configuration = model.config.model_type, read_configuration(model)
    return Architecture(model_type, prefix, roles, tied, len(table), head_name, configuration)


def _role(module: nn.Module, parameter: nn.Parameter) -> Role:
    if parameter.ndim == 2 and isinstance(module, nn.Linear):
        return Role.LINEAR
    if parameter.ndim == 2 and isinstance(module, transformers.Conv1D):
        return Role.TRANSPOSED
    return Role.PLAIN


def meta_model(folder: Path) -> "transformers.PreTrainedModel":
    """Build a folder's model on the meta device, with no memory behind its parameters."""
    path = folder / "config.json"
    if not path.is_file():
        raise UserError(f"{folder} has no config.json.")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model: transformers.PreTrainedModel = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=False, attn_implementation="eager"
            )
    except Exception as error:  # a bad config fails in many ways, with no common base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{path} does not describe a causal language model: {reason}") from error
    if getattr(config, "quantization_config", None):
        raise UserError(f"{folder} is quantized. Merge the checkpoints before quantizing.")
    return model
