"""What the newest deltas of one matrix add to a model that already holds the earlier ones."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from forkwise.merge.gcwm import MatrixMerge, merge_matrix


def merge_increment(
    deltas: Sequence[Tensor], settled: int, max_correction: float | None
) -> MatrixMerge:
    """GCWM of all the deltas less GCWM of the first `settled`, as a correction to the rest's sum.

    The cap is not in the paper. Adam moves an entry by about its learning rate at each step,
    however small the delta, and so can outweigh the update of a short RL stage.
    """
    merged = merge_matrix(deltas)
    correction = merged.correction
    if settled:
        correction = correction - merge_matrix(deltas[:settled]).correction
    if max_correction is not None:
        plain = sum(deltas[settled + 1 :], deltas[settled])
        limit, size = max_correction * float(plain.norm()), float(correction.norm())
        if size > limit:
            correction = correction * (limit / size)
    return replace(merged, correction=correction)
