"""Estimating a stage's memory and traffic on each device. `docs/scaling.md` has the formulas."""

from dataclasses import dataclass
from itertools import accumulate
from math import ceil

from forkwise.configs.deepspeed import BUCKET, zero_stage
from forkwise.configs.schema import Config, GrpoStage, Stage
from forkwise.launch.planner.activations import (
    activation_bytes,
    has_kl,
    largest_tree,
    logit_bytes,
    micro_batch_tokens,
)
from forkwise.launch.planner.sizes import FLOAT32, Device, ModelSizes

_MAX_LIVE = 10**9  # gathered elements that ZeRO-3 keeps, by DeepSpeed's default
_GRAPH_ROWS = 1024  # of logits: the CUDA graphs' shared buffer, and what one copies into it
_SAMPLING_COPIES = 6  # of each thread's logits, while a token is drawn
_ALL_REDUCES = (2, 5)  # per layer: forward for each row split, backward for each column split


@dataclass(frozen=True)
class MemoryPlan:
    per_device_bytes: dict[str, int]
    offloaded_bytes: int  # what one rank keeps in the host's memory
    communicated_bytes: int  # what one device sends in a step


def plan_stage(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> MemoryPlan:
    """Estimate a stage's needs. Training, rollouts and evaluation alternate: the largest counts."""
    state, offloaded = _state(config, stage, sizes, device)
    training, training_peak = _training(config, stage, sizes, device)
    weights, cache = _rollouts(config, stage, sizes, device)
    # The CUDA graphs of forkwise's own engine point at its weights, which so stay while it trains.
    resident = config.vllm.mode == "none" and config.engine.compile and not device.cpu
    graphs, sampling = _sampler_logits(config, stage, sizes)
    busiest = max(training_peak + (weights + graphs) * resident, weights + cache + sampling)
    evaluation = device.dtype_bytes * sizes.elements()
    if config.vllm.mode == "none":
        evaluation += _cache_bytes(config, config.eval.batch_size, sizes, device)
    total = max(sum(state.values()) + busiest, evaluation)
    rollouts = {"rollout_weights": weights, "rollout_cache": cache}
    communicated = round(_communicated(config, stage, sizes, device))
    return MemoryPlan({**state, **training, **rollouts, "total": total}, offloaded, communicated)


def sampling_cache_bytes(config: Config, episodes: int, sizes: ModelSizes, device: Device) -> int:
    """Count the KV cache of one device that samples. A server is taken to have the whole device."""
    if config.vllm.mode == "none":
        return _cache_bytes(config, episodes, sizes, device)
    share = config.vllm.memory_share if config.vllm.mode == "colocate" else 1
    return max(int(share * device.memory) - device.dtype_bytes * sizes.elements(), 0)


def _rollouts(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> tuple[int, int]:
    """Count the bytes of the weights and of the KV cache that sample while a stage trains."""
    episodes = stage.episodes_at_once(config.eval, config.launch.ranks)
    if not episodes or config.vllm.mode == "server":
        return 0, 0
    sharded = config.sharding.zero == 3 or config.sharding.tensor > 1
    rounded = _weight_width(config, device) != device.dtype_bytes
    copied = config.vllm.mode == "colocate" or sharded or config.lora.rank or rounded
    weights = device.dtype_bytes * sizes.elements() if copied else 0
    return weights, sampling_cache_bytes(config, episodes, sizes, device)


def _sampler_logits(config: Config, stage: Stage, sizes: ModelSizes) -> tuple[int, int]:
    """Count the logits of forkwise's own engine: those of its graphs, and those of one step."""
    episodes = stage.episodes_at_once(config.eval, config.launch.ranks)
    if not episodes or config.vllm.mode != "none":
        return 0, 0
    threads = episodes * config.threads.max_width
    row = FLOAT32 * sizes.vocabulary
    return _GRAPH_ROWS * row, _SAMPLING_COPIES * threads * row


def _cache_bytes(config: Config, episodes: int, sizes: ModelSizes, device: Device) -> int:
    """Count the local engine's KV cache, which grows with its episodes and holds at least one."""
    tree = largest_tree(config.threads)
    tokens = min(max(config.engine.cache_tokens, tree), episodes * tree)
    return tokens * sizes.kv_elements() * (FLOAT32 if device.cpu else device.dtype_bytes)


def _data_ranks(config: Config) -> int:
    return config.launch.ranks // config.sharding.tensor


def _weight_width(config: Config, device: Device) -> int:
    """The bytes of one weight. Without DeepSpeed, the weights are their own float32 masters."""
    return device.dtype_bytes if config.uses_deepspeed() else FLOAT32


def _zero(config: Config, device: Device) -> int:
    return zero_stage(config.sharding, bfloat16=_weight_width(config, device) != FLOAT32)


def _elements(config: Config, sizes: ModelSizes) -> tuple[int, int]:
    """Count all weights and the trainable ones on a tensor rank, before ZeRO."""
    weights = sizes.elements(config.sharding.tensor)
    adapter = sum(sizes.adapter(config.lora.rank)) if config.lora.rank else 0
    return weights + adapter, adapter or weights


def _zero2_gradients(config: Config, sizes: ModelSizes) -> int:
    """Count the fullest rank's elements. It keeps the whole of each gradient that it touches."""
    rank = config.lora.rank
    parts = sizes.adapter(rank) if rank else sizes.parameter_sizes(config.sharding.tensor)
    share, per_rank = ceil(sum(parts) / _data_ranks(config)), [0] * _data_ranks(config)
    for size, end in zip(parts, accumulate(parts), strict=True):
        for index in range((end - size) // share, (end - 1) // share + 1):
            per_rank[index] += size
    return max(per_rank)


def _state(
    config: Config, stage: Stage, sizes: ModelSizes, device: Device
) -> tuple[dict[str, int], int]:
    """Count the persistent bytes on a device by kind, and those offloaded to the host."""
    sharding, (weights, trainable) = config.sharding, _elements(config, sizes)
    zero, width = _zero(config, device), _weight_width(config, device)

    def shard(level: int, size: int) -> int:
        return size // _data_ranks(config) if zero >= level else size

    gradients = FLOAT32 * (_zero2_gradients(config, sizes) if zero == 2 else shard(3, trainable))
    if zero == 1 and width != FLOAT32:  # a micro-batch's own, beside their sum in float32
        gradients += width * trainable
    one_moment = sizes.matrix_elements() if stage.optimizer == "muon" else 0
    state = {
        "parameters": width * shard(3, weights),
        "gradients": gradients,
        "optimizer": FLOAT32 * shard(1, 2 * trainable - one_moment),
        # ZeRO steps on a copy of its share, even when the weights are in float32 already.
        "master_weights": FLOAT32 * shard(1, trainable) if zero else 0,
        "reference": width * shard(3, weights) if has_kl(stage) and not config.lora.rank else 0,
    }
    offloaded_keys = ["parameters", "reference"] * sharding.offload_parameters
    if sharding.offload_optimizer:
        offloaded_keys += ["optimizer", "master_weights", *["gradients"] * (zero >= 2)]
    return state | dict.fromkeys(offloaded_keys, 0), sum(state[key] for key in offloaded_keys)


def _training(
    config: Config, stage: Stage, sizes: ModelSizes, device: Device
) -> tuple[dict[str, int], int]:
    """Count a micro-batch's bytes by kind, and the most that its backward pass holds at once."""
    (weights, trainable), width = _elements(config, sizes), _weight_width(config, device)
    kept, activations = activation_bytes(config, stage, sizes, device)
    logits = logit_bytes(config, stage, sizes, device)
    # ZeRO's buckets, and the weights that ZeRO-3 has gathered.
    zero = FLOAT32 * min(2 * BUCKET, trainable) if _zero(config, device) else 0
    zero += width * min(_MAX_LIVE, weights) if config.sharding.zero == 3 else 0
    # The head's gradient is summed in float32. In bfloat16 the head and that sum are also rounded,
    # and LoRA copies the head to put in the tags' trained rows.
    table, tied = sizes.vocabulary * sizes.hidden, len(sizes.embeddings) == 1
    head = FLOAT32 * table * (1 + (device.dtype_bytes != FLOAT32))
    head += width * table * bool(config.lora.rank)
    # A tied head's gradient waits for the embedding's, and their sum is a third tensor.
    waiting = width * table * (tied and not config.lora.rank)
    peak = max(kept + logits + head, activations + waiting, width * table + 2 * waiting)
    return {"activations": activations, "logits": logits, "buffers": zero + head}, zero + peak


def _communicated(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> float:
    """Count a step's bytes over rings and to the host, for traces of `threads.max_tokens`."""
    sharding, ranks, width = config.sharding, _data_ranks(config), _weight_width(config, device)
    weights, trainable = (width * count for count in _elements(config, sizes))
    length = min(config.threads.max_tokens, micro_batch_tokens(config, stage))
    tokens = stage.traces_per_step() * length / ranks
    micro_batches, forwards = ceil(tokens / max(stage.micro_tokens, length)), 1 + has_kl(stage)
    sampled = isinstance(stage, GrpoStage)
    weight_uses = micro_batches * (forwards + 1) + sampled
    gathers = weight_uses * weights if sharding.zero == 3 else trainable
    reductions = (micro_batches if sharding.zero >= 2 else 1) * trainable
    forward, backward = _ALL_REDUCES
    all_reduces = sizes.layers * (forward * (forwards + sharding.recompute) + backward)
    in_tensor_group = 2 * all_reduces * tokens * sizes.hidden * device.dtype_bytes
    in_tensor_group += sampled * width * sizes.elements()
    to_host = sharding.offload_optimizer * (reductions + trainable)
    to_host += sharding.offload_parameters * gathers
    return (
        (gathers + reductions) * (1 - 1 / ranks)
        + in_tensor_group * (1 - 1 / sharding.tensor)
        + to_host / ranks
    )
