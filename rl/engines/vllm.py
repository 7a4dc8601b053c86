"""Rollouts on vLLM, colocated or a server, which gets the policy's weights before each step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

from trl import GRPOConfig

from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Decoder
from forkwise.engine.remote.decoder import RemoteDecoder
from forkwise.models.precision import compute_dtype
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.distributed.world import World
from forkwise.rl.engines.vllm_spec import VllmSpec, context_needed, sequences_needed
from forkwise.rl.spec import StageSpec


class VllmRollouts:
    max_weight: float | None = GRPOConfig.vllm_importance_sampling_clip_max

    def __init__(
        self, model: InferenceModel, spec: StageSpec, vocabulary: ModelVocabulary, world: World
    ) -> None:
        from forkwise.rl.engines.vllm_start import start_vllm  # it imports the OpenAI client

        stage, config = spec.stage, model.skeleton.config
        self._weights = partial(model.weights, compute_dtype(spec.engine))
        context = context_needed(
            chain(spec.problems, *spec.validation), spec.threads, config, vocabulary
        )
        self._new_decoder = partial(
            RemoteDecoder,
            context_length=context,
            never_sampled=vocabulary.never_sampled(config.get_text_config().vocab_size),
            temperature=stage.temperature,
        )
        episodes = stage.episodes_at_once(spec.eval, world.size)
        sequences = sequences_needed(episodes, spec.threads, spec.latency.workers)
        needs = VllmSpec(spec.vllm, spec.engine, spec.start, context, sequences, logprobs=True)
        self._engine = start_vllm(needs, world, spec.out)

    @contextmanager
    def decoder(self) -> Iterator[Decoder]:
        with self._engine.serving(self._weights) as backend:
            yield self._new_decoder(backend)

    def close(self) -> None:
        self._engine.close()
