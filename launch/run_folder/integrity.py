"""Checking that a run folder's finished work is intact, and that no file blocks new work."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from forkwise.configs.schema import SftStage, Stage
from forkwise.errors import UserError
from forkwise.launch.run_folder.final_model import merged_models
from forkwise.launch.run_folder.folder import PUT_BACK, RunFolder, with_merges
from forkwise.launch.run_folder.loading import evaluated_stages
from forkwise.launch.run_folder.migrate import adopt_copies, interrupted_merge
from forkwise.launch.run_folder.segments import restart_model
from forkwise.models.files import broken_file, model_files, weight_files
from forkwise.rl.checkpoint import check_latest, numbered_paths
from forkwise.storage.ownership import NotOwned

_log = logging.getLogger(__name__)


def stored_models(folder: RunFolder) -> list[Path]:
    """List the models that the rest of a run builds on, in order."""
    pruned = folder.pruned()
    stages = [folder.stage_model(name) for name in folder.finished() if name not in pruned]
    return [folder.initial_model, *stages] if folder.begun() else []


def reuse_marker(folder: RunFolder) -> Path:
    """Locate the file that exists while a new run copies another's stages."""
    return folder.records / "reusing"


def is_half_reused(folder: RunFolder) -> bool:
    """Whether a kill came while the run copied stages, so that its models are mere copies."""
    is_listed = folder.begun() or folder.output(folder.summary).was_edited()
    return reuse_marker(folder).exists() and not is_listed


def check_models_listed(folder: RunFolder) -> None:
    """Refuse to train over a finished model that the summary no longer lists."""
    if is_half_reused(folder):
        return
    finished, summary = folder.finished(), folder.output(folder.summary)
    unlisted = [name for name in folder.planned() if name not in finished]
    recorded = folder.output(folder.config).record.exists()
    # A kill between saving a model and listing it leaves the summary unedited, which is allowed.
    if not summary.was_edited() and (recorded or interrupted_merge(folder)):
        unlisted = unlisted[1:]
    models = [model for model in map(folder.stage_model, unlisted) if weight_files(model)]
    if weight_files(folder.model) and _is_only_copy(folder):
        models.append(folder.model)
    models = [model for model in models if not _is_earlier_result(folder, model)]
    if models:
        state = "does not list" if folder.summary.exists() else "is missing, so nothing lists"
        raise UserError(
            f"{folder.summary} {state} {', '.join(map(str, models))}, which would be trained over. "
            "Put the summary back from a copy, move those away, or choose another run.dir."
        )


def check_intact(folder: RunFolder) -> None:
    """Refuse a run with a damaged file, naming the first such file and how to recover."""
    if not folder.config.exists():
        return
    for model in stored_models(folder):
        if damage := model_damage(folder, model):
            raise UserError(f"{damage}. {_recovery_advice(folder, model)}")
    evaluated_stages(folder, skip_missing=True)
    stages = folder.stored_config().stages
    for name, begun in folder.begun().items():
        if begun["kind"] == "unfinished":
            check_latest(folder.checkpoints(name))
            if (start := restart_model(folder, name)) and (damage := model_damage(folder, start)):
                raise UserError(f"{damage}, and {name} goes on from it. {PUT_BACK}")
        if isinstance(stage := stages.get(name), SftStage):
            _check_traces(folder, name, stage)


def check_writable(folder: RunFolder, stages: Mapping[str, Stage]) -> None:
    """Refuse before training if a file would block a later stage's output."""
    finished, saved = folder.finished(), folder.saved_steps()
    adopt_copies(folder, folder.model, merged_models(folder))
    models, files = [folder.model, *[folder.initial_model] * (not saved)], []
    for name in with_merges(stages):
        if name not in finished:
            models.append(folder.stage_model(name))
            files += folder.conflict_report(name) * (name not in stages)
        if name not in finished or not finished[name]["eval"]:
            files.append(folder.rollouts(name))
    for name, stage in stages.items():
        if isinstance(stage, SftStage) and stage.traces == "self" and name not in saved:
            files.append(folder.trace_file(name))
        steps = numbered_paths(checkpoints := folder.checkpoints(name))
        files += [path for n, path in steps.items() if saved.get(name, 0) < n <= stage.steps]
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
    gone = {*map(folder.stage_model, folder.pruned()), *(m for m in merges if not m.is_dir())}
    return not any(m in gone or written <= folder.digests(m).items() for m in merges)


def _is_earlier_result(folder: RunFolder, model: Path) -> bool:
    """Whether a model has stayed in `stages/` under another name, as its steps were raised."""
    written = folder.output(model).written().items()
    earlier = map(folder.output, folder.root.glob("stages/*-at-*/model"))
    return bool(written) and any(written <= each.written().items() for each in earlier)


def _is_blank(file: Path) -> bool:
    return not file.is_symlink() and not file.read_bytes().strip()


def model_damage(folder: RunFolder, model: Path) -> str | None:
    """Say what is wrong with one of a run's models, if anything is."""
    if not model.is_dir():
        return f"{model} is missing"
    if file := broken_file(model) or next(iter(folder.output(model).changed()), None):
        state = "has changed" if file.exists() else "is missing"
        return f"{model} is damaged: {file.relative_to(model)} {state}"
    return None


def _recovery_advice(folder: RunFolder, damaged: Path) -> str:
    advice = PUT_BACK
    if damaged == folder.initial_model:
        advice = "Put it back from a copy, or from a new run of the same recipe."
    for model in (folder.model, *reversed(stored_models(folder)[1:])):
        if not model_damage(folder, model):
            return f"{advice} {model} is whole, and a new run can take it as model.name."
    return advice


def _check_traces(folder: RunFolder, name: str, stage: SftStage) -> None:
    """Report a begun stage's changed or missing traces. Self-sampled ones cannot be rewritten."""
    if (path := folder.trace_file(name)).exists():
        if folder.output(path).changed():
            _log.warning("%s has changed since its stage began, and stays as it is.", path)
    elif stage.traces == "self":
        _log.warning("%s is missing.", path)
    else:
        advice = "`forkwise synth` with the same recipe and settings writes it again."
        raise UserError(f"{path} is missing. {advice}")
