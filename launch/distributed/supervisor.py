"""Training a stage in this process, or in one new process for each DeepSpeed rank."""

import pickle
import tempfile
import time
from importlib.util import find_spec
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
    if config.vllm.mode != "none" and not find_spec("vllm"):
        raise UserError("vllm.mode needs vLLM, which the extra forkwise[vllm] installs")
    if config.sharding.deepspeed:
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        zero = deepspeed_config(config.sharding, bfloat16=False)["zero_optimization"]
        try:
            DeepSpeedZeroConfig(**zero)
        except (ValueError, AssertionError) as error:
            cause = shorten(str(error), 300)
            raise UserError(f"{config.sharding.deepspeed}: DeepSpeed refuses it: {cause}") from None


def train_on_ranks(spec: StageSpec, log: Log, cluster: Cluster | None) -> ShardSizes:
    """Metrics come back to this process. When one rank fails, the others are ended."""
    release_device()
    if not spec.uses_deepspeed:
        from forkwise.rl.train import train_stage

        return train_stage(spec, log)

    # The model's scratch folder is one that every machine sees, and that a kill does not orphan.
    spec.out.mkdir(parents=True, exist_ok=True)
    file, ranks = spec.out / "job.pickle", spec.world_size
    processes: list[RankProcess] = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            file.write_bytes(pickle.dumps(spec))
            if cluster:
                processes.append(cluster.announce(file))
            else:
                meeting = Rendezvous(str(Path(scratch, "meeting")))
                for rank in range(ranks):
                    processes.append(RankProcess(RankInfo(rank, ranks, rank, ranks), file, meeting))
            return _supervise(processes, log, cluster)
        finally:
            for process in processes:
                process.kill()
            file.unlink(missing_ok=True)


def _supervise(processes: list[RankProcess], log: Log, cluster: Cluster | None) -> ShardSizes:
    held: dict[RankProcess, ShardSizes] = {}
    while not all(process.ended for process in processes):
        time.sleep(POLL_SECONDS)
        if cluster:
            cluster.check()
        for process in processes:
            for message in process.messages():
                if isinstance(message, ShardSizes):
                    held[process] = message
                else:
                    log(*message)
    return held[processes[0]]
