"""Estimating a run's hours on H100s, from its arithmetic and the bytes that decoding reads."""

from math import ceil

from forkwise.configs.schema import Config, GrpoStage, SftStage, Stage
from forkwise.launch.planner.activations import has_kl
from forkwise.launch.planner.memory import sampling_cache_bytes
from forkwise.launch.planner.merge import merge_tokens
from forkwise.launch.planner.sizes import Device, ModelSizes

_FLOPS, _BANDWIDTH = 989e12, 3.35e12  # of an H100 SXM in bfloat16, a second
_FLOAT32_FLOPS = 67e12
_MERGE_PASSES = 7  # the arithmetic of a fit by activations, in forward passes over one side
_EFFICIENCY = 0.25  # with which these formulas give about the throughput that NeMo RL reports
_MEAN_SHARE = 0.5  # of `threads.max_tokens`, in a trace


def basis(config: Config) -> str:
    """Say what the estimate rests on, in a sentence for the user."""
    return (
        f"The hours are computed, not measured. They assume traces of {_mean_tokens(config):,} "
        f"tokens in one thread (half of threads.max_tokens), and H100s in bfloat16 at "
        f"{_EFFICIENCY:.0%} of their peak arithmetic and memory bandwidth, as published GRPO runs "
        "reach. Loading, checkpoints, `gcwm`, benchmarks, a teacher and rewards are left out."
    )


def stage_hours(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> float:
    """Estimate the hours that a stage takes to sample, to train, to merge and to be evaluated."""
    ranks = config.launch.ranks
    samplers = 1 if config.vllm.mode == "none" else ranks  # outside GRPO
    step = _training_seconds(config, stage, sizes)
    tested = config.eval.problems * config.eval.samples * len(config.all_tasks())
    once = _decoding_seconds(config, tested / samplers, sizes, device)
    if stage.eval_every:  # before the first step too
        tasks = [config.tasks[label] for label in stage.tasks] or [config.task]
        answers = config.eval.samples * sum(map(config.validation_problems, tasks))
        times = 1 + ceil(stage.steps / stage.eval_every)
        once += times * _decoding_seconds(config, answers / ranks, sizes, device)
    if config.merge.method == "gcwm-activations":
        once += _merge_seconds(config, stage, samplers, sizes, device)
    if isinstance(stage, GrpoStage):
        step += _decoding_seconds(config, stage.traces_per_step() / ranks, sizes, device)
    elif isinstance(stage, SftStage) and stage.traces == "self":
        answers = stage.prompts * (stage.samples + 1)  # and one with no forks
        once += _decoding_seconds(config, answers / samplers, sizes, device)
    return (stage.steps * step + once) / _EFFICIENCY / 3600


def _merge_seconds(
    config: Config, stage: Stage, samplers: int, sizes: ModelSizes, device: Device
) -> float:
    """Time a merge's fit on one device, and its check of two models."""
    fit = _MERGE_PASSES * merge_tokens(config, sizes) * 2 * sizes.matrix_elements()
    checked = config.merge.check.problems * max(len(stage.tasks), 1)
    return fit / _FLOAT32_FLOPS + 2 * _decoding_seconds(config, checked / samplers, sizes, device)


def _mean_tokens(config: Config) -> int:
    return ceil(_MEAN_SHARE * config.threads.max_tokens)


def _forward_flops(tokens: int, sizes: ModelSizes) -> float:
    """Count one trace's forward pass, in which a token attends to half of the others."""
    weights = sizes.matrix_elements() + sizes.vocabulary * sizes.hidden
    return tokens * (2 * weights + 2 * sizes.layers * sizes.query_width * tokens)


def _training_seconds(config: Config, stage: Stage, sizes: ModelSizes) -> float:
    backward = 1 if config.lora.rank else 2
    passes: float = 1 + backward + config.sharding.recompute + has_kl(stage)
    if isinstance(stage, GrpoStage):  # all minibatches but the first are also scored beforehand
        passes = (passes * stage.updates + stage.minibatches - 1) / stage.minibatches
    traces = stage.traces_per_step() / config.launch.ranks
    return traces * passes * _forward_flops(_mean_tokens(config), sizes) / _FLOPS


def _decoding_seconds(config: Config, answers: float, sizes: ModelSizes, device: Device) -> float:
    """Time one device's answers. Each step reads the weights and every live answer's cache."""
    tokens, count = _mean_tokens(config), ceil(answers)
    cached = tokens * sizes.kv_elements() * device.dtype_bytes
    at_once = max(sampling_cache_bytes(config, count, sizes, device) // cached, 1)
    weights = ceil(count / at_once) * device.dtype_bytes * sizes.elements()
    reading = tokens * (weights + count * cached / 2) / _BANDWIDTH
    return max(reading, count * _forward_flops(tokens, sizes) / _FLOPS)
