"""The environment variables that torchrun, deepspeed, accelerate, srun or ssh give a rank."""

import os
import threading
from dataclasses import dataclass

from forkwise.errors import UserError
from forkwise.rl.distributed.rank import RankInfo

LIFELINE = "FORKWISE_ENDS_WITH_INPUT"
_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PREFIXES = ("ACCELERATE_", "TORCHELASTIC_", "FSDP_", "PARALLELISM_CONFIG_")


@dataclass(frozen=True)
class LauncherEnv(RankInfo):
    address: tuple[str, int]
    has_store: bool  # whether the launcher serves a TCP store at the address, as torchrun does
    attempt: str  # the restart count, since torchrun's store outlives a restart


def pop_launcher_env() -> LauncherEnv | None:
    """Read the launcher's variables and remove them, or the trainers would act on them."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    env = {k: os.environ.pop(k) for k in [*os.environ] if k in _NAMES or k.startswith(_PREFIXES)}
    if os.environ.pop(LIFELINE, None):
        threading.Thread(target=_exit_on_eof, daemon=True).start()
    try:
        return LauncherEnv(
            int(env["RANK"]),
            int(env["WORLD_SIZE"]),
            int(env["LOCAL_RANK"]),
            int(env.get("LOCAL_WORLD_SIZE", 1)),
            (env["MASTER_ADDR"], int(env["MASTER_PORT"])),
            env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            env.get("TORCHELASTIC_RESTART_COUNT", "0"),
        )
    except (KeyError, ValueError) as error:
        raise UserError(
            f"RANK and WORLD_SIZE are set, as by a launcher, but not all of {', '.join(_NAMES)} "
            f"are usable: {error}"
        ) from None


def _exit_on_eof() -> None:
    """Exit when standard input closes, since a closed ssh connection sends no signal."""
    while os.read(0, 1):
        pass
    os._exit(1)
