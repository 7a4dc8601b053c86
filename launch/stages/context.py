"""The config, inputs, folder and tracker that every step of the pipeline shares."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

from forkwise.configs.schema import Config, SftStage
from forkwise.data.problems import Problem
from forkwise.engine.reasoner import Reasoner
from forkwise.errors import Paused
from forkwise.launch.distributed.cluster import Cluster
from forkwise.launch.distributed.sampler import VllmReasoner, VllmSampler
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.tracking.tracker import Tracker
from forkwise.models.load import load_model_config, load_vocabulary
from forkwise.rl.engines.vllm_spec import context_needed
from forkwise.tasks.held_out import ProblemSet


@dataclass(frozen=True)
class RunContext:
    config: Config
    inputs: Inputs
    folder: RunFolder
    tracker: Tracker
    cluster: Cluster | None  # the other ranks, if a launcher started them

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_sampling()

    def stop_sampling(self) -> None:
        """End the processes that sample on vLLM, if any. They start again when they are needed."""
        if self.sampler:
            self.sampler.stop()

    @cached_property
    def sampler(self) -> VllmSampler | None:
        if self.config.vllm.mode == "none":
            return None
        spec_file = self.folder.output(self.folder.root / ".forkwise-sampler.pickle")
        model = load_model_config(initial := self.folder.initial_model)
        vocabulary = load_vocabulary(initial, model)
        context = context_needed(self._prompted(), self.config.threads, model, vocabulary)
        return VllmSampler(self.config, context, spec_file, self.cluster)

    def _prompted(self) -> Iterator[Problem]:
        """Yield every problem that the run may sample an answer to."""
        for name, stage in self.config.stages.items():
            if not isinstance(stage, SftStage) or stage.traces == "self":
                yield from self.inputs.train[name]
        for held_out in self.inputs.held_out.values():
            if isinstance(held_out, ProblemSet):
                yield from chain(held_out.test, held_out.validation)
        for benchmark in self.inputs.benchmarks.values():
            yield from benchmark.problems.test

    def model(self, name: str) -> Path:
        return self.folder.stage_model(name)

    def reasoner(self, model: Path) -> Reasoner:
        seed, engine = self.config.seed, self.config.engine
        if self.sampler:
            return VllmReasoner(model, self.sampler, seed=seed, engine=engine)
        return Reasoner(model, seed=seed, engine=engine)

    def begin(self) -> float:
        """Return the start time of a step of the pipeline, or raise `Paused` if asked to stop."""
        if self.folder.stop.exists():
            raise Paused
        return time.monotonic()

    def record(self, name: str, kind: str, began: float, **details: Any) -> None:
        """Add a finished stage to the summary, as not yet evaluated."""
        model = self.model(name).relative_to(self.folder.root).as_posix()
        seconds = round(time.monotonic() - began, 1)
        self.folder.record(name, kind=kind, model=model, eval=None, seconds=seconds, **details)
