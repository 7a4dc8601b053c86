"""Top-k and top-p sampling, with settings for each row, as transformers' logits warpers do it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def filtered_probs(log_probs: Tensor, top_k: Sequence[int], top_p: Sequence[float]) -> Tensor:
    """Turn logprobs into probabilities that are 0 outside the filters, and are not normalized.

    Top-k goes first, and keeps every token that ties with the k-th. Top-p then keeps the fewest
    tokens that hold its share of what is left. Where it cuts through a tie, transformers leaves
    the choice to an unstable sort; here the lower ids stay, as in greedy decoding.
    No value is read back from the device.
    """
    size = log_probs.shape[1]
    counts = [min(k or size, size) for k in top_k]
    largest = _largest(log_probs, max(counts))
    kth = torch.tensor(counts, device=log_probs.device)[:, None] - 1
    probs = log_probs.exp().masked_fill_(log_probs < largest.gather(1, kth), 0)
    if min(top_p) == 1:
        return probs

    mass = largest.exp().cumsum(1, dtype=torch.float64)
    wanted = probs.sum(1, keepdim=True, dtype=torch.float64) * mass.new_tensor(top_p)[:, None]
    edge = largest.gather(1, torch.searchsorted(mass, wanted).minimum(kth))  # the least one kept
    first = (largest > edge).sum(1, keepdim=True)  # the rank of the first token at the edge
    needed = 1 + ((wanted - mass.gather(1, first)) / edge.exp()).ceil().clamp(min=0)
    tied = log_probs == edge
    surplus = tied & (tied.cumsum(1, dtype=torch.float32) > needed.float())
    return probs.masked_fill_((log_probs < edge) | surplus, 0)


def _largest(values: Tensor, count: int) -> Tensor:
    """Return the `count` largest values of each row, in descending order."""
    if values.device.type == "cpu":  # NumPy sorts with SIMD, many times as fast as torch
        return torch.from_numpy(np.sort(values.numpy())[:, -count:]).flip(1)
    return values.topk(count).values
