"""Estimating what a merge by activations holds in memory, and what it stores."""

from forkwise.configs.schema import Config
from forkwise.launch.merging.sampling import FEWEST_TRACES
from forkwise.launch.planner.sizes import FLOAT32, ModelSizes
from forkwise.merge.activations.batches import MICRO_TOKENS
from forkwise.merge.activations.moments import block_widths, default_tokens
from forkwise.storage.shards import SHARD_BYTES

_STREAMS = 3  # the stage's model, the merged one, and the running one on its own samples
_FLOAT64 = 8


def merge_tokens(config: Config, sizes: ModelSizes) -> int:
    """Estimate the stage's tokens that a merge reads. Long traces take more than it asks for."""
    asked = config.merge.tokens or default_tokens(max(_input_widths(sizes)))
    return max(asked, FEWEST_TRACES * config.threads.max_tokens // 2)


def stored_moment_bytes(sizes: ModelSizes) -> int:
    """Count the upper triangles of all blocks and of the LM head, and the tokens' frequencies."""
    inputs = [*_input_widths(sizes) * sizes.layers, sizes.hidden]
    triangles = sum(n * (n + 1) // 2 for width in inputs for n in block_widths(width))
    return FLOAT32 * (triangles + 2 * sizes.vocabulary)


def merge_plan(config: Config, sizes: ModelSizes) -> dict[str, int] | None:
    """Estimate the tokens of a side, and the fit's peak on its one device and on the host."""
    if config.merge.method != "gcwm-activations":
        return None
    tokens, widths = merge_tokens(config, sizes), _input_widths(sizes)
    squares = [sum(n * n for n in block_widths(width)) for width in widths]
    largest = max(rows * columns for rows, columns in sizes.matrices())
    weights = 2 * sizes.matrix_elements() // sizes.layers + 4 * largest
    moments = 2 * sum(squares) + 2 * max(squares)
    activations = 4 * max(MICRO_TOKENS, config.threads.max_tokens) * max(widths)
    device = FLOAT32 * (weights + moments + activations) + _FLOAT64 * 2 * max(squares)
    states = FLOAT32 * 2 * _STREAMS * tokens * sizes.hidden  # with the rows of their embeddings
    tables = FLOAT32 * 3 * sizes.vocabulary * sizes.hidden
    shard = min(SHARD_BYTES, FLOAT32 * sizes.elements())
    return {"tokens": tokens, "device_bytes": device, "host_bytes": states + tables + shard}


def _input_widths(sizes: ModelSizes) -> list[int]:
    """List the widths of a block's distinct inputs: of attention and the MLP, and inside each."""
    return [sizes.hidden, sizes.query_width, sizes.hidden, sizes.mlp]
