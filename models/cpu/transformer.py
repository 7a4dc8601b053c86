"""A Llama or Qwen model's whole forward pass as one call of the C library.

It reads the model's own matrices, in float32 or bfloat16, and computes in float32.
"""

import ctypes
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from forkwise.models.attention.interface import sliding_window
from forkwise.models.attention.tiles import TokenRange
from forkwise.models.cpu import kernels, library
from forkwise.models.cpu.linear import Linear

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with the length
_HARMLESS_HOOKS = {"make_inputs_require_grads"}  # which training by transformers leaves behind
_SCRATCH_ARRAYS = 8


def runs_natively(model: Any) -> bool:
    """Say whether `NativeTransformer` computes what this model does."""
    if type(model).__name__ not in (f"{family}ForCausalLM" for family in _FAMILIES):
        return False
    config, layers = model.config, model.model.layers
    matrices = [model.model.embed_tokens, model.lm_head]
    matrices += [linear for layer in layers for linear in _linears(layer)]
    return (
        type(model).__module__.startswith("transformers.models.")
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in _FIXED_ROPE
        and all(map(_is_plain, matrices))
        and not any(map(_is_altered, model.modules()))
        and (head_dim := layers[0].self_attn.head_dim) <= kernels.MAX_HEAD_DIM
        and 2 * len(model.model.rotary_emb.inv_freq) == head_dim
        and _instruction_set(model) is not None
    )


class NativeTransformer:
    """A view of the present weights of a model that `runs_natively`."""

    def __init__(self, model: Any) -> None:
        self._tensors: list[Tensor] = []  # all that the structures point to
        body, first = model.model, model.model.layers[0]
        self._layers = (library.Layer * len(body.layers))(*map(self._layer, body.layers))
        self._model = library.Model(
            embedding=self._matrix(body.embed_tokens),
            head=self._matrix(model.lm_head),
            layers=ctypes.addressof(self._layers),
            depth=len(self._layers),
            norm=self._vector(body.norm.weight),
            frequencies=self._vector(body.rotary_emb.inv_freq),
            rope_scale=body.rotary_emb.attention_scaling,
            epsilon=model.config.rms_norm_eps,
        )
        self._function = f"forward_{_instruction_set(model)}"
        self._widest = max(linear.in_features for linear in _linears(first))
        self._weights = sum(linear.weight.numel() for linear in _linears(first))
        attention = self._layers[0].attention
        self.cache_shape = len(self._layers), attention.kv_heads, 2 * attention.head_dim

    def logits(
        self,
        ids: Sequence[int],
        ranges: Sequence[TokenRange],
        caches: list[Tensor],
        wanted: list[int],
    ) -> Tensor:
        """Run the tokens of `ranges`, and return the logits [len(wanted), vocabulary] after some.

        Their keys and values go to their slots in `caches`, which has a tensor for each layer.
        """
        assert library.native
        if min(ids) < 0 or max(ids) >= self._model.embedding.outer:
            raise IndexError("a token id is not in the model's embedding")
        table = kernels.TokenTable(ranges)
        rows = len(ids) + kernels.PANEL_ROWS
        scratch = torch.empty(_SCRATCH_ARRAYS, rows * self._widest, dtype=torch.float32)
        logits = scratch.new_empty(len(wanted), self._model.head.outer)
        lists = {"caches": [cache.data_ptr() for cache in caches], "ids": ids, "wanted": wanted}
        arrays = {name: array("q", values) for name, values in lists.items()}
        call = library.ForwardCall(
            batch=table.batch(caches[0]),
            model=ctypes.addressof(self._model),
            wanted_count=len(wanted),
            logits=logits.data_ptr(),
            scratch=scratch.data_ptr(),
            scratch_size=scratch.shape[1],
            **{name: kernels.address(values) for name, values in arrays.items()},
        )
        library.native.run(self._function, call, len(ids) * self._weights)
        return logits

    def _layer(self, layer: Any) -> library.Layer:
        attention, config = layer.self_attn, layer.self_attn.config
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        return library.Layer(
            *map(self._matrix, _linears(layer)),
            *(self._vector(norm.weight) for norm in norms),
            attention=library.Attention(
                heads=config.num_attention_heads,
                kv_heads=config.num_key_value_heads,
                head_dim=attention.head_dim,
                window=sliding_window(attention) or 0,
                scale=attention.scaling,
            ),
        )

    def _matrix(self, module: Any) -> library.Matrix:
        self._tensors.append(module.weight.detach())
        described = kernels.matrix(module.weight)
        if getattr(module, "bias", None) is not None:
            described.bias = self._vector(module.bias)
        return described

    def _vector(self, values: Tensor) -> int:
        self._tensors.append(values.detach().float().contiguous())
        return self._tensors[-1].data_ptr()


def _linears(layer: Any) -> Iterator[Any]:
    """Yield a layer's matrices, in the order of the C structure."""
    yield from (getattr(layer.self_attn, f"{name}_proj") for name in "qkvo")
    yield from (getattr(layer.mlp, f"{name}_proj") for name in ("gate", "up", "down"))


def _is_plain(module: Any) -> bool:
    """Say whether a module is a bare matrix on the CPU, with no adapter or quantization."""
    return (
        type(module) in (nn.Linear, Linear, nn.Embedding)
        and module.weight.is_cpu
        and module.weight.dtype in (torch.float32, torch.bfloat16)
        and module.weight.is_contiguous()
    )


def _is_altered(module: nn.Module) -> bool:
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    names = {getattr(hook, "__name__", None) for hook in hooks}
    return bool(names - _HARMLESS_HOOKS) or "forward" in vars(module)


def _instruction_set(model: Any) -> str | None:
    layer = model.model.layers[0]
    sizes = layer.self_attn.head_dim, *(linear.in_features for linear in _linears(layer))
    return library.native.instruction_set(*sizes) if library.native else None
