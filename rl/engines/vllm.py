"""Rollouts on vLLM, colocated or a server, which gets the policy's weights before each step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from transformers import PreTrainedConfig
from trl import GRPOConfig

from forkwise.engine.decoder import Decoder
from forkwise.engine.remote.decoder import RemoteDecoder
from forkwise.models.precision import compute_dtype
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.engines.vllm_spec import VllmSpec, context_needed, sequences_needed
from forkwise.rl.rollouts import RolloutWorker


class VllmRollouts:
    max_weight: float | None = GRPOConfig.vllm_importance_sampling_clip_max

    def __init__(
        self, model: InferenceModel, worker: RolloutWorker, config: PreTrainedConfig
    ) -> None:
        from forkwise.rl.engines.vllm_start import start_vllm  # it imports the OpenAI client

        spec, stage, vocabulary = worker.spec, worker.stage, worker.vocabulary
        self._weights = partial(model.weights, compute_dtype(spec.engine))
        context = context_needed(spec.problems, spec.threads, config, vocabulary)
        self._new_decoder = partial(
            RemoteDecoder,
            context_length=context,
            never_sampled=vocabulary.never_sampled(config.get_text_config().vocab_size),
            temperature=stage.temperature,
        )
        episodes = stage.traces_per_step() // worker.world.size
        sequences = sequences_needed(episodes, spec.threads, spec.latency.workers)
        needs = VllmSpec(spec.vllm, spec.engine, spec.start, context, sequences, logprobs=True)
        self._engine = start_vllm(needs, worker.world, spec.out)

    @contextmanager
    def decoder(self) -> Iterator[Decoder]:
        with self._engine.serving(self._weights) as backend:
            yield self._new_decoder(backend)

    def close(self) -> None:
        self._engine.close()
