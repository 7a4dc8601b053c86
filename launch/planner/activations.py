"""Estimating what one micro-batch holds on a device, beyond the weights and their state."""

from forkwise.configs.schema import Config, GrpoStage, Stage, Threads
from forkwise.launch.planner.sizes import FLOAT32, Device, ModelSizes
from forkwise.models.scores import CPU_CHUNK, GPU_CHUNK

_FLEX_PADDING = 1.5  # at worst, of queries, keys and values


def largest_tree(rules: Threads) -> int:
    """Count the tokens of the largest rollout: the budget, unless the other limits allow less."""
    # Each level of joins and headers repeats at most what was sampled.
    full_tree: int = rules.max_tokens * rules.max_width**rules.max_depth * (1 + rules.max_depth)
    return min(rules.token_budget(), full_tree)


def micro_batch_tokens(config: Config, stage: Stage) -> int:
    """Count the tokens of the largest micro-batch. A trace is never split."""
    return max(stage.micro_tokens, largest_tree(config.threads))


def has_kl(stage: Stage) -> bool:
    return isinstance(stage, GrpoStage) and stage.kl > 0


def activation_bytes(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> int:
    """Count what the forward pass keeps for the backward one, for layers like Llama's."""
    sharding, width = config.sharding, device.dtype_bytes
    autocast = width != FLOAT32 and not config.uses_deepspeed()
    residual = FLOAT32 if autocast else width
    # A norm keeps its input in float32, and its output too if it has a weight to train.
    norm = FLOAT32 + (0 if config.lora.rank else residual)
    queries, keys = sizes.query_width, sizes.kv_width
    padded = 2 * queries + 2 * keys
    attention = width * (padded if device.cpu else round(_FLEX_PADDING * padded) + queries)
    attention += norm * (queries + keys) * sizes.head_norms
    mlp = width * sizes.mlp // sharding.tensor
    layer = 2 * (norm + width) * sizes.hidden + attention // sharding.tensor
    layer += 4 * mlp * (sharding.mlp_tiles == 1)
    # The backward pass of one MLP holds two gradients of its width, and a tile its activations too.
    transient = 2 * mlp if sharding.mlp_tiles == 1 else 6 * mlp // sharding.mlp_tiles
    if sharding.recompute:
        per_token = sizes.layers * residual * sizes.hidden + layer + transient
    else:
        per_token = sizes.layers * layer + transient
    per_token += 2 * residual * sizes.hidden  # the gradient of the residual stream
    rounded_weights = width * sizes.matrix_elements() * autocast
    rounded_weights //= sizes.layers if sharding.recompute else 1
    return micro_batch_tokens(config, stage) * per_token + rounded_weights


def logit_bytes(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> int:
    """Count what scoring holds: a few tensors of one chunk, and the reference's head."""
    tokens = micro_batch_tokens(config, stage)
    chunk = min(CPU_CHUNK if device.cpu else GPU_CHUNK, tokens * sizes.vocabulary)
    if not has_kl(stage):
        return 3 * FLOAT32 * chunk
    gathered = sizes.vocabulary * (config.sharding.zero == 3)
    return 4 * FLOAT32 * chunk + device.dtype_bytes * sizes.hidden * (tokens + gathered)
