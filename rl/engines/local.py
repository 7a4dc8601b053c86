"""Rollouts on forkwise's own engine, which decodes on each rank's copy of the policy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from forkwise.engine.decoder import Decoder
from forkwise.models.precision import compute_dtype
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.rollouts import RolloutWorker


class LocalRollouts:
    max_weight: float | None = None

    def __init__(
        self,
        model: InferenceModel,
        worker: RolloutWorker,
        device: torch.device,
        new_decoder: Callable[..., Decoder],
    ) -> None:
        self._model, self._worker, self._device = model, worker, device
        self._new_decoder = new_decoder

    @contextmanager
    def decoder(self) -> Iterator[Decoder]:
        worker, engine = self._worker, self._worker.spec.engine
        with self._model.filled(compute_dtype(engine), self._device) as model:
            yield self._new_decoder(model, worker.vocabulary, worker.stage.temperature, engine)

    def close(self) -> None:
        """Do nothing, since nothing outlives a step."""
