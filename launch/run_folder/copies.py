"""Copies of a run's models: those that share their weights' disk space, and those that do not."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from forkwise.launch.run_folder.folder import RunFolder
from forkwise.storage.files import copy_files


@contextmanager
def relinking(folder: RunFolder, changing: Path) -> Iterator[None]:
    """Let a block link or remove one model, with none that shares its weights hashed again."""
    with ExitStack() as others:
        for model in {*folder.root.glob("stages/*/model")} - {changing}:
            others.enter_context(folder.output(model).relinking())
        yield


def remove_model(folder: RunFolder, model: Path) -> None:
    with relinking(folder, model):
        folder.output(model).remove()


def link_model(folder: RunFolder, model: Path, target: Path) -> None:
    """Write a model of the run again at `target`, with hard links in place of its weight files."""
    digests = folder.digests(model)
    weights = {name for name in digests if name.endswith(".safetensors")}
    with relinking(folder, target), folder.output(target).folder(digests) as draft:
        copy_files(model, digests.keys() - weights, draft)
        for name in weights:
            try:
                (draft / name).hardlink_to((model / name).resolve())
            except OSError:  # the file system has no hard links, or these are two of them
                copy_files(model, [name], draft)
