"""What a rank holds in its own memory while a model is loaded and sharded."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from forkwise.launch.distributed.worker import Rendezvous
from forkwise.models.cpu.malloc import return_freed_memory
from forkwise.models.load import load_model
from forkwise.rl.distributed.placement import place
from forkwise.rl.distributed.rank import RankInfo
from forkwise.rl.distributed.zero import init_distributed
from tests.rl.conftest import job_in
from tests.rl.ranks import on_ranks
from tests.support import plain_model, vocabulary


def private_bytes():
    """Mapped files are left out: all ranks share them, and the kernel can drop them."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def loading_rank(rank, job):
    folder = job.out.parent
    init_distributed(RankInfo(rank, 2, rank, 2), Rendezvous(str(folder / "meeting")).store(2))
    return_freed_memory()  # or the holes that freed tensors leave in the heap count, by chance
    idle, seen, broadcast = private_bytes(), [], torch.distributed.broadcast

    def measuring(*args, **kwargs):  # ZeRO-3 calls it for each parameter that it partitions
        seen.append(private_bytes() - idle)
        return broadcast(*args, **kwargs)

    torch.distributed.broadcast = measuring
    place(load_model(job.start, None)[0], job.sharding, torch.bfloat16)
    if rank == 0:
        (folder / "found").write_text(json.dumps(seen))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_zero3_rank_never_holds_more_than_its_share_in_bfloat16(tmp_path):
    model = plain_model("llama", hidden_size=512, intermediate_size=4096, num_hidden_layers=16)
    model.save_pretrained(start := tmp_path / "start")
    vocabulary().tokenizer.save_pretrained(start)
    seen = on_ranks(
        job_in(tmp_path, start, "sft", "launch.ranks=2", "sharding.zero=3"), loading_rank
    )
    share = 2 * model.num_parameters() / 2
    assert len(seen) >= len([*model.parameters()])
    assert 0.9 * share < max(seen) < 1.6 * share
