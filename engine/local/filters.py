"""Drawing tokens, under each row's own top-k and top-p, as transformers' warpers apply them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

_BLOCK = 128  # tokens
_FEW_TOKENS = 4096  # for which one search is faster than two
_LEAST_SHARE = 1e-12  # above 0, so that a token with no mass is never found


def inverse_cdf(probs: Tensor, quantiles: Sequence[float]) -> Tensor:
    """Find the token at each row's quantile, in (0, 1]: [rows, vocabulary] -> [rows, 1].

    `multinomial` would take a random number for every token, and a cumulative sum over all of them
    is slow as well. So this finds the block of tokens first, and then the token in it.
    """
    rows, size = probs.shape
    share = torch.tensor(quantiles, dtype=torch.float64, device=probs.device)[:, None]
    if size <= _FEW_TOKENS:
        return _search(probs, share)[0]
    padded = nn.functional.pad(probs, (0, -size % _BLOCK)) if size % _BLOCK else probs
    blocks = padded.view(rows, -1, _BLOCK)
    block, excess = _search(masses := blocks.sum(2), share)
    share = 1 - excess.gather(1, block) / masses.gather(1, block)
    inside = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
    found = _search(inside, share.clamp_(_LEAST_SHARE, 1))[0]
    return (block * _BLOCK + found).clamp_(max=size - 1)


def _search(masses: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Find the entry at a share of each row's mass, and by how much each running sum passes it."""
    cdf = masses.cumsum(1, dtype=torch.float64)
    target = share * cdf[:, -1:]
    index = torch.searchsorted(cdf, target).clamp_(max=masses.shape[1] - 1)  # past it with NaN
    return index, cdf.sub_(target)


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
