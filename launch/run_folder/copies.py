"""Copies of a run's models: those that share their weights' disk space, and those that do not."""

from collections.abc import Collection, Iterator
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
    with linked_model(folder, model, target):
        pass


@contextmanager
def linked_model(folder: RunFolder, model: Path, target: Path) -> Iterator[Path]:
    """Do what `link_model` does, and yield the draft, to which a block may add files."""
    digests = folder.digests(model)
    with relinking(folder, target), folder.output(target).folder(digests) as draft:
        link_files(model, digests, draft)
        yield draft


def link_files(source: Path, names: Collection[str], target: Path) -> None:
    """Copy files into another folder, with hard links in place of those that hold tensors."""
    tensors = {name for name in names if name.endswith(".safetensors")}
    copy_files(source, {*names} - tensors, target)
    for name in tensors:
        (target / name).parent.mkdir(exist_ok=True)
        try:
            (target / name).hardlink_to((source / name).resolve())
        except OSError:  # the file system has no hard links, or these are two of them
            copy_files(source, [name], target)
