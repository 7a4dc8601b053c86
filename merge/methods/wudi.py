"""The inner merge of GCWM: a fixed number of Adam steps on the weighted WUDI loss.

    loss(M) = sum over i of w_i |(M - Z_i) Z_i^T|^2 / |Z_i|^2,   starting from M = sum of the Z_i

The method is this short walk. The minimiser of the loss lies far from where it ends.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forkwise.merge.methods.constants import GcwmSettings

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


def wudi_offset(
    deltas: Sequence[Tensor], weights: Sequence[float], settings: GcwmSettings
) -> Tensor:
    """Return how far the Adam steps move M from the plain sum: (d_out, d_in).

    Walking the offset, not M, keeps steps of 1e-5 from being rounded away in large entries.
    """
    gradient_at = _gradient(deltas, weights)
    offset, mean, square = (torch.zeros_like(deltas[0]) for _ in range(3))
    for t in range(1, settings.adam_steps + 1):
        gradient = gradient_at(offset)
        mean.lerp_(gradient, 1 - _BETA1)
        square.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
        spread = torch.div(square, 1 - _BETA2**t, out=gradient).sqrt_().add_(_EPSILON)
        offset.addcdiv_(mean, spread, value=-settings.adam_lr / (1 - _BETA1**t))
    return offset


def _gradient(deltas: Sequence[Tensor], weights: Sequence[float]) -> Callable[[Tensor], Tensor]:
    """Build the loss's gradient function. It is linear: the first gradient + offset @ curvature."""
    scaled = [
        delta * (2 * weight / (float(delta.square().sum()) + 1e-12))
        for delta, weight in zip(deltas, weights, strict=True)
    ]
    first = torch.zeros_like(deltas[0])
    for i, delta in enumerate(deltas):
        # Summed afresh: subtracting a large delta from the total would lose a small one.
        others = sum((z for j, z in enumerate(deltas) if j != i), torch.zeros_like(delta))
        first += torch.linalg.multi_dot([others, delta.T, scaled[i]])

    left, right = torch.cat(list(deltas)).T, torch.cat(scaled)  # (d_in, m d_out), (m d_out, d_in)
    if left.shape[0] > 2 * left.shape[1]:  # two thin products cost less than one square product
        return lambda offset: torch.addmm(first, offset @ left, right)
    curvature = left @ right
    return lambda offset: torch.addmm(first, offset, curvature)
