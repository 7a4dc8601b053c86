"""Opening or resuming a run folder, and refusing one that holds other work."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from textwrap import shorten
from typing import Any

from forkwise.configs.load import flatten, to_yaml
from forkwise.configs.schema import Config
from forkwise.data.loaders.shards import find_files
from forkwise.errors import UserError
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.inputs.inherit import MAY_CHANGE
from forkwise.launch.inputs.sources import data_sources
from forkwise.launch.run_folder.final_model import is_copy
from forkwise.launch.run_folder.folder import PUT_BACK, RunFolder, merge_name, with_merges
from forkwise.launch.run_folder.integrity import check_models_listed, check_writable, stored_models
from forkwise.launch.run_folder.migrate import adopt_run, is_legacy_run
from forkwise.launch.run_folder.pruning import removable_models
from forkwise.models.files import weight_files
from forkwise.storage.ownership import NotOwned


def check_folder(config: Config) -> None:
    """Refuse a folder that is not a run's, or whose config or summary has been lost."""
    folder = RunFolder(Path(config.run.dir))
    _check_location(folder, config)
    if folder.config.exists():
        if (finished := [*folder.finished()]) != folder.planned()[: len(finished)]:
            raise UserError(
                f"{folder.config} and {folder.summary} name different stages, so one of them has "
                f"changed. {PUT_BACK}"
            )
        check_models_listed(folder)
    elif folder.begun() or weight_files(folder.model):
        raise UserError(f"{folder.config} is missing, so the settings are unknown. {PUT_BACK}")


def check_run(config: Config) -> dict[str, Path]:
    """Refuse changed settings before any teacher is paid, and return begun stages' trace files."""
    folder = RunFolder(Path(config.run.dir))
    _refuse_any(folder, _changed_settings(folder, config))
    return {name: path for name in folder.begun() if (path := folder.trace_file(name)).exists()}


def is_finished(config: Config, inputs: Inputs) -> bool:
    """Whether the run has nothing left to do. It writes nothing; call `check_run` first."""
    folder = RunFolder(Path(config.run.dir))
    _refuse_any(folder, _changed_problems(folder, inputs))
    names, done = with_merges(config.stages), folder.finished()
    if [*done] != names or folder.planned() != names or folder.in_progress.exists():
        return False
    return (
        all(stage["eval"] and folder.rollouts(name).exists() for name, stage in done.items())
        and all(set(inputs.held_out) <= set(stage.get("retention", ())) for stage in done.values())
        and set(config.retention) <= set(folder.initial()["retention"])
        and folder.report.exists()
        and not removable_models(config, folder)
        and is_copy(folder, folder.model, folder.digests(folder.stage_model(names[-1])))
    )


@contextmanager
def open_run(config: Config, inputs: Inputs, *, training: bool) -> Iterator[RunFolder]:
    """Create or resume the folder, and write its config, traces and cache, after `check_run`."""
    folder = RunFolder(Path(config.run.dir))
    folder.root.mkdir(parents=True, exist_ok=True)
    with folder.locked():
        _refuse_any(folder, _changed_settings(folder, config) or _changed_problems(folder, inputs))
        adopt_run(folder)
        begun = folder.begun()
        if training:
            check_writable(folder, config.stages)
        rewrite = (training or not begun) and _config_is_outdated(folder, config)
        # A folder is known as a run's by its config, so that comes first.
        if rewrite and not folder.config.exists():
            folder.output(folder.config).write_text(to_yaml(config))
        for name, synthesis in inputs.syntheses.items():
            if name not in begun or not folder.trace_file(name).exists():
                folder.write_traces(name, synthesis.traces)
        if rewrite:
            folder.output(folder.config).write_text(to_yaml(config))
        inputs.store(training=training)
        if training:
            folder.stop.unlink(missing_ok=True)
            for model in stored_models(folder):
                folder.output(model).restamp()
        yield folder


def _config_is_outdated(folder: RunFolder, config: Config) -> bool:
    """Whether to rewrite config.yaml. One that the user edited stays, if it still fits the run."""
    if not os.path.lexists(folder.config) or folder.output(folder.config).owns():
        return True
    stored = folder.stored_config()
    if differing := [key for key in _differing(stored, config) if not key.startswith(MAY_CHANGE)]:
        raise NotOwned(
            f"{folder.config} is not as forkwise wrote it, and would be replaced. Put these "
            f"settings into it, and give it as the recipe: {', '.join(differing)}"
        )
    return False


def _check_location(folder: RunFolder, config: Config) -> None:
    """Refuse a `run.dir` that holds other files, or any of the run's inputs."""
    if any(path.is_file() for path in (folder.root, *folder.root.parents)):
        raise UserError(f"run.dir: {folder.root} cannot be a folder, since a file is in the way")
    if not folder.records.is_dir() and not is_legacy_run(folder):
        ours = {folder.slurm, folder.stop}
        if others := sorted(path.name for path in set(folder.root.glob("[!.]*")) - ours):
            raise UserError(
                f"run.dir: {folder.root} holds other files ({shorten(', '.join(others), 200)}), "
                "and is not a run folder. Choose another."
            )
    paths = [path for source in data_sources(config) for path in find_files(source)]
    paths += [Path(source) for source in (*data_sources(config), config.model.name) if source]
    for path in paths:
        if path.exists() and path.resolve().is_relative_to(folder.root.resolve()):
            raise UserError(f"{path} is inside run.dir, where this run writes; choose another")


def _refuse_any(folder: RunFolder, changed: list[str]) -> None:
    name, last = next(reversed(folder.begun().items())) if changed else ("", {})
    if last.get("kind") == "unfinished" and all(k.startswith(f"stages.{name}.") for k in changed):
        raise UserError(
            f"{name} has a checkpoint that was trained with other settings: {', '.join(changed)}. "
            f"To start that stage again, delete {folder.checkpoints(name)}"
        )
    if changed and folder.output(folder.config).changed():
        raise UserError(
            f"{folder.config} has changed since the run wrote it, and differs in these settings: "
            f"{', '.join(changed)}. {PUT_BACK}"
        )
    if changed:
        raise UserError(
            f"{folder.root} holds stages that were run with other settings: "
            f"{', '.join(changed)}. Choose another run.dir, or delete that folder."
        )


def _changed_settings(folder: RunFolder, config: Config) -> list[str]:
    """List the changed settings that would have altered a finished stage or the checkpoint."""
    begun = folder.begun()
    if not begun:
        return []
    trained = [name for name, stage in begun.items() if stage["kind"] != "merge"]
    if trained != list(config.stages)[: len(trained)]:
        return ["the order of stages"]
    earlier = folder.stored_config()
    changed = _differing(earlier, config)
    labels = {label for name in trained for label in earlier.stages[name].tasks}
    labels.update(*folder.scores().values())
    used = [key for key in changed if _was_used(key, begun, labels)]
    # The budget may follow the memory, unless it has chosen the traces of a checkpoint.
    if not any(
        begun[n]["kind"] == "unfinished" and earlier.stages[n].kind == "sft" for n in trained
    ):
        used = [key for key in used if key != "threads.max_total_tokens"]
    from_files = any(task.train for name in trained for task in earlier.tasks_of(name).values())
    if from_files and earlier.validation_size() != config.validation_size():
        used.append("the problems that a step of auto holds out of the training file")
    return used


def _differing(earlier: Config, config: Config) -> list[str]:
    before, now = (dict(flatten(asdict(c))) for c in (earlier, config))
    return [key for key in before | now if before.get(key) != now.get(key)]


def _changed_problems(folder: RunFolder, inputs: Inputs) -> list[str]:
    begun = folder.begun()
    scored = folder.initial()["data"] if begun else {}
    return [
        f"the problems of {name}"
        for name, stage in begun.items()
        if stage["kind"] != "merge" and stage["data"] != inputs.digest(name)
    ] + [
        f"the data of retention.{label}"
        for label, held_out in inputs.held_out.items()
        if label in scored and scored[label] != held_out.digest()
    ]


def _was_used(key: str, begun: Mapping[str, Any], labels: Collection[str]) -> bool:
    """Whether the work so far depends on a setting. `labels` names the sets that it has used."""
    match key.split("."):
        case ["tasks" | "retention", *inside]:
            return bool(inside) and inside[0] in labels
        case ["merge", *_]:
            return any(stage["kind"] == "merge" for stage in begun.values())
        case ["stages", _, "micro_tokens"]:
            return False
        case ["stages", name, "merge_step"]:
            return merge_name(name) in begun
        case ["stages", name, _]:
            return name in begun
    return not key.startswith(MAY_CHANGE)
