"""Replaying a forward pass as a CUDA graph, which spares the launch of each of its kernels."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

Replay = Callable[[], Tensor]


class CudaGraphs:
    """One graph for each shape of the inputs. It holds on to the weights' and cache's addresses."""

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._graphs: dict[tuple[torch.Size, ...], tuple[list[Tensor], Replay]] = {}
        self._pool: tuple[int, int] | None = None  # never two replays at once, so they share memory

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """The result is valid until the next call."""
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._graphs:
            buffers = [tensor.to(self._device, copy=True) for tensor in inputs]
            function = self._function
            self._graphs[shapes] = buffers, self._capture(lambda: function(*buffers))
        buffers, replay = self._graphs[shapes]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        return replay()

    @cached_property
    def _side(self) -> torch.cuda.Stream:
        """One for all graphs, since a pool's memory is used again only on the same stream."""
        return torch.cuda.Stream(self._device)

    def _capture(self, run: Replay) -> Replay:
        """Running a pass twice does no harm: it writes the same keys to the same slots."""
        side, main = self._side, torch.cuda.current_stream(self._device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            run()  # allocates the cache and the libraries' workspaces
            waits = _waits_for_the_device(run)
        main.wait_stream(side)
        if waits:
            return run
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may use the device meanwhile.
        with torch.cuda.graph(graph, self._pool, side, "thread_local"):  # type: ignore[arg-type]
            output = run()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _waits_for_the_device(run: Replay) -> bool:
    """As a model does that routes to experts, or rescales its rotation. It cannot be captured."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False
