"""Reaching an OpenAI-compatible server: its address, its key, and messages that show neither."""

from __future__ import annotations

import os
import re
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from forkwise.configs.schema import Server, Teacher
from forkwise.errors import UserError

if TYPE_CHECKING:
    from openai import APIError, AsyncOpenAI

EXAMPLE = "such as http://localhost:8000/v1"

_CONNECT_SECONDS = 10.0
_QUOTED_CHARACTERS = 300
_SENT_HEADERS = ("Accept", "Content-Type", "User-Agent")
_ADVICE = {
    401: "Check {0}.key_variable, and the key in it.",
    403: "Check {0}.key_variable, and that its key may use {0}.model.",
    404: "Check {0}.model, and {0}.url, which usually ends in /v1.",
    429: "Wait, lower {0}.concurrency or raise {0}.retries.",
}


class Connection:
    """The checked settings of a server, which messages call `section`. It sends nothing itself."""

    def __init__(self, settings: Server | Teacher, section: str) -> None:
        self._settings, self._section = settings, section
        self.url = base_url(settings.url or "", section)
        self._key = ""

    def read_key(self) -> None:
        if not (variable := self._settings.key_variable):
            return
        setting = f"{self._section}.key_variable"
        key = os.environ.get(variable, "").strip()
        if not key:
            # What does not look like a variable's name may be the key itself.
            name = variable if re.fullmatch(r"[A-Z_]+[0-9]?[A-Z_]*", variable) else "it"
            raise UserError(
                f"{setting} must name an environment variable that holds the key, "
                f"but {name} is empty or not set"
            )
        if not re.fullmatch(r"[!-~]+", key):
            raise UserError(f"the key in {setting} holds a space or a character beyond ASCII")
        self._key = key

    def client(self, **options: Any) -> AsyncOpenAI:
        """Create an OpenAI client, which backs off and retries by itself."""
        import openai

        timeout = self._settings.timeout
        return openai.AsyncOpenAI(
            base_url=self.url,
            api_key="unused",  # with none, it reads OPENAI_API_KEY; `headers` has the real one
            max_retries=self._settings.retries,
            timeout=openai.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            # A redirect would take the user's problems to an address that they never named.
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
            **options,
        )

    def headers(self, client: AsyncOpenAI) -> dict[str, Any]:
        """Return headers that replace those from OPENAI_* variables, meant for another server."""
        from openai import omit

        unwanted = {name: omit for name in client.default_headers if name not in _SENT_HEADERS}
        return {**unwanted, "Authorization": f"Bearer {self._key}" if self._key else omit}

    def fault(self, error: APIError, what: str) -> str:
        """Describe a failed request for `what`, as the end of the sentence "the server ..."."""
        import openai

        section = self._section
        if isinstance(error, openai.APITimeoutError):
            return f"timed out on {what}. Check {section}.url, or raise {section}.timeout."
        if isinstance(error, openai.APIConnectionError):
            return f"cannot be reached {self.quote(error.__cause__ or error)}. Check {section}.url."
        advice = _ADVICE.get(getattr(error, "status_code", 0), "").format(section)
        return f"answered {self.reason(error)} for {what}. {advice}".strip()

    def reason(self, error: APIError) -> str:
        body = error.body.get("message", error.body) if isinstance(error.body, dict) else None
        if response := getattr(error, "response", None):
            return f"HTTP {response.status_code} {self.quote(body or response.text)}"
        return f"an error {self.quote(body or error)}"

    def quote(self, said: object) -> str:
        """Put a server's words on one short line, hiding the key, which some servers repeat."""
        words = "".join(c if c.isprintable() else " " for c in self.hide_key(str(said))).split()
        return f"({' '.join(words)[:_QUOTED_CHARACTERS] or 'it said nothing'})"

    def hide_key(self, text: str, shortest: int = 1) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= shortest else text


def base_url(url: str, section: str) -> str:
    """Check a URL and return its API root. No message repeats the URL, which may hold a key."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        if host.replace(".", "").isdigit():
            ip_address(host)
        valid = parts.scheme in ("http", "https") and bool(host) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise UserError(f"{section}.url must be an http or https address, {EXAMPLE}")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise UserError(
            f"{section}.url takes no user name, password or query. "
            f"Put a key in an environment variable, and name that in {section}.key_variable"
        )
    url = url.rstrip("/")
    return re.sub(r"(/chat)?/completions$", "", url) if parts.path[1:] else f"{url}/v1"
