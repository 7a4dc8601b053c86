"""A vLLM engine in each rank's own process, which gives its GPU memory back between uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten

import torch
from torch import nn

from forkwise.engine.remote.decoder import Backend
from forkwise.engine.remote.vllm import MAX_SEQUENCES, InProcessBackend
from forkwise.errors import UserError
from forkwise.models.precision import compute_dtype, release_device
from forkwise.rl.engines.vllm_spec import VllmSpec, Weights

_PREFILL_TOKENS = 4096  # in one step; vLLM's default sets more memory aside for activations
# vLLM's finalizers destroy the process group, which is still needed for saving, and unmap memory
# that sleep has unmapped already. So an engine is never collected, and its process skips them.
_KEPT: list[object] = []


class ColocatedVllm:
    """Creating one is a collective, in a process group that already exists."""

    def __init__(self, spec: VllmSpec) -> None:
        from vllm import LLM
        from vllm.platforms import current_platform

        self._sleeps = current_platform.is_sleep_mode_available()
        sequences = min(spec.sequences, MAX_SEQUENCES)
        release_device()
        try:
            self._llm = LLM(
                str(spec.model.resolve()),
                distributed_executor_backend="external_launcher",
                dtype=compute_dtype(spec.engine),
                enforce_eager=not (spec.engine.compile and torch.cuda.is_available()),
                gpu_memory_utilization=spec.vllm.memory_share,
                enable_sleep_mode=self._sleeps,
                max_model_len=spec.context,
                max_num_seqs=sequences,
                max_num_batched_tokens=min(_PREFILL_TOKENS, sequences * spec.context),
                enable_prefix_caching=True,  # a thread's requests all begin with the one before
                scheduling_policy="priority",
                logprobs_mode="processed_logprobs",  # after the temperature and the bans
                generation_config="vllm",
                skip_tokenizer_init=True,
                use_tqdm_on_load=False,
            )
        except ValueError as error:
            raise UserError(f"vLLM cannot start: {shorten(str(error), 600)}") from error
        _KEPT.append(self._llm)
        self._backend = InProcessBackend(self._llm.llm_engine, logprobs=spec.logprobs)
        self._sleep()

    @contextmanager
    def serving(self, weights: Weights, *, changed: bool = True) -> Iterator[Backend]:
        self._wake("weights")  # they are lost in sleep, so they are loaded whether changed or not
        if callable(weights):
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights()})
        else:
            self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(weights)})
        self._llm.apply_model(_refresh_tied_head)
        self._wake("kv_cache")  # only now, since gathering weights takes memory too
        self._llm.reset_prefix_cache(reset_running_requests=True)
        yield self._backend
        self._sleep()

    def close(self) -> None:
        """Do nothing. The engine is asleep, and goes with its process."""

    def _wake(self, part: str) -> None:
        if self._sleeps:
            release_device()  # vLLM cannot use what torch's allocator has cached
            self._llm.wake_up(tags=[part])

    def _sleep(self) -> None:
        if self._sleeps:
            self._llm.sleep(level=2)


def _refresh_tied_head(model: nn.Module) -> None:
    """On a CPU, vLLM uses a packed copy of the LM head, which a reload skips if it is tied."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    for table in model.modules():
        if isinstance(table, VocabParallelEmbedding):
            table.quant_method.process_weights_after_loading(table)
