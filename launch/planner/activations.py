"""Estimating what one micro-batch holds on a device, beyond the weights and their state."""

from forkwise.configs.schema import Config, GrpoStage, Stage, Threads
from forkwise.launch.planner.sizes import FLOAT32, Device, ModelSizes
from forkwise.models.scores import CPU_CHUNK, GPU_CHUNK

_FLEX_PADDING = 1.5  # at worst, of queries, keys and values
# On a CPU, the attention tiles of short traces keep their keys: about this many for each token.
_SHORT_PATH, _KEPT_KEYS = 1024, 8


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


def activation_bytes(
    config: Config, stage: Stage, sizes: ModelSizes, device: Device
) -> tuple[int, int]:
    """Count what the forward pass keeps, and the backward pass's peak, for Llama's layers."""
    sharding, width = config.sharding, device.dtype_bytes
    autocast = width != FLOAT32 and not config.uses_deepspeed()
    residual = FLOAT32 if autocast else width
    # A norm keeps its input in float32, and its output too if it has a weight to train.
    norm = FLOAT32 + (0 if config.lora.rank else residual)
    queries, keys = sizes.query_width, sizes.kv_width
    padded = 2 * queries + 2 * keys
    attention = width * (padded if device.cpu else round(_FLEX_PADDING * padded) + queries)
    if device.cpu and config.threads.max_tokens <= _SHORT_PATH:
        attention += _KEPT_KEYS * width * 2 * keys
    attention += norm * (queries + keys) * sizes.head_norms
    mlp = width * sizes.mlp // sharding.tensor
    layer = 2 * (norm + width) * sizes.hidden + attention // sharding.tensor
    layer += 4 * mlp * (sharding.mlp_tiles == 1)
    # The backward pass of one MLP holds two gradients of its width, and a tile its activations too.
    transient = 2 * mlp if sharding.mlp_tiles == 1 else 6 * mlp // sharding.mlp_tiles
    transient += 2 * residual * sizes.hidden  # the gradient of the residual stream
    tokens = micro_batch_tokens(config, stage)
    # Autocast also keeps each rounded weight.
    one_layer = tokens * layer + autocast * width * sizes.matrix_elements() // sizes.layers
    kept = sizes.layers * (tokens * residual * sizes.hidden if sharding.recompute else one_layer)
    return kept, kept + one_layer * sharding.recompute + tokens * transient


def logit_bytes(config: Config, stage: Stage, sizes: ModelSizes, device: Device) -> int:
    """Count what scoring holds: the head's inputs, a few tensors of a chunk, and the reference."""
    tokens = micro_batch_tokens(config, stage)
    chunk = min(CPU_CHUNK if device.cpu else GPU_CHUNK, tokens * sizes.vocabulary)
    # The last norm's tensors, the head's inputs, and their gradient.
    inputs = tokens * sizes.hidden * (2 * FLOAT32 + 2 * device.dtype_bytes)
    if not has_kl(stage):
        return inputs + 3 * FLOAT32 * chunk
    gathered = sizes.vocabulary * (config.sharding.zero == 3)
    return inputs + 4 * FLOAT32 * chunk + device.dtype_bytes * sizes.hidden * (tokens + gathered)
