"""The model that a stage trains, set up on this rank to be trained, sampled from and saved."""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.models.load import write_side_files
from forkwise.models.metadata import ModelMetadata
from forkwise.models.precision import best_device, compute_dtype
from forkwise.models.save import Weights, save_in_pieces
from forkwise.rl.checkpoint import has_tensors, latest_checkpoint
from forkwise.rl.checkpoint_tensors import check_finite, exact_weights, load_weights
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.placement import place, tile_mlps
from forkwise.rl.distributed.world import World
from forkwise.rl.engines.engine import RolloutEngine
from forkwise.rl.engines.local import LocalRollouts
from forkwise.rl.engines.vllm import VllmRollouts
from forkwise.rl.lora import add_lora
from forkwise.rl.muon import Muon
from forkwise.rl.spec import StageSpec


class Policy:
    """Adapts, restores and shards a model that has tree attention, in place."""

    def __init__(
        self,
        spec: StageSpec,
        model: PreTrainedModel,
        vocabulary: ModelVocabulary,
        metadata: ModelMetadata,
        new_decoder: Callable[..., Decoder] = LocalDecoder,
    ) -> None:
        self.spec, self.model, self.vocabulary = spec, model, vocabulary
        self.world = World(spec.sharding.tensor)
        self._metadata, self._new_decoder = metadata.trained_on(spec.tasks), new_decoder
        self._plain = InferenceModel(model, self.world, lora=bool(spec.lora.rank))
        if spec.lora.rank:
            torch.manual_seed(spec.seed)
            add_lora(model, spec.lora, list(vocabulary.tags))
        checkpoint = spec.checkpointing and latest_checkpoint(spec.checkpointing.checkpoints)
        if checkpoint and has_tensors(checkpoint):
            load_weights(checkpoint, model)
        self.steps_done = int(checkpoint.name) if checkpoint else 0
        muon = spec.stage.optimizer == "muon"
        self.optimizer: Any = Muon(model, spec.stage.learning_rate) if muon else None
        self.exact_weights = exact_weights(model)
        self.place(model)
        if spec.sharding.mlp_tiles > 1:
            tile_mlps(model, spec.sharding.mlp_tiles)

    def place(self, model: PreTrainedModel) -> PreTrainedModel:
        """Cast and shard a model as the policy is."""
        # Without DeepSpeed the parameters are the float32 masters themselves, under autocast.
        dtype = compute_dtype(self.spec.engine) if self.spec.uses_deepspeed else torch.float32
        place(model, self.spec.sharding, dtype)
        return model

    @cached_property
    def rollout_engine(self) -> RolloutEngine:
        """The engine that samples from the current weights. It starts when it is first used."""
        spec, vocabulary = self.spec, self.vocabulary
        if spec.vllm.mode == "none":
            return LocalRollouts(self._plain, spec, vocabulary, best_device(), self._new_decoder)
        return VllmRollouts(self._plain, spec, vocabulary, self.world)

    def close(self) -> None:
        """Free the rollout engine, if it has started."""
        if engine := vars(self).pop("rollout_engine", None):
            engine.close()

    def save(self, folder: Path | None) -> None:
        """Write a model folder with the unrounded weights. This is a collective.

        Only the first rank writes, and so needs a `folder`.
        """
        if self.world.rank == 0:
            assert folder
            save_in_pieces(folder, self._plain.skeleton, self._finite_weights())
            write_side_files(folder, self.vocabulary, self._metadata)
        else:
            deque(self._finite_weights(), maxlen=0)  # each is gathered from all ranks

    def _finite_weights(self) -> Weights:
        for name, weight in self._plain.masters():
            check_finite(f"stages.{self.spec.name}", [weight])
            yield name, weight
