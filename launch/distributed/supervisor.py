"""Training a stage in this process, or in one new process for each DeepSpeed rank."""

import pickle
import tempfile
import time
from pathlib import Path
from textwrap import shorten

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
    spec_file, world_size = spec.out / "job.pickle", spec.world_size
    processes: list[RankProcess] = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            spec_file.write_bytes(pickle.dumps(spec))
            if cluster:
                processes.append(cluster.announce(spec_file))
            else:
                rendezvous = Rendezvous(str(Path(scratch, "rendezvous")))
                for rank in range(world_size):
                    rank_info = RankInfo(rank, world_size, rank, world_size)
                    processes.append(RankProcess(rank_info, spec_file, rendezvous))
            return _supervise(processes, log, cluster)
        finally:
            for process in processes:
                process.kill()
            spec_file.unlink(missing_ok=True)


def _supervise(processes: list[RankProcess], log: Log, cluster: Cluster | None) -> ShardSizes:
    sizes: dict[RankProcess, ShardSizes] = {}
    while not all(process.ended for process in processes):
        time.sleep(POLL_SECONDS)
        if cluster:
            cluster.check()
        for process in processes:
            for message in process.messages():
                if isinstance(message, ShardSizes):
                    sizes[process] = message
                else:
                    log(*message)
    return sizes[processes[0]]
