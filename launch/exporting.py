"""The `export` command, and the export at the end of a run."""

import logging
import re
import shlex
import shutil
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Config, Export
from forkwise.data.files import appearing
from forkwise.launch.arguments import RunDir
from forkwise.launch.console import quiet_libraries
from forkwise.launch.export_check import check_reload
from forkwise.launch.run_folder import RunFolder
from forkwise.report.record import RunRecord

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_log = logging.getLogger(__name__)


def export(
    run: RunDir,
    repo: Annotated[str | None, Option(help="Upload to this Hub repository, owner/name.")] = None,
    public: Annotated[bool, Option("--public", help="It is private otherwise.")] = False,
    gguf: Annotated[bool, Option("--gguf", help="Add model.gguf, for llama.cpp.")] = False,
    licence: Annotated[str | None, Option("--license", help="In place of the base's.")] = None,
) -> None:
    """Check a run's final model, write it with a model card to RUN/export, and upload that."""
    export_run(RunFolder(run), Export(repo, public, gguf, licence))


def check_export(config: Config) -> None:
    """What would stop the export at the end of a long run stops it now."""
    _check_settings(config.export)
    if config.export.gguf and config.model.name:
        from forkwise.engine.gguf_file import check_gguf
        from forkwise.launch.planning import model_config

        check_gguf(model_config(config))
    if config.export.repo:
        from forkwise.launch.hub import claim

        claim(config.export)


def export_run(folder: RunFolder, settings: Export) -> None:
    _check_settings(settings)
    record = folder.as_record()
    if not record.is_finished() or not folder.model.is_dir():
        raise UserError(f"{folder.root} has no final model yet: give its `run` command again")
    from forkwise.launch import hub

    ours = {"README.md", *(path.name for path in folder.model.iterdir())}
    for path in folder.export.glob("[!.]*"):
        if path.name not in ours and not hub.OUR_WEIGHTS.fullmatch(path.name):
            raise UserError(f"an export replaces {folder.export}: move {path.name} out of it first")
    there = hub.claim(settings) if settings.repo else []
    metadata = hub.lineage(record.config.model.name)
    if settings.license:
        metadata = {key: value for key, value in metadata.items() if key == "base_model"}
        metadata["license"] = settings.license
    if "license" not in metadata:
        _log.warning("The card names no licence, since no base model gives one: see --license.")
    _write(folder, record, settings, metadata)
    print(f"The export is in {folder.export}", flush=True)
    if settings.repo:
        again = ["forkwise", "export", str(folder.root), "--repo", settings.repo]
        again += [f"--{flag}" for flag in ("public", "gguf") if getattr(settings, flag)]
        again += ["--license", settings.license] if settings.license else []
        print(f"It is uploaded to {hub.upload(folder.export, settings, there, shlex.join(again))}")


def _check_settings(settings: Export) -> None:
    if settings.repo is not None and not _REPO.fullmatch(settings.repo):
        raise UserError("a Hub repository is named owner/name")
    if settings.license is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", settings.license):
        raise UserError("a licence goes by the Hub's name for it, such as apache-2.0 or mit")
    if settings.gguf and not find_spec("gguf"):
        raise UserError("GGUF needs the package gguf, which the extra forkwise[gguf] installs")


def _write(
    folder: RunFolder, record: RunRecord, settings: Export, metadata: dict[str, str]
) -> None:
    from forkwise.engine.folder import load_model, load_model_config, load_vocabulary
    from forkwise.report.card import model_card

    quiet_libraries()
    with appearing(folder.export) as partial:
        shutil.copytree(folder.model, partial, dirs_exist_ok=True)
        example = check_reload(partial, record)
        if example is None:
            _log.warning("The model forks on none of its test problems, and its card says so.")
        if settings.gguf:
            from forkwise.engine.gguf_file import write_gguf

            write_gguf(*load_model(partial), partial / "model.gguf")
        location = settings.repo or str(folder.export.resolve())
        ends = load_vocabulary(partial, load_model_config(partial)).ends
        card = model_card(record, location, metadata, example, ends, gguf=settings.gguf)
        (partial / "README.md").write_text(card, encoding="utf-8")
