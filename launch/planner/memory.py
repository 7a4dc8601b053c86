"""Estimating a stage's memory and traffic on each device. `docs/scaling.md` has the formulas."""

from dataclasses import dataclass
from itertools import accumulate
from math import ceil, prod

from forkwise.configs.deepspeed import BUCKET
from forkwise.configs.schema import Config, GrpoStage, Stage
from forkwise.launch.planner.sizes import ModelSizes

_FLOAT32 = 4  # bytes: weights, gradients and Adam's moments are all in float32
_MAX_LIVE = 10**9  # gathered elements that ZeRO-3 keeps, by DeepSpeed's default
_LOGIT_COPIES = {"sft": 4, "grpo": 6}  # how many a loss and its backward pass hold at once
_ALL_REDUCES = (2, 5)  # per layer: forward for each row split, backward for each column split


@dataclass(frozen=True)
class Device:
    memory: int  # bytes
    dtype_bytes: int  # the size of the compute dtype


@dataclass(frozen=True)
class MemoryPlan:
    per_device_bytes: dict[str, int]
    offloaded_bytes: int  # what one rank keeps in the host's memory
    communicated_bytes: int  # what one device sends in a step


def plan_stage(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> MemoryPlan:
    """Estimate a stage's needs. Training, rollouts and evaluation alternate: the largest counts."""
    state, offloaded = _state(config, stage, sizes)
    training = _training(config, stage, sizes, device)
    evaluation = {
        "rollout_weights": device.dtype_bytes * sizes.elements(),
        "rollout_cache": config.engine.cache_tokens * _kv_bytes_per_token(sizes, device),
    }
    rollouts = dict.fromkeys(evaluation, 0)
    if isinstance(stage, GrpoStage) and config.vllm.mode == "none":
        sharded = config.sharding.zero == 3 or config.sharding.tensor > 1
        copied = sharded or config.lora.rank or device.dtype_bytes != _FLOAT32
        rollouts = evaluation | ({} if copied else {"rollout_weights": 0})
    elif isinstance(stage, GrpoStage) and config.vllm.mode == "colocate":
        rest = int(config.vllm.memory_share * device.memory) - evaluation["rollout_weights"]
        rollouts = evaluation | {"rollout_cache": max(rest, 0)}
    busiest = sum(state.values()) + max(sum(training.values()), sum(rollouts.values()))
    total = max(busiest, sum(evaluation.values()))
    communicated = round(_communicated(config, stage, sizes, device))
    return MemoryPlan({**state, **training, **rollouts, "total": total}, offloaded, communicated)


def _kv_bytes_per_token(sizes: ModelSizes, device: Device) -> int:
    return 2 * sizes.layers * sizes.kv_width * device.dtype_bytes


def _data_ranks(config: Config) -> int:
    return config.launch.ranks // config.sharding.tensor


def _weight_bytes(config: Config, sizes: ModelSizes) -> tuple[int, int]:
    """Count the bytes of all weights and of trainable ones on a tensor rank, before ZeRO."""
    weights = _FLOAT32 * sizes.elements(config.sharding.tensor)
    adapter = _FLOAT32 * sum(sizes.adapter(config.lora.rank)) if config.lora.rank else 0
    return weights + adapter, adapter or weights


def _zero2_gradients(config: Config, sizes: ModelSizes) -> int:
    """Count the fullest rank's bytes. It keeps the whole gradient of each parameter it touches."""
    rank = config.lora.rank
    parts = sizes.adapter(rank) if rank else sizes.parameter_sizes(config.sharding.tensor)
    share, per_rank = ceil(sum(parts) / _data_ranks(config)), [0] * _data_ranks(config)
    for size, end in zip(parts, accumulate(parts), strict=True):
        for index in range((end - size) // share, (end - 1) // share + 1):
            per_rank[index] += size
    return _FLOAT32 * max(per_rank)


def _has_kl(stage: Stage) -> bool:
    return isinstance(stage, GrpoStage) and stage.kl > 0


def _state(config: Config, stage: Stage, sizes: ModelSizes) -> tuple[dict[str, int], int]:
    """Count the persistent bytes on a device by kind, and those offloaded to the host."""
    sharding, (weights, trainable) = config.sharding, _weight_bytes(config, sizes)

    def shard(level: int, size: int) -> int:
        return size // _data_ranks(config) if sharding.zero >= level else size

    one_moment = _FLOAT32 * sizes.matrix_elements() if stage.optimizer == "muon" else 0
    state = {
        "parameters": shard(3, weights),
        "gradients": _zero2_gradients(config, sizes) if sharding.zero == 2 else shard(3, trainable),
        "optimizer": shard(1, 2 * trainable - one_moment),
        # ZeRO steps on a copy of its share, even when the weights are in float32 already.
        "master_weights": shard(1, trainable) if sharding.zero else 0,
        "reference": shard(3, weights) if _has_kl(stage) and not config.lora.rank else 0,
    }
    offloaded_keys = ["parameters", "reference"] * sharding.offload_parameters
    if sharding.offload_optimizer:
        offloaded_keys += ["optimizer", "master_weights", *["gradients"] * (sharding.zero >= 2)]
    return state | dict.fromkeys(offloaded_keys, 0), sum(state[key] for key in offloaded_keys)


def _training(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> dict[str, int]:
    sharding, (weights, trainable) = config.sharding, _weight_bytes(config, sizes)
    tokens = max(stage.micro_tokens, config.threads.max_tokens)  # a trace is never split
    split = (4 * sizes.mlp + 4 * sizes.query_width + 6 * sizes.kv_width) // sharding.tensor
    layer = tokens * (6 * _FLOAT32 * sizes.hidden + device.dtype_bytes * split)
    if device.dtype_bytes != _FLOAT32:  # autocast keeps each rounded weight for the backward pass
        layer += device.dtype_bytes * sizes.matrix_elements() // sizes.layers // sharding.tensor
    inputs = sizes.layers * tokens * _FLOAT32 * sizes.hidden
    largest = _FLOAT32 * max(map(prod, sizes.shapes.values()))
    buffers = largest * (2 if config.lora.rank else 1)  # a gradient, or embeddings with tags
    buffers += min(2 * _FLOAT32 * BUCKET, trainable) if sharding.zero else 0
    buffers += min(_FLOAT32 * _MAX_LIVE, weights) if sharding.zero == 3 else 0
    return {
        "activations": inputs + layer if sharding.recompute else sizes.layers * layer,
        "logits": _LOGIT_COPIES[stage.kind] * tokens * sizes.vocabulary * _FLOAT32,
        "buffers": buffers,
    }


def _communicated(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> float:
    """Count a step's bytes over rings and to the host, for traces of `threads.max_tokens`."""
    sharding, ranks = config.sharding, _data_ranks(config)
    weights, trainable = _weight_bytes(config, sizes)
    tokens = stage.traces_per_step() * config.threads.max_tokens / ranks
    micro_batches, forwards = ceil(tokens / stage.micro_tokens), 1 + _has_kl(stage)
    sampled = isinstance(stage, GrpoStage)
    weight_uses = micro_batches * (forwards + 1) + sampled
    gathers = weight_uses * weights if sharding.zero == 3 else trainable
    reductions = (micro_batches if sharding.zero >= 2 else 1) * trainable
    forward, backward = _ALL_REDUCES
    all_reduces = sizes.layers * (forward * (forwards + sharding.recompute) + backward)
    in_tensor_group = 2 * all_reduces * tokens * sizes.hidden * device.dtype_bytes
    in_tensor_group += sampled * _FLOAT32 * sizes.elements()
    to_host = sharding.offload_optimizer * (reductions + trainable)
    to_host += sharding.offload_parameters * gathers
    return (
        (gathers + reductions) * (1 - 1 / ranks)
        + in_tensor_group * (1 - 1 / sharding.tensor)
        + to_host / ranks
    )
