"""Merging embeddings and LM heads: rows are matched by token, and read in chunks to save memory."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor

from forkwise.errors import UserError
from forkwise.merge.io.checkpoint import Checkpoint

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
