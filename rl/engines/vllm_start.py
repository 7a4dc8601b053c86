"""Starting vLLM in the mode that a run asks for. Importing this needs no trainer."""

from pathlib import Path

from forkwise.rl.distributed.world import World
from forkwise.rl.engines.vllm_colocated import ColocatedVllm
from forkwise.rl.engines.vllm_server import VllmServer
from forkwise.rl.engines.vllm_spec import VllmEngine, VllmSpec


def start_vllm(spec: VllmSpec, world: World, scratch: Path | None = None) -> VllmEngine:
    """Start this rank's engine, or connect it to the server. This is a collective."""
    return VllmServer(spec, world, scratch) if spec.vllm.url else ColocatedVllm(spec)
