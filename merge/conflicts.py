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


def summarize(conflicts: Sequence[Conflict]) -> dict[str, float | None]:
    corrections = {row.matrix: row.correction for row in conflicts}
    levels = [row.conflict for row in conflicts if row.conflict is not None]
    gates = [row.gate for row in conflicts if row.gate is not None]
    updates = math.hypot(*(row.update for row in conflicts))
    return {
        "matrices": len(corrections),
        "conflict": fmean(levels) if levels else None,
        "gate": fmean(gates) if gates else None,
        "correction": math.hypot(*corrections.values()) / updates if updates else 0.0,
    }
