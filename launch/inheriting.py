"""Settings that a recipe leaves out follow the run that has begun, or else the model."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from forkwise.configs.combinations import check_combinations
from forkwise.configs.recipe import read_stored_config
from forkwise.configs.schema import Config
from forkwise.engine.settings import read_settings
from forkwise.launch.console import console
from forkwise.launch.run_folder import RunFolder
from forkwise.launch.sources import check_model_name

_OF_A_MODEL = [
    *(f"threads.{key}" for key in asdict(Config().threads)),
    *(f"latency.{key}" for key in asdict(Config().latency)),
]
# The defaults of the last three differ between releases, and a run ends as it began.
_OF_A_RUN = [*_OF_A_MODEL, "merge.method", "merge.max_correction", "eval.subset"]
_LIMITS = frozenset({"max_width", "max_depth", "max_tokens"})


def inherit_settings(config: Config, given: Collection[str]) -> frozenset[str]:
    """Fill in what is not among the `given` keys.

    Returns the keys of `threads` that may still be fitted to the traces. A trained model's limits
    may be raised, but it keeps its join.
    """
    folder, name = RunFolder(Path(config.run.dir)), config.model.name
    unset = {key for key in (*_LIMITS, "join") if f"threads.{key}" not in given}
    if folder.config.is_file() and folder.begun():
        _copy(read_stored_config(folder.config), config, _OF_A_RUN, given)
        return frozenset()
    if name is None:
        return frozenset(unset)
    check_model_name(name)
    if not (settings := read_settings(name)).tasks:  # forkwise did not train it
        return frozenset(unset)
    if changed := _copy(settings.usage, config, _OF_A_MODEL, given):
        console.print(f"as the model was trained: {' '.join(changed)}")
    check_combinations(config)
    return _LIMITS & unset


def _copy(source: object, config: Config, keys: list[str], given: Collection[str]) -> list[str]:
    """Set each key that is not given to its value in `source`, and list those that changed."""
    changed = []
    for key in keys:
        section, name = key.split(".")
        value = getattr(getattr(source, section), name)
        if key not in given and value != getattr(getattr(config, section), name):
            setattr(getattr(config, section), name, value)
            changed.append(f"{key}={value}")
    return changed
