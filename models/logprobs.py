"""The logprobs of sampled tokens, under the same distribution that the sampler used."""

from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from forkwise.configs.schema import Engine
from forkwise.data.packing import Layout
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.attention.interface import Attention, tree_logits
from forkwise.models.attention.sdpa import build_tiled
from forkwise.models.attention.tiles import TokenRange, padded, positions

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

    def logits(self, model: nn.Module) -> Tensor:
        """Run the model, and return the logits that predict the sampled tokens: [T, vocabulary]."""
        return tree_logits(model, self.ids, self.positions, self.attention, self.sources)

    def chosen(self, log_probs: Tensor) -> Tensor:
        """Pick each sampled token's logprob [T] out of logprobs [T, vocabulary]."""
        return log_probs.gather(1, self.targets[:, None])[:, 0]


@dataclass(frozen=True)
class TokenScores:
    """What a GRPO loss needs to know of the policy at a batch's sampled tokens."""

    logprobs: Tensor  # [T], of the tokens that were sampled
    entropy: Tensor  # [T], with no gradient
    kl: Tensor  # to the reference, summed over all T; zero with no reference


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
    ids, position_ids, sources, targets = map(partial(torch.tensor, device=device), columns)
    return PackedBatch(ids, position_ids, attention, sources, targets)


def policy(logits: Tensor, vocabulary: ModelVocabulary, temperature: float) -> Tensor:
    """Turn logits into logprobs over the tokens that can be sampled, for sampler and trainer."""
    bias = _logit_bias(vocabulary, logits.shape[1], logits.device)
    return torch.add(bias, logits, alpha=1 / temperature).log_softmax(1)


def score(
    model: nn.Module, batch: PackedBatch, vocabulary: ModelVocabulary, temperature: float = 1.0
) -> Tensor:
    """Return the policy's logprobs at each sampled token of the batch: [T, vocabulary]."""
    return policy(batch.logits(model), vocabulary, temperature)


def token_scores(
    model: nn.Module,
    batch: PackedBatch,
    vocabulary: ModelVocabulary,
    temperature: float,
    reference: Tensor | None,
) -> TokenScores:
    """Score the sampled tokens. `reference` is the `score` of the model that the KL is taken to."""
    log_probs = score(model, batch, vocabulary, temperature)
    chosen, probs = batch.chosen(log_probs), log_probs.exp()
    entropy = -(probs.detach() * log_probs.detach()).sum(1)
    kl = chosen.new_zeros(()) if reference is None else (probs * (log_probs - reference)).sum()
    return TokenScores(chosen, entropy, kl)


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _logit_bias(vocabulary: ModelVocabulary, rows: int, device: torch.device) -> Tensor:
    bias = torch.zeros(rows)
    bias[vocabulary.never_sampled(rows)] = _IMPOSSIBLE
    return bias.to(device)
