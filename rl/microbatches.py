"""Gradient accumulation over as many micro-batches as a step's traces need."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor

from forkwise.data.packing import pack, pack_within
from forkwise.data.trace import Span, Thread, Trace
from forkwise.models.logprobs import PackedBatch, collate
from forkwise.models.precision import autocast
from forkwise.rl.distributed.world import World
from forkwise.rl.spec import StageSpec

# Takes the indices of a micro-batch's traces, which are none for a filler, and their packed row.
LossOf = Callable[[list[int], PackedBatch], Tensor]

# Under ZeRO each micro-batch is a collective, so a rank that runs out scores this at weight 0.
_FILLER = Trace((0,), Thread((Span((0,), sampled=True),)))


def accumulate_loss(
    loss_of: LossOf,
    traces: Sequence[Trace],
    spec: StageSpec,
    world: World,
    accelerator: Accelerator,
) -> Tensor:
    """Sum the loss of this rank's share of the traces. The caller runs the last backward pass.

    A trainer's own accumulation fixes both the number of micro-batches and the traces in each.
    """
    total = torch.zeros((), device=accelerator.device)
    for loss, is_last in each_microbatch(loss_of, traces, spec, world, accelerator.device):
        if not is_last:
            accelerator.sync_gradients = False
            accelerator.backward(loss)
            accelerator.sync_gradients = True
        total = total + (loss if is_last else loss.detach())
    world.wait()
    return total


def each_microbatch(
    loss_of: LossOf, traces: Sequence[Trace], spec: StageSpec, world: World, device: torch.device
) -> Iterator[tuple[Tensor, bool]]:
    """Yield the loss of each of this rank's micro-batches, and whether it is the last."""
    share = world.share(traces)
    microbatches = pack_within([traces[index] for index in share], spec.stage.micro_tokens)
    count = max(1, *world.gather(len(microbatches)))
    for number in range(count):
        start, is_real = time.perf_counter(), number < len(microbatches)
        indices, layout = microbatches[number] if is_real else ([], pack(_FILLER))
        batch = collate(layout, device, spec.engine)
        with nullcontext() if spec.uses_deepspeed else autocast(spec.engine, device):
            loss = loss_of([share[i] for i in indices], batch) * is_real
        yield loss, number == count - 1
        if not is_real:
            world.idle += time.perf_counter() - start
