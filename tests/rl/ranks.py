"""Training a job on CPU ranks, and measuring them."""

import json

import torch

from forkwise.launch.distributed.worker import Rendezvous
from forkwise.rl.distributed.rank import RankInfo
from forkwise.rl.distributed.world import World
from forkwise.rl.distributed.zero import init_distributed
from forkwise.rl.train import train_stage


def storages(value):
    if torch.is_tensor(value):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {address: size for item in inside for address, size in storages(item).items()}


def measured_rank(rank, job):
    """Trains, and notes the most bytes of gradients that a backward pass has left behind."""
    ranks, folder = job.world_size, job.out.parent
    init_distributed(
        RankInfo(rank, ranks, rank, ranks), Rendezvous(str(folder / "meeting")).store(ranks)
    )
    from deepspeed import DeepSpeedEngine

    backward, sizes, rows = DeepSpeedEngine.backward, [], []

    def measuring(engine, *args, **kwargs):
        backward(engine, *args, **kwargs)
        own = [value for name, value in vars(engine.optimizer).items() if "grad" in name]
        sizes.append(sum(storages([p.grad for p in engine.parameters()] + own).values()))

    DeepSpeedEngine.backward = measuring
    held = train_stage(job, lambda _, row: rows.append(row))
    most = max(World().gather(max(sizes)))
    found = {"parameters": 4 * held.parameters_held, "optimizer": 4 * held.optimizer_held}
    if rank == 0:
        (folder / "found").write_text(json.dumps([rows, found | {"gradients": most}]))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def on_ranks(job, main=measured_rank):
    (job.out.parent / "meeting").unlink(missing_ok=True)
    torch.multiprocessing.start_processes(main, (job,), job.world_size, start_method="forkserver")
    return json.loads((job.out.parent / "found").read_text())
