"""The `run` command."""

from typing import Annotated

import rich
from typer import Exit, Option

from forkwise.cli.options import Overrides, Recipe
from forkwise.launch.distributed.slurm import submit
from forkwise.launch.run import run_recipe, write_slurm_job
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_result import RunResult
from forkwise.stdout import result_stream


def run(
    recipe: Recipe,
    overrides: Overrides = None,
    script: Annotated[bool, Option("--slurm", help="Only write a script for sbatch.")] = False,
    sbatch: Annotated[bool, Option("--submit", help="Write that script and submit it.")] = False,
) -> None:
    """Run every stage of a recipe. The same command again resumes."""
    if not (script or sbatch):
        raise Exit(run_recipe(recipe, overrides or (), _print_results))
    job = write_slurm_job(recipe, overrides or (), submitting=sbatch)
    print(job, file=result_stream(), flush=True)
    if sbatch:
        submit(job)


def _print_results(folder: RunFolder) -> None:
    out = result_stream()
    rich.print(RunResult.load(folder.root), file=out)
    print(f"The final model is in {folder.model}, and the report is {folder.report}", file=out)
