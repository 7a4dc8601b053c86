"""Checks of a run folder's files: that its work is whole, and that no file is in the way."""

import logging
import os
from pathlib import Path

from forkwise.configs.schema import Config, SftStage
from forkwise.errors import UserError
from forkwise.launch.run_folder.final_model import merged_models
from forkwise.launch.run_folder.folder import PUT_BACK, RunFolder, with_merges
from forkwise.launch.run_folder.migrate import adopt_copies, interrupted_merge
from forkwise.models.files import broken_file, model_files, weight_files
from forkwise.rl.checkpoint import check_latest, numbered
from forkwise.storage.ownership import NotOwned

_log = logging.getLogger(__name__)


def stored_models(folder: RunFolder) -> list[Path]:
    """The models that the rest of a run builds on, in order."""
    stages = map(folder.stage_model, folder.finished())
    return [folder.initial_model, *stages] if folder.begun() else []


def check_unlisted_models(folder: RunFolder) -> None:
    """Refuse to train over a finished model that the summary no longer lists."""
    finished, summary = folder.finished(), folder.output(folder.summary)
    unlisted = [name for name in folder.planned() if name not in finished]
    recorded = folder.output(folder.config).record.exists()
    # A kill can come between a model and its entry. Then the summary is as it was written.
    if not summary.changed() and (recorded or interrupted_merge(folder)):
        unlisted = unlisted[1:]
    models = [model for model in map(folder.stage_model, unlisted) if weight_files(model)]
    if weight_files(folder.model) and _is_only_copy(folder):
        models.append(folder.model)
    if models:
        state = "does not list" if folder.summary.exists() else "is missing, so nothing lists"
        raise UserError(
            f"{folder.summary} {state} {', '.join(map(str, models))}, which would be trained over. "
            "Put the summary back from a copy, move those away, or choose another run.dir."
        )


def check_whole(folder: RunFolder) -> None:
    """Name the first damaged part of what a run has done, with the way out."""
    if not folder.config.exists():
        return
    for model in stored_models(folder):
        if fault := _fault(folder, model):
            raise UserError(f"{fault}. {_way_out(folder, model)}")
    folder.evaluated(skip_missing=True)
    stages = folder.stored_config().stages
    for name, begun in folder.begun().items():
        if begun["kind"] == "unfinished":
            check_latest(folder.checkpoints(name))
        if isinstance(stage := stages.get(name), SftStage):
            _check_traces(folder, name, stage)


def check_writable(folder: RunFolder, config: Config) -> None:
    """Refuse now whatever would be in the way of a stage, hours from now."""
    finished, saved = folder.finished(), folder.saved_steps()
    adopt_copies(folder, folder.model, merged_models(folder))
    models, files = [folder.model, *[folder.initial_model] * (not saved)], []
    for name in with_merges(config.stages):
        if name not in finished:
            models.append(folder.stage_model(name))
            files += folder.conflict_report(name) * (name not in config.stages)
        if name not in finished or not finished[name]["eval"]:
            files.append(folder.rollouts(name))
    for name, stage in config.stages.items():
        if isinstance(stage, SftStage) and stage.traces == "self" and name not in saved:
            files.append(folder.trace_file(name))
        steps = numbered(checkpoints := folder.checkpoints(name))
        files += [path for n, path in steps.items() if saved.get(name, 0) < n < stage.steps]
        files += [checkpoints] * (name not in finished and not checkpoints.is_dir())
    files += [path for path in (folder.summary, folder.metrics) if path.is_symlink()]
    for model in models:
        folder.output(model).check({"config.json", *model_files(model)})
    for path in files:
        folder.output(path).check()
    if os.path.lexists(stop := folder.stop) and not (stop.is_file() and _is_blank(stop)):
        raise NotOwned(f"{stop} pauses the run, and is not empty. To go on, move it away.")


def _is_only_copy(folder: RunFolder) -> bool:
    """Whether `model/` was copied from a merge that the summary does not list."""
    written = folder.output(folder.model).written().items()
    merges = merged_models(folder)
    if not written:  # then it is replaced only where `adopt_copies` finds its source
        return not merges
    return not any(not m.is_dir() or written <= folder.digests(m).items() for m in merges)


def _is_blank(file: Path) -> bool:
    return not file.is_symlink() and not file.read_bytes().strip()


def _fault(folder: RunFolder, model: Path) -> str | None:
    if not model.is_dir():
        return f"{model} is missing"
    if file := broken_file(model) or next(iter(folder.output(model).changed()), None):
        state = "has changed" if file.exists() else "is missing"
        return f"{model} is damaged: {file.relative_to(model)} {state}"
    return None


def _way_out(folder: RunFolder, damaged: Path) -> str:
    if damaged == folder.initial_model:
        way_out = "Put it back from a copy, or from a new run of the same recipe."
    else:
        way_out = PUT_BACK
    for model in (folder.model, *reversed(stored_models(folder)[1:])):
        if not _fault(folder, model):
            return f"{way_out} {model} is whole, and a new run can take it as model.name."
    return way_out


def _check_traces(folder: RunFolder, name: str, stage: SftStage) -> None:
    """A begun stage's traces are never written over. Sampled ones cannot be written again."""
    way_out = "`forkwise synth` with the same recipe and settings writes it again."
    if (path := folder.trace_file(name)).exists():
        if folder.output(path).changed():
            _log.warning("%s has changed since its stage began, and stays as it is.", path)
    elif stage.traces == "self":
        _log.warning("%s is missing.", path)
    else:
        raise UserError(f"{path} is missing. {way_out}")
