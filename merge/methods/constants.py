"""The constants of GCWM (arXiv 2605.09608)."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class GcwmSettings:
    """The defaults are those of the authors' code, whose gate is steeper than the paper's 10."""

    max_rank: int = 16
    energy: float = 0.9  # share of a delta's squared norm that its kept directions must cover
    ridge: float = 1e-6  # also the floor under every eigenvalue

    metric: Literal["barycenter", "mean", "dense_mean"] = "barycenter"
    barycenter_steps: int = 50
    barycenter_tolerance: float = 1e-5
    barycenter_damping: float = 1.0  # share of each new iterate that is taken

    gate: Literal["conflict", "none"] = "conflict"
    gate_midpoint: float = 0.12
    gate_steepness: float = 12.0
    gate_min: float = 0.15
    gate_max: float = 0.95
    skip_margin: float = 0.05  # a branch whose share is at most this is not computed

    adam_steps: int = 100
    adam_lr: float = 1e-5


REFERENCE = GcwmSettings()
