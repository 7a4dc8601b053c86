"""Packed batches, and the one distribution that both the sampler and the trainer use."""

from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from forkwise.configs.schema import Engine
from forkwise.data.packing import Layout
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.attention.interface import Attention, run_tree
from forkwise.models.attention.sdpa import build_tiled
from forkwise.models.attention.tiles import TokenRange, padded, positions
from forkwise.models.head import Head, stop_at_head

# The logit of a token that cannot be sampled. Finite, so that an entropy or a KL has no 0 * inf.
_IMPOSSIBLE = -1e30

_SHORT_HEIGHT, _LONG_HEIGHT = 32, 256  # tokens in a tile
_LONG = 1024  # positions


@dataclass(frozen=True)
class PackedBatch:
    """Packed traces, ready for one forward pass."""

    ids: Tensor  # [N]
    positions: Tensor  # [N]
    attention: Attention
    sources: Tensor  # [T], where in `ids` the tokens before the sampled ones are
    targets: Tensor  # [T], the sampled tokens

    def head(self, model: nn.Module) -> Head:
        """Run the model up to its LM head, at the tokens that predict the sampled ones."""
        inputs = self.ids, self.positions, self.attention, self.sources
        return stop_at_head(model, lambda: run_tree(model, *inputs))


def collate(layout: Layout, device: torch.device, engine: Engine | None = None) -> PackedBatch:
    """Turn packed traces into tensors, with the tree attention that suits the device."""
    height = _LONG_HEIGHT if layout.extent() > _LONG else _SHORT_HEIGHT
    padding = -len(layout.ids) % height
    whole = [TokenRange(segment, 0, len(segment.slots)) for segment in layout.segments.values()]
    ranges = padded(whole, len(layout.ids) + padding)
    attention: Attention
    if engine and engine.compile and device.type == "cuda":
        from forkwise.models.attention.flex import FlexAttention

        attention = FlexAttention(layout, lambda: build_tiled(ranges, height, device), device)
    else:
        attention = build_tiled(ranges, height, device)
    columns = (
        layout.ids + layout.ids[-1:] * padding,
        positions(ranges),
        layout.sources,
        layout.targets,
    )
    ids, position_ids, sources, targets = map(
        partial(torch.tensor, dtype=torch.long, device=device), columns
    )
    return PackedBatch(ids, position_ids, attention, sources, targets)


def policy(logits: Tensor, vocabulary: ModelVocabulary, temperature: float) -> Tensor:
    """Turn logits into logprobs over the tokens that can be sampled, for sampler and trainer."""
    bias = _logit_bias(vocabulary, logits.shape[1], logits.device)
    return torch.add(bias, logits, alpha=1 / temperature).log_softmax(1)


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _logit_bias(vocabulary: ModelVocabulary, rows: int, device: torch.device) -> Tensor:
    bias = torch.zeros(rows)
    bias[vocabulary.never_sampled(rows)] = _IMPOSSIBLE
    return bias.to(device)
