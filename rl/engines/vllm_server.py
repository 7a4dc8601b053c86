"""A vLLM server that every rank sends requests to, and whose weights the first rank replaces."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from forkwise.configs.schema import Vllm
from forkwise.engine.remote.decoder import Backend
from forkwise.engine.remote.vllm import ServerBackend
from forkwise.engine.remote.vllm_client import VllmClient
from forkwise.errors import UserError
from forkwise.models.load import load_model_config, load_vocabulary
from forkwise.models.precision import best_device, compute_dtype
from forkwise.rl.distributed.world import World
from forkwise.rl.engines.vllm_spec import Gather, VllmSpec, Weights
from forkwise.storage.shards import write_weights

NCCL_PORT = 51216


def nccl_obstacle(server: dict[str, Any]) -> str | None:
    """Say what keeps weights from going by NCCL to a server with these settings, if anything."""
    if (server.get("weight_transfer_config") or {}).get("backend") != "nccl":
        return """a server that was started with --weight-transfer-config '{"backend": "nccl"}'"""
    if not find_spec("vllm"):
        return "vLLM on this machine too, which the extra forkwise[vllm] installs"
    return None


def uses_nccl(settings: Vllm, server: dict[str, Any]) -> bool:
    if settings.weights == "auto":
        return torch.cuda.is_available() and not nccl_obstacle(server)
    return settings.weights == "nccl"


class VllmServer:
    """Weights that are being trained, and cannot go by NCCL, pass through a folder in `scratch`."""

    def __init__(self, spec: VllmSpec, world: World, scratch: Path | None) -> None:
        self._world, self._scratch, self._dtype = world, scratch, compute_dtype(spec.engine)
        self._client = VllmClient(spec.vllm)
        config = load_model_config(spec.model)
        vocabulary, rows = load_vocabulary(spec.model, config), config.get_text_config().vocab_size
        self._backend = ServerBackend(self._client, vocabulary, rows, logprobs=spec.logprobs)
        nccl = world.rank == 0 and uses_nccl(spec.vllm, self._client.config())
        self._nccl = NcclSender(self._client) if nccl else None

    @contextmanager
    def serving(self, weights: Weights, *, changed: bool = True) -> Iterator[Backend]:
        if changed:
            self._world.wait()  # for every rank's last request to the earlier weights
            self._replace(weights)
            self._world.wait()
        yield self._backend

    def close(self) -> None:
        if self._nccl:
            self._nccl.close()

    def _replace(self, weights: Weights) -> None:
        # Every rank walks the weights equally often, since each walk is a collective.
        walks = self._world.gather(self._nccl.walks() if self._nccl else 1)[0]
        if self._world.rank:
            for _ in range(walks):
                deque(weights() if callable(weights) else (), maxlen=0)
            return
        if self._nccl:
            self._nccl.send(weights if callable(weights) else partial(_read, weights, self._dtype))
        elif callable(weights):
            assert self._scratch
            self._scratch.mkdir(parents=True, exist_ok=True)
            # A new name each time, since a network file system may show an old one's stale files.
            with TemporaryDirectory(prefix="weights-", dir=self._scratch) as name:
                Path(name).chmod(self._scratch.stat().st_mode)  # the server may be another user's
                # Copies, since ZeRO's parameters share memory, which safetensors refuses.
                write_weights(((n, w.to("cpu", copy=True)) for n, w in weights()), Path(name))
                self._client.reload_weights(Path(name))
        else:
            self._client.reload_weights(weights)
        self._client.reset_prefix_cache()


class NcclSender:
    """Broadcasts weights to the server's workers, in an NCCL group that TRL sets up."""

    def __init__(self, client: VllmClient) -> None:
        self._client = client
        self._transfer: Any = None

    def walks(self) -> int:
        """Count the next `send`'s passes over the weights. The first must list them beforehand."""
        return 1 if self._transfer else 2

    def send(self, weights: Gather) -> None:
        try:
            self._transfer = self._transfer or self._connect(weights)
            self._transfer.send_weights((n, w.to(best_device())) for n, w in weights())
        except Exception as error:  # TRL's client raises a plain Exception
            cause = shorten(str(error.__cause__ or error), 300)
            fault = (
                f"did not get the weights by NCCL ({cause}). It must reach port {NCCL_PORT} of "
                "this machine, from other GPUs. Otherwise set vllm.weights=folder."
            )
            raise UserError(self._client.phrase(fault)) from error

    def close(self) -> None:
        if self._transfer:
            self._transfer.destroy()

    def _connect(self, weights: Gather) -> Any:
        from trl.generation.async_vllm_client import AsyncVLLMClient
        from trl.generation.weight_transfer import WeightTransferClient

        os.environ.setdefault("VLLM_PORT", str(NCCL_PORT))  # or the group takes any free one
        rows = [(n, str(w.dtype).removeprefix("torch."), list(w.shape)) for n, w in weights()]
        columns = map(list, zip(*rows, strict=True))
        manifest = dict(zip(("names", "dtype_names", "shapes"), columns, strict=True))
        client = AsyncVLLMClient(self._client.root, self._client.timeout)
        transfer = WeightTransferClient(client, manifest)
        transfer.init_weight_transfer()
        return transfer


def _read(folder: Path, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yield a model folder's weights in the order of their names, however its files divide them."""
    readers = [safe_open(file, "pt") for file in folder.glob("*.safetensors")]
    by_name = {name: reader for reader in readers for name in reader.keys()}  # noqa: SIM118
    for name in sorted(by_name):
        yield name, by_name[name].get_tensor(name).to(dtype)
