"""A run's `model/`, which is a copy of its last merge."""

from collections.abc import Mapping
from pathlib import Path

from forkwise.launch.run_folder.folder import RunFolder
from forkwise.storage.files import copy_files


def merged_models(folder: RunFolder) -> list[Path]:
    """List the merges that `model/` may be a copy of, the latest first."""
    stages = reversed(folder.finished().items())
    return [folder.stage_model(name) for name, stage in stages if stage["kind"] == "merge"]


def is_copy(folder: RunFolder, copy: Path, digests: Mapping[str, str]) -> bool:
    """Whether the folder `copy` has a file of each of these names and digests."""
    return all(folder.output(copy).holds(name, sha256) for name, sha256 in digests.items())


def write_final_model(folder: RunFolder, last: Path) -> None:
    """Copy the last merge. With a hard link, an edit of `model/` would ruin its only other copy."""
    digests = folder.digests(last)
    if not is_copy(folder, folder.model, digests):
        with folder.output(folder.model).folder(digests) as draft:
            copy_files(last, digests, draft)
