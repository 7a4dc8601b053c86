import copy

import torch

from forkwise.rl.muon import Muon, orthogonalise
from tests.support import plain_model


def test_singular_vectors_stay_and_values_go_near_one():
    torch.manual_seed(0)
    for shape in [(2, 8, 24), (2, 24, 8)]:
        matrices = torch.randn(shape) * 50
        u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
        core = u.mT @ orthogonalise(matrices) @ vh.mT
        values = core.diagonal(dim1=1, dim2=2)
        assert torch.allclose(core, values.diag_embed(), atol=1e-4)
        assert ((values > 0.6) & (values < 1.25)).all()


def test_it_moves_weights_as_torchs_muon_and_adamw_do():
    start = plain_model("llama")
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    hidden = [p for p in theirs.model.layers.parameters() if p.ndim == 2]
    rest = [p for p in theirs.parameters() if p not in set(hidden)]
    optimizers = [
        Muon(ours, 1e-2),
        torch.optim.Muon(hidden, 1e-2, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 1e-2, betas=(0.9, 0.95), weight_decay=0),
    ]
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for s, a, b in zip(start.parameters(), ours.parameters(), theirs.parameters(), strict=True):
        assert (a - b).norm() < 0.05 * (b - s).norm()  # torch's works in bfloat16
