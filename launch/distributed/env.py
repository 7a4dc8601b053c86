"""What a launcher tells a process that it starts: torchrun, deepspeed, accelerate, srun or ssh."""

import os
import threading
from dataclasses import dataclass

from forkwise.errors import UserError
from forkwise.rl.distributed.rank import RankInfo

LIFELINE = "FORKWISE_ENDS_WITH_INPUT"
_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SETTINGS = ("ACCELERATE_", "TORCHELASTIC_", "FSDP_", "PARALLELISM_CONFIG_")


@dataclass(frozen=True)
class LauncherEnv(RankInfo):
    address: tuple[str, int]
    has_store: bool  # torchrun serves one at the address
    attempt: str  # torchrun's store outlives a restart


def take_launcher() -> LauncherEnv | None:
    """Removes its variables, which the trainers would act on. The recipe decides all else."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    taken = {k: os.environ.pop(k) for k in [*os.environ] if k in _NAMES or k.startswith(_SETTINGS)}
    if os.environ.pop(LIFELINE, None):
        threading.Thread(target=_end_with_input, daemon=True).start()
    try:
        return LauncherEnv(
            int(taken["RANK"]),
            int(taken["WORLD_SIZE"]),
            int(taken["LOCAL_RANK"]),
            int(taken.get("LOCAL_WORLD_SIZE", 1)),
            (taken["MASTER_ADDR"], int(taken["MASTER_PORT"])),
            taken.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            taken.get("TORCHELASTIC_RESTART_COUNT", "0"),
        )
    except (KeyError, ValueError) as error:
        raise UserError(
            f"RANK and WORLD_SIZE are set, as by a launcher, but not all of {', '.join(_NAMES)} "
            f"are usable: {error}"
        ) from None


def _end_with_input() -> None:
    """When an ssh connection ends, the remote command gets no signal."""
    while os.read(0, 1):
        pass
    os._exit(1)
