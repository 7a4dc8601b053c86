"""Rollouts on forkwise's own engine, which decodes on each rank's copy of the policy."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.local.decoder import LocalDecoder
from forkwise.models.precision import compute_dtype
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.spec import StageSpec


class LocalRollouts:
    """A decoder with CUDA graphs is kept for the whole stage, and so is its copy of the weights."""

    max_weight: float | None = None

    def __init__(
        self,
        model: InferenceModel,
        spec: StageSpec,
        vocabulary: ModelVocabulary,
        device: torch.device,
        new_decoder: Callable[..., Decoder],
    ) -> None:
        self._model, self._spec, self._device = model, spec, device
        self._vocabulary, self._new_decoder = vocabulary, new_decoder
        self._kept: tuple[nn.Module, Decoder] | None = None
        self._weights = ExitStack()

    @contextmanager
    def decoder(self) -> Iterator[Decoder]:
        temperature, engine = self._spec.stage.temperature, self._spec.engine
        dtype = compute_dtype(engine)
        if self._kept:
            model, decoder = self._kept
            for name, weight in self._model.weights(dtype):
                model.get_parameter(name).data.copy_(weight)  # where the graphs read it
            yield decoder
            return
        with ExitStack() as weights:
            model = weights.enter_context(self._model.filled(dtype, self._device))
            decoder = self._new_decoder(model, self._vocabulary, temperature, engine)
            if isinstance(decoder, LocalDecoder) and decoder.uses_graphs:
                self._kept, self._weights = (model, decoder), weights.pop_all()
            yield decoder

    def close(self) -> None:
        self._kept = None
        self._weights.close()
