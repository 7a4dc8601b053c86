"""Running a recipe, from its checks to its export: on this machine, others or under a launcher."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from forkwise.configs.hostfile import read_hosts
from forkwise.configs.load import given_keys, load_config
from forkwise.configs.schema import Config
from forkwise.configs.validate import check_vllm_url
from forkwise.console import console
from forkwise.errors import Paused
from forkwise.launch.distributed.env import pop_launcher_env
from forkwise.launch.distributed.slurm import write_script
from forkwise.launch.distributed.ssh import run_on_hosts
from forkwise.launch.export.export import check_export, check_settings, export_run, is_exported
from forkwise.launch.inputs.gather import Inputs, gather_inputs
from forkwise.launch.inputs.inherit import inherit_from_run
from forkwise.launch.inputs.recognise import recognise_tasks
from forkwise.launch.inputs.sources import check_inputs
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.integrity import check_intact, check_writable
from forkwise.launch.run_folder.migrate import adopt_run
from forkwise.launch.run_folder.pruning import check_pruning
from forkwise.launch.run_folder.resume import check_folder, check_run, is_finished, open_run
from forkwise.launch.vllm_check import check_vllm

if TYPE_CHECKING:
    from forkwise.launch.distributed.cluster import Cluster

PAUSED = 75  # the exit code of a paused run, EX_TEMPFAIL

Show = Callable[[RunFolder], None]  # called with the finished run, before any export


def run_recipe(recipe: str, overrides: Sequence[str], show: Show) -> int:
    """Run or resume a recipe in this process, and return the exit code that the process owes.

    That is 0 or `PAUSED`, or with `launch.hostfile` whatever rank 0 has exited with.
    """
    launched = pop_launcher_env()
    config = load_config(recipe, overrides, launched.ranks if launched else None)
    given = given_keys(recipe, overrides)
    if config.launch.hostfile and not launched:
        check_vllm_url(config.vllm.url, len(hosts := read_hosts(config.launch.hostfile)))
        inherit_settings(config, given)
        check_run(config)
        arguments = [recipe, *overrides]
        return run_on_hosts(hosts, config.launch.port, arguments, config.teacher.key_variable)
    if not launched or launched.ranks == 1:
        return _run_as_leader(config, given, None, show)
    from forkwise.launch.distributed.cluster import Cluster

    cluster = Cluster(launched)
    if launched.rank:
        cluster.follow()
        return 0
    try:
        return _run_as_leader(config, given, cluster, show)
    finally:
        cluster.dismiss()


def write_slurm_job(recipe: str, overrides: Sequence[str], *, submitting: bool) -> Path:
    """Write the Slurm script, after every check that could fail after hours in the queue."""
    launched = pop_launcher_env()
    config = load_config(recipe, overrides, launched.ranks if launched else None)
    unset = inherit_settings(config, given_keys(recipe, overrides))
    from forkwise.launch.planner.free_space import check_disk
    from forkwise.launch.planner.search import check_plan, model_config, target_gpu

    begun = check_run(config)
    check_vllm(config, queued=True)
    check_intact(folder := RunFolder(Path(config.run.dir)))
    check_pruning(config, folder)
    if config.teacher.url:  # its traces are paid for in the job
        check_inputs(config)
    else:
        gather_inputs(config, begun, unset)
    check_plan(config, model := model_config(config), target_gpu(config, None))
    if not folder.begun():  # a resumed job counts the space itself, once it has freed what it can
        check_disk(config, model, folder)
    check_export(config)
    adopt_run(folder)
    check_writable(folder, config.stages)
    return write_script(config, unset, submitting=submitting)


def inherit_settings(config: Config, given: Collection[str]) -> frozenset[str]:
    """Check the run folder, inherit its settings, and return the keys that are still unset."""
    check_settings(config.export)
    check_folder(config)
    recognise_tasks(config, given)
    return inherit_from_run(config, given)


def _run_as_leader(
    config: Config, given: Collection[str], cluster: Cluster | None, show: Show
) -> int:
    """Run the pipeline as rank 0 or the only process, then show the results and export."""
    unset = inherit_settings(config, given)
    begun = check_run(config)
    check_intact(folder := RunFolder(Path(config.run.dir)))
    check_pruning(config, folder)
    check_vllm(config, queued=False)
    inputs = gather_inputs(config, begun, unset, training=True)
    check_export(config)
    try:
        _train(config, inputs, cluster)
    except Paused:
        console.print("The run has paused. The same command goes on from here.")
        return PAUSED
    show(folder)
    if config.export.repo or (config.export.gguf and not is_exported(folder, config.export)):
        export_run(folder, config.export)
    return 0


def _train(config: Config, inputs: Inputs, cluster: Cluster | None) -> None:
    if is_finished(config, inputs):
        console.print("The run is finished, and stays as it is.")
        return
    with open_run(config, inputs, training=True) as folder:
        from forkwise.launch.pipeline import run_pipeline

        run_pipeline(config, inputs, folder, cluster)
