"""Rollouts on the vLLM that TRL has started or connected to, and keeps in step with the weights."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from transformers import PreTrainedConfig
from trl.generation.vllm_client import VLLMClient

from forkwise.data.trace import Ids, Span
from forkwise.engine.decoder import Decoder, Request
from forkwise.engine.remote.decoder import LOWEST_BIAS, Backend, RemoteDecoder, StreamUpdate
from forkwise.errors import UserError
from forkwise.models.context import context_length
from forkwise.models.precision import compute_dtype
from forkwise.rl.distributed.gather import InferenceModel
from forkwise.rl.rollouts import RolloutWorker
from forkwise.rl.spec import StageSpec
from forkwise.rl.trl_patches import RolloutTrainer

_CONNECTIONS = 64  # of one rank, and of TRL's pool


def trl_arguments(spec: StageSpec, config: PreTrainedConfig) -> dict[str, Any]:
    if (vllm := spec.vllm).mode == "none":
        return {}
    return {
        "use_vllm": True,
        "vllm_mode": vllm.mode,
        "vllm_server_base_url": vllm.url,
        "vllm_gpu_memory_utilization": vllm.memory_share,
        "vllm_enable_sleep_mode": vllm.mode == "colocate",
        "vllm_max_model_length": context_length(config),
    }


class VllmRollouts:
    def __init__(
        self,
        trainer: RolloutTrainer,
        model: InferenceModel,
        worker: RolloutWorker,
        config: PreTrainedConfig,
    ) -> None:
        self._trainer, self._model, self._worker = trainer, model, worker
        self._context_length = context_length(config)
        self.max_weight: float | None = trainer.vllm_importance_sampling_clip_max
        never_sampled = worker.vocabulary.never_sampled(config.get_text_config().vocab_size)
        self._sampler = VllmSampler(trainer.vllm_generation, never_sampled)

    @contextmanager
    def decoder(self) -> Iterator[Decoder]:
        dtype = compute_dtype(self._worker.spec.engine)
        self._trainer.sync_vllm(partial(self._model.weights, dtype))
        self._worker.world.wait()  # for the first rank to have sent them
        with self._sampler.backend() as backend:
            yield RemoteDecoder(backend, self._context_length)

    def close(self) -> None:
        """Do nothing, since TRL owns vLLM."""


class VllmSampler:
    """Makes a `Backend` of TRL's `VLLMGeneration`, whether vLLM is colocated or a server."""

    def __init__(self, generation: Any, never_sampled: list[int]) -> None:
        self._generation = generation
        self._never_sampled = never_sampled
        # TRL connects only the first rank, and would send every rank's requests in one batch.
        served = generation.mode == "server"
        self._client = VLLMClient(base_url=generation.server_base_url) if served else None

    @contextmanager
    def backend(self) -> Iterator[Backend]:
        """Provide the backend for one step. Enter this after TRL has sent the weights."""
        if self._client:
            with ThreadPoolExecutor(_CONNECTIONS) as pool:
                yield _ServerBackend(self, self._client, pool)
            return
        llm = self._generation.llm
        torch.cuda.empty_cache()
        llm.wake_up(tags=["kv_cache"])
        yield _ColocatedBackend(self, llm.llm_engine)
        llm.sleep(level=2)

    def parameters(self, request: Request) -> dict[str, Any]:
        return {
            "temperature": self._generation.temperature,
            "max_tokens": request.max_tokens,
            "stop_token_ids": sorted(request.stops),
            "ignore_eos": True,  # the stop tokens include every end token
            "logit_bias": dict.fromkeys([*self._never_sampled, *request.banned], LOWEST_BIAS),
            "seed": request.seed,
            "logprobs": 0,  # of the sampled token alone
        }


class _ColocatedBackend:
    def __init__(self, sampler: VllmSampler, engine: Any) -> None:
        self._sampler, self._engine = sampler, engine

    def start(self, key: int, context: Ids, request: Request) -> None:
        settings = self._sampler.parameters(request)
        parameters = import_module("vllm").SamplingParams(**settings, detokenize=False)
        self._engine.add_request(str(key), {"prompt_token_ids": list(context)}, parameters)

    def cancel(self, key: int) -> None:
        """Do nothing: an episode waits for all its requests, so none is ever under way here."""

    def poll(self) -> Iterator[StreamUpdate]:
        for output in self._engine.step():
            if output.finished:
                ids, rows = output.outputs[0].token_ids, output.outputs[0].logprobs
                logprobs = (row[token].logprob for token, row in zip(ids, rows, strict=True))
                span = Span(tuple(ids), sampled=True, logprobs=tuple(logprobs))
                yield StreamUpdate(int(output.request_id), span, done=True)


class _ServerBackend:
    def __init__(self, sampler: VllmSampler, client: VLLMClient, pool: ThreadPoolExecutor) -> None:
        self._sampler, self._client, self._pool = sampler, client, pool
        self._keys: dict[Future[Any], int] = {}

    def start(self, key: int, context: Ids, request: Request) -> None:
        prompts, settings = [list(context)], self._sampler.parameters(request)
        reply = self._pool.submit(self._client.generate, prompts, generation_kwargs=settings)
        self._keys[reply] = key

    def cancel(self, key: int) -> None:
        """Do nothing: an episode waits for all its requests, so none is ever under way here."""

    def poll(self) -> Iterator[StreamUpdate]:
        for future in wait(self._keys, return_when=FIRST_COMPLETED).done:
            if error := future.exception():  # TRL's client raises a plain Exception
                self._pool.shutdown(wait=False, cancel_futures=True)
                raise UserError(f"vllm.url: {error}") from error
            (ids,), (rows,) = (future.result()[key] for key in ("completion_ids", "logprobs"))
            span = Span(tuple(ids), sampled=True, logprobs=tuple(row[0] for row in rows))
            yield StreamUpdate(self._keys.pop(future), span, done=True)
