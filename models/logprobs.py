"""The trainer's side of the invariant: the distribution that each sampled token came from."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn

from forkwise.configs.schema import Engine
from forkwise.data.packing import Layout
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.attention.interface import Attention, tree_logits
from forkwise.models.attention.sdpa import tiled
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
        """[T, vocabulary]"""
        return tree_logits(model, self.ids, self.positions, self.attention, self.sources)

    def chosen(self, log_probs: Tensor) -> Tensor:
        """[T, vocabulary] -> [T], the entry of the token that was sampled."""
        return log_probs.gather(1, self.targets[:, None])[:, 0]


@dataclass(frozen=True)
class TokenScores:
    """What a GRPO loss needs to know of the policy at a batch's sampled tokens."""

    logprobs: Tensor  # [T], of the tokens that were sampled
    entropy: Tensor  # [T], with no gradient
    kl: Tensor  # to the reference, summed over all T; zero with no reference


def collate(layout: Layout, device: torch.device, engine: Engine | None = None) -> PackedBatch:
    height = _LONG_HEIGHT if layout.extent() > _LONG else _SHORT_HEIGHT
    spare = -len(layout.ids) % height
    whole = [TokenRange(segment, 0, len(segment.slots)) for segment in layout.segments.values()]
    runs = padded(whole, len(layout.ids) + spare)
    attention: Attention
    if engine and engine.compile and device.type == "cuda":
        from forkwise.models.attention.flex import FlexAttention

        attention = FlexAttention(layout, lambda: tiled(runs, height, device), device)
    else:
        attention = tiled(runs, height, device)
    ids, places, sources, targets = (
        torch.tensor(values, device=device)
        for values in (
            layout.ids + layout.ids[-1:] * spare,
            positions(runs),
            layout.sources,
            layout.targets,
        )
    )
    return PackedBatch(ids, places, attention, sources, targets)


def policy(logits: Tensor, vocabulary: ModelVocabulary, temperature: float) -> Tensor:
    """Log-probabilities over the tokens that can be sampled. Sampler and trainer both use it."""
    offsets = _offsets(vocabulary, logits.shape[1], logits.device)
    return torch.add(offsets, logits, alpha=1 / temperature).log_softmax(1)


def score(
    model: nn.Module, batch: PackedBatch, vocabulary: ModelVocabulary, temperature: float = 1.0
) -> Tensor:
    """[T, vocabulary]: the policy at each sampled token of the batch."""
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
def _offsets(vocabulary: ModelVocabulary, rows: int, device: torch.device) -> Tensor:
    offsets = torch.zeros(rows)
    offsets[vocabulary.never_sampled(rows)] = _IMPOSSIBLE
    return offsets.to(device)
