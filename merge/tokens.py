"""Tensors with one row for each token, whose rows may have been added or moved by a stage."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor

from forkwise.configs.errors import UserError

Vocabulary = Mapping[str, int]

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def read_vocabulary(folders: Sequence[Path]) -> Vocabulary | None:
    """That of the last folder with a tokenizer."""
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
    old: Vocabulary, new: Vocabulary, old_rows: int, new_rows: int, whole: Collection[str]
) -> Tensor:
    """For each new row, the old row that it continues, or -1 if it keeps its whole update."""
    # A row with no token is padding, and continues the old row in its place if that was too.
    taken = set(old.values())
    sources = [-1 if row in taken else row for row in range(new_rows)]
    for token, row in new.items():
        if row < new_rows:
            sources[row] = -1 if token in whole else old.get(token, -1)
    return torch.tensor([source if source < old_rows else -1 for source in sources])
