"""Raising the `steps` of a run's latest stage, and keeping the result that it had."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from forkwise.configs.schema import Config
from forkwise.console import console
from forkwise.errors import UserError
from forkwise.launch.run_folder.copies import link_model, remove_model
from forkwise.launch.run_folder.folder import RunFolder, merge_name
from forkwise.launch.run_folder.history import inputs_after_restart, starting_model
from forkwise.launch.run_folder.segments import (
    Segment,
    known_steps,
    raised_stage,
    read_segments,
    restart_model,
    write_summary,
)
from forkwise.rl.checkpoint import (
    StageProgress,
    best_output,
    best_step,
    checkpoint_output,
    has_tensors,
    latest_checkpoint,
    read_progress,
    write_bare_checkpoint,
)
from forkwise.storage.files import copy_file, copy_files, versioned_json

_ROW_KEYS = ("format_version", "stage", "step")


def check_raise(config: Config, folder: RunFolder) -> None:
    """Refuse more steps for a finished stage whose merge needs a model that has been removed."""
    if not (name := raised_stage(config, folder)) or name not in folder.finished():
        return
    if gone := [model for model in inputs_after_restart(config, name) if model in folder.pruned()]:
        raise UserError(
            f"stages.{name}.steps: its merge reads {folder.stage_model(gone[0])}, which "
            "run.keep_models has removed. To train further, start a new run in another run.dir, "
            f"with model.name={folder.stage_model([*folder.finished()][-1])}"
        )
    last = checkpoint_output(folder.checkpoints(name), known_steps(folder, name))
    if last.path.exists() and (changed := last.changed()):
        raise UserError(
            f"{last.path} is damaged ({changed[0].name} is missing or has changed). Delete it, and "
            f"{name} goes on from its model with a fresh optimizer."
        )


def raise_steps(config: Config, folder: RunFolder, name: str, segments: Sequence[Segment]) -> None:
    """Make a stage an unfinished one with a checkpoint, which the pipeline resumes like any other.

    The summary changes in one write, and all that comes before that can be done twice.
    """
    *earlier, last = segments
    finished = folder.finished()
    undone = {each: finished[each] for each in (merge_name(name), name) if each in finished}
    kept = _keep_results(folder, name, last.steps, undone) if undone else {}
    if undone:
        # Where the steps so far cannot be merged again, the stage goes on from their merge.
        is_gone = {name, starting_model(config, name)} & {*folder.pruned()}
        model = folder.stage_model(
            kept.get(merge_name(name), kept[name]) if is_gone else kept[name]
        )
        if not _can_resume(config, folder, name, last.steps):
            last = replace(last, restart=model.relative_to(folder.root).as_posix())
            progress = StageProgress(last.data, _logged_metrics(folder, name, last.steps))
            write_bare_checkpoint(folder.checkpoints(name), progress)
        if config.stages[name].keep_best:
            _restore_best(folder, name, model)
    remaining = [entry for each, entry in finished.items() if each not in undone]
    write_summary(folder, read_segments(folder) | {name: [*earlier, last]}, stages=remaining)
    for each in kept:
        remove_model(folder, folder.stage_model(each))
        for path in (folder.rollouts(each), *folder.conflict_report(each)):
            folder.output(path).remove()
    _announce(config, folder, name, last, [*map(folder.stage, reversed(kept.values()))])


def _keep_results(
    folder: RunFolder, stage: str, steps: int, entries: Mapping[str, Mapping[str, Any]]
) -> dict[str, str]:
    """Give a stage and its merge a second folder each in `stages/`, and return those names."""
    pruned, latest = folder.pruned(), next(iter(entries))
    digests = folder.digests(folder.stage_model(latest))

    def is_free(base: str) -> bool:  # a stage that was started again may have ended here before
        model = folder.stage_model(base + latest.removeprefix(stage))
        return not model.exists() or folder.output(model).written() == digests

    bases = (f"{stage}-at-{steps}" + f"-{n}" * (n > 1) for n in count(1))
    base = next(filter(is_free, bases))
    kept = {name: base + name.removeprefix(stage) for name in entries}
    for name, copy in kept.items():
        model, target = folder.stage_model(name), folder.stage_model(copy)
        if name not in pruned:
            link_model(folder, model, target)
            # Release 0.1 recorded no file. With a copy, replacing one loses nothing.
            if not folder.output(model).record.exists():
                folder.output(model).adopt(folder.output(target).written())
            folder.output(model).check(folder.output(target).written())
        for path in filter(Path.is_file, (folder.rollouts(name), *folder.conflict_report(name))):
            with folder.output(folder.stage(copy) / path.name).file() as draft:
                copy_file(path, draft)
            folder.output(path).adopt()
            folder.output(path).check()
        entry = {**entries[name], "model": target.relative_to(folder.root).as_posix()}
        folder.output(folder.stage(copy) / "summary.json").write_text(
            versioned_json(entry, indent=2) + "\n"
        )
    return kept


def _can_resume(config: Config, folder: RunFolder, name: str, steps: int) -> bool:
    """Whether a finished stage has its last checkpoint, and the model that this builds on."""
    checkpoint = latest_checkpoint(folder.checkpoints(name))
    if not (checkpoint and checkpoint.name == str(steps) and has_tensors(checkpoint)):
        return False
    if restart := restart_model(folder, name):
        return restart.is_dir()
    return starting_model(config, name) not in folder.pruned()


def _restore_best(folder: RunFolder, name: str, model: Path) -> None:
    """Put a stage's model back among its checkpoints, as the best that further steps must beat."""
    step = best_step(read_progress(checkpoints := folder.checkpoints(name)).metrics)
    if step and (not (best := best_output(checkpoints, step)).written() or best.changed()):
        with best.folder(digests := folder.digests(model)) as draft:
            copy_files(model, digests, draft)


def _logged_metrics(folder: RunFolder, stage: str, steps: int) -> list[dict[str, float]]:
    """Read the metrics of each step back. A step whose row the user has deleted has none."""
    rows = {r["step"]: r for r in folder.metrics_file().rows(complete=False) if r["stage"] == stage}
    return [
        {key: value for key, value in rows.get(step, {}).items() if key not in _ROW_KEYS}
        for step in range(1, steps + 1)
    ]


def _announce(
    config: Config, folder: RunFolder, name: str, last: Segment, kept: Sequence[Path]
) -> None:
    if config.stages[name].steps == last.done:
        console.print(f"{name} ends at step {last.done} again, and is merged and scored once more.")
        return
    how = "from its model with a fresh optimizer, as it has no checkpoint" if last.restart else ""
    steps = f"from step {last.done} to {config.stages[name].steps}"
    console.print(f"{name} goes on {steps}, {how or 'from its checkpoint'}.")
    if kept:
        console.print(f"Its earlier result stays in {' and '.join(map(str, kept))}.")
    if kept and folder.export.is_dir():
        console.print(f"{folder.export} has that result, until the run is exported again.")
