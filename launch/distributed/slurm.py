"""A run as a Slurm job, which saves a checkpoint before its time limit and requeues itself."""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from forkwise.configs.load import to_yaml
from forkwise.configs.schema import Config
from forkwise.configs.validate import check_machines
from forkwise.errors import UserError
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.migrate import adopt_slurm_recipe
from forkwise.stdout import result_stream

_NAME = re.compile(r"\w[\w.,-]*", re.ASCII)  # a directive has no quoting to rely on

_SCRIPT = """\
#!/bin/bash
{directives}

cd {directory} || exit
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT={port} WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE={each}

# Only a shell that is in `wait` acts on a signal at once.
warned=
trap 'warned=1' USR1
srun --kill-on-bad-exit=1 bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' - \\
  {program} &
run=$!
wait $run
status=$?
[ -z "$warned" ] && exit $status

# The run saves a checkpoint and pauses. If it takes too long, the one before serves.
touch {stop}
for _ in $(seq {patience}); do
  kill -0 $run 2>/dev/null || break
  sleep 1
done
if kill -0 $run 2>/dev/null || ! wait $run; then
  scontrol requeue "$SLURM_JOB_ID"
fi
"""


def write_script(config: Config, unset: Collection[str] = ()) -> Path:
    """With a copy of the settings, so that a recipe may be edited while the job waits."""
    slurm, folder = config.slurm, RunFolder(Path(config.run.dir).resolve())
    each, left_over = divmod(config.launch.ranks, slurm.nodes)
    if left_over:
        raise UserError(f"slurm.nodes={slurm.nodes} must divide launch.ranks={config.launch.ranks}")
    if config.launch.hostfile:
        raise UserError("launch.hostfile does not go with Slurm, which chooses the machines")
    if slurm.warning_minutes >= 60 * slurm.hours:
        raise UserError("slurm.warning_minutes must be less than the job's time, slurm.hours")
    check_machines(config, slurm.nodes)
    options = {
        "job-name": "forkwise-" + re.sub(r"[^\w-]", "_", folder.root.name, flags=re.ASCII),
        "nodes": slurm.nodes,
        "ntasks-per-node": each,
        "gpus-per-node": each,
        "mem": 0,  # all of a node's
        "time": round(60 * slurm.hours),
        "signal": f"B:USR1@{60 * slurm.warning_minutes}",
        "open-mode": "append",
    }
    for key in ("partition", "account"):
        if value := getattr(slurm, key):
            if not _NAME.fullmatch(value):
                raise UserError(f"slurm.{key} takes letters, digits and _.,- only, not {value!r}")
            options[key] = value
    flags = [*(f"{key}={value}" for key, value in options.items()), "exclusive", "requeue"]
    recipe, script = folder.slurm / "recipe.yaml", folder.slurm / "job.sh"
    text = _SCRIPT.format(
        directives="\n".join(f"#SBATCH --{flag}" for flag in flags),
        directory=shlex.quote(str(Path.cwd())),
        port=config.launch.port,
        each=each,
        program=shlex.join([sys.executable, "-m", "forkwise", "run", str(recipe)]),
        stop=shlex.quote(str(folder.stop)),
        patience=60 * (slurm.warning_minutes - 1),
    )
    adopt_slurm_recipe(folder.output(recipe), script)
    texts = {recipe: to_yaml(config, unset), script: text}
    for path, wanted in texts.items():  # both or neither
        if not (path.is_file() and path.read_bytes() == wanted.encode()):
            folder.output(path).check()
    for path, wanted in texts.items():
        folder.output(path).write_text(wanted)
    return script


def submit(script: Path) -> None:
    """From the script's folder, where Slurm then writes the job's output."""
    if not shutil.which("sbatch"):
        raise UserError(f"sbatch is not on the PATH. The script is {script}")
    command = ["sbatch", script.name]
    if subprocess.run(command, cwd=script.parent, stdout=result_stream(), check=False).returncode:
        raise UserError(f"sbatch refused {script}")
