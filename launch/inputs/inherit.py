"""Filling in the settings that a recipe leaves out, from the begun run or else from the model."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from forkwise.configs.schema import Config, GrpoStage
from forkwise.configs.validate import check_combinations
from forkwise.console import console
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.models.metadata import read_metadata

# A run may resume with other values of these, which do not change what it trains on or how.
# A begun stage keeps the traces that its teacher wrote.
MAY_CHANGE = (
    *("run.", "wandb.", "launch.", "slurm.", "sharding.", "vllm.", "export."),
    *("teacher.", "engine.", "eval.batch_size", "reward.timeout", "reward.concurrency"),
)
_MODEL_KEYS = [
    *(f"threads.{key}" for key in asdict(Config().threads)),
    *(f"latency.{key}" for key in asdict(Config().latency)),
]
# The defaults of the last three differ between releases, and a resumed run keeps its own.
_RUN_KEYS = [*_MODEL_KEYS, "merge.method", "merge.max_correction", "eval.subset"]


def inherit_from_run(config: Config, given: Collection[str]) -> frozenset[str]:
    """Take what is not among the `given` keys from the run in `run.dir`, if that has begun.

    Returns the keys that the model and the traces may still decide.
    """
    if (folder := RunFolder(Path(config.run.dir))).begun():
        stored = folder.stored_config()
        _copy(stored, config, [key for key in _RUN_KEYS if key not in given])
        for name, stage in config.stages.items():
            before, is_given = stored.stages.get(name), f"stages.{name}.plan_weight" in given
            if isinstance(stage, GrpoStage) and isinstance(before, GrpoStage) and not is_given:
                stage.plan_weight = before.plan_weight
        return frozenset()
    return frozenset(_MODEL_KEYS) - set(given)


def inherit_from_model(config: Config, unset: Collection[str]) -> frozenset[str]:
    """Take the `unset` keys from the model, if forkwise trained it.

    Returns those that the traces may still decide: a model's limits can rise, but its join stays.
    """
    if not (unset and config.model.name and (trained := read_metadata(config.model.name)).tasks):
        return frozenset(unset)
    if changed := _copy(trained.inference, config, sorted(unset)):
        console.print(f"as the model was trained: {' '.join(changed)}")
    check_combinations(config)
    return frozenset(unset) - {"threads.join"}


def _copy(source: object, config: Config, keys: list[str]) -> list[str]:
    """Set each key to its value in `source`, and list those that changed."""
    changed = []
    for key in keys:
        section, name = key.split(".")
        value = getattr(getattr(source, section), name)
        if value != getattr(getattr(config, section), name):
            setattr(getattr(config, section), name, value)
            changed.append(f"{key}={value}")
    return changed
