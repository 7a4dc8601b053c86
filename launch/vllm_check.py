"""Refusing a run whose vLLM is missing or wrong, before anything is trained or queued."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from forkwise.configs.schema import Config
from forkwise.errors import UserError

if TYPE_CHECKING:
    from forkwise.launch.stages.context import RunContext


def check_vllm(config: Config, *, queued: bool) -> None:
    """Check what `vllm.mode` needs. A `queued` run starts later, and on other machines."""
    if config.vllm.mode != "none" and not queued and not find_spec("vllm"):
        raise UserError("vllm.mode needs vLLM, which the extra forkwise[vllm] installs")


def try_vllm(run: "RunContext") -> None:
    """Check the server against the initial model, and send vLLM its weights."""
