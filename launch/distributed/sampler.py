"""Sampling a run's models on vLLM, on all ranks, for evaluation, step search and self-training."""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from forkwise.configs.schema import Config, InferenceConfig
from forkwise.engine.reasoner import Answer, Questions, Reasoner, Watch
from forkwise.launch.distributed.cluster import Cluster
from forkwise.launch.distributed.sampling import SamplingJob
from forkwise.launch.distributed.supervisor import Ranks, start_ranks
from forkwise.models.load import load_model_config, load_vocabulary
from forkwise.models.precision import release_device
from forkwise.rl.engines.vllm_spec import VllmSpec, sequences_needed
from forkwise.storage.ownership import Output

_MEMORY_SHARE = 0.8  # of each GPU, which holds no trainer meanwhile


class VllmSampler:
    """The ranks' processes. They start with the first job, and wait for more until `stop`."""

    def __init__(
        self, config: Config, context: int, spec_file: Output, cluster: Cluster | None
    ) -> None:
        self.context = context
        self._config, self._spec_file, self._cluster = config, spec_file, cluster
        self._stack = ExitStack()
        self._idle: Ranks | None = None  # while they are running, and have no job
        self._loaded: object = None

    def answer(
        self,
        model: Path,
        version: object,
        inference: InferenceConfig,
        questions: Questions,
        at_once: int | None,
    ) -> Iterator[Answer]:
        """Yield answers as they end. `version` tells apart the weights that a folder has held."""
        release_device()
        ranks, self._idle = self._idle or self._start(model), None
        job = SamplingJob(
            model.resolve(), version is not self._loaded, inference, questions, at_once
        )
        ranks.processes[0].send(job)
        self._loaded = version
        yield from _until_idle(ranks)
        self._idle = ranks

    def stop(self) -> None:
        """Have idle ranks exit, and kill any that were interrupted in a job."""
        ranks, self._idle, self._loaded = self._idle, None, None
        with self._stack:
            if ranks:
                ranks.processes[0].send(None)
                list(ranks.messages())

    def _start(self, model: Path) -> Ranks:
        self.stop()
        config = self._config
        settings = replace(config.vllm, memory_share=max(config.vllm.memory_share, _MEMORY_SHARE))
        sequences = sequences_needed(config.eval.batch_size, config.threads, config.latency.workers)
        spec = VllmSpec(
            settings, config.engine, model.resolve(), self.context, sequences, logprobs=False
        )
        try:
            with self._spec_file.file() as draft:
                draft.write_bytes(pickle.dumps(spec))
            started = start_ranks(self._spec_file.path, config.launch.ranks, self._cluster)
            list(_until_idle(ranks := self._stack.enter_context(started)))
        finally:
            self._spec_file.remove()
        return ranks


def _until_idle(ranks: Ranks) -> Iterator[Answer]:
    return chain.from_iterable(takewhile(lambda message: message is not None, ranks.messages()))


class VllmReasoner(Reasoner):
    """A reasoner whose answers come from a `VllmSampler`. It reads its weights only for a loss."""

    def __init__(self, model: Path, sampler: VllmSampler, **settings: Any) -> None:
        self._sampler, self._version = sampler, object()
        super().__init__(model, **settings)

    @cached_property
    def weights(self) -> PreTrainedModel | None:  # type: ignore[override]
        return self._load_weights()

    def _load(self) -> None:
        vars(self).pop("weights", None)
        self.config = load_model_config(self.name)
        self.vocabulary = load_vocabulary(self.name, self.config, self.inference.template)

    def _answer(
        self, questions: Questions, batch_size: int | None, watch: Watch | None
    ) -> Iterator[Answer]:
        vars(self).pop("weights", None)  # vLLM needs the first rank's GPU too
        model = Path(self.name)
        return self._sampler.answer(model, self._version, self.inference, questions, batch_size)
