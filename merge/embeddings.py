"""Merging embeddings and LM heads: rows are matched by token, and read in chunks to save memory."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor

from forkwise.configs.schema import Memory
from forkwise.errors import UserError
from forkwise.merge.conflicts import Conflict
from forkwise.merge.io.checkpoint import Checkpoint
from forkwise.merge.io.sources import Update
from forkwise.merge.methods.continual import Method, running_state
from forkwise.merge.methods.protect import Gated, protect_inputs

TokenIds = Mapping[str, int]

_CHUNK = 2**22  # entries that are held in float32 at once
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class TokenTable:
    """One tensor in several checkpoints, with its rows in the order of the template's."""

    values: Mapping[Checkpoint, Tensor]
    sources: Mapping[Checkpoint, Tensor]  # the row behind each of the template's, or -1
    template: Checkpoint

    def chunks(self) -> Iterator[slice]:
        table = self.values[self.template]
        height = max(_CHUNK // table[0].numel(), 1)
        return (slice(at, at + height) for at in range(0, len(table), height))

    def template_rows(self, rows: slice) -> Tensor:
        return self.values[self.template][rows].to(torch.float32, copy=True)

    def read(self, checkpoint: Checkpoint, rows: slice) -> Tensor:
        """Read a checkpoint's rows in float32, taking the template's for those that it lacks."""
        found, sources = self.template_rows(rows), self.sources[checkpoint][rows]
        found[sources >= 0] = self.values[checkpoint][sources[sources >= 0]].float()
        return found

    def delta(self, start: Checkpoint, end: Checkpoint, rows: slice) -> Tensor:
        """Return `end - start` for some rows, with zeros in the rows that either lacks."""
        change = self.read(end, rows) - self.read(start, rows)
        change[(self.sources[start][rows] < 0) | (self.sources[end][rows] < 0)] = 0
        return change


class GatedHead:
    """The correction that `gcwm-protect` adds to the LM head's deltas from `settled` on."""

    def __init__(
        self,
        table: TokenTable,
        updates: Sequence[Update],
        settled: int,
        method: Method,
        device: str,
    ) -> None:
        self._table, self._base, self._new = table, updates[0].start, updates[settled:]
        counts = range(settled + 1, len(updates) + 1)
        self._gates = [_gate(table, updates[:count], method.memory, device) for count in counts]
        self._squares = torch.zeros(2 + len(self._new))  # of the base, the correction, each delta
        self._share = 1.0
        if method.cap is not None:  # the cap is of the whole matrix, so all rows are read first
            squares = torch.zeros(2)
            for added, deltas in map(self._uncapped, table.chunks()):
                squares += torch.stack([added, torch.stack(deltas).sum(0)]).square().sum((1, 2))
            self._share = method.allowed_share(*squares.sqrt().tolist())

    def correction(self, rows: slice) -> Tensor:
        added, deltas = self._uncapped(rows)
        added *= self._share
        members = (self._table.read(self._base, rows), added, *deltas)
        self._squares += torch.stack([member.square().sum() for member in members])
        return added

    def _uncapped(self, rows: slice) -> tuple[Tensor, list[Tensor]]:
        """Return the uncapped correction of some rows, and their new deltas."""
        table = self._table
        deltas = [table.delta(update.start, update.end, rows) for update in self._new]
        pairs = zip(deltas, self._gates, strict=True)
        added = torch.stack([delta @ change for delta, (change, _, _) in pairs]).sum(0)
        added[table.sources[self._new[0].start][rows] < 0] = 0
        return added, deltas

    def conflicts(self, name: str) -> list[Conflict]:
        """Report each new update's conflict. Call it once every row has had its correction."""
        weight, correction, *sizes = self._squares.sqrt().tolist()
        return [
            Conflict(name, update.name, level, gate, size, weight, correction)
            for update, (_, level, gate), size in zip(self._new, self._gates, sizes, strict=True)
        ]


def _gate(table: TokenTable, updates: Sequence[Update], memory: Memory, device: str) -> Gated:
    """Gate the last update. The tensor is the (d_in, d_in) factor that gives its correction."""
    total: Tensor | int = 0
    for rows in table.chunks():
        *before, delta = (table.delta(update.start, update.end, rows) for update in updates)
        weight, earlier = running_state(table.read(updates[0].start, rows), before, memory)
        members = torch.stack([delta, weight, *earlier]).to(device)
        total = total + members.mT @ members
    assert isinstance(total, Tensor)
    passing, level, gate = protect_inputs(total[0], total[1], list(total[2:]))
    passing.diagonal().sub_(1)
    return passing.cpu(), level, gate


def read_vocabulary(folders: Sequence[Path]) -> TokenIds | None:
    """Read the token ids of the last folder that has a tokenizer."""
    # Given only a config, AutoTokenizer may build an empty tokenizer instead of failing.
    found = [f for f in folders if any((f / name).is_file() for name in _TOKENIZER_FILES)]
    if not found:
        return None
    folder = found[-1]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exception
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load the tokenizer in {folder}: {reason}") from error
    return dict(tokenizer.get_vocab())


def match_rows(
    old: TokenIds, new: TokenIds, old_rows: int, new_rows: int, whole_tokens: Collection[str]
) -> Tensor:
    """Map each new row to the old row that it continues, or to -1 if it keeps its whole update."""
    # A row with no token is padding, and continues the old row in its place if that was too.
    taken = set(old.values())
    sources = [-1 if row in taken else row for row in range(new_rows)]
    for token, row in new.items():
        if row < new_rows:
            sources[row] = -1 if token in whole_tokens else old.get(token, -1)
    return torch.tensor([source if source < old_rows else -1 for source in sources])
