"""Measuring the peak memory of a whole stage, from loading to saving, in a process of its own."""

import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from forkwise.bench.replay import ForcedDecoder, Script
from forkwise.bench.subject import Subject
from forkwise.bench.workload import forked, trace
from forkwise.configs.schema import Config, TaskConfig
from forkwise.console import quiet_libraries
from forkwise.data.problems import Problem
from forkwise.data.trace import Trace, length
from forkwise.models.cpu.malloc import keep_freed_memory, return_freed_memory
from forkwise.models.shapes import SHAPES
from forkwise.rl.distributed.rank import RankInfo
from forkwise.rl.distributed.zero import init_distributed, set_deepspeed_accelerator
from forkwise.rl.spec import StageSpec
from forkwise.rl.train import train_stage

_THREADS = 8
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
_WARM_UP_TOKENS = 200


@dataclass(frozen=True)
class Peak:
    """The most bytes that a process held. On a GPU, they are those of its tensors there."""

    total: int
    idle: int  # the part that Python and the libraries take with a negligible model


def stage_peak(shape: dict[str, Any], config: Config, tokens: int, *, tight: bool = False) -> Peak:
    """Train the config's only stage on a random model, with every trace `tokens` long.

    With `tight`, the allocator is set up as for a run that has little memory to spare.
    """
    with tempfile.TemporaryDirectory() as scratch:
        small, start = (_write_model(Path(scratch), s) for s in (SHAPES["tiny"], shape))
        # A process that is forked from the server starts its own count of the peak.
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            return pool.submit(_measure, small, start, config, tokens, tight).result()


def _write_model(scratch: Path, shape: dict[str, Any]) -> Path:
    """Save a random model. Rows beyond the small tokenizer's are masked, and cost the same."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    config = AutoConfig.for_model(**shape, max_position_embeddings=2**17, eos_token_id=0)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    _words().vocabulary.tokenizer.save_pretrained(folder)
    return folder


def _words() -> Subject:
    return Subject("tiny", Config().engine)


def _measure(small: Path, start: Path, config: Config, tokens: int, tight: bool) -> Peak:
    quiet_libraries()
    set_deepspeed_accelerator()
    (return_freed_memory if tight else keep_freed_memory)()
    if config.uses_deepspeed():  # which a process can set up for only one stage
        init_distributed(RankInfo(0, 1, 0, 1), torch.distributed.HashStore())
    elif not torch.cuda.is_available():
        _train(small, config, min(tokens, _WARM_UP_TOKENS))
    idle = _peak_bytes()
    _train(start, config, tokens)
    return Peak(_peak_bytes(), 0 if torch.cuda.is_available() else idle)


def _peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT


def _train(start: Path, config: Config, tokens: int) -> None:
    ((name, stage),) = config.stages.items()
    traces = [_trace(tokens, Random(seed)) for seed in range(stage.traces_per_step())]
    spec = StageSpec.of(
        replace(config, task=TaskConfig("forkwise.bench.step:Parity")),
        name,
        start,
        start / "trained",
        traces=traces,
        problems=[Problem("1", "")],
    )

    def decoder(*arguments: Any) -> ForcedDecoder:
        roots = islice(cycle(traces), stage.steps * len(traces))
        return ForcedDecoder(*arguments).follow(Script.of(each.root) for each in roots)

    def check(step: int, metrics: dict[str, float]) -> None:
        assert metrics.get("status/complete", 1) == 1, "a rollout was cut, and took less memory"

    train_stage(spec, check, decoder)


def _trace(tokens: int, rng: Random) -> Trace:
    """Make a tree of exactly this many tokens, of which its threads have about half."""
    words, threads = _words(), [tokens // (2 * _THREADS)] * _THREADS
    shortest = length(trace(words, "1", forked(words, rng, 1, threads, 1)).root)
    rest = tokens - shortest + 2
    return trace(words, "1", forked(words, rng, rest // 2, threads, rest - rest // 2))
