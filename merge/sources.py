"""From the names that a user lists to checkpoints, and the updates between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from textwrap import shorten

from huggingface_hub import snapshot_download

from forkwise.configs.errors import UserError
from forkwise.merge.adapter import CONFIG, adapted, open_adapter
from forkwise.merge.checkpoint import Checkpoint, open_checkpoint

_WANTED = ("*.safetensors", "*.json", "*.txt", "*.model", "*.jinja")
_UNWANTED = ("*/*.safetensors", "*/*.json", "consolidated*")  # other formats of the same weights


@dataclass(frozen=True)
class Update:
    """One stage or expert. Its delta is `end - start`."""

    name: str
    start: Checkpoint
    end: Checkpoint


def open_updates(base: str | Path, others: Sequence[str | Path], in_sequence: bool) -> list[Update]:
    """Each is a model folder, a LoRA adapter's folder, or a Hub id.

    Adapters that name one base share it. That is the listed checkpoint of that name, or else the
    one that the first of them follows.
    """
    if not others:
        raise UserError("There is no stage to merge.")
    opened: list[Checkpoint] = []
    known: dict[str | None, Checkpoint] = {}
    for name in map(str, [base, *others]):
        folder = _folder(name)
        if not (folder / CONFIG).is_file():
            opened.append(open_checkpoint(folder, name))
        elif not opened:
            raise UserError(f"{name} is an adapter. List the model that it adapts first.")
        else:
            adapter = open_adapter(folder, name)
            follows = opened[-1 if in_sequence else 0]
            named = adapter.base_name()
            under = known.setdefault(_identity(named), follows) if named else follows
            opened.append(adapted(under, adapter))
        known[_identity(name)] = opened[-1]
    pairs = pairwise(opened) if in_sequence else [(opened[0], end) for end in opened[1:]]
    return [Update(end.name, start, end) for start, end in pairs]


def _identity(name: str) -> str:
    return str(Path(name).resolve())


def _folder(name: str) -> Path:
    if Path(name).exists() or Path(name).is_absolute():
        return Path(name)
    try:
        return Path(
            snapshot_download(name, allow_patterns=[*_WANTED], ignore_patterns=[*_UNWANTED])
        )
    except (OSError, ValueError) as error:
        reason = shorten(str(error), 200)
        raise UserError(f"{name} is no folder, and the Hub does not give it: {reason}") from error
