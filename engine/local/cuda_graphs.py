"""Replaying a forward pass as a CUDA graph, which spares the launch of each of its kernels."""

import gc
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Replay = Callable[[], Tensor]

_SYNC_ERROR = "called a synchronizing CUDA operation"  # PyTorch gives it no class of its own
_POOLED_STREAMS = 32  # PyTorch hands out this many in turn
_STREAMS: WeakKeyDictionary[object, torch.cuda.Stream] = WeakKeyDictionary()
_log = logging.getLogger(__name__)


class CudaGraphs:
    """One graph for each input shape. A graph fixes the addresses of the model's weights."""

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._graphs: dict[tuple[torch.Size, ...], tuple[list[Tensor], Replay]] = {}
        self._capturable = True
        self._pool: tuple[int, int] | None = None  # never two replays at once, so they share memory

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the function on the inputs. The result is valid until the next call."""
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
    def _side_stream(self) -> torch.cuda.Stream:
        """The stream for all captures, since a pool's memory is reused only on one stream.

        Destroying a graph frees the cuBLAS workspace of its stream, so live decoders share none.
        """
        streams = [torch.cuda.Stream(self._device) for _ in range(_POOLED_STREAMS)]
        _STREAMS[self] = min(streams, key=[*_STREAMS.values()].count)
        return _STREAMS[self]

    def _capture(self, run: Replay) -> Replay:
        """Warm up and capture a forward pass. Reruns only write the same KV slots again."""
        if not self._capturable:
            return run
        side, main = self._side_stream, torch.cuda.current_stream(self._device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            run()  # compiles the kernels, and allocates the libraries' workspaces
            self._capturable = not _synchronizes(run)
        main.wait_stream(side)
        if not self._capturable:
            _log.warning("This model waits for the GPU in its forward pass: no CUDA graph is used.")
            return run
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # destroying an old decoder's graph would invalidate the capture
        try:
            # Other threads, such as NCCL's watchdog, may use the device meanwhile.
            with torch.cuda.graph(graph, self._pool, side, "thread_local"):  # type: ignore[arg-type]
                output = run()
        finally:
            if collecting:
                gc.enable()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _synchronizes(run: Replay) -> bool:
    """Detect a host sync, as in expert routing or RoPE rescaling, which rules out a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError as error:
        if _SYNC_ERROR not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False
