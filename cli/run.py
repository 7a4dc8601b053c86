"""The `run` command, on this machine, others or under a launcher."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rich
from typer import Exit, Option

from forkwise.cli.options import Overrides, Recipe
from forkwise.configs.hostfile import read_hosts
from forkwise.configs.load import given_keys, load_config
from forkwise.configs.schema import Config
from forkwise.configs.validate import check_vllm_url
from forkwise.console import console
from forkwise.errors import Paused
from forkwise.launch.distributed.env import pop_launcher_env
from forkwise.launch.distributed.slurm import submit, write_script
from forkwise.launch.distributed.ssh import run_on_hosts
from forkwise.launch.export.export import check_export, export_run, is_exported
from forkwise.launch.inputs.gather import Inputs, gather_inputs
from forkwise.launch.inputs.sources import check_inputs
from forkwise.launch.run import inherit_settings
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.integrity import check_intact, check_writable
from forkwise.launch.run_folder.migrate import adopt_run
from forkwise.launch.run_folder.pruning import check_pruning
from forkwise.launch.run_folder.resume import check_run, is_finished, open_run
from forkwise.launch.vllm_check import check_vllm
from forkwise.report.terminal.table import evaluation_table, retention_table
from forkwise.stdout import result_stream

if TYPE_CHECKING:
    from forkwise.launch.distributed.cluster import Cluster

_PAUSED = 75  # EX_TEMPFAIL


def run(
    recipe: Recipe,
    overrides: Overrides = None,
    script: Annotated[bool, Option("--slurm", help="Only write a script for sbatch.")] = False,
    sbatch: Annotated[bool, Option("--submit", help="Write that script and submit it.")] = False,
) -> None:
    """Run every stage of a recipe. The same command again resumes."""
    launched = pop_launcher_env()
    config = load_config(recipe, overrides or (), launched.ranks if launched else None)
    given = given_keys(recipe, overrides or ())
    if script or sbatch:
        _queue_on_slurm(config, inherit_settings(config, given), sbatch)
    elif config.launch.hostfile and not launched:
        check_vllm_url(config.vllm.url, len(hosts := read_hosts(config.launch.hostfile)))
        inherit_settings(config, given)
        check_run(config)
        arguments = [recipe, *(overrides or ())]
        raise Exit(run_on_hosts(hosts, config.launch.port, arguments, config.teacher.key_variable))
    elif not launched or launched.ranks == 1:
        _run_as_leader(config, given, None)
    else:
        from forkwise.launch.distributed.cluster import Cluster

        cluster = Cluster(launched)
        if launched.rank:
            cluster.follow()
            return
        try:
            _run_as_leader(config, given, cluster)
        finally:
            cluster.dismiss()


def _queue_on_slurm(config: Config, unset: Collection[str], sbatch: bool) -> None:
    """Write the Slurm script, after every check that could fail after hours in the queue."""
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
    script = write_script(config, unset, submitting=sbatch)
    print(script, file=result_stream(), flush=True)
    if sbatch:
        submit(script)


def _run_as_leader(config: Config, given: Collection[str], cluster: Cluster | None) -> None:
    """Run the pipeline as rank 0 or the only process, then print the results and export."""
    unset = inherit_settings(config, given)
    begun = check_run(config)
    check_intact(folder := RunFolder(Path(config.run.dir)))
    check_pruning(config, folder)
    check_vllm(config, queued=False)
    inputs = gather_inputs(config, begun, unset, training=True)
    check_export(config)
    if is_finished(config, inputs):
        console.print("The run is finished, and stays as it is.")
    else:
        _train(config, inputs, cluster)
    out = result_stream()
    evaluations = {name: stage["eval"] for name, stage in folder.finished().items()}
    rich.print(evaluation_table("stage", evaluations), file=out)
    if len(inputs.held_out) > 1:
        rich.print(retention_table(folder.scores()), file=out)
    print(f"The final model is in {folder.model}, and the report is {folder.report}", file=out)
    if config.export.repo or (config.export.gguf and not is_exported(folder, config.export)):
        export_run(folder, config.export)


def _train(config: Config, inputs: Inputs, cluster: Cluster | None) -> None:
    with open_run(config, inputs, training=True) as folder:
        from forkwise.launch.pipeline import run_pipeline

        try:
            run_pipeline(config, inputs, folder, cluster)
        except Paused:
            console.print("The run has paused. The same command goes on from here.")
            raise Exit(_PAUSED) from None
