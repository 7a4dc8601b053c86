"""Starting and watching one process for each rank, and training a stage on them or in this one."""

import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch

from forkwise.configs.deepspeed import deepspeed_config
from forkwise.configs.schema import Config
from forkwise.errors import UserError
from forkwise.launch.distributed.cluster import POLL_SECONDS, Cluster
from forkwise.launch.distributed.worker import RankProcess, Rendezvous
from forkwise.models.precision import release_device
from forkwise.rl.distributed.rank import RankInfo
from forkwise.rl.distributed.zero import ShardSizes
from forkwise.rl.spec import Log, StageSpec


def check_machine(config: Config, cluster: Cluster | None) -> None:
    if cluster is None and 0 < (gpus := torch.cuda.device_count()) < config.launch.ranks:
        raise UserError(f"launch.ranks is {config.launch.ranks}, and this machine has {gpus} GPUs")
    if config.sharding.deepspeed:
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        zero = deepspeed_config(config.sharding, bfloat16=False)["zero_optimization"]
        try:
            DeepSpeedZeroConfig(**zero)
        except (ValueError, AssertionError) as error:
            cause = shorten(str(error), 300)
            raise UserError(f"{config.sharding.deepspeed}: DeepSpeed refuses it: {cause}") from None


def train_on_ranks(spec: StageSpec, log: Log, cluster: Cluster | None) -> ShardSizes:
    """Train a stage, with its metrics logged here. If one rank fails, the others are killed."""
    release_device()
    if not spec.uses_deepspeed:
        from forkwise.rl.train import train_stage

        return train_stage(spec, log)

    # The spec goes in the model's scratch folder: every machine sees it, and no kill orphans it.
    spec.out.mkdir(parents=True, exist_ok=True)
    spec_file = spec.out / "job.pickle"
    try:
        spec_file.write_bytes(pickle.dumps(spec))
        with start_ranks(spec_file, spec.world_size, cluster) as ranks:
            sizes: list[ShardSizes] = []
            for message in ranks.messages():
                if isinstance(message, ShardSizes):
                    sizes.append(message)
                else:
                    log(*message)
            return sizes[0]
    finally:
        spec_file.unlink(missing_ok=True)


@dataclass(frozen=True)
class Ranks:
    processes: list[RankProcess]  # those that this process has started, beginning with rank 0
    cluster: Cluster | None

    def messages(self) -> Iterator[Any]:
        """Yield rank 0's messages until all the processes have ended. Raise if any rank fails."""
        first, *others = self.processes
        while not all(process.ended for process in self.processes):
            time.sleep(POLL_SECONDS)
            if self.cluster:
                self.cluster.check()
            yield from first.messages()
            for process in others:
                list(process.messages())


@contextmanager
def start_ranks(spec_file: Path, world_size: int, cluster: Cluster | None) -> Iterator[Ranks]:
    """Start every rank on a pickled spec, and kill those of this process that outlast the block."""
    processes: list[RankProcess] = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if cluster:
                processes.append(cluster.announce(spec_file))
            else:
                rendezvous = Rendezvous(str(Path(scratch, "rendezvous")))
                for rank in range(world_size):
                    rank_info = RankInfo(rank, world_size, rank, world_size)
                    processes.append(RankProcess(rank_info, spec_file, rendezvous))
            yield Ranks(processes, cluster)
        finally:
            for process in processes:
                process.kill()
