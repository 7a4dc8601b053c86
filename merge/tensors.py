"""The merged value of each tensor of a checkpoint, by its role.

The paper measures every delta from one base. Here each is measured from the checkpoint that its
stage started from, because otherwise a later delta would count the earlier stages again.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from forkwise.errors import UserError
from forkwise.merge.conflicts import Conflict
from forkwise.merge.embeddings import GatedHead, TokenTable, match_rows, read_vocabulary
from forkwise.merge.io.checkpoint import Checkpoint, TensorEntry, check_related
from forkwise.merge.io.roles import MATRICES, Role
from forkwise.merge.io.sources import Update
from forkwise.merge.methods.continual import Method, merge_increment

_Merged = tuple[Tensor, list[Conflict]]


@dataclass(frozen=True)
class MergePlan:
    """The result is `updates[settled].start`, plus `step` times what the method adds to it."""

    updates: Sequence[Update]
    settled: int = 0  # how many of them that model holds already
    method: Method | None = None  # with none, the plain sum and no report
    step: float = 1.0
    whole_tokens: Collection[str] = ()  # whose rows keep their whole update, as new tokens' do
    devices: Sequence[str] = ("cpu",)  # each of which merges one matrix at a time


class Merger:
    """Merges tensor by tensor. It checks its inputs first, so a mismatch is found at once."""

    def __init__(self, plan: MergePlan) -> None:
        self._plan = plan
        self._vocabulary = cache(lambda checkpoint: read_vocabulary(checkpoint.folders))
        new = plan.updates[plan.settled :]
        self._running = new[0].start
        # The new deltas of a sequence sum to its last checkpoint less the running model.
        continued = {update.start for update in new}
        ends = [update.end for update in new if update.end not in continued]
        self.template = max(reversed(ends), key=self._completeness)  # gives names and side files
        self._experts = [end for end in ends if end is not self.template]
        self._all = list(dict.fromkeys(c for u in plan.updates for c in (u.start, u.end)))
        self._new = list(dict.fromkeys(c for u in new for c in (u.start, u.end)))
        for checkpoint in self._all:
            check_related(checkpoint, self.template)
        for expert in self._experts:
            self._check_tokens(expert)
        entries = self.template.entries
        self.matrices = [key for key, entry in entries.items() if entry.role in MATRICES]
        if not self.matrices:
            raise UserError(f"{self.template.name} holds no linear layers.")
        self._sources = {
            key: {checkpoint: self._source_rows(key, checkpoint) for checkpoint in self._all}
            for key, entry in entries.items()
            if entry.role is Role.TOKENS
        }

    def merge(self, key: str, device: str, dtype: torch.dtype | None) -> _Merged:
        """Merge one tensor, by default in the template's dtype, and report its conflicts."""
        entry = self.template.entries[key]
        shared = entry.dtype.is_floating_point and all(c.find(key) for c in self._all)
        if entry.role is Role.EXTRA and not shared:
            return entry.load(), []
        dtype = dtype or entry.dtype
        # Only a method looks at the stages that the running model holds already.
        corrected = self._plan.method is not None and (entry.role in MATRICES or self._gates(entry))
        values = {each: each.read(key) for each in (self._all if corrected else self._new)}
        if entry.role is Role.TOKENS:
            return self._table(key, values, dtype, device)
        conflicts: list[Conflict] = []
        old, new = values[self._running].float(), values[self.template].float()
        for expert in self._experts:
            new = new + (values[expert] - old)
        merged = torch.lerp(old, new, self._plan.step)  # exact at steps of 0 and 1
        if entry.role in MATRICES and self._plan.method:
            del old, new
            correction, conflicts = self._correction(key, values, self._plan.method, device)
            merged.add_(correction, alpha=self._plan.step)
        return self._cast(key, merged, dtype), conflicts

    def _correction(
        self, key: str, values: dict[Checkpoint, Tensor], method: Method, device: str
    ) -> _Merged:
        plan, entry = self._plan, self.template.entries[key]

        def oriented(matrix: Tensor) -> Tensor:
            return matrix.T if entry.role is Role.TRANSPOSED else matrix

        def read(checkpoint: Checkpoint) -> Tensor:
            return oriented(values[checkpoint]).to(device, torch.float32).contiguous()

        base = read(plan.updates[0].start)
        deltas = [read(update.end) - read(update.start) for update in plan.updates]
        result = merge_increment(base, deltas, plan.settled, method)
        weight, added = float(base.norm()), float(result.correction.norm())
        new = zip(plan.updates[plan.settled :], deltas[plan.settled :], result.gates, strict=True)
        conflicts = [
            Conflict(entry.name, update.name, level, gate, float(delta.norm()), weight, added)
            for update, delta, (level, gate) in new
        ]
        return oriented(result.correction).cpu(), conflicts

    def _gates(self, entry: TensorEntry) -> bool:
        """Whether this is an LM head, and the method one that corrects it."""
        is_head = self.template.find(self.template.architecture.head) is entry
        return (
            is_head and self._plan.method is not None and self._plan.method.name == "gcwm-protect"
        )

    def _table(
        self, key: str, values: dict[Checkpoint, Tensor], dtype: torch.dtype, device: str
    ) -> _Merged:
        plan, entry, method = self._plan, self.template.entries[key], self._plan.method
        table, head = TokenTable(values, self._sources[key], self.template), None
        if method and self._gates(entry):
            head = GatedHead(table, plan.updates, plan.settled, method, device)
        merged = torch.empty(entry.shape, dtype=dtype)
        for rows in table.chunks():
            old, new = table.read(self._running, rows), table.template_rows(rows)
            for expert in self._experts:
                new += table.delta(self._running, expert, rows)
            if head:
                new += head.correction(rows)
            merged[rows] = self._cast(key, old.lerp_(new, plan.step), dtype)
        return merged, head.conflicts(entry.name) if head else []

    def _cast(self, key: str, merged: Tensor, dtype: torch.dtype) -> Tensor:
        if not (merged := merged.to(dtype)).isfinite().all():
            raise UserError(f"{key} overflows {dtype} at a step of {self._plan.step}.")
        return merged

    def _completeness(self, checkpoint: Checkpoint) -> tuple[int, bool]:
        return len(self._vocabulary(checkpoint) or ()), not checkpoint.architecture.tied

    def _check_tokens(self, expert: Checkpoint) -> None:
        kept = self._vocabulary(self.template) or {}
        if lost := sorted((self._vocabulary(expert) or {}).keys() - kept.keys()):
            raise UserError(
                f"{expert.name} has the token {lost[0]!r}, which {self.template.name} lacks. "
                "One of the experts must have the tokens of them all."
            )

    def _source_rows(self, key: str, earlier: Checkpoint) -> Tensor:
        """Map each of the template's rows to the earlier checkpoint's row for its token, or -1."""
        old, new = self._vocabulary(earlier), self._vocabulary(self.template)
        entry = self.template.entries[key]
        old_rows, new_rows = earlier.entry(key).shape[0], entry.shape[0]
        if old_rows != new_rows and (old is None or new is None):
            bare = earlier if old is None else self.template
            raise UserError(
                f"{entry.name} goes from {old_rows} rows to {new_rows}, "
                f"and {bare.name} has no tokenizer to match them by."
            )
        whole_tokens = self._plan.whole_tokens
        return match_rows(old or new or {}, new or old or {}, old_rows, new_rows, whole_tokens)
