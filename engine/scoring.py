"""The trainer's side of the invariant: the distribution that each sampled token came from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from forkwise.data.layout import Layout
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.attention import Pattern, tree_logits

# The logit of a token that cannot be sampled. Finite, so that an entropy or a KL has no 0 * inf.
IMPOSSIBLE = -1e9


@dataclass(frozen=True)
class Batch:
    """Packed traces, ready for one forward pass."""

    ids: Tensor  # [N]
    pattern: Pattern
    targets: Tensor  # [T], where in `ids` the sampled tokens are

    def chosen(self, log_probs: Tensor) -> Tensor:
        """[T, vocabulary] -> [T], the entry of the token that was sampled."""
        return log_probs.gather(1, self.ids[self.targets, None])[:, 0]


def collate(layouts: Sequence[Layout], device: torch.device) -> Batch:
    width = max(len(layout.ids) for layout in layouts)
    allowed = torch.zeros(len(layouts), width, width, dtype=torch.bool)
    ids: list[int] = []
    places: list[int] = []
    targets: list[int] = []
    for row, layout in enumerate(layouts):
        size, segments = len(layout.ids), torch.tensor(layout.segments)
        sees = torch.tensor([[s in seen for s in range(len(layout.sees))] for seen in layout.sees])
        allowed[row, :size, :size] = sees.index_select(1, segments).index_select(0, segments)
        targets += [len(ids) + slot for slot in layout.targets]
        places += range(row * width, row * width + size)
        ids += layout.ids
    positions = [torch.tensor(layout.positions, device=device) for layout in layouts]
    pattern = Pattern(
        places=torch.tensor(places, device=device),
        allowed=allowed.tril_().to(device),
        positions=torch.cat(positions),
        key_positions=pad_sequence(positions, batch_first=True),
    )
    return Batch(torch.tensor(ids, device=device), pattern, torch.tensor(targets, device=device))


def policy(logits: Tensor, vocabulary: ModelVocabulary, temperature: float) -> Tensor:
    """Log-probabilities over the tokens that can be sampled. Sampler and trainer both use it."""
    never = torch.tensor(vocabulary.never_sampled(logits.shape[1]), dtype=torch.long)
    return (logits / temperature).index_fill_(1, never.to(logits.device), IMPOSSIBLE).log_softmax(1)


def score(
    model: nn.Module, batch: Batch, vocabulary: ModelVocabulary, temperature: float = 1.0
) -> Tensor:
    """[T, vocabulary]: the policy at each sampled token of the batch."""
    logits = tree_logits(model, batch.ids, batch.pattern, batch.targets - 1)
    return policy(logits, vocabulary, temperature)
