"""From the names that a user lists to checkpoints, and the updates between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from textwrap import shorten

from huggingface_hub import snapshot_download

from forkwise.configs.hub_ids import split_revision
from forkwise.errors import UserError
from forkwise.merge.io.adapter import CONFIG, apply_adapter, open_adapter
from forkwise.merge.io.checkpoint import Checkpoint, open_checkpoint

_WANTED = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
_UNWANTED = ["*/*.safetensors", "*/*.json", "consolidated*"]  # other formats of the same weights


@dataclass(frozen=True)
class Update:
    """One stage or expert. Its delta is `end - start`."""

    name: str
    start: Checkpoint
    end: Checkpoint


def open_updates(
    base: str | Path, others: Sequence[str | Path], in_sequence: bool, stacked: bool | None = None
) -> list[Update]:
    """Open the updates to `base`. Each name is a model folder, a LoRA folder, or a Hub id.

    An adapter that follows another is either `stacked` on it, or that same adapter trained on.
    Their files do not tell which: PEFT names the first base in both cases.
    """
    if not others:
        raise UserError("There is no stage to merge.")
    opened: list[Checkpoint] = []
    adapter_base: Checkpoint | None = None  # what the previous one adapts, if it was an adapter
    for name in map(str, [base, *others]):
        folder = _folder(name)
        if not (folder / CONFIG).is_file():
            opened.append(open_checkpoint(folder, name))
            adapter_base = None
            continue
        if not opened:
            raise UserError(f"{name} is an adapter. List the model that it adapts first.")
        if in_sequence and adapter_base and stacked is None:
            raise UserError(
                f"The adapter {name} follows another. Give --adapters stacked if it was trained "
                "on top of that one, --adapters continued if it is that one trained further, "
                "or --experts if both were trained from the base."
            )
        if stacked or not adapter_base:
            adapter_base = opened[-1 if in_sequence else 0]
        opened.append(apply_adapter(adapter_base, open_adapter(folder, name)))
    pairs = pairwise(opened) if in_sequence else [(opened[0], end) for end in opened[1:]]
    return [Update(end.name, start, end) for start, end in pairs]


def _folder(name: str) -> Path:
    if Path(name).exists() or Path(name).is_absolute():
        return Path(name)
    repo, revision = split_revision(name)
    try:
        return Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=_WANTED, ignore_patterns=_UNWANTED
            )
        )
    except (OSError, ValueError) as error:
        reason = shorten(str(error), 200)
        raise UserError(f"{name} is no folder, and the Hub does not give it: {reason}") from error
