"""A step's loss, in as many forward passes as its traces need."""

import time
from collections.abc import Callable, Sequence

import torch
from accelerate import Accelerator
from torch import Tensor

from forkwise.data.packing import pack_within
from forkwise.data.trace import Trace
from forkwise.models.logprobs import PackedBatch, collate
from forkwise.models.precision import autocast
from forkwise.rl.distributed.world import World
from forkwise.rl.spec import StageSpec


def accumulate_loss(
    loss_of: Callable[[list[int], PackedBatch], Tensor],
    traces: Sequence[Trace],
    spec: StageSpec,
    world: World,
    accelerator: Accelerator,
) -> Tensor:
    """The summed loss of this rank's share of the traces. Only the last backward is still due.

    A trainer's own accumulation has a fixed number of passes, each of a fixed number of traces.
    """
    device, engine = accelerator.device, spec.engine
    share = world.share(traces)
    rows = pack_within([traces[index] for index in share], spec.stage.micro_tokens)
    # Under ZeRO a pass is a collective, so a rank that has run out repeats its last with no weight.
    passes = max(world.gather(len(rows)))
    total = torch.zeros((), device=device)
    for number in range(passes):
        start = time.perf_counter()
        indices, layout = rows[min(number, len(rows) - 1)]
        batch = collate(layout, device, engine)
        with autocast(engine, device):
            loss = loss_of([share[index] for index in indices], batch) * (number < len(rows))
        if number < passes - 1:
            accelerator.sync_gradients = False
            accelerator.backward(loss)
            accelerator.sync_gradients = True
            loss = loss.detach()
        total = total + loss
        if number >= len(rows):
            world.idle += time.perf_counter() - start
    world.wait()
    return total
