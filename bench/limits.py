"""What the machine allows: its memory bandwidth and its matmul rate, and so the fastest step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forkwise.bench.timing import Side, clock
from forkwise.models.cpu import kernels
from forkwise.models.cpu.linear import fast_linear
from forkwise.models.precision import best_device

_READ_SHAPE = 2**17, 2**10  # 512 MiB in float32, which no processor's caches hold
_TRIES = 3  # of each probe in each repeat, of which the fastest counts


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes a second
    matmul: float  # floating-point operations a second

    def tokens_a_second(self, model: PreTrainedModel, width: int) -> float:
        """Bound the rate of `width` threads: a step reads each weight once, and multiplies by it.

        Attention is left out, so a long context lowers the share of this that can be reached.
        """
        skipped = [m.weight for m in model.modules() if isinstance(m, nn.Embedding)]
        head = model.get_output_embeddings().weight
        read = [p for p in model.parameters() if p is head or not any(p is s for s in skipped)]
        reading = sum(weight.nbytes for weight in read) / self.bandwidth
        multiplying = 2 * width * sum(weight.numel() for weight in read) / self.matmul
        return width / max(reading, multiplying)

    def details(self) -> dict[str, float]:
        return {"bandwidth_gb_s": self.bandwidth / 1e9, "matmul_gflops": self.matmul / 1e9}


def probes(dtype: torch.dtype) -> dict[str, Side]:
    """Build sides that measure the fields of `Limits`, with the fastest kernel that there is."""
    device = best_device()
    size, dtype = (1024, torch.float32) if device.type == "cpu" else (8192, dtype)
    large = torch.ones(_READ_SHAPE, device=device)
    left, right = torch.ones(2, size, size, device=device, dtype=dtype)
    reads: list[Callable[[], Tensor]] = [large.sum]
    products: list[Callable[[], Tensor]] = [partial(fast_linear, left, right, None)]
    if device.type == "cpu" and kernels.supports_linear(left, right):
        reads.append(partial(kernels.linear, large[0], large))
        products.append(partial(kernels.linear, left, right))
    return {
        "bandwidth": partial(_best_rate, large.nbytes, reads),
        "matmul": partial(_best_rate, 2 * size**3, products),
    }


def _best_rate(amount: int, kernels: list[Callable[[], Tensor]]) -> tuple[float, Tensor]:
    seconds = []
    for kernel in kernels * _TRIES:
        start = clock()
        computed = kernel()
        seconds.append(clock() - start)
    return amount / min(seconds), computed
