"""The endpoints of a vLLM server beyond completions: its settings, its progress and its weights."""

import json
import re
from http.client import HTTPException
from pathlib import Path
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from forkwise.configs.schema import Server, Vllm
from forkwise.engine.remote.client import Connection
from forkwise.errors import UserError

_GENERATED = re.compile(r"^vllm:generation_tokens_total\b.* (\S+)$", re.MULTILINE)

Value = TypeVar("Value")


class Unreachable(UserError):
    """Nothing answers at the server's address."""


class VllmClient:
    """Each request ends within `vllm.timeout`, and each failure is a `UserError`."""

    def __init__(self, settings: Vllm) -> None:
        self.timeout = settings.timeout
        self._connection = Connection(Server(settings.url), "vllm")
        self.root = self._connection.url.removesuffix("/v1")

    def model(self) -> dict[str, Any]:
        """Return the server's entry for the model that it has loaded."""
        advice = "Is that a vLLM server, with no API key?"
        return self._json("/v1/models", "data", 0, kind=dict, advice=advice)

    def config(self) -> dict[str, Any]:
        """Return all the settings of the server's engine."""
        advice = "Start it with VLLM_SERVER_DEV_MODE=1, so that its weights can be replaced."
        return self._json(
            "/server_info?config_format=json", "vllm_config", kind=dict, advice=advice
        )

    def describe_model(self) -> str:
        """Return the model's tree of modules as text, the only account of its shape on offer."""
        call = {"method": "get_model_inspection"}
        return self._json("/collective_rpc", "results", 0, kind=str, body=call)

    def generated_tokens(self) -> float:
        """Count the tokens that the server has sampled for all of its clients."""
        return sum(map(float, _GENERATED.findall(self._request("/metrics"))))

    def reload_weights(self, folder: Path) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}}
        advice = f"To load weights, it must be able to read {folder.resolve()}. See its log."
        self._request("/collective_rpc", call, advice)

    def reset_prefix_cache(self) -> None:
        """Drop the keys and values of earlier weights, also those of a request that lingers."""
        self._request("/reset_prefix_cache?reset_running_requests=true", {})

    def phrase(self, fault: str) -> str:
        return f"the vLLM server at {self.root} {fault}".strip()

    def _json(
        self,
        path: str,
        *keys: str | int,
        kind: type[Value],
        body: dict[str, Any] | None = None,
        advice: str = "",
    ) -> Value:
        text = self._request(path, body, advice)
        try:
            found = json.loads(text)
            for key in keys:
                found = found[key]
            return kind(found)  # type: ignore[call-arg]
        except (LookupError, TypeError, ValueError):
            said = self._connection.quote(text)
            raise UserError(self.phrase(f"answered {said} for {path}. {advice}")) from None

    def _request(self, path: str, body: dict[str, Any] | None = None, advice: str = "") -> str:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.root + path, data, {"Content-Type": "application/json"})
        try:
            with urlopen(request, timeout=self.timeout) as reply:
                return str(reply.read().decode(errors="replace"))
        except HTTPError as error:
            error.close()
            fault = f"answered HTTP {error.code} for {path}. {advice}"
        except TimeoutError:
            fault = f"did not answer {path} within vllm.timeout, {self.timeout:g} seconds."
        except (OSError, HTTPException) as error:
            cause = self._connection.quote(getattr(error, "reason", error))
            raise Unreachable(self.phrase(f"cannot be reached {cause}. Check vllm.url.")) from None
        raise UserError(self.phrase(fault))
