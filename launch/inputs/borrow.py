"""Reading a branch's problems from the cache of the run that it reuses.

Checking and measuring 100,000 long traces takes minutes. If the branch has the other run's data
settings and files, it would find the same problems, and fit the same limits to them.
"""

from collections.abc import Collection
from dataclasses import asdict, replace

from forkwise.configs.schema import Config, SftStage
from forkwise.launch.inputs.cache import cache_key
from forkwise.launch.inputs.collect import Collected
from forkwise.launch.inputs.inherit import MAY_CHANGE
from forkwise.launch.inputs.snapshot import Snapshot
from forkwise.launch.run_folder.dependencies import SAMPLING, Settings, all_settings
from forkwise.launch.run_folder.fingerprints import read_fingerprint, write_fingerprint
from forkwise.launch.run_folder.folder import RunFolder

_NAME = "fitted-limits"  # of the fingerprint, which no stage can have
_NO_DATA = (*MAY_CHANGE, *SAMPLING, "latency.", "reward.", "lora.", "merge.")
_NO_STAGE_DATA = {
    *("optimizer", "learning_rate", "warmup_steps", "decay_share", "micro_tokens", "merge_step"),
    *("eval_every", "keep_best", "temperature", "rollouts", "kl", "updates", "minibatches"),
    *("clip_low", "clip_high", "drop_uniform_groups", "mask_truncated", "plan_weight"),
}


def fitting_key(config: Config, unset: Collection[str]) -> str:
    """Hash the settings that decide a new run's problems and limits, before those are fitted."""
    return cache_key(_data_settings(config), sorted(k for k in unset if k.startswith("threads.")))


def note_fitting(config: Config, folder: RunFolder, key: str, collected: Collected) -> None:
    """Record the limits that a new run has fitted, and to what."""
    fitted = {"key": key, "threads": asdict(config.threads), "data": collected.digests}
    write_fingerprint(folder, _NAME, fitted)


def borrow_problems(config: Config, source: RunFolder, key: str) -> Collected | None:
    """Return the source's problems and take its limits, if `config` would lead to just those."""
    fitted, earlier = read_fingerprint(source, _NAME), source.stored_config()
    if (fitted.get("key"), fitted.get("threads")) != (key, asdict(earlier.threads)):
        return None
    if _data_settings(replace(config, threads=earlier.threads)) != _data_settings(earlier):
        return None  # the source has been resumed with others
    earlier.run.dir = str(source.root)
    collected = Snapshot(earlier).load()
    if collected is None or collected.digests != fitted["data"]:
        return None
    config.threads = earlier.threads
    return collected


def _data_settings(config: Config) -> Settings:
    def counts(key: str) -> bool:
        match key.split("."):
            case ["stages", name, "steps" | "prompts"]:
                stage = config.stages[name]
                if isinstance(stage, SftStage) and stage.traces == "self":
                    return True
                return not all(task.train for task in config.tasks_of(name).values())
            case ["stages", _, setting]:
                return setting not in _NO_STAGE_DATA
        return not key.startswith(_NO_DATA)

    held_out = [
        config.validation_size(),
        *map(config.validation_problems, config.all_tasks().values()),
    ]
    return {k: v for k, v in all_settings(config).items() if counts(k)} | {"validation": held_out}
