"""A run as a Slurm job, which saves a checkpoint before its time limit and requeues itself."""

import logging
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from forkwise.configs.load import to_yaml
from forkwise.configs.schema import Config
from forkwise.configs.validate import check_vllm_url
from forkwise.errors import UserError
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.run_folder.migrate import adopt_slurm_recipe
from forkwise.stdout import result_stream

_NAME = re.compile(r"\w[\w.,-]*", re.ASCII)  # #SBATCH lines have no reliable quoting
_GPU_ADVICE = (
    ". The job asks for a GPU for each rank: check launch.ranks, slurm.nodes and slurm.partition, "
    "or set slurm.gpus=false"
)

_log = logging.getLogger(__name__)

_SCRIPT = """\
#!/bin/bash
{directives}

cd {directory} || exit
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT={port} WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE={per_node}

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
for _ in $(seq {grace_seconds}); do
  kill -0 $run 2>/dev/null || break
  sleep 1
done
if kill -0 $run 2>/dev/null || ! wait $run; then
  scontrol requeue "$SLURM_JOB_ID"
fi
"""


def write_script(config: Config, unset: Collection[str] = (), *, submitting: bool = False) -> Path:
    """Write the sbatch script and a copy of the settings, so later recipe edits do not matter."""
    slurm, folder = config.slurm, RunFolder(Path(config.run.dir).resolve())
    per_node, left_over = divmod(config.launch.ranks, slurm.nodes)
    if left_over:
        raise UserError(f"slurm.nodes={slurm.nodes} must divide launch.ranks={config.launch.ranks}")
    if config.launch.hostfile:
        raise UserError("launch.hostfile does not go with Slurm, which chooses the machines")
    if slurm.warning_minutes >= 60 * slurm.hours:
        raise UserError("slurm.warning_minutes must be less than the job's time, slurm.hours")
    check_vllm_url(config.vllm.url, slurm.nodes)
    options = {
        "job-name": "forkwise-" + re.sub(r"[^\w-]", "_", folder.root.name, flags=re.ASCII),
        "nodes": slurm.nodes,
        "ntasks-per-node": per_node,
        "mem": 0,  # all of the node's memory
        "time": round(60 * slurm.hours),
        "signal": f"B:USR1@{60 * slurm.warning_minutes}",
        "open-mode": "append",
    }
    for key in ("partition", "account"):
        if value := getattr(slurm, key):
            if not _NAME.fullmatch(value):
                raise UserError(f"slurm.{key} takes letters, digits and _.,- only, not {value!r}")
            options[key] = value
    if slurm.gpus and not (submitting and _lacks_gpu_resource()):
        options["gpus-per-node"] = per_node
    flags = [*(f"{key}={value}" for key, value in options.items()), "exclusive", "requeue"]
    recipe, script = folder.slurm / "recipe.yaml", folder.slurm / "job.sh"
    text = _SCRIPT.format(
        directives="\n".join(f"#SBATCH --{flag}" for flag in flags),
        directory=shlex.quote(str(Path.cwd())),
        port=config.launch.port,
        per_node=per_node,
        program=shlex.join([sys.executable, "-m", "forkwise", "run", str(recipe)]),
        stop=shlex.quote(str(folder.stop)),
        grace_seconds=60 * (slurm.warning_minutes - 1),
    )
    adopt_slurm_recipe(folder.output(recipe), script)
    texts = {recipe: to_yaml(config, unset), script: text}
    for path, content in texts.items():  # check both before writing either
        if not (path.is_file() and path.read_bytes() == content.encode()):
            folder.output(path).check()
    for path, content in texts.items():
        folder.output(path).write_text(content)
    return script


def submit(script: Path) -> None:
    """Call sbatch from the script's folder, where Slurm then writes the job's output."""
    if not shutil.which("sbatch"):
        raise UserError(f"sbatch is not on the PATH. The script is {script}")
    done = _call("sbatch", script.name, cwd=script.parent)
    if done.returncode:
        reason = "; ".join(done.stderr.replace("sbatch: error: ", "").strip().splitlines())
        about_gpus = re.search("gres|gpu|node configuration", reason, re.IGNORECASE)
        advice = _GPU_ADVICE if about_gpus and "--gpus-per-node" in script.read_text() else ""
        raise UserError(f"Slurm refused {script}: {reason}{advice}")
    sys.stderr.write(done.stderr)
    result_stream().write(done.stdout)


def _lacks_gpu_resource() -> bool:
    """Whether no node at all has Slurm's `gpu` resource, so that asking for it must fail."""
    if not shutil.which("sinfo"):
        return False
    resources = _call("sinfo", "--all", "--noheader", "--format=%G").stdout
    if lacks := bool(resources) and "gpu" not in resources:
        _log.warning("This cluster has no gpu resource, so the job asks only for whole nodes.")
    return lacks


def _call(*command: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
