"""A transformers folder, read one tensor at a time."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from forkwise.configs.errors import UserError
from forkwise.merge.roles import Architecture, Role, read_architecture

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Entry:
    name: str  # as stored
    file: Path
    shape: tuple[int, ...]
    role: Role


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    architecture: Architecture
    entries: Mapping[str, Entry]  # by key, which is the name without the architecture's prefix

    def find(self, key: str) -> Entry | None:
        """A tied tensor is found under either of its names, whichever one was stored."""
        tied = self.architecture.tied
        keys = (key, *tied) if key in tied else (key,)
        return next((self.entries[k] for k in keys if k in self.entries), None)

    def read(self, key: str) -> Tensor:
        """The tensor in its stored dtype."""
        entry = self.find(key)
        assert entry is not None, key
        with safe_open(entry.file, framework="pt") as file:
            tensor: Tensor = file.get_tensor(entry.name)
        return tensor

    def read_finite(self, key: str) -> Tensor:
        tensor = self.read(key)
        if not tensor.isfinite().all():
            raise UserError(f"{key} in {self.folder} holds NaN or infinity.")
        return tensor


def open_checkpoint(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    files = _weight_files(folder)
    architecture = read_architecture(folder)
    entries = {}
    for file in files:
        for name, shape in _shapes(file).items():
            key = name.removeprefix(architecture.prefix)
            entries[key] = Entry(name, file, shape, architecture.role(key, shape))
    return Checkpoint(folder, architecture, entries)


def check_related(earlier: Checkpoint, last: Checkpoint) -> None:
    """Refuse two checkpoints that differ in anything but their values and their tokens."""
    if reason := _mismatch(earlier, last):
        raise UserError(f"{earlier.folder} and {last.folder} do not belong together: {reason}.")


def _mismatch(earlier: Checkpoint, last: Checkpoint) -> str | None:
    before, after = earlier.architecture, last.architecture
    if before.model_type != after.model_type:
        return f"one is {before.model_type} and the other {after.model_type}"
    if after.tied and not before.tied:
        return "only the later one ties its head to its embeddings"
    for key, entry in {**earlier.entries, **last.entries}.items():
        old, new = earlier.find(key), last.find(key)
        if old is None or new is None:
            if entry.role is not Role.EXTRA:
                return f"only one has {entry.name}"
            continue
        fixed = slice(1 if entry.role is Role.TOKENS else 0, None)
        if old.shape[fixed] != new.shape[fixed]:
            return f"{entry.name} is {old.shape} in one and {new.shape} in the other"
    return None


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


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
