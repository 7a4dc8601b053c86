"""What a stage holds on each device, and sends. `docs/scaling.md` explains each figure."""

from dataclasses import dataclass
from itertools import accumulate
from math import ceil, prod

from forkwise.configs.deepspeed import BUCKET
from forkwise.configs.schema import Config, GrpoStage, Stage
from forkwise.launch.planner.sizes import Sizes

_WEIGHT = 4  # bytes: weights, gradients and Adam's moments are all in float32
_LIVE = 10**9  # gathered elements that ZeRO-3 keeps, by DeepSpeed's default
_LOGIT_COPIES = {"sft": 4, "grpo": 6}  # that a loss and its backward pass hold at once
_SUMS_A_LAYER = (2, 5)  # over a tensor group: forward for each row split, backward for each column


@dataclass(frozen=True)
class Device:
    memory: int  # bytes
    number_bytes: int  # of what is computed in


@dataclass(frozen=True)
class MemoryPlan:
    per_device_bytes: dict[str, int]
    offloaded_bytes: int  # of one rank, in the host's memory
    communicated_bytes: int  # by one device in a step


def plan_stage(config: Config, stage: Stage, sizes: Sizes, device: Device) -> MemoryPlan:
    """Training, rollouts and evaluation take turns, so the total has the largest of the three."""
    kept, offloaded = _state(config, stage, sizes)
    passing = _training(config, stage, sizes, device)
    evaluation = {
        "rollout_weights": device.number_bytes * sizes.elements(),
        "rollout_cache": config.engine.cache_tokens * _key_bytes(sizes, device),
    }
    rollouts = dict.fromkeys(evaluation, 0)
    if isinstance(stage, GrpoStage) and config.vllm.mode == "none":
        sharded = config.sharding.zero == 3 or config.sharding.tensor > 1
        copied = sharded or config.lora.rank or device.number_bytes != _WEIGHT
        rollouts = evaluation | ({} if copied else {"rollout_weights": 0})
    elif isinstance(stage, GrpoStage) and config.vllm.mode == "colocate":
        rest = int(config.vllm.memory_share * device.memory) - evaluation["rollout_weights"]
        rollouts = evaluation | {"rollout_cache": max(rest, 0)}
    busiest = sum(kept.values()) + max(sum(passing.values()), sum(rollouts.values()))
    total = max(busiest, sum(evaluation.values()))
    return MemoryPlan(
        {**kept, **passing, **rollouts, "total": total},
        offloaded,
        round(_communicated(config, stage, sizes, device)),
    )


def _key_bytes(sizes: Sizes, device: Device) -> int:
    return 2 * sizes.layers * sizes.keys * device.number_bytes


def _groups(config: Config) -> int:
    return config.launch.ranks // config.sharding.tensor


def _held_and_trained(config: Config, sizes: Sizes) -> tuple[int, int]:
    """Bytes on one rank of a tensor group, before ZeRO shares them out."""
    held = _WEIGHT * sizes.elements(config.sharding.tensor)
    adapter = _WEIGHT * sum(sizes.adapter(config.lora.rank)) if config.lora.rank else 0
    return held + adapter, adapter or held


def _zero2_gradients(config: Config, sizes: Sizes) -> int:
    """A rank keeps the whole gradient of each parameter that its share touches. Of the fullest."""
    rank = config.lora.rank
    parts = sizes.adapter(rank) if rank else sizes.parts(config.sharding.tensor)
    share, held = ceil(sum(parts) / _groups(config)), [0] * _groups(config)
    for size, end in zip(parts, accumulate(parts), strict=True):
        for group in range((end - size) // share, (end - 1) // share + 1):
            held[group] += size
    return _WEIGHT * max(held)


def _has_kl(stage: Stage) -> bool:
    return isinstance(stage, GrpoStage) and stage.kl > 0


def _state(config: Config, stage: Stage, sizes: Sizes) -> tuple[dict[str, int], int]:
    sharding, (held, trained) = config.sharding, _held_and_trained(config, sizes)

    def from_zero(level: int, whole: int) -> int:
        return whole // _groups(config) if sharding.zero >= level else whole

    one_moment = _WEIGHT * sum(map(prod, sizes.matrices())) if stage.optimizer == "muon" else 0
    state = {
        "parameters": from_zero(3, held),
        "gradients": _zero2_gradients(config, sizes)
        if sharding.zero == 2
        else from_zero(3, trained),
        "optimizer": from_zero(1, 2 * trained - one_moment),
        # ZeRO steps on a copy of its share, even when the weights are in float32 already.
        "master_weights": from_zero(1, trained) if sharding.zero else 0,
        "reference": from_zero(3, held) if _has_kl(stage) and not config.lora.rank else 0,
    }
    moved = ["parameters", "reference"] * sharding.offload_parameters
    if sharding.offload_optimizer:
        moved += ["optimizer", "master_weights", *["gradients"] * (sharding.zero >= 2)]
    return state | dict.fromkeys(moved, 0), sum(state[key] for key in moved)


def _training(config: Config, stage: Stage, sizes: Sizes, device: Device) -> dict[str, int]:
    sharding, (held, trained) = config.sharding, _held_and_trained(config, sizes)
    tokens = max(stage.micro_tokens, config.threads.max_tokens)  # a trace is never split
    split = (4 * sizes.mlp + 4 * sizes.queries + 6 * sizes.keys) // sharding.tensor
    layer = tokens * (6 * _WEIGHT * sizes.hidden + device.number_bytes * split)
    if device.number_bytes != _WEIGHT:  # autocast keeps each rounded weight for the backward pass
        layer += (
            device.number_bytes
            * sum(map(prod, sizes.matrices()))
            // sizes.layers
            // sharding.tensor
        )
    inputs = sizes.layers * tokens * _WEIGHT * sizes.hidden
    largest = _WEIGHT * max(map(prod, sizes.shapes.values()))
    buffers = largest * (2 if config.lora.rank else 1)  # a whole gradient, or a table with its tags
    buffers += min(2 * _WEIGHT * BUCKET, trained) if sharding.zero else 0
    buffers += min(_WEIGHT * _LIVE, held) if sharding.zero == 3 else 0
    return {
        "activations": inputs + layer if sharding.recompute else sizes.layers * layer,
        "logits": _LOGIT_COPIES[stage.kind] * tokens * sizes.vocabulary * _WEIGHT,
        "buffers": buffers,
    }


def _communicated(config: Config, stage: Stage, sizes: Sizes, device: Device) -> float:
    """On rings, for traces of `threads.max_tokens`. What goes to the host and back counts too."""
    sharding, groups = config.sharding, _groups(config)
    held, trained = _held_and_trained(config, sizes)
    tokens = stage.traces_per_step() * config.threads.max_tokens / groups
    passes, forwards = ceil(tokens / stage.micro_tokens), 1 + _has_kl(stage)
    sampled = isinstance(stage, GrpoStage)
    gathers = (passes * (forwards + 1) + sampled) * held if sharding.zero == 3 else trained
    reductions = (passes if sharding.zero >= 2 else 1) * trained
    forward, backward = _SUMS_A_LAYER
    sums = sizes.layers * (forward * (forwards + sharding.recompute) + backward)
    in_tensor_group = 2 * sums * tokens * sizes.hidden * device.number_bytes
    in_tensor_group += sampled * _WEIGHT * sizes.elements()
    to_host = sharding.offload_optimizer * (reductions + trained)
    to_host += sharding.offload_parameters * gathers
    return (
        (gathers + reductions) * (1 - 1 / groups)
        + in_tensor_group * (1 - 1 / sharding.tensor)
        + to_host / groups
    )
