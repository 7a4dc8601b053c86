"""Where an unfinished stage stands. Reading this needs no torch; `rl/saving.py` has the tensors."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from forkwise.configs.errors import UserError

FORMAT_VERSION = 1
_FILE = "progress.json"


class Paused(Exception):
    """The run was asked to stop, and the same command will go on from here."""


@dataclass
class Progress:
    data: str = ""  # the digest of the stage's problems
    metrics: list[dict[str, float]] = field(default_factory=list)  # of each step so far

    def write(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / _FILE).write_text(json.dumps(stored), encoding="utf-8")


def latest(checkpoints: Path) -> Path | None:
    """A checkpoint is a folder that is named by its step, once it is whole."""
    whole = [path for path in checkpoints.glob("*") if path.name.isdecimal()]
    return max(whole, key=lambda path: int(path.name), default=None)


def read_progress(checkpoints: Path) -> Progress:
    if (folder := latest(checkpoints)) is None:
        return Progress()
    try:
        stored = json.loads((folder / _FILE).read_text(encoding="utf-8"))
        if stored["format_version"] <= FORMAT_VERSION:
            return Progress(stored["data"], stored["metrics"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(folder, error) from error
    raise UserError(f"{folder} was written by a newer forkwise; upgrade to go on from it")


def damaged(folder: Path, cause: Exception) -> UserError:
    return UserError(f"{folder} is damaged ({cause}). Delete it to start its stage again.")


def prune(checkpoints: Path) -> None:
    """All but the latest, and whatever a kill left half written."""
    keep = latest(checkpoints)
    for path in checkpoints.glob("*"):
        if path != keep:
            shutil.rmtree(path)
