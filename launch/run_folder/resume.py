"""Opening or resuming a run folder, and refusing one that holds other work."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten

from forkwise.configs.load import to_yaml
from forkwise.configs.schema import Config
from forkwise.data.loaders.shards import find_files
from forkwise.errors import UserError
from forkwise.launch.inputs.gather import Inputs
from forkwise.launch.inputs.inherit import MAY_CHANGE
from forkwise.launch.inputs.sources import data_sources
from forkwise.launch.run_folder.benchmarks import unscored_benchmarks
from forkwise.launch.run_folder.changes import (
    changed_keys,
    changed_problems,
    changed_settings,
    check_steps,
    refuse_any,
)
from forkwise.launch.run_folder.extension import check_raise, raise_steps
from forkwise.launch.run_folder.final_model import is_copy
from forkwise.launch.run_folder.folder import PUT_BACK, RunFolder, with_merges
from forkwise.launch.run_folder.history import keeps_checkpoint
from forkwise.launch.run_folder.integrity import check_models_listed, check_writable, stored_models
from forkwise.launch.run_folder.matching import likely_names, open_source
from forkwise.launch.run_folder.migrate import adopt_run, is_legacy_run
from forkwise.launch.run_folder.pruning import removable_models
from forkwise.launch.run_folder.reuse import discard_copies
from forkwise.launch.run_folder.segments import raised_stage, read_segments, write_summary
from forkwise.models.files import weight_files
from forkwise.rl.checkpoint import checkpoint_output
from forkwise.storage.ownership import NotOwned

_log = logging.getLogger(__name__)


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
    check_steps(folder, config)
    refuse_any(folder, changed_settings(folder, config))
    check_raise(config, folder)
    if source := open_source(config):
        likely_names(config, source)
    elif config.run.reuse and not any("reused" in stage for stage in folder.finished().values()):
        _log.warning("run.reuse has no effect, since the run in %s has begun.", folder.root)
    return {name: path for name in folder.begun() if (path := folder.trace_file(name)).exists()}


def is_finished(config: Config, inputs: Inputs) -> bool:
    """Whether the run has nothing left to do. It writes nothing; call `check_run` first."""
    folder = RunFolder(Path(config.run.dir))
    refuse_any(folder, changed_problems(folder, inputs))
    names, done = with_merges(config.stages), folder.finished()
    if [*done] != names or folder.planned() != names or folder.in_progress.exists():
        return False
    last, stage = [*config.stages.items()][-1]
    has_checkpoint = checkpoint_output(folder.checkpoints(last), stage.steps).record.exists()
    if raised_stage(config, folder) or (has_checkpoint and not keeps_checkpoint(config, last)):
        return False
    return (
        all(stage["eval"] and folder.rollouts(name).exists() for name, stage in done.items())
        and all(set(inputs.held_out) <= set(stage.get("retention", ())) for stage in done.values())
        and set(config.retention) <= set(folder.initial()["retention"])
        and not unscored_benchmarks(config, folder, inputs.benchmarks)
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
        refuse_any(folder, changed_settings(folder, config) or changed_problems(folder, inputs))
        adopt_run(folder)
        begun = folder.begun()
        discard_copies(folder)
        if training:
            check_writable(folder, config.stages)
        rewrite = (training or not begun) and _config_is_outdated(folder, config)
        if training:
            _record_segments(folder, config, inputs)
        # A folder is known as a run's by its config, so that comes first.
        if rewrite and not folder.config.exists():
            folder.output(folder.config).write_text(to_yaml(config))
        for name in {**inputs.syntheses, **inputs.assigned}:  # with a reused teacher's traces
            if name not in begun or not folder.trace_file(name).exists():
                folder.write_traces(name, inputs.train[name])
        if rewrite:
            folder.output(folder.config).write_text(to_yaml(config))
        inputs.store(training=training)
        if training:
            folder.stop.unlink(missing_ok=True)
            for model in stored_models(folder):
                folder.output(model).restamp()
        yield folder


def _record_segments(folder: RunFolder, config: Config, inputs: Inputs) -> None:
    """Raise a stage's steps, before config.yaml says so. One that starts again has no segments."""
    if name := raised_stage(config, folder):
        from forkwise.launch.planner.free_space import check_disk
        from forkwise.models.load import load_model_config

        check_disk(config, load_model_config(folder.initial_model), folder)
        segments, traces = inputs.segments[name], folder.output(folder.trace_file(name))
        if name in inputs.syntheses and segments[-1].problems and not traces.changed():
            traces.adopt()  # the same traces, with more after them
            folder.write_traces(name, inputs.train[name])
        raise_steps(config, folder, name, segments)
        check_writable(folder, config.stages)
    elif read_segments(folder).keys() - inputs.segments:
        write_summary(folder, inputs.segments)


def _config_is_outdated(folder: RunFolder, config: Config) -> bool:
    """Whether to rewrite config.yaml. One that the user edited stays, if it still fits the run."""
    if not os.path.lexists(folder.config) or folder.output(folder.config).owns():
        return True
    stored = folder.stored_config()
    if keys := [key for key in changed_keys(stored, config) if not key.startswith(MAY_CHANGE)]:
        raise NotOwned(
            f"{folder.config} is not as forkwise wrote it, and would be replaced. Put these "
            f"settings into it, and give it as the recipe: {', '.join(keys)}"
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
