"""A transformers folder, read one tensor at a time."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forkwise.errors import UserError
from forkwise.merge.io.configuration import differences
from forkwise.merge.io.roles import Architecture, Role, read_architecture
from forkwise.storage.shards import INDEX, WEIGHTS


@dataclass(frozen=True)
class TensorEntry:
    name: str  # as stored
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    load: Callable[[], Tensor]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str  # what error messages call it
    folders: tuple[Path, ...]  # of its config and tokenizer; a later one's files take precedence
    architecture: Architecture
    entries: Mapping[str, TensorEntry]  # by key: the name without the architecture's prefix

    def find(self, key: str) -> TensorEntry | None:
        """Look a tensor up. A tied one is found under either name, whichever was stored."""
        tied = self.architecture.tied
        keys = (key, *tied) if key in tied else (key,)
        return next((self.entries[k] for k in keys if k in self.entries), None)

    def entry(self, key: str) -> TensorEntry:
        entry = self.find(key)
        assert entry is not None, key
        return entry

    def read(self, key: str) -> Tensor:
        """Load a tensor in its stored precision or a higher one, and refuse NaN or infinity."""
        tensor = self.entry(key).load()
        # A NaN anywhere gives NaN for both ends, and this needs no second tensor.
        if tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
            raise UserError(f"{self.entry(key).name} in {self.name} holds NaN or infinity.")
        return tensor


def open_checkpoint(folder: Path, name: str | None = None) -> Checkpoint:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    files = _weight_files(folder)
    architecture = read_architecture(folder)
    entries = {}
    for entry in (entry for file in files for entry in read_entries(file)):
        key = entry.name.removeprefix(architecture.prefix)
        entries[key] = replace(entry, role=architecture.role(key, entry.shape))
    return Checkpoint(name or str(folder), (folder,), architecture, entries)


def read_entries(path: Path) -> list[TensorEntry]:
    """List the tensors of a safetensors file, with no role given yet."""

    def load(name: str) -> Tensor:
        # Opened anew each time, so that no page of the file stays mapped.
        with safe_open(path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            mapped = {name: file.get_tensor(name) for name in names}  # no value is read
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    return [
        TensorEntry(name, tuple(tensor.shape), tensor.dtype, Role.EXTRA, partial(load, name))
        for name, tensor in mapped.items()
    ]


def check_related(earlier: Checkpoint, last: Checkpoint) -> None:
    """Refuse two checkpoints that differ in anything but their values and their tokens."""
    if reason := _mismatch(earlier, last):
        raise UserError(f"{earlier.name} and {last.name} do not belong together: {reason}.")


def _mismatch(earlier: Checkpoint, last: Checkpoint) -> str | None:
    before, after = earlier.architecture, last.architecture
    if before.model_type != after.model_type:
        return f"one is {before.model_type} and the other {after.model_type}"
    if after.tied and not before.tied:
        return "only the later one ties its head to its embeddings (tie_word_embeddings)"
    if before.tied and not after.tied and not _untied_by_training(earlier, last):
        return "tie_word_embeddings is true in one and false in the other"
    for key, entry in {**earlier.entries, **last.entries}.items():
        old, new = earlier.find(key), last.find(key)
        if old is None or new is None:
            if entry.role is not Role.EXTRA:
                return f"only one has {entry.name}"
            continue
        fixed = slice(1 if entry.role is Role.TOKENS else 0, None)
        if old.shape[fixed] != new.shape[fixed]:
            return f"{entry.name} is {old.shape} in one and {new.shape} in the other"
    return ", and ".join(differences(before.configuration, after.configuration)) or None


def _untied_by_training(earlier: Checkpoint, last: Checkpoint) -> bool:
    """Say whether a stage gave the head its own weights, which started from the embeddings."""
    first, *others = (earlier.entry(key) for key in earlier.architecture.tied)
    was_tied = all(other is first or torch.equal(other.load(), first.load()) for other in others)
    return was_tied and last.architecture.head in last.entries


def _weight_files(folder: Path) -> list[Path]:
    # The same order of preference as transformers, for a folder that has both.
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise UserError(f"{folder} has no safetensors weights ({WEIGHTS} or {INDEX}).")
    try:
        names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / INDEX} is not a safetensors index.") from error
