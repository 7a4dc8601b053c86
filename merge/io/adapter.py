"""A LoRA adapter as PEFT saves it, folded into its base one tensor at a time."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from forkwise.errors import UserError
from forkwise.merge.io.checkpoint import Checkpoint, TensorEntry, read_entries
from forkwise.merge.io.roles import Role, read_architecture

CONFIG = "adapter_config.json"

# With any of these, the adapted model is not the plain base plus a product of two matrices.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("target_parameters", "alora_invocation_tokens", "arrow_config", "kasa_config"),
)
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # others rewrite the base
_PART = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.token_adapter)?\.(?:"
    r"lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?|(?P<rows>trainable_tokens_delta)"
    r"|(?:base_layer\.|modules_to_save\.)?(?P<whole>weight|bias))"
)


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    config: Mapping[str, Any]


def open_adapter(folder: Path, name: str) -> Adapter:
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / CONFIG} is not an adapter's config.") from error
    unusual = [key for key in _VARIANTS if config.get(key)]
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        unusual.append("init_lora_weights")
    if config.get("peft_type") != "LORA":
        unusual.append("peft_type")
    if unusual:
        raise UserError(
            f"{name} is not plain LoRA (see its {unusual[0]}). "
            "Fold it with PEFT's merge_and_unload, and merge the result."
        )
    return Adapter(name, folder, config)


def apply_adapter(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Return the checkpoint that `base` becomes with the adapter. Tensors are folded on reading."""
    architecture, entries = base.architecture, dict(base.entries)
    if (adapter.folder / "config.json").is_file():  # it replaces the base's in the result
        own = read_architecture(adapter.folder).configuration
        architecture = replace(architecture, configuration=own)
    changes = _changes(base, adapter)
    tied = architecture.tied
    if tied and "rows" in changes.get(tied[0], {}):  # PEFT gives a tied head the same rows
        changes |= dict.fromkeys(tied, changes[tied[0]])
    for key in [*changes, *(tied if changes.keys() & tied else ())]:
        before, parts = base.entry(key), changes.get(key, {})
        name = before.name if key in base.entries else key
        shape = parts.get("whole", before).shape
        load = partial(_fold, before, parts, adapter, name)
        entries[key] = replace(before, name=name, shape=shape, load=load)
        if before.role is Role.TOKENS and shape[0] != before.shape[0]:
            architecture = replace(architecture, token_rows=shape[0])
    if changes.keys() & tied:
        if torch.equal(entries[tied[0]].load(), entries[tied[1]].load()):
            entries = {key: entry for key, entry in entries.items() if key in base.entries}
        else:
            architecture = replace(architecture, tied=())
    return Checkpoint(adapter.name, (*base.folders, adapter.folder), architecture, entries)


def _changes(base: Checkpoint, adapter: Adapter) -> dict[str, dict[str, TensorEntry]]:
    """Map each tensor that the adapter changes to its parts: `A` and `B`, `rows`, or `whole`."""
    changes: dict[str, dict[str, TensorEntry]] = defaultdict(dict)
    for entry in read_entries(adapter.folder / "adapter_model.safetensors"):
        if ".original_module." in entry.name:  # the unused twin of a module that was saved whole
            continue
        match = _PART.fullmatch(entry.name)
        key = f"{match['module']}.{match['whole'] or 'weight'}" if match else ""
        if not (match and base.find(key := key.removeprefix(base.architecture.prefix))):
            raise UserError(f"{entry.name} in {adapter.name} fits no tensor of {base.name}.")
        changes[key][match["factor"] or ("rows" if match["rows"] else "whole")] = entry
    if not changes:
        raise UserError(f"{adapter.name} holds no tensors.")
    return dict(changes)


def _fold(
    before: TensorEntry, parts: Mapping[str, TensorEntry], adapter: Adapter, name: str
) -> Tensor:
    """Fold an adapter into one tensor in float32, since half precision often loses its update."""
    tensor = parts.get("whole", before).load().to(torch.float32, copy=True)
    module = name.removesuffix(".weight")
    try:
        if parts.keys() & {"A", "B"}:
            down, up = parts["A"].load().float(), parts["B"].load().float()
            transposed = before.role is Role.TRANSPOSED or "lora_embedding" in parts["A"].name
            scale = _scale(adapter.config, module, len(down))
            (tensor.T if transposed else tensor).addmm_(up, down, alpha=scale)
        if "rows" in parts:
            indices = _token_indices(adapter.config, parts["rows"].name)
            tensor[indices] = parts["rows"].load().float()
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError, re.error) as error:
        raise UserError(f"{adapter.name} does not fit {name}: {error!r}") from error
    return tensor


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    alphas = config.get("alpha_pattern") or {}
    matching = (v for pattern, v in alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha: float = next(matching, config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _token_indices(config: Mapping[str, Any], stored: str) -> list[int]:
    indices = config["trainable_token_indices"]
    if isinstance(indices, dict):
        (indices,) = (v for module, v in indices.items() if f"{module}.token_adapter" in stored)
    return list(indices)
