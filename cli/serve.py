"""The `serve` command."""

import logging
import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated

from typer import Option

from forkwise.cli.options import BatchSize, Model, Overrides, ServerUrl
from forkwise.configs.schema import Eval
from forkwise.console import console, quiet_libraries
from forkwise.errors import UserError
from forkwise.launch.overrides import server_settings
from forkwise.models.files import check_model_name

_log = logging.getLogger(__name__)


def serve(
    model: Model,
    overrides: Overrides = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port; 0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="FORKWISE_API_KEY", help="The key that clients must send.")
    ] = None,
    batch_size: BatchSize = Eval.batch_size,
    max_queue: Annotated[int, Option(min=0, help="How many more requests may wait.")] = 256,
    max_bytes: Annotated[int, Option(min=1, help="The size limit of one request.")] = 2**20,
    server: ServerUrl = None,
) -> None:
    """Serve a model through an OpenAI-compatible chat completions API."""
    check_model_name(model)
    remote = server_settings(overrides, server)
    if api_key is not None and not api_key.strip():
        raise UserError("--api-key is empty")
    with _bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not api_key and not ip_address(address).is_loopback:
            _log.warning("Anyone who reaches %s can use the model: set FORKWISE_API_KEY.", host)
        import uvicorn

        from forkwise.engine.reasoner import Reasoner
        from forkwise.engine.server.app import chat_app
        from forkwise.engine.server.connections import server_config
        from forkwise.engine.server.service import Service

        quiet_libraries()
        service = Service(Reasoner(model, *(overrides or ()), server=remote), batch_size, max_queue)
        config = server_config(chat_app(service, model, api_key, max_bytes))
        listener.listen(config.backlog)
        shown = f"[{address}]" if ":" in address else address
        console.print(f"serving {model} at http://{shown}:{port}/v1")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
        service.stop()


def _bind(host: str, port: int) -> socket.socket:
    """Bind a socket without listening yet, so that a taken port is found before the model loads."""
    if not host:
        raise UserError("--host is empty; for every interface, give 0.0.0.0")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise UserError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener
