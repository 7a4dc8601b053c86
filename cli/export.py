"""The `export` command."""

from typing import Annotated

from typer import Option

from forkwise.cli.options import RunDir
from forkwise.configs.schema import Dtype, Export
from forkwise.launch.export.export import export_run
from forkwise.launch.run_folder.folder import RunFolder


def export(
    run: RunDir,
    repo: Annotated[str | None, Option(help="Upload to this Hub repository, owner/name.")] = None,
    public: Annotated[bool, Option("--public", help="Make the repository public.")] = False,
    gguf: Annotated[bool, Option("--gguf", help="Add model.gguf, for llama.cpp.")] = False,
    licence: Annotated[str | None, Option("--license", help="The card's licence.")] = None,
    dtype: Annotated[Dtype, Option(help="The weights' dtype. auto is the base model's.")] = "auto",
) -> None:
    """Check a run's final model, write it with a model card to RUN/export, and upload that."""
    export_run(RunFolder(run), Export(repo, public, gguf, licence, dtype))
