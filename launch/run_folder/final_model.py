"""A run's `model/`, which is a copy of its last merge."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from forkwise.launch.run_folder.folder import RunFolder


def merged_models(folder: RunFolder) -> list[Path]:
    """List the merges that `model/` may be a copy of, the latest first."""
    stages = reversed(folder.finished().items())
    return [folder.stage_model(name) for name, stage in stages if stage["kind"] == "merge"]


def is_copy(folder: RunFolder, copy: Path, digests: Mapping[str, str]) -> bool:
    """Whether the folder `copy` has a file of each of these names and digests."""
    return all(folder.output(copy).holds(name, sha256) for name, sha256 in digests.items())


def copy_model(folder: RunFolder, model: Path, target: Path) -> None:
    """Copy a model of the run without the files that the user keeps beside it."""
    for name in folder.digests(model):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(model / name, target / name)


def write_final_model(folder: RunFolder, last: Path) -> None:
    digests = folder.digests(last)
    if not is_copy(folder, folder.model, digests):
        with folder.output(folder.model).folder(digests) as draft:
            copy_model(folder, last, draft)
