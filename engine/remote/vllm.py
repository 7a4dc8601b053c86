"""Requests to vLLM, on a server that a run has to itself or in this process.

Earlier episodes get priority. Every tag ends a request, and at the back of a first-come queue the
next one would lose its cached context while it waits, and be prefilled again.
"""

import math
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from forkwise.configs.schema import Server
from forkwise.data.trace import Ids, Span
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Request
from forkwise.engine.remote.decoder import LOWEST_BIAS, StreamUpdate
from forkwise.engine.remote.openai import CompletionsBackend
from forkwise.engine.remote.vllm_client import VllmClient
from forkwise.errors import UserError

MAX_SEQUENCES = 512  # of one rank at a time; on a server, each takes a file descriptor


def _sampling_fields(logprobs: bool) -> dict[str, Any]:
    return {
        "ignore_eos": True,  # a request's stop tokens include every end token
        "logprobs": 0 if logprobs else None,  # 0: of the sampled token alone
        "stream_interval": 16,  # each update costs time in Python, and a race's loser only these
    }


class ServerBackend(CompletionsBackend):
    """A `Backend` for a vLLM server, which times out when the server stops sampling.

    A single request has no deadline, since it may queue behind other ranks' for longer than any.
    """

    section = "vllm"

    def __init__(
        self, client: VllmClient, vocabulary: ModelVocabulary, rows: int, *, logprobs: bool
    ) -> None:
        self._server, self._with_logprobs = client, logprobs
        url, name = f"{client.root}/v1", client.model()["id"]
        settings = Server(url, name, concurrency=MAX_SEQUENCES, timeout=client.timeout)
        super().__init__(settings, name, vocabulary, rows)
        self._has_priorities = (
            client.config().get("scheduler_config", {}).get("policy") == "priority"
        )
        self._patience = math.inf
        self._client = self._client.with_options(timeout=None)
        self._note_progress()

    def start(self, key: int, context: Ids, request: Request) -> None:
        self._note_progress()
        super().start(key, context, request)

    def poll(self) -> Iterator[StreamUpdate]:
        for update in super().poll():
            self._note_progress()
            yield update
        if time.monotonic() - self._since > (timeout := self._server.timeout) / 2:
            if (generated := self._server.generated_tokens()) == self._generated:
                fault = f"has sampled no token within vllm.timeout, {timeout:g} seconds."
                raise UserError(self._server.phrase(fault))
            self._note_progress(generated)

    def _note_progress(self, generated: float | None = None) -> None:
        self._since, self._generated = time.monotonic(), generated

    def _fields(self, request: Request) -> dict[str, Any]:
        # Names in place of texts, since the server's tokenizer need not know the tags.
        named = {"return_tokens_as_token_ids": True}
        priority = {"priority": request.episode} if self._has_priorities else {}
        return super()._fields(request) | _sampling_fields(self._with_logprobs) | named | priority

    def _logprobs(self, choice: dict[str, Any]) -> list[float]:
        return list(choice["logprobs"]["token_logprobs"]) if self._with_logprobs else []


class InProcessBackend:
    """A `Backend` for vLLM's `LLMEngine`. Each poll is one of its steps."""

    def __init__(self, engine: Any, *, logprobs: bool) -> None:
        self._engine, self._fields = engine, _sampling_fields(logprobs)
        self._names: dict[int, str] = {}  # by key, which may come again for another request
        self._numbers = count()

    def start(self, key: int, context: Ids, request: Request) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        parameters = SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            max_tokens=request.max_tokens,
            stop_token_ids=sorted(request.stops),
            logit_bias=dict.fromkeys(request.banned, LOWEST_BIAS),
            seed=request.seed % 2**31,  # as for a server
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            **self._fields,
        )
        name = self._names[key] = f"{key}/{next(self._numbers)}"
        prompt = {"prompt_token_ids": list(context)}
        self._engine.add_request(name, prompt, parameters, priority=request.episode)

    def cancel(self, key: int) -> None:
        if name := self._names.pop(key, None):
            self._engine.abort_request([name])

    def poll(self) -> Iterator[StreamUpdate]:
        for output in self._engine.step():
            key, (new,) = int(output.request_id.partition("/")[0]), output.outputs
            if output.finished:
                del self._names[key]
            logprobs = (row[id_].logprob for id_, row in zip(new.token_ids, new.logprobs or ()))  # noqa: B905
            span = Span(tuple(new.token_ids), sampled=True, logprobs=tuple(logprobs))
            yield StreamUpdate(key, span, output.finished)
