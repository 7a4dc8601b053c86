"""What each rank does while a run samples on vLLM outside GRPO: answer its share of each job."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch.distributed as dist

from forkwise.configs.schema import InferenceConfig
from forkwise.engine.reasoner import Answer, Questions
from forkwise.engine.remote.decoder import Backend, RemoteDecoder
from forkwise.engine.scheduler import Scheduler
from forkwise.models.load import load_model_config, load_vocabulary
from forkwise.rl.distributed.world import World
from forkwise.rl.engines.vllm_spec import VllmSpec

_REPORT_SECONDS = 5.0  # each report makes the ranks wait for the slowest one's decoding step
_IDLE_TIMEOUT = timedelta(days=30)  # between jobs; a rank that dies is noticed by other means


@dataclass(frozen=True)
class SamplingJob:
    model: Path
    changed: bool  # whether its weights are others than the last job's
    inference: InferenceConfig
    questions: Questions
    at_once: int | None  # episodes on each rank


def serve_jobs(spec: VllmSpec, pipe: Connection) -> None:
    """Work on each job that rank 0 gets through its pipe, until it gets None.

    Rank 0 sends None whenever the ranks are idle, and otherwise lists of answers.
    """
    from forkwise.rl.engines.vllm_start import start_vllm

    world = World()
    group = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)  # NCCL would wait on the GPU
    engine = start_vllm(spec, world)
    while job := _next_share(pipe, world, group):
        with engine.serving(job.model, changed=job.changed) as backend:
            _report(_answers(job, backend, spec.context), pipe, world, group)
    engine.close()


def _next_share(pipe: Connection, world: World, group: Any) -> SamplingJob | None:
    shares: list[SamplingJob | None] = [None] * world.size
    dist.barrier(group)  # so that every engine has given its memory back
    if world.rank == 0:
        pipe.send(None)
        if job := pipe.recv():
            asked = [*job.questions.items()]
            shares = [
                replace(job, questions=dict(asked[n :: world.size])) for n in range(world.size)
            ]
    own: list[SamplingJob | None] = [None]
    dist.scatter_object_list(own, shares, group=group)
    return own[0]


def _answers(job: SamplingJob, backend: Backend, context: int) -> Iterator[list[Answer]]:
    """Yield the answers that each decoding step has ended, and keep none of them."""
    config, inference = load_model_config(job.model), job.inference
    vocabulary = load_vocabulary(job.model, config, inference.template)
    never_sampled = vocabulary.never_sampled(config.get_text_config().vocab_size)
    decoder, workers = RemoteDecoder(backend, context, never_sampled), inference.latency.workers
    scheduler = Scheduler(decoder, vocabulary, inference.threads, workers=workers, mask_limits=True)
    indices = {scheduler.prepare(*question): index for index, question in job.questions.items()}
    for ended in scheduler.steps(indices, job.at_once):
        yield [(indices.pop(episode), episode.trace(), episode.seconds) for episode in ended]


def _report(steps: Iterator[list[Answer]], pipe: Connection, world: World, group: Any) -> None:
    """Take steps, and send on all ranks' answers every few seconds, until no rank has any left."""
    working: list[Any] = [True] * world.size
    while any(working):
        answers, deadline = list[Answer](), time.monotonic() + _REPORT_SECONDS
        while (step := next(steps, None)) is not None:
            answers += step
            if time.monotonic() > deadline:
                break
        dist.all_gather_object(working, step is not None, group)
        gathered: list[Any] | None = None if world.rank else [None] * world.size
        dist.gather_object(answers, gathered, group=group)
        if gathered:
            pipe.send([answer for own in gathered for answer in own])
