"""Muon on the hidden matrices, AdamW on the rest: it teaches a new model far sooner than AdamW.

`torch.optim.Muon` orthogonalises in bfloat16, which is very slow on most CPUs, and takes matrices
only, while a trainer takes one optimizer.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # the usual size of an AdamW update, so that one rate serves both


class Muon(torch.optim.Optimizer):
    def __init__(self, model: PreTrainedModel, lr: float) -> None:
        tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        hidden = {p for p in model.parameters() if p.ndim == 2} - tables
        matrices = [p for p in model.parameters() if p in hidden]
        others = [p for p in model.parameters() if p not in hidden]
        super().__init__([{"params": matrices}, {"params": others}], {"lr": lr})
        self._adamw = torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        matrices, others = self.param_groups
        self._adamw.param_groups[0]["lr"] = others["lr"]
        self._adamw.state = self.state  # which accelerate replaces when it takes the optimizer
        self._adamw.step()

        by_shape = defaultdict(list)
        for matrix in matrices["params"]:
            if matrix.grad is not None:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                by_shape[matrix.shape].append((matrix, matrix.grad.lerp(momentum, _MOMENTUM)))
        for shape, pairs in by_shape.items():
            updates = orthogonalise(torch.stack([direction for _, direction in pairs]))
            for (matrix, _), update in zip(pairs, updates, strict=True):
                matrix.sub_(update, alpha=matrices["lr"] * _ADAMW_RMS * max(shape) ** 0.5)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of matrices [B, m, n] near 1, keeping the singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
