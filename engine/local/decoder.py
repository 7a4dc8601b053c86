"""A decoder on a local model. One forward pass gives every live thread its next token."""

import math
from dataclasses import dataclass, field
from itertools import count
from random import Random

import torch
from torch import Tensor
from transformers import PreTrainedModel

from forkwise.configs.schema import Engine
from forkwise.data.trace import Ids, Span
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.decoder import Request
from forkwise.engine.local.filters import filtered_probs, inverse_cdf
from forkwise.engine.local.kv_cache import Admission, Context, KVCache
from forkwise.engine.local.model_runner import ModelRunner
from forkwise.engine.local.native_runner import NativeRunner
from forkwise.engine.local.prefix_cache import PrefixCache
from forkwise.errors import UserError
from forkwise.models.attention.tiles import TokenRange
from forkwise.models.context import context_length
from forkwise.models.cpu.transformer import runs_natively
from forkwise.models.logprobs import policy

# The KV cache starts small on a GPU, which commits memory on allocation, not on the first write.
_INITIAL_GPU_SLOTS = 4096


@dataclass(slots=True)
class _RunningRequest:
    request: Request
    rng: Random
    temperature: float
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def span(self) -> Span:
        return Span(tuple(self.sampled), sampled=True, logprobs=tuple(self.logprobs))


class LocalDecoder:
    """A `Decoder` that runs `model`, whose weights may change only while no context is open.

    Temperature 0 is greedy. A span's logprobs are the policy's, from before top-k and top-p.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        vocabulary: ModelVocabulary,
        temperature: float = 0.0,
        engine: Engine | None = None,
    ) -> None:
        engine = engine or Engine()
        self.context_length = context_length(model.config)
        self.device = model.device
        self.uses_graphs = _uses_graphs(engine, model.device)
        on_gpu = self.uses_graphs or model.device.type == "cuda"
        self.cache = KVCache(engine.cache_tokens, _INITIAL_GPU_SLOTS if on_gpu else None)
        self._vocabulary = vocabulary
        self._temperature = temperature
        self._admission = Admission(self.cache)
        self._prefixes = PrefixCache()
        self._runner = (NativeRunner if runs_natively(model) else ModelRunner)(model, self.cache)
        if self.uses_graphs:
            from forkwise.engine.local.paged_runner import PagedRunner  # it needs Triton

            self._runner = PagedRunner(model, self.cache)
        self._contexts: dict[int, Context] = {}
        self._running: dict[int, _RunningRequest] = {}
        self._numbers = count()

    def open(self, prefix: Ids) -> int:
        return self._add(self._prefixes.open(prefix, self._contexts.values()))

    def fork(self, context: int, keep: int | None = None) -> int:
        return self._add(self._contexts[context].fork(keep))

    def absorb(self, context: int, child: int) -> None:
        self._contexts[context].absorb(self._contexts[child])

    def submit(self, context: int, request: Request) -> None:
        if request.inserted:
            self._contexts[context].extend(request.inserted)
        self._contexts[context].episode = request.episode
        temperature = self._temperature if request.temperature is None else request.temperature
        self._running[context] = _RunningRequest(request, Random(request.seed), temperature)

    def peek(self, context: int) -> Span:
        state = self._running.get(context)
        return state.span() if state else Span((), sampled=True)

    def close(self, context: int) -> Span:
        self._prefixes.close(closed := self._contexts.pop(context))
        closed.close(self.cache)
        span = self.peek(context)
        self._running.pop(context, None)
        if not self._contexts:
            self._runner.release()
        return span

    @torch.inference_mode()
    def advance(self) -> list[tuple[int, Span]]:
        numbers, logits = self._forward()
        batch = [self._running[number] for number in numbers]
        if banned := [(row, t) for row, state in enumerate(batch) for t in state.request.banned]:
            logits[tuple(torch.tensor(banned, device=logits.device).T)] = -math.inf
        scales = [state.temperature or 1.0 for state in batch]
        if len(set(scales)) > 1:
            logits, scales = logits / logits.new_tensor(scales)[:, None], [1.0]
        log_probs = policy(logits, self._vocabulary, scales[0])
        chosen = self._choose(log_probs, numbers)
        # The one transfer of a step from the device.
        picks = torch.cat([chosen.double(), log_probs.gather(1, chosen).double()], 1).tolist()

        ended = []
        for number, state, (token, logprob) in zip(numbers, batch, picks, strict=True):
            if math.isnan(logprob):  # one NaN spreads over its row
                raise UserError(
                    "the model's probabilities are not numbers: it has diverged "
                    "(lower learning_rate), or the temperature is too small"
                )
            state.sampled.append(int(token))
            state.logprobs.append(logprob)
            self._contexts[number].extend(state.sampled[-1:])
            if int(token) in state.request.stops or len(state.sampled) >= state.request.max_tokens:
                ended.append((number, self._running.pop(number).span()))
        return ended

    def _add(self, context: Context) -> int:
        number = next(self._numbers)
        self._contexts[number] = context
        return number

    def _forward(self) -> tuple[list[int], Tensor]:
        """Run the model for one step. Return the contexts that were served, and their logits."""
        episodes = {number: state.request.episode for number, state in self._running.items()}
        numbers = sorted(episodes, key=episodes.__getitem__)
        by_episode: dict[int, list[Context]] = {}
        for number in numbers:
            by_episode.setdefault(episodes[number], []).append(self._contexts[number])
        if self.cache.limit is None:
            self.cache.set_limit(self._runner.max_slots())
        served, unread = self._admission.admit(by_episode, self._contexts.values())
        numbers = [number for number in numbers if episodes[number] in served]
        lasts = [self._contexts[number].segments[-1] for number in numbers]
        for last in lasts:
            if last not in unread:  # a prompt that an earlier episode has prefilled
                unread[last] = TokenRange(last, len(last.tokens) - 1, len(last.tokens))
        return numbers, self._runner.forward(unread, lasts)

    def _choose(self, log_probs: Tensor, contexts: list[int]) -> Tensor:
        """Sample one token for each context: [contexts, vocabulary] -> [contexts, 1]."""
        batch = [self._running[number] for number in contexts]
        greedy = [row for row, state in enumerate(batch) if not state.temperature]
        if len(greedy) == len(batch):
            return log_probs.max(1, keepdim=True).indices
        quantiles = [1 - state.rng.random() for state in batch]
        chosen = inverse_cdf(_probs(log_probs, batch), quantiles)
        if greedy:
            chosen[greedy] = log_probs[greedy].max(1, keepdim=True).indices
        return chosen


def _probs(log_probs: Tensor, batch: list[_RunningRequest]) -> Tensor:
    """Return each row's probabilities under its request's filters, not normalized."""
    filtered = {
        row: state.request
        for row, state in enumerate(batch)
        if state.temperature and (state.request.top_k or state.request.top_p < 1)
    }
    if not filtered:
        return log_probs.exp()
    top_k, top_p = zip(*((r.top_k, r.top_p) for r in filtered.values()), strict=True)
    if len(filtered) == len(batch):
        return filtered_probs(log_probs, top_k, top_p)
    probs, rows = log_probs.exp(), list(filtered)
    probs[rows] = filtered_probs(log_probs[rows], top_k, top_p)
    return probs


def _uses_graphs(engine: Engine, device: torch.device) -> bool:
    return engine.compile and device.type == "cuda"
