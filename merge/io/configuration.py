"""The settings of a `config.json` that decide what a model computes from its weights.

Every setting counts unless it is known to be harmless. transformers has already filled in the
defaults and read the older formats; the spellings that it leaves apart are made equal here.
"""

import inspect
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from functools import cache
from importlib import import_module
from textwrap import shorten
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

Configuration = Mapping[str, Any]  # by dotted key, without the settings that are off

_HARMLESS = re.compile(
    # Bookkeeping, and how the model is run or what it returns.
    r"_.*|architectures|transformers_version|dtype|use_cache|cache_implementation|output_attentions"
    r"|output_hidden_states|output_router_logits|return_dict|(num_)?logits_to_keep"
    r"|chunk_size_feed_forward|pretraining_tp|id2label|label2id|problem_type|summary_.*"
    # Training alone reads these.
    r"|.*dropout.*|.*_pdrop|layerdrop|initializer_range|.*_loss_coef|gradient_checkpointing"
    # The tensors are compared by these, and rows are matched by token.
    r"|vocab_size|head_dim|tie_word_embeddings|.*_token_(ids?|index)"
    # They have gone into `sliding_window` and `layer_types`.
    r"|max_window_layers|sliding_window_pattern"
    # A limit on the input, except where `_rope` finds that it sets the frequencies.
    r"|max_position_embeddings"
)
# What transformers assumes where a setting is left out, without writing it into the config.
_IMPLIED = {
    "is_causal": True,
    "partial_rotary_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}
_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}
_SHARED_CODE = ("transformers.masking_utils", "transformers.cache_utils")


def read_configuration(model: PreTrainedModel) -> Configuration:
    code = {type(module).__module__ for module in model.modules()}.union(_SHARED_CODE)
    read = {key for name in code for key in _keys_read_by(name)}
    return dict(_flattened(_settings(model.config, read)))


def differences(first: Configuration, second: Configuration) -> list[str]:
    """Describe in a phrase each setting that has another value in `second`."""

    def shown(configuration: Configuration, key: str) -> str:
        return shorten(json.dumps(configuration.get(key, _IMPLIED.get(key.split(".")[-1]))), 80)

    return [
        f"{key} is {shown(first, key)} in one and {shown(second, key)} in the other"
        for key in sorted({*first, *second})
        if first.get(key) != second.get(key)
    ]


@cache
def _keys_read_by(module: str) -> set[str]:
    """Find the config keys that a module's code reads. Its config class may not declare all."""
    source = inspect.getsource(import_module(module))
    return set(re.findall(r'config(?:\.|, ")(\w+)', source))


def _settings(config: PreTrainedConfig, read: Collection[str]) -> dict[str, Any]:
    """Keep the settings that matter. A key that nothing declares or reads is some tool's note."""
    known = {"per_layer_config", *read, *(field.name for field in fields(config))}
    values = {
        key: _settings(getattr(config, key), read) if key in config.sub_configs else value
        for key, value in config.to_dict().items()
        if key in known and value is not None and not _HARMLESS.fullmatch(key)
    }
    layers = set(values.get("layer_types", ()))
    if layers == {"full_attention"} or (not layers and not values.get("sliding_window")):
        for unused in ("layer_types", "sliding_window", "use_sliding_window"):
            values.pop(unused, None)
    if rope := values.get("rope_parameters"):
        values["rope_parameters"] = _rope(rope, config)
    return values


def _rope(parameters: Mapping[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
    """Normalize the RoPE settings, which some models give for each kind of layer."""
    values = {
        key: _rope(value, config) if isinstance(value, Mapping) else value
        for key, value in parameters.items()
        if key != "type"  # the older name of `rope_type`, which transformers keeps beside it
    }
    kind = values.get("rope_type")
    if kind == "dynamic" or (kind in ("yarn", "longrope") and values.get("factor") is None):
        values["max_position_embeddings"] = config.max_position_embeddings
    return values


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None and value != _IMPLIED.get(key):
            yield f"{prefix}{key}", _SYNONYMS.get(value, value) if isinstance(value, str) else value
