"""Running a transformers model one block at a time, with only that block's weights in memory.

Every pass is the model's own forward pass. The blocks before the current one just return what the
last of them returned earlier, and the pass ends as soon as the wanted tensor exists.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from forkwise.merge.activations.batches import Batch
from forkwise.models.attention.interface import run_tree, use_tree_attention
from forkwise.models.load import load_model_config

Watch = Callable[[str, Tensor, Batch], None]  # a linear layer's key, and its inputs [tokens, d_in]

REUSED_OUTPUTS = 2**26  # a stream keeps its block's linear outputs if they have no more entries


@dataclass
class Stream:
    """One model's weights on one side's tokens, and how far it has come."""

    batches: Sequence[Batch]
    tokens: Tensor  # sorted. Of the embedding, `weights` has only their rows
    weights: dict[str, Tensor]  # by key: those outside the blocks, and the current block's
    depth: int = 0  # the current block. After the last one comes the LM head
    states: dict[int, Any] = field(default_factory=dict)  # by batch: the last block's output
    outputs: dict[tuple[int, str], Tensor] = field(default_factory=dict)  # by batch and layer


class _Reached(Exception):
    """Ends a forward pass, and carries the tensor that it was run for."""


@dataclass(frozen=True)
class _Pass:
    stream: Stream
    index: int  # of the batch
    until: str | None
    watch: Watch | None


class LayerwiseModel:
    """A model with no weights of its own. Keys are those of a `Checkpoint`."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        with init_empty_weights(include_buffers=False):
            model = transformers.AutoModelForCausalLM.from_config(
                load_model_config(folder), dtype=torch.float32
            )
        use_tree_attention(model.eval())
        self._model, self._device, prefix = model, device, f"{model.base_model_prefix}."
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        keys = {module: path.removeprefix(prefix) for path, module in model.named_modules()}
        for module, path in keys.items():
            for name, _ in module.named_parameters(recurse=False):
                self._owners[f"{path}.{name}"] = module, name
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        lists = [
            module for module in model.get_decoder().modules() if type(module) is nn.ModuleList
        ]
        blocks = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()))
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self.embedding, self.head = f"{keys[embedding]}.weight", f"{keys[head]}.weight"
        self.blocks = [self._keys_in(keys[block]) for block in blocks]
        inner = {*self._keys_in(keys[blocks]), *self._keys_in(keys[head]), self.embedding}
        self.outer = [key for key in self._owners if key not in inner]
        self.norms = {k for k, (m, _) in self._owners.items() if "Norm" in type(m).__name__}

        for depth, block in enumerate(blocks):
            vars(block)["forward"] = partial(self._block, depth, block.forward)
        self._block_outputs = 0  # of one token, in the linear layers of the mean block
        for module in (*blocks.modules(), head):
            if isinstance(module, nn.Linear | transformers.Conv1D):
                key = f"{keys[module]}.weight"
                vars(module)["forward"] = partial(self._linear, key, module.forward)
                width = module.out_features if isinstance(module, nn.Linear) else module.nf
                self._block_outputs += (module is not head) * width // len(blocks)
        embedding.padding_idx = None
        embedding.register_forward_pre_hook(
            lambda _, args: torch.searchsorted(self._pass.stream.tokens, args[0])
        )

    def groups(self, stream: Stream) -> list[list[str]]:
        """List the current block's linear layers in order, with those of one input together."""
        if stream.depth == len(self.blocks):
            return [[self.head]]
        found: list[tuple[Tensor, list[str]]] = []

        def note(key: str, inputs: Tensor, batch: Batch) -> None:
            if not found or not inputs.is_set_to(found[-1][0]):
                found.append((inputs, []))
            found[-1][1].append(key)

        self._run(_Pass(stream, 0, None, note))
        # An expert sees only some of the tokens, and so has no moment over all of them.
        return [keys for inputs, keys in found if len(inputs) == len(stream.batches[0].weights)]

    def inputs(self, stream: Stream, index: int, key: str) -> Tensor:
        """Compute a linear layer's inputs on one batch. The layers before it must be final."""
        inputs: Tensor = self._run(_Pass(stream, index, key, None))
        return inputs

    def advance(self, stream: Stream, watch: Watch | None = None) -> None:
        """Run the current block on every batch, and let go of its weights."""
        for index in range(len(stream.batches)):
            output = self._run(_Pass(stream, index, None, watch))
            stream.states[index] = tree_map_only(Tensor, Tensor.cpu, output)
        stream.outputs.clear()
        for key in self.blocks[stream.depth] if stream.depth < len(self.blocks) else ():
            del stream.weights[key]
            self._assign(key, torch.empty(0, device="meta"))
        stream.depth += 1

    def _keys_in(self, path: str) -> list[str]:
        return [key for key in self._owners if key.startswith(f"{path}.")]

    def _assign(self, key: str, weight: Tensor) -> None:
        module, name = self._owners[key]
        setattr(module, name, nn.Parameter(weight, requires_grad=False))

    @torch.no_grad()
    def _run(self, this: _Pass) -> Any:
        self._pass, packed = this, this.stream.batches[this.index].packed
        for key, weight in this.stream.weights.items():
            self._assign(key, weight)
        with suppress(_Reached):
            run_tree(self._model, packed.ids, packed.positions, packed.attention, packed.sources)
        return vars(self).pop("_result")

    def _stop(self, result: Any) -> _Reached:
        self._result = result
        return _Reached()

    def _block(self, depth: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stream, index = self._pass.stream, self._pass.index
        if depth == stream.depth:
            raise self._stop(forward(*args, **kwargs))
        if depth < stream.depth - 1:
            return stream.states[index]
        # A copy, since a block may write into its input, which the next pass needs again.
        return tree_map_only(Tensor, lambda x: x.to(self._device, copy=True), stream.states[index])

    def _linear(self, key: str, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        this, stream, inputs = self._pass, self._pass.stream, x.flatten(0, -2)
        if this.watch:
            this.watch(key, inputs, stream.batches[this.index])
        if key in (this.until, self.head):
            raise self._stop(inputs)
        tokens = sum(len(batch.weights) for batch in stream.batches)
        if tokens * self._block_outputs > REUSED_OUTPUTS:
            return forward(x)
        if (this.index, key) not in stream.outputs:
            stream.outputs[this.index, key] = forward(x)
        return stream.outputs[this.index, key].clone()
