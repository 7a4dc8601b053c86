"""Finding, checking and pruning a stage's checkpoints. Importing this needs no torch."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from forkwise.errors import UserError
from forkwise.storage.files import read_versioned, versioned_json
from forkwise.storage.ownership import Output

_FILE, _BARE = "progress.json", "no-tensors"
_RECORD = ".checkpoint-{}.forkwise"


@dataclass
class StageProgress:
    data: str = ""  # the digest of the stage's problems
    metrics: list[dict[str, float]] = field(default_factory=list)  # of each step so far

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(versioned_json(asdict(self)), encoding="utf-8")


def checkpoint_output(checkpoints: Path, step: int) -> Output:
    """Locate one step's checkpoint. It has its own record of files, since the ranks write it."""
    return Output(checkpoints / str(step), checkpoints.parent / _RECORD.format(step))


def write_bare_checkpoint(checkpoints: Path, progress: StageProgress) -> None:
    """Save only a stage's progress. It goes on with the weights at `start`, and a new optimizer."""
    with checkpoint_output(checkpoints, len(progress.metrics)).folder() as draft:
        progress.write(draft)
        (draft / _BARE).touch()


def has_tensors(checkpoint: Path) -> bool:
    return not (checkpoint / _BARE).exists()


def best_output(checkpoints: Path, step: int) -> Output:
    """Locate the model folder that `keep_best` saves at a step."""
    name = f"best-{step}"
    return Output(checkpoints / name, checkpoints.parent / _RECORD.format(name))


def best_step(metrics: Sequence[Mapping[str, float]]) -> int:
    """Find the step with the highest validation accuracy, or 0 if none has been scored.

    Between equals, the lowest latency wins, and then the latest step.
    """
    scored = (
        (row["validation/accuracy"], -row["validation/latency"], step)
        for step, row in enumerate(metrics, 1)
        if "validation/accuracy" in row
    )
    return max(scored, default=(0, 0, 0))[-1]


def numbered_paths(checkpoints: Path) -> dict[int, Path]:
    """Map steps to the paths that are named after them, in order, checkpoints or not."""
    paths = (path for path in checkpoints.glob("*") if re.fullmatch(r"[1-9][0-9]*", path.name))
    return dict(sorted((int(path.name), path) for path in paths))


def latest_checkpoint(checkpoints: Path) -> Path | None:
    """Find the newest checkpoint. Its folder is named after its step only once it is complete."""
    found = reversed(numbered_paths(checkpoints).items())
    return next((folder for step, folder in found if _is_checkpoint(folder, step)), None)


def _is_checkpoint(folder: Path, step: int) -> bool:
    """Reject a copy under another step's number. Accept a damaged one, so that it is reported."""
    try:
        return len(json.loads((folder / _FILE).read_bytes())["metrics"]) == step
    except (OSError, ValueError, KeyError, TypeError):
        return any(folder.glob("*.weight.safetensors"))


def check_latest(checkpoints: Path) -> None:
    """Refuse to resume from a checkpoint that has changed since it was saved."""
    if folder := latest_checkpoint(checkpoints):
        if changed := checkpoint_output(checkpoints, int(folder.name)).changed():
            raise damaged(folder, f"{changed[0].name} is missing or has changed")
        read_progress(checkpoints)


def read_progress(checkpoints: Path) -> StageProgress:
    if (folder := latest_checkpoint(checkpoints)) is None:
        return StageProgress()
    with read_versioned(folder / _FILE, partial(damaged, folder)) as stored:
        return StageProgress(stored["data"], stored["metrics"])


def damaged(folder: Path, cause: Exception | str) -> UserError:
    return UserError(f"{folder} is damaged ({cause}). Delete it to start its stage again.")


def prune_checkpoints(checkpoints: Path, *, keep_latest: bool = True, best: int = 0) -> None:
    """Remove the checkpoints that forkwise saved, and whatever a kill left half written.

    With the latest stays the best model up to its step, and that of the step `best`.
    """
    keep = set()
    if keep_latest:
        steps = best, best_step(read_progress(checkpoints).metrics)
        keep = {latest_checkpoint(checkpoints), *(best_output(checkpoints, n).path for n in steps)}
    for record in checkpoints.parent.glob(_RECORD.format("*")):
        name = re.fullmatch(_RECORD.format("((?:best-)?[0-9]+)"), record.name)
        if name and checkpoints / name[1] not in keep:
            Output(checkpoints / name[1], record).remove()
    if not keep_latest:
        with suppress(OSError):  # the user has files in it
            checkpoints.rmdir()
