"""Exporting a run's final model, for the `export` command and at the end of a run."""

import logging
import re
import shlex
from collections.abc import Mapping
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path

from forkwise.configs.schema import Config, Export
from forkwise.errors import UserError
from forkwise.launch.export.check import check_files
from forkwise.launch.export.files import (
    check_base_for_gguf,
    complete_export,
    copy_in_dtype,
    export_dtype,
)
from forkwise.launch.run_folder.final_model import is_copy, merged_models
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.loading import load_run
from forkwise.launch.run_folder.migrate import adopt_copies
from forkwise.models.files import broken_file, is_moment
from forkwise.report.record import RunRecord
from forkwise.stdout import result_stream
from forkwise.storage.files import files_in, versioned_json
from forkwise.storage.ownership import NotOwned

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CARD, _GGUF = "README.md", "model.gguf"

_log = logging.getLogger(__name__)


def check_export(config: Config) -> None:
    """Refuse before training whatever would stop the export at the end of the run."""
    if config.export.gguf and config.model.name:
        check_base_for_gguf(config)
    if config.export.repo or config.export.gguf:
        _check_destination(RunFolder(Path(config.run.dir)), config.export)
    if config.export.repo:
        from forkwise.launch.export.hub import prepare_repo

        prepare_repo(config.export)


def is_exported(folder: RunFolder, settings: Export) -> bool:
    """Whether export/ already has the final model's weights, with all that `settings` add."""
    weights, dtype = _weights(folder.digests(folder.model)), export_dtype(folder.model, settings)
    if dtype != "float32":
        known = folder.export_source.is_file()
        if not known or folder.export_source.read_text() != _source_record(folder, dtype):
            return False
        weights = _weights(folder.output(folder.export).written())
    added = [_CARD, *[_GGUF] * settings.gguf]
    return (
        is_copy(folder, folder.export, weights)
        and all((folder.export / name).is_file() for name in added)
        and _has_licence(folder.export / _CARD, settings)
    )


def _weights(digests: Mapping[str, str]) -> dict[str, str]:
    names = [name for name in sorted(digests) if name.endswith(".safetensors")]
    return {name: digests[name] for name in names if not is_moment(name)}


def _source_record(folder: RunFolder, dtype: str) -> str:
    """Pair the export's weights with the final model's, which rounded ones no longer equal."""
    model, export = folder.digests(folder.model), folder.output(folder.export).written()
    return versioned_json({"dtype": dtype, "model": _weights(model), "export": _weights(export)})


def export_run(folder: RunFolder, settings: Export) -> None:
    check_settings(settings)
    record = load_run(folder)
    if not record.is_finished() or not folder.model.is_dir():
        raise UserError(f"{folder.root} has no final model yet: give its `run` command again")
    saved = [folder.model / name for name in folder.output(folder.model).written()]
    _check_final_model(broken_file(folder.model) or next(filterfalse(Path.is_file, saved), None))
    from forkwise.launch.export import hub

    with folder.locked():
        _check_destination(folder, settings)
        remote_files = hub.prepare_repo(settings) if settings.repo else []
        names = _write(folder, record, settings)
    print(f"The export is in {folder.export}", file=result_stream(), flush=True)
    if settings.repo:
        retry = ["forkwise", "export", str(folder.root), "--repo", settings.repo]
        retry += [f"--{flag}" for flag in ("public", "gguf") if getattr(settings, flag)]
        retry += ["--dtype", settings.dtype] if settings.dtype != "auto" else []
        retry += ["--license", settings.license] if settings.license else []
        url = hub.upload(folder.export, settings, remote_files, shlex.join(retry), names)
        print(f"It is uploaded to {url}", file=result_stream())


def check_settings(settings: Export) -> None:
    if settings.repo is not None and not _REPO.fullmatch(settings.repo):
        raise UserError("a Hub repository is named owner/name")
    if settings.license is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", settings.license):
        raise UserError("a licence goes by the Hub's name for it, such as apache-2.0 or mit")
    if settings.gguf and not find_spec("gguf"):
        raise UserError("GGUF needs the package gguf, which the extra forkwise[gguf] installs")


def _check_destination(folder: RunFolder, settings: Export) -> None:
    """Refuse an export that would replace an edited file, or keep a card that does not fit it."""
    output, card = folder.output(folder.export), folder.export / _CARD
    output.check(output.written().keys() - {_CARD, *[_GGUF] * (not settings.gguf)})
    if not _keeps_card(folder):
        return
    advice = "Edit it, or move it away to get a new card."
    if not _has_licence(card, settings):
        raise NotOwned(f"{card} stays, and does not say `license: {settings.license}`. {advice}")
    # A card written by release 0.1 has the export's path in its examples.
    if settings.repo and re.search(rb"""["']/[^\n"']*/export["']""", card.read_bytes()):
        raise NotOwned(f"{card} stays, and would publish a path of this machine. {advice}")


def _keeps_card(folder: RunFolder) -> bool:
    return (folder.export / _CARD).is_file() and not folder.output(folder.export).owns(_CARD)


def _has_licence(card: Path, settings: Export) -> bool:
    line = rf"""(?m)^license: *["']?{re.escape(settings.license or "")}["']?\s*$"""
    return not settings.license or bool(re.search(line.encode(), card.read_bytes()))


def _check_final_model(changed: Path | None) -> None:
    if changed:
        raise UserError(
            f"{changed} is missing or has changed, so nothing is exported. Without that file, "
            "the `run` command copies it again from the last stage."
        )


def _write(folder: RunFolder, record: RunRecord, settings: Export) -> list[str]:
    """Write the export folder, and return its file names. Other files there are the user's."""
    adopt_copies(folder, folder.export, [folder.model, *merged_models(folder)])
    keep = [_CARD] * _keeps_card(folder)
    saved = {n: sha for n, sha in folder.digests(folder.model).items() if not is_moment(n)}
    check_files(folder.model, saved, folder.stage_model(record.stages[-1].name))
    dtype = export_dtype(folder.model, settings)
    with folder.output(folder.export).folder(keep=keep) as draft:
        copy_in_dtype(folder.model, saved, draft, dtype)
        complete_export(draft, folder.model, record, settings)
        _check_final_model(next(iter(folder.output(folder.model).changed()), None))
        names = files_in(draft)
    folder.export_source.write_text(_source_record(folder, dtype))
    if keep:
        _log.warning(
            "%s is not as forkwise wrote it, and stays, though its metrics may be out of date. "
            "For a new card, move it away and export again.",
            folder.export / _CARD,
        )
    return names
