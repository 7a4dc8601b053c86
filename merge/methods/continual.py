"""What the newest deltas of one matrix add to a model that already holds the earlier ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from forkwise.configs.schema import Memory, MergeMethod
from forkwise.merge.methods.gcwm import measure_conflict, merge_matrix
from forkwise.merge.methods.protect import protect

Gate = tuple[float, float | None]  # a delta's conflict, and the gate that follows from it

# Adam moves an entry by its rate however small the delta, and so can outweigh an RL stage. The
# other methods' corrections scale with the delta, and need no cap unless the user sets one.
_AUTO_CAPS = {"gcwm": 0.25}


@dataclass(frozen=True)
class Method:
    name: MergeMethod
    memory: Memory = "all_history"
    max_correction: float | Literal["auto"] | None = None

    @property
    def cap(self) -> float | None:
        """The largest norm of a matrix's correction, as a share of that of the new deltas' sum."""
        return _AUTO_CAPS.get(self.name) if self.max_correction == "auto" else self.max_correction

    def allowed_share(self, correction: float, update: float) -> float:
        """Return the share of a correction that the cap allows, given its norm and the update's."""
        if self.cap is None or correction <= self.cap * update:
            return 1.0
        return self.cap * update / correction


@dataclass(frozen=True)
class Increment:
    """The model moves by the plain sum of the new deltas plus `correction`."""

    correction: Tensor  # (d_out, d_in)
    gates: list[Gate]  # of each new delta


def merge_increment(
    base: Tensor, deltas: Sequence[Tensor], settled: int, method: Method
) -> Increment:
    """Return the merge of all the deltas, less the merge of the first `settled`."""
    if method.name == "gcwm-protect":
        uncapped = _protected(base, deltas, settled, method.memory)
    else:
        uncapped = _merged(base, deltas, settled, method)
    sizes = float(uncapped.correction.norm()), float(_sum(deltas[settled:]).norm())
    return Increment(uncapped.correction * method.allowed_share(*sizes), uncapped.gates)


def _merged(base: Tensor, deltas: Sequence[Tensor], settled: int, method: Method) -> Increment:
    """Compute the increment for the methods that merge all the deltas at once."""
    gates: list[Gate] = []
    before = correction = torch.zeros_like(base)
    for count, delta in enumerate(deltas, start=1):
        active, measured = deltas[:count], None
        if method.memory == "current_anchor" and count > 1:
            active = [_sum(deltas[: count - 1]) + correction, delta]
            added, measured = _correct(active, method)
            correction = correction + added
        elif method.memory == "current_anchor" or count in (settled, len(deltas)):
            correction, measured = _correct(active, method)
        if count == settled:
            before = correction
        elif count > settled:
            level, gate = measured or measure_conflict(active)
            gates.append((level, gate if method.name == "gcwm" else None))
    return Increment(correction - before, gates)


def _correct(deltas: Sequence[Tensor], method: Method) -> tuple[Tensor, Gate | None]:
    """Return what the method adds to the plain sum, and any gate that it measures on the way."""
    if method.name == "gcwm":
        merged = merge_matrix(deltas)
        return merged.correction, (merged.conflict, merged.gate)
    return torch.zeros_like(deltas[0]), None


def running_state(
    base: Tensor, earlier: Sequence[Tensor], memory: Memory
) -> tuple[Tensor, Sequence[Tensor]]:
    """Return the weight that `gcwm-protect` protects, and the earlier deltas that it remembers."""
    anchored = memory == "current_anchor" and earlier
    return _sum([base, *earlier]), [_sum(earlier)] if anchored else earlier


def _protected(base: Tensor, deltas: Sequence[Tensor], settled: int, memory: Memory) -> Increment:
    """Pass each new delta in turn through a gate that the base and the earlier deltas set."""
    correction = torch.zeros_like(base)
    gates: list[Gate] = []
    for count, delta in enumerate(deltas[settled:], start=settled):
        passed, level, gate = protect(delta, *running_state(base, deltas[:count], memory))
        correction += passed - delta
        gates.append((level, gate))
    return Increment(correction, gates)


def _sum(deltas: Sequence[Tensor]) -> Tensor:
    return sum(deltas[1:], deltas[0])
