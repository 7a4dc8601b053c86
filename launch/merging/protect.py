"""One stage's merge by activations: sample both sides, fit, check, and back off if need be."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch

from forkwise.configs.schema import Merge
from forkwise.console import console
from forkwise.engine.reasoner import Reasoner
from forkwise.errors import UserError
from forkwise.launch.merging.check import GainCheck
from forkwise.launch.merging.sampling import general_traces, size, stage_traces
from forkwise.launch.merging.stage_data import StageData
from forkwise.merge.activations.fit import Fit, FitPlan
from forkwise.merge.activations.memory import StageMemory
from forkwise.merge.activations.moments import default_tokens
from forkwise.merge.conflicts import Conflict
from forkwise.merge.io.checkpoint import Checkpoint, open_checkpoint
from forkwise.merge.io.roles import Role
from forkwise.merge.io.sources import Update
from forkwise.merge.io.writer import amend_config, copy_side_files
from forkwise.merge.merge import Progress, merged_tensors, update_sizes
from forkwise.merge.tensors import MergePlan
from forkwise.models.precision import release_device
from forkwise.storage.shards import write_weights

_SHARES = (1.0, 0.5, 0.25, 0.0)  # of the correction. With none, the model is the stage's own

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageMerge:
    update: Update  # between two folders with the same vocabulary
    data: StageData
    memory: StageMemory | None
    is_pretrained: bool  # whether the running model knows more than its stages taught it
    whole_tokens: Collection[str]
    settings: Merge
    seed: int
    device: torch.device
    load: Callable[[Path], Reasoner]
    stop_sampling: Callable[[], None] = lambda: None  # frees the device for the fit

    def protects(self) -> bool:
        return self.is_pretrained or self.memory is not None


def merge_by_activations(
    merge: StageMerge, out: Path, progress: Progress | None = None
) -> tuple[list[Conflict], dict[str, Any]]:
    """Write the moments into `out` and, if there is anything to protect, the merged model.

    Returns the report's rows, and what the summary says of the tokens and the check.
    """
    plan = _sample(merge)
    merge.stop_sampling()
    release_device()
    fit, end = Fit(plan, out), merge.update.end
    details = {
        "tokens": {"stage": size(plan.traces), "general": size(plan.general)},
        "earlier_stages": merge.memory.stages if merge.memory else 0,
    }
    if not merge.protects():
        fit.remember_only()
        return update_sizes(merge.update), details
    copy_side_files(end, out)
    amend_config(out, end.architecture, torch.float32)
    write_weights(fit.tensors(progress), out)
    release_device()
    check = _back_off(merge, out)
    return fit.conflicts(check["share"]), details | {"check": check}


def _sample(merge: StageMerge) -> FitPlan:
    update, settings = merge.update, merge.settings
    tokens = settings.tokens or default_tokens(_widest_input(update.end))
    reasoner = merge.load(update.end.folders[-1])
    if not (traces := stage_traces(reasoner, merge.data, tokens)):
        raise UserError(f"{update.name} cannot be merged: none of its rows fits the model.")
    ids = reasoner.vocabulary.tokenizer.get_vocab()
    whole_rows = {ids[token] for token in merge.whole_tokens if token in ids}
    del reasoner
    release_device()
    general = []
    if merge.is_pretrained:
        rng = Random(f"{merge.seed}/{update.name}/general")
        running = merge.load(update.start.folders[-1])
        general = general_traces(running, tokens, merge.data.batch_size, rng)
    strength = settings.strength
    return FitPlan(update, traces, general, merge.memory, strength, whole_rows, merge.device)


def _widest_input(checkpoint: Checkpoint) -> int:
    axes = {Role.LINEAR: 1, Role.TRANSPOSED: 0}
    return max(e.shape[axes[e.role]] for e in checkpoint.entries.values() if e.role in axes)


def _back_off(merge: StageMerge, out: Path) -> dict[str, Any]:
    """Move the model in `out` towards the stage's own weights until it passes the check."""
    update, tried, held = merge.update, [], 1.0
    start, end = update.start.folders[-1], update.end.folders[-1]
    check = GainCheck(start, end, merge.data, merge.settings.check.keep, merge.load)
    for share in _SHARES:
        if share < held:
            correction = Update(update.name, update.end, open_checkpoint(out))
            write_weights(merged_tensors(MergePlan([correction], step=share / held)), out)
            held = share
        if not share:
            break
        missed, means = check.missed(out)
        tried.append({"share": share, **means, "missed": missed})
        if not missed:
            break
    ours, stage = (_listed(each) for each in (means, check.stage_means()))
    if share and ours:
        console.print(f"{update.name} on held-out rows: {stage}. Merged: {ours}.")
    if share < 1:
        _log.warning(
            "%s: the full protection would lose the stage's gain in %s, so %s of it is applied.",
            *(update.name, tried[0]["missed"], f"{share:.0%}" if share else "none"),
        )
    return {"share": share, "stage": check.stage_means(), "tried": tried}


def _listed(means: Mapping[str, float]) -> str:
    return ", ".join(f"{metric} {value:.3g}" for metric, value in means.items())
