"""The closed form that keeps an update on the stage's inputs, and removes it on protected ones.

The running model has the matrix `W0`, and the stage's model has `W1`. On the stage's tokens, the
stage's model feeds it `X`, and the layers that are merged already feed it `Z`. The result minimises

    |Z W' - X W1'|² + strength |Xp (W - W0)'|² + ridge |W - W1|²

where `Xp` are the protected inputs. With `X` in the target, a layer makes up for those before it.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from forkwise.merge.activations.moments import Moment, column_blocks, product

_RIDGE = 1e-3  # of the median feature's second moment
_ROUNDING = 1e-5  # of each feature's own, which covers the error of summing in float32
_EMBEDDING_STRENGTH = 100.0  # as a multiple of the matrices'


@dataclass(frozen=True)
class Effect:
    """Inner products of a matrix's update `D` and its correction `C`, which add up over rows."""

    on_stage: Tensor  # <D, D> and <D, C>, on the stage's inputs
    on_protected: Tensor  # <D, D>, <D, C> and <C, C>, on the protected inputs
    squares: Tensor  # of the entries of D, of the running weights, and of C

    def __add__(self, other: "Effect") -> "Effect":
        return Effect(*map(torch.add, vars(self).values(), vars(other).values()))

    def kept(self, share: float) -> float | None:
        """Measure how much of the update still acts on the stage's inputs, with `share` of `C`."""
        whole, change = self.on_stage.tolist()
        return 1 + share * change / whole if whole > 0 else None

    def removed(self, share: float) -> float | None:
        """Measure by what part the update's outputs on the protected inputs have shrunk."""
        whole, mixed, added = self.on_protected.tolist()
        left = max(whole + 2 * share * mixed + share**2 * added, 0)
        return 1 - (left / whole) ** 0.5 if whole > 0 else None


@dataclass(frozen=True)
class _Block:
    stage: Tensor  # Z'Z
    drift: Tensor  # (X - Z)'Z
    protected: Tensor  # Xp'Xp
    strength: float

    def correction(self, new: Tensor, pull: Tensor) -> Tensor:
        residual = product(new, self.drift).sub_(pull, alpha=self.strength)
        return torch.cholesky_solve(residual.T.double(), self._factor).T.float()

    def correction_by_row(self, new: Tensor, pull: Tensor, ratios: Tensor) -> Tensor:
        """Solve with a strength for each row, in the basis that makes both moments diagonal."""
        basis, levels = self._joint_basis
        strengths = self.strength * ratios[:, None]
        residual = product(product(new, self.drift) - strengths * pull, basis)
        return product(residual / (1 + strengths * levels), basis.T)

    def _ridged(self) -> Tensor:
        matrix, sizes = self.stage.double(), self.stage.diagonal() + self.protected.diagonal()
        used = self.stage.diagonal()[self.stage.diagonal() > 0]
        matrix.diagonal().add_(_ROUNDING * sizes + _RIDGE * (used.median() if len(used) else 1))
        return matrix

    @cached_property
    def _factor(self) -> Tensor:
        matrix = self._ridged().add_(self.protected, alpha=self.strength)
        matrix.diagonal().add_(self.protected.diagonal(), alpha=self.strength * _ROUNDING)
        factor: Tensor = torch.linalg.cholesky(matrix)
        return factor

    @cached_property
    def _joint_basis(self) -> tuple[Tensor, Tensor]:
        whiten = torch.linalg.inv(torch.linalg.cholesky(self._ridged()))
        levels, vectors = torch.linalg.eigh(whiten @ self.protected.double() @ whiten.T)
        return (whiten.T @ vectors).float(), levels.clamp_min(0).float()


class Solver:
    """Merges the matrices that share one input. Each block of columns is solved separately."""

    def __init__(self, stage: Moment, drift: Moment, protected: Moment, strength: float) -> None:
        moments = zip(stage, drift, protected, strict=True)
        self._blocks = [_Block(*each, strength) for each in moments]

    def merge(self, old: Tensor, new: Tensor, ratios: Tensor | None = None) -> Tensor:
        """Merge rows of (d_out, d_in) weights. `ratios` scales the strength for each row."""
        corrections = []
        for block, before, after in self._columns(old, new):
            pull = product(after - before, block.protected)
            corrections.append(
                block.correction(after, pull)
                if ratios is None
                else block.correction_by_row(after, pull, ratios)
            )
        return torch.cat(corrections, dim=1).add_(new)

    def effect(self, old: Tensor, new: Tensor, merged: Tensor) -> Effect:
        update, correction, sums = new - old, merged - new, torch.zeros(5)
        for block, d, c in self._columns(update, correction):
            on_stage, on_protected = product(d, block.stage), product(d, block.protected)
            firsts = on_stage, on_stage, on_protected, on_protected, product(c, block.protected)
            terms = zip(firsts, (d, c, d, c, c), strict=True)
            sums += torch.stack([(left * right).sum() for left, right in terms]).cpu()
        squares = torch.stack([each.square().sum() for each in (update, old, correction)])
        return Effect(sums[:2], sums[2:], squares.cpu())

    def _columns(self, first: Tensor, second: Tensor) -> "zip[tuple[_Block, Tensor, Tensor]]":
        return zip(self._blocks, column_blocks(first), column_blocks(second), strict=True)


def embedding_shares(stage: Tensor, protected: Tensor, strength: float) -> Tensor:
    """Return the share of its update that each token's row keeps, from the tokens' frequencies.

    This is the closed form for one-hot inputs, at a far higher strength: the layers above can make
    up for a row on the stage's tokens, and nothing does so on the protected ones.
    """
    total = stage + _EMBEDDING_STRENGTH * strength * protected
    return torch.where(total > 0, stage / total, 1)


def head_ratios(stage: Tensor, protected: Tensor) -> Tensor:
    """Weigh each row of an LM head by how often each side predicts its token."""
    floor = 1 / len(stage)
    return (protected + floor) / (stage + floor)
