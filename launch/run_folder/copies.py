"""Copies of a run's models: those that share their weights' disk space, and those that do not."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from forkwise.launch.run_folder.folder import RunFolder


def copy_files(model: Path, names: Iterable[str], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(model / name, target / name)


def link_model(folder: RunFolder, model: Path, target: Path) -> None:
    """Write a model of the run again at `target`, with hard links in place of its weight files."""
    digests = folder.digests(model)
    weights = {name for name in digests if name.endswith(".safetensors")}
    source = folder.output(model)
    with source.relinking(), folder.output(target).folder(digests) as draft:
        copy_files(model, digests.keys() - weights, draft)
        for name in weights:
            try:
                (draft / name).hardlink_to((model / name).resolve())
            except OSError:  # the file system has no hard links, or these are two of them
                copy_files(model, [name], draft)
