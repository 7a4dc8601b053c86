"""Taking the matching stages of another run into a new one, which then needs the other no more.

The files are copies. A hard link would change the source's times, and share any later edit.
"""

from collections.abc import Mapping
from pathlib import Path

from forkwise.configs.schema import Config
from forkwise.console import console, progress_bar
from forkwise.errors import UserError
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.run_folder import fingerprints as prints
from forkwise.launch.run_folder.copies import linked_model
from forkwise.launch.run_folder.folder import RunFolder, merge_name
from forkwise.launch.run_folder.history import keeps_checkpoint, surplus_models
from forkwise.launch.run_folder.integrity import is_half_reused, model_damage, reuse_marker
from forkwise.launch.run_folder.matching import Reuse
from forkwise.launch.run_folder.segments import read_segments, write_summary
from forkwise.models.files import is_moment
from forkwise.models.metadata import METADATA_FILE, ModelMetadata, write_metadata
from forkwise.rl.checkpoint import StageProgress, checkpoint_output, read_progress
from forkwise.storage.files import copy_file, copy_files
from forkwise.storage.ownership import Output


def take_stages(config: Config, inputs: Inputs, folder: RunFolder, reuse: Reuse) -> None:
    """Copy the stages, and then list them all at once: until then, the run has not begun."""
    source, entries = reuse.source, dict(reuse.entries)
    reuse_marker(folder).touch()
    models = {n: model for n, model in reuse.models.items() if not _is_surplus(config, reuse, n)}
    metadata = reuse.metadata
    with progress_bar("reuse") as update:
        _copy_model(source, source.initial_model, folder, folder.initial_model, metadata)
        for done, name in enumerate(reuse.entries, 1):
            if name in config.stages:
                metadata = metadata.trained_on(config.tasks_of(name).values())
                inputs.tokens.remove(name)
            if name in models:
                _copy_model(source, models[name], folder, folder.stage_model(name), metadata)
            else:
                entries[name] = entries[name] | {"pruned": True}
            _copy_results(config, inputs, folder, reuse, name)
            update(done, len(entries))
    rows = [row for row in source.metrics_file().rows(complete=False) if row["stage"] in entries]
    folder.metrics_file().replace(rows)
    prints.note_scores(config, inputs, folder)
    write_summary(folder, {}, initial=reuse.initial, stages=[*entries.values()])
    reuse_marker(folder).unlink()
    _copy_last_checkpoint(config, folder, reuse)  # last, as it would mark its stage as begun
    _announce(reuse)


def discard_copies(folder: RunFolder) -> None:
    """Remove what a kill left of `take_stages`, before the run begins anew."""
    if is_half_reused(folder):
        for name in [path.name for path in folder.root.glob("stages/[!.]*")]:
            for output in (folder.output(folder.stage_model(name)), *_results(folder, name)):
                output.remove()
        folder.metrics_file().replace([])
    reuse_marker(folder).unlink(missing_ok=True)


def _is_surplus(config: Config, reuse: Reuse, name: str) -> bool:
    """Whether `run.keep_models` would remove a model as soon as it had been copied."""
    is_scored = {*config.all_tasks(), *config.retention} <= {
        *reuse.entries[name].get("retention", ())
    }
    return is_scored and name in surplus_models(config, [*reuse.entries])


def _copy_model(
    source: RunFolder, model: Path, folder: RunFolder, target: Path, metadata: ModelMetadata
) -> None:
    """Copy a model with the new run's settings, or link a merge to its stage's same weights."""
    digests = _without_metadata(source.digests(model))
    stage = folder.stage_model(_stage_of(target.parent.name))
    moments = {name for name in digests if is_moment(name)}
    weights = {name: sha256 for name, sha256 in digests.items() if name not in moments}
    if stage == target:  # for which its merge may stand in
        digests = weights
    elif _without_metadata(folder.output(stage).written()) == weights:
        with linked_model(folder, stage, target) as draft:
            copy_files(model, moments, draft)
        return
    with folder.output(target).folder(digests) as draft:
        copy_files(model, digests, draft)
        write_metadata(draft, metadata)
        if damage := model_damage(source, model):
            raise UserError(f"run.reuse: {damage}, since the copy began")


def _stage_of(name: str) -> str:
    return name.removesuffix(merge_name(""))


def _without_metadata(digests: Mapping[str, str]) -> dict[str, str]:
    return {name: sha256 for name, sha256 in digests.items() if name != METADATA_FILE}


def _results(folder: RunFolder, name: str) -> list[Output]:
    """Locate a stage's or a merge's rollouts, conflict report and samples."""
    outputs = [folder.output(p) for p in (folder.rollouts(name), *folder.conflict_report(name))]
    return [*outputs, *map(Output, folder.samples(name).glob("[!.]*.jsonl"))]


def _copy_results(
    config: Config, inputs: Inputs, folder: RunFolder, reuse: Reuse, name: str
) -> None:
    source, is_scored = reuse.source, bool(reuse.entries[name]["eval"])
    stale = None if is_scored else source.rollouts(name)
    paths = [output.path for output in _results(source, name) if output.path != stale]
    if name not in {*inputs.syntheses, *inputs.assigned}:  # self-training's are not written yet
        paths.append(source.trace_file(name))
    for path in filter(Path.is_file, paths):
        target = folder.root / path.relative_to(source.root)
        is_sample = target.parent == folder.samples(name)
        with (Output(target) if is_sample else folder.output(target)).file() as draft:
            copy_file(path, draft)
    if name in config.stages:
        prints.write_fingerprint(folder, name, prints.stage_fingerprint(config, inputs, name))
    else:
        prints.note_merge(config, inputs, folder, _stage_of(name))


def _copy_last_checkpoint(config: Config, folder: RunFolder, reuse: Reuse) -> None:
    """Copy the checkpoint with which the new run's last stage can take more steps."""
    name, stage = [*config.stages.items()][-1]
    if name not in reuse.entries or not keeps_checkpoint(config, name):
        return
    theirs = checkpoint_output(reuse.source.checkpoints(name), stage.steps)
    # The checkpoint of a raised stage goes with models and an order of data that stay behind.
    if name in read_segments(reuse.source) or not theirs.written() or theirs.changed():
        return
    ours = checkpoint_output(folder.checkpoints(name), stage.steps)
    tensors = {file: sha for file, sha in theirs.written().items() if file.endswith(".safetensors")}
    progress = read_progress(reuse.source.checkpoints(name))
    with ours.folder(tensors) as draft:
        copy_files(theirs.path, tensors, draft)
        StageProgress(reuse.entries[name]["data"], progress.metrics).write(draft)


def _announce(reuse: Reuse) -> None:
    console.print(f"Reused from {reuse.source.root}: {', '.join(reuse.entries)}.")
    for name, segments in read_segments(reuse.source).items():
        if name in reuse.entries:
            steps = ", ".join(str(segment.steps) for segment in segments)
            console.print(f"{name} is as it was trained there, with its steps raised from {steps}.")
    if again := [name for name, entry in reuse.entries.items() if not entry["eval"]]:
        console.print(f"Scored again, as that run's scores do not apply: {', '.join(again)}.")
    if reuse.reason:
        console.print(f"The rest is not reused, since {reuse.reason}.")
