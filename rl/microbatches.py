"""Gradient accumulation over as many micro-batches as a step's traces need."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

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
    """Sum the loss of this rank's share of the traces. The caller runs the last backward pass.

    A trainer's own accumulation fixes both the number of micro-batches and the traces in each.
    """
    device, engine = accelerator.device, spec.engine
    share = world.share(traces)
    microbatches = pack_within([traces[index] for index in share], spec.stage.micro_tokens)
    # Under ZeRO each micro-batch is a collective: a rank that runs out repeats one at weight 0.
    count = max(world.gather(len(microbatches)))
    total = torch.zeros((), device=device)
    for number in range(count):
        start = time.perf_counter()
        indices, layout = microbatches[min(number, len(microbatches) - 1)]
        batch = collate(layout, device, engine)
        with nullcontext() if spec.uses_deepspeed else autocast(engine, device):
            loss = loss_of([share[i] for i in indices], batch) * (number < len(microbatches))
        if number < count - 1:
            accelerator.sync_gradients = False
            accelerator.backward(loss)
            accelerator.sync_gradients = True
            loss = loss.detach()
        total = total + loss
        if number >= len(microbatches):
            world.idle += time.perf_counter() - start
    world.wait()
    return total
