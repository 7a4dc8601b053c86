"""The conflict, gate and correction that a merge measured in each matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class Conflict:
    """What a merge measured for one stage in one matrix. The last three are Frobenius norms."""

    matrix: str
    stage: str
    conflict: float | None  # a run's `sum` reads no earlier stage, and so measures none
    gate: float | None  # a baseline has none
    update: float
    weight: float  # of the base
    correction: float  # what the method adds to the plain sum of all the stages merged at once
    # Of `gcwm-activations`: the shares of the update's effect on each side's inputs.
    kept: float | None = None  # on the stage's
    removed: float | None = None  # on the protected ones


def summarize(conflicts: Sequence[Conflict]) -> dict[str, float | None]:
    corrections = {row.matrix: row.correction for row in conflicts}
    levels = [row.conflict for row in conflicts if row.conflict is not None]
    gates = [row.gate for row in conflicts if row.gate is not None]
    updates = math.hypot(*(row.update for row in conflicts))
    shares = {key: [getattr(row, key) for row in conflicts] for key in ("kept", "removed")}
    known = {key: [share for share in each if share is not None] for key, each in shares.items()}
    return {
        "matrices": len(corrections),
        "conflict": fmean(levels) if levels else None,
        "gate": fmean(gates) if gates else None,
        "correction": math.hypot(*corrections.values()) / updates if updates else 0.0,
    } | {key: fmean(each) for key, each in known.items() if each}
