"""Running a recipe, from its checks to its export."""

from collections.abc import Collection

from forkwise.configs.schema import Config
from forkwise.launch.export.export import check_settings
from forkwise.launch.inputs.inherit import inherit_from_run
from forkwise.launch.run_folder.resume import check_folder


def inherit_settings(config: Config, given: Collection[str]) -> frozenset[str]:
    """Check the run folder, inherit its settings, and return the keys that are still unset."""
    check_settings(config.export)
    check_folder(config)
    return inherit_from_run(config, given)
