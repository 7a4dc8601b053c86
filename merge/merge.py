"""Merging whole checkpoints, one tensor at a time."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from forkwise.merge.conflicts import Conflict
from forkwise.merge.devices import map_on_devices
from forkwise.merge.io.roles import MATRICES
from forkwise.merge.io.sources import Update
from forkwise.merge.io.writer import amend_config, copy_side_files
from forkwise.merge.tensors import MergePlan, Merger
from forkwise.storage.shards import write_weights

Progress = Callable[[int, int], None]  # tensors done, tensors in all

_MAX_ROUNDING = 0.25  # as a share of an update

_log = logging.getLogger(__name__)


def write_merge(
    plan: MergePlan,
    folder: Path,
    dtype: torch.dtype | None = None,
    progress: Progress | None = None,
    stands_for: Sequence[Update] = (),
) -> list[Conflict]:
    """Merge into an empty folder, by default in the last stage's dtype if it loses no update.

    If the plan's one update is itself a merge, `stands_for` has the stages that choose the dtype.
    """
    merger = Merger(plan)
    entries, conflicts = merger.template.entries, []
    stored = (stands_for[-1].end if stands_for else merger.template).entry(merger.matrices[0]).dtype
    wider = None if dtype else _wider_dtype(merger, plan, stands_for, stored)
    dtype = dtype or wider or (stored if stands_for else None)

    results = map_on_devices(partial(merger.merge, dtype=dtype), entries, plan.devices)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for done, entry in enumerate(entries.values(), start=1):
            tensor, found = next(results)
            conflicts.extend(found)
            yield entry.name, tensor
            del tensor
            if progress:
                progress(done, len(entries))

    copy_side_files(merger.template, folder)
    amend_config(folder, merger.template.architecture, dtype or stored)
    with closing(results):
        write_weights(tensors(), folder)
    return conflicts


def merged_tensors(plan: MergePlan) -> Iterator[tuple[str, Tensor]]:
    """Yield each merged tensor under its stored name, on the first device and with no report."""
    merger = Merger(plan)
    for key, entry in merger.template.entries.items():
        yield entry.name, merger.merge(key, plan.devices[0], None)[0]


def update_sizes(update: Update) -> list[Conflict]:
    """Report the size of an update in each matrix, for a merge that has no method to run."""
    rows = []
    for key, entry in update.end.entries.items():
        if entry.role in MATRICES:
            start = update.start.read(key).float()
            size, weight = float((update.end.read(key) - start).norm()), float(start.norm())
            rows.append(Conflict(entry.name, update.name, None, None, size, weight, 0.0))
    return rows


def _wider_dtype(
    merger: Merger, plan: MergePlan, stages: Sequence[Update], stored: torch.dtype
) -> torch.dtype | None:
    """Return float32 if the stored dtype would blur an update in its smallest changed matrix."""
    entries = merger.template.entries
    if stored.itemsize >= 4 or not plan.step:
        return None

    @cache
    def rounding(key: str) -> float:
        exact, _ = merger.merge(key, plan.devices[0], torch.float32)
        return float((exact.to(stored) - exact).norm())

    keys = sorted(merger.matrices, key=lambda key: math.prod(entries[key].shape))
    for update in stages or plan.updates[plan.settled :]:
        for key in keys:
            if size := float((update.end.read(key).float() - update.start.read(key)).norm()):
                if _MAX_ROUNDING * plan.step * size < rounding(key) < math.inf:
                    _log.warning("Writing float32: %s would blur %s.", stored, update.name)
                    return torch.float32
                break
    return None
