"""Taking up a run folder, and refusing one that holds other work."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from forkwise.configs.errors import UserError
from forkwise.configs.recipe import flatten, read_stored_config, to_yaml
from forkwise.configs.schema import Config
from forkwise.data.files import partial_of, replace_text
from forkwise.launch.inputs import Inputs
from forkwise.launch.run_folder import RunFolder, merge_name

# A run may go on under other values of these: they do not change what it trains on or how.
# A begun stage keeps the traces that its teacher wrote.
_HARMLESS = (
    *("run.", "wandb.", "launch.", "slurm.", "sharding.", "vllm.", "export."),
    *("teacher.", "engine.", "eval.batch_size"),
)
_LOCK = ".lock"


def check_run(config: Config) -> dict[str, Path]:
    """Refuse a folder before any trace is paid for. Returns the trace files of begun stages."""
    folder = RunFolder(Path(config.run.dir))
    _check_place(folder, config)
    _refuse(folder, _changed_settings(folder, config))
    return {name: path for name in folder.begun() if (path := folder.trace_file(name)).exists()}


@contextmanager
def open_run(config: Config, inputs: Inputs) -> Iterator[RunFolder]:
    """After `check_run`: make the folder or take it up again, and write its config and traces."""
    folder = RunFolder(Path(config.run.dir))
    folder.root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.root / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"run.dir: another run is using {folder.root}") from None
    try:
        _refuse(folder, _changed_settings(folder, config) or _changed_problems(folder, inputs))
        folder.stop.unlink(missing_ok=True)
        folder.traces.mkdir(exist_ok=True)
        replace_text(folder.config, to_yaml(config))
        for name, synthesis in inputs.syntheses.items():
            folder.write_traces(name, synthesis.traces)
        yield folder
    finally:
        lock.release()


def _check_place(folder: RunFolder, config: Config) -> None:
    """A run must not write over anything that it did not make."""
    is_run = folder.config.exists() and folder.traces.is_dir()  # a config alone could be a recipe
    early = {folder.root / _LOCK, folder.slurm, folder.stop, partial_of(folder.config)}
    if not any(folder.traces.glob("*")) and folder.traces.is_dir():
        early.add(folder.traces)
    if not is_run and set(folder.root.glob("*")) - early:
        raise UserError(f"run.dir: {folder.root} holds other files, and is not a run folder")
    files = [file for task in config.all_tasks().values() for file in (task.train, task.test)]
    files += [file for kept in config.retention.values() for file in (kept.text, kept.problems)]
    for source in (*files, config.model.name):
        if (
            source
            and Path(source).exists()
            and folder.root.resolve() in Path(source).resolve().parents
        ):
            raise UserError(f"{source} is inside run.dir, where this run writes; choose another")


def _refuse(folder: RunFolder, changed: list[str]) -> None:
    name, last = next(reversed(folder.begun().items())) if changed else ("", {})
    if last.get("kind") == "unfinished" and all(k.startswith(f"stages.{name}.") for k in changed):
        raise UserError(
            f"{name} has a checkpoint that was trained with other settings: {', '.join(changed)}. "
            f"To start that stage again, delete {folder.checkpoints(name)}"
        )
    if changed:
        raise UserError(
            f"{folder.root} holds stages that were run with other settings: "
            f"{', '.join(changed)}. Choose another run.dir, or delete that folder."
        )


def _changed_settings(folder: RunFolder, config: Config) -> list[str]:
    """What would have made the finished stages and the checkpoint come out otherwise."""
    finished = folder.begun()
    if not finished:
        return []
    trained = [name for name, stage in finished.items() if stage["kind"] != "merge"]
    if trained != list(config.stages)[: len(trained)]:
        return ["the order of stages"]
    earlier = read_stored_config(folder.config)
    before, now = (dict(flatten(asdict(c))) for c in (earlier, config))
    changed = (key for key in before | now if before.get(key) != now.get(key))
    labels = {label for name in trained for label in earlier.stages[name].tasks}
    labels.update(*folder.scores().values())
    used = [key for key in changed if _was_used(key, finished, labels)]
    from_files = any(task.train for name in trained for task in earlier.tasks_of(name).values())
    if from_files and earlier.validation_size() != config.validation_size():
        used.append("the problems that a step of auto holds out of the training file")
    return used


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


def _was_used(key: str, finished: Mapping[str, Any], labels: Collection[str]) -> bool:
    """`labels` are of the tasks and retention sets that were trained or scored on."""
    match key.split("."):
        case ["tasks" | "retention", *inside]:
            return bool(inside) and inside[0] in labels
        case ["merge", *_]:
            return any(stage["kind"] == "merge" for stage in finished.values())
        case ["stages", _, "micro_tokens"]:
            return False
        case ["stages", name, "merge_step"]:
            return merge_name(name) in finished
        case ["stages", name, _]:
            return name in finished
    return not key.startswith(_HARMLESS)
